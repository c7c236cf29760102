"""The parts of a checkpoint that every run has: its progress, its weights and its optimizer state."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass

from harness.core.types import State, Stateful
from harness.engines.base import Engine
from harness.models.adapters.custom_adapter import get_stored_buffers
from harness.models.io.sources import BUNDLED_BASE
from harness.models.io.writing.origin import describe_origin
from harness.models.policy import Policy
from harness.storage.checkpoint import Checkpoint


@dataclass
class TrainState(Stateful):
    """The run's progress. The order of examples, the learning rate and every random draw follow from the step."""

    step: int = 0
    unlogged: dict[str, float] | None = None
    """The step's metrics until they are logged, since the run may be interrupted during the step's evaluation."""

    def state(self) -> Iterable[tuple[str, object]]:
        return asdict(self).items()

    def restore(self, state: State) -> None:
        self.step = state["step"]
        self.unlogged = state["unlogged"]


@dataclass
class ModelState(Stateful):
    """The weights that train in any phase, and those that the method added. Frozen weights are only referenced."""

    engine: Engine

    def state(self) -> Iterable[tuple[str, object]]:
        yield "origin", describe_origin(self.engine.policy)
        if (source := self.engine.policy.source).scratch_init:
            yield BUNDLED_BASE, source.base.folder
        with self.engine.evaluation_weights() as are_switched:
            for name, weight in self.engine.gather_weights(self.engine.policy.checkpoint_param_names()):
                # The last shard is written after the weights have been switched back.
                yield name, weight.clone() if are_switched else weight
        yield from get_stored_buffers(self.engine.policy).items()

    def restore(self, state: State) -> None:
        self.engine.scatter_weights(state)
        for name, tensor in get_stored_buffers(self.engine.policy).items():
            tensor.copy_(state[name])


def restore_added_frozen(policy: Policy, checkpoint: Checkpoint) -> None:
    """Restores the frozen parameters that the method added, before an engine moves the model to its devices.

    The method has just drawn them again, and another processor may draw other numbers from the same seed.
    """
    stored = checkpoint.parts["weights"]
    for name in set(policy.save_info.added_frozen).intersection(stored):
        policy.get_parameter(name).data = stored[name].clone()


@dataclass
class OptimizerState(Stateful):
    """The optimizer's state, by parameter name."""

    engine: Engine

    def state(self) -> Iterable[tuple[str, object]]:
        return self.engine.gather_optimizer()

    def restore(self, state: State) -> None:
        self.engine.scatter_optimizer(state)
