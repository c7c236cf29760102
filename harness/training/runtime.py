"""The objects that both training and evaluation run on. `harness.training.setup.build` makes them."""

from dataclasses import dataclass

from harness.core.stage import Stage
from harness.data.sampling.batch_sampler import BatchSampler
from harness.engines.base import Engine
from harness.execution.executor import Executor
from harness.execution.stage_context import RunStageContext
from harness.models.packing.capabilities import ForwardPath
from harness.training.evaluation.evaluator import Evaluator
from harness.training.signals import SignalHandler


@dataclass(frozen=True)
class Runtime:
    """A policy on its devices, with the batches, the stage and the evaluator that use it."""

    batches: BatchSampler
    stage: Stage
    services: RunStageContext
    executor: Executor
    evaluator: Evaluator
    signals: SignalHandler
    forward_path: ForwardPath

    @property
    def engine(self) -> Engine:
        return self.executor.engine

    def close(self) -> None:
        """Releases the server that samples, if there is one."""
        if self.services.server:
            self.services.server.close()
