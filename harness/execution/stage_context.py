"""The run's side of `harness.core.stage.StageContext`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from harness.core.errors import UserError, not_one_of
from harness.core.logger import Logger
from harness.core.sampler import Sample, Sampler, SamplingSpec, generate
from harness.core.types import Example, Outputs, Update, Wants
from harness.data.sources.split_sources import ROLES
from harness.execution.caching.reference import ReferenceLogProbCache
from harness.execution.executor import Executor
from harness.execution.metric_accumulator import MetricAccumulator
from harness.tracking.metrics import NoLogger

T = TypeVar("T")


@dataclass
class RunStageContext:
    """Gives a stage the models, the sampler and the logs of its run. `StageContext` describes each member."""

    executor: Executor
    seed: int
    batch_size: int
    total_steps: int
    precomputed: Mapping[str, ReferenceLogProbCache]
    end_tokens: Sequence[int] = ()
    sampler: Sampler | None = None
    logger: Logger = field(default_factory=NoLogger)
    sampling: SamplingSpec | None = None

    def __post_init__(self) -> None:
        self.tokenizer = self.executor.engine.policy.tokenizer
        self.begin("train", 1)

    def begin(self, role: str, step: int) -> MetricAccumulator:
        """Starts a step or an evaluation. All evaluations draw the same random numbers, so only the model differs."""
        self.token_budget = self.executor.token_budget  # which is lower after running out of memory
        self.role = role
        self.step = step
        self.random = np.random.default_rng([self.seed, ROLES.index(role), step if role == "train" else 0, 1])
        self._has_shown = False
        return self.new_accumulator()

    def new_accumulator(self) -> MetricAccumulator:
        """Returns a new accumulator, which receives all that the stage scores and reports from now on."""
        self._accumulator = MetricAccumulator()
        return self._accumulator

    def reference_log_probs(self, examples: Sequence[Example], model: str = "reference") -> Tensor:
        if model not in self.precomputed:
            raise UserError(not_one_of("The stage's precomputed auxiliary models", model, self.precomputed))
        return self.precomputed[model].reference_log_probs(examples)

    def outputs(self, examples: Sequence[Example], wants: Wants, model: str = "policy") -> Outputs:
        runner = self.executor if model == "policy" else self.executor.get_aux_model(model)
        return runner.outputs(examples, wants)

    def score(self, update: Update) -> None:
        self.executor.evaluate(update, self._accumulator)

    def generate(self, prompts: Sequence[np.ndarray]) -> list[list[Sample]]:
        if self.sampler is None or self.sampling is None:
            raise UserError(
                "The stage samples, but its settings do not ask for that. "
                "Return StageRequirements(sampling=SamplingSpec(max_new_tokens)) from its `requirements`."
            )
        return generate(self.sampler, self.sampling, prompts, self.end_tokens, self.random)

    def once(self, work: Callable[[], T]) -> T:
        return self.executor.ranks.run_on_main(work)

    def report(self, values: Mapping[str, ArrayLike | Tensor]) -> None:
        ranks = self.executor.ranks
        if ranks.dp.rank == 0:
            tensors = {name: torch.as_tensor(value, dtype=torch.float64) for name, value in values.items()}
            self._accumulator.add({name: tensor.to(ranks.device) for name, tensor in tensors.items()})

    def record(self, examples: Sequence[Example], values: Mapping[str, ArrayLike]) -> None:
        if self.role == "train" or self.executor.ranks.dp.rank:
            return
        for name, array in values.items():
            tensor = torch.as_tensor(array, dtype=torch.float64)
            for example, value, is_missing in zip(
                examples, tensor.to(self.executor.ranks.device), tensor.isnan(), strict=True
            ):
                if example.id and not is_missing:
                    self._accumulator.add_example(example.id, {name: value})

    def show(self, samples: Sequence[Mapping[str, object]]) -> None:
        if samples and not self._has_shown:
            self.logger.log_samples(self.step, self.role, samples)
            self._has_shown = True
