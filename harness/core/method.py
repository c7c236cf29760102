"""The contract of a fine-tuning method, which decides what trains and how the result is stored."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from harness.core.settings.method import MethodSettings
from harness.core.types import Example, Stateful

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn
    from torch.optim import Optimizer

PolicyT = TypeVar("PolicyT")
"""The type of the policy, which is defined in a package that this one cannot import."""

SubspaceState = dict[str, Any]
"""The tensors and numbers that a subspace keeps for one parameter, under names of its own choice."""


def unscaled(step: int) -> float:
    """The learning rate multiplier that changes nothing."""
    return 1.0


class Subspace:
    """A projection that lets the optimizer work on something smaller than a parameter's gradient.

    One rank makes all the calls for a parameter, with unsharded tensors. `memory` belongs to that parameter and is
    saved in checkpoints. `count` is the number of the parameter's updates so far.
    """

    def project(self, gradient: Tensor, memory: SubspaceState, count: int) -> Tensor:
        """Returns what the optimizer sees instead of the gradient."""
        raise NotImplementedError

    def apply(self, change: Tensor, weight: Tensor, memory: SubspaceState) -> None:
        """Projects the optimizer's update back, and adds it to the weight in place."""
        raise NotImplementedError

    def restarts(self, count: int) -> bool:
        """Returns whether the optimizer state is reset before this update."""
        return False


@dataclass(frozen=True)
class ParameterPlan:
    """How one trainable parameter is updated. Parameters with equal plans share an optimizer group."""

    decays: bool
    """Whether weight decay applies."""
    lr_multiplier: Callable[[int], float] = unscaled
    """Returns the factor on the scheduled learning rate at a step."""
    peak_rate: float | None = None
    """The peak learning rate, instead of `optimizer.lr`."""
    subspace: Subspace | None = None
    """The subspace in which the optimizer works. The method's settings must then need `WHOLE_GRADIENTS`."""
    eager: bool = False
    """Whether the parameter is updated during the backward pass, without clipping. The method's settings must then need
    `ONE_PROCESS` and `UNSCALED_LOSS`.
    """


class Phase(NamedTuple):
    """A range of steps in which some parameters are frozen, and have no fp32 master weights or optimizer state."""

    number: int
    """A number that identifies the phase. The next phase has another."""
    frozen_names: frozenset[str]
    """The names of the parameters that are frozen in this phase."""
    keeps_optimizer_state: bool = False
    """Whether parameters that also trained in the previous phase keep their state. Otherwise all state is reset."""


@dataclass(frozen=True)
class Course:
    """The length of a run and its learning rate schedule. Steps count from 1, and epochs from 0."""

    total_steps: int
    """The number of steps in the run."""
    peak_rate: float
    """The peak learning rate."""
    rate: Callable[[int], float]
    """Returns the scheduled learning rate at a step."""
    steps_in: Callable[[float], int]
    """Returns the number of steps in the given number of epochs."""
    epochs_at: Callable[[int], float]
    """Returns the number of epochs that are done at the end of a step."""

    def first_step(self, epoch: int) -> int:
        """Returns the first step of an epoch."""
        return (self.steps_in(epoch) if epoch else 0) + 1

    def get_epoch(self, step: int) -> int:
        """Returns the epoch that a step belongs to."""
        return math.ceil(self.epochs_at(step)) - 1


@dataclass(frozen=True)
class Thaw:
    """A group of modules that is frozen until a step."""

    modules: Sequence[str]
    """Suffixes of the modules' names."""
    step: int
    """The first step that trains the modules."""
    lr_multiplier: Callable[[int], float] = unscaled
    """Returns the factor on the scheduled learning rate at a step."""


class Unfreezer:
    """A schedule for `method=unfreeze`. Modules that it does not name train from the start."""

    def thaws(self, layers: Sequence[str], course: Course) -> Iterable[Thaw]:
        """Returns the groups to unfreeze. `layers` are the names of the model's layers, lowest first."""
        raise NotImplementedError


@dataclass(frozen=True)
class Calibration:
    """What a method may use to initialise itself from the training data."""

    examples: Callable[[int], list[Example]]
    """Returns up to the given number of examples, from the start of the run."""
    device: torch.device
    """The device on which this rank computes."""
    dtype: torch.dtype
    """The dtype in which the run computes."""
    cache_stem: Path
    """A path in the cache that is unique to the model, the dtype and the seed. A method may add to its name."""
    resumed_adapter: Mapping[str, Any] | None
    """If the run resumes, the PEFT config of the adapter in its checkpoint."""


class UpdateTensors(Protocol):
    """The weights and gradients around an update, unsharded and by name. Every rank must make the same calls."""

    def read_weight(self, name: str) -> Tensor:
        """Returns the whole of a trainable weight."""

    def read_gradient(self, name: str) -> Tensor:
        """Returns a gradient, which is zero for a parameter that no example reached."""

    def write_weight(self, name: str, value: Tensor) -> None:
        """Replaces a trainable weight."""

    def write_gradient(self, name: str, value: Tensor) -> None:
        """Replaces a gradient, which the optimizer then steps on."""


class Method(Stateful, Generic[PolicyT]):
    """A fine-tuning method, which decides which parameters train and how they are updated.

    By default the result is saved as a full model, or as a PEFT adapter if the method attaches one. A method that
    overrides `save`, `load` or `merge` has a custom adapter instead: only the tensors that it adds or trains are saved,
    and whatever reads the result calls `adapt` and then `load`, on a new instance with the same settings.
    """

    def __init__(self, settings: MethodSettings) -> None:
        self.settings = settings

    def check(self, meta_model: PolicyT) -> None:
        """Raises `UserError` if the settings do not suit the model, whose weights are not loaded yet."""

    def follow(self, course: Course, meta_model: PolicyT) -> None:
        """Receives the run's length and schedule, after the data is read and before the weights are loaded."""

    def calibrate(self, policy: PolicyT, calibration: Calibration) -> None:
        """Measures the loaded model on training examples, before `adapt`. It must leave the model unchanged."""

    def adapt(self, policy: PolicyT) -> None:
        """Changes the model's structure before it is placed or sharded. What then requires a gradient is trained.

        `harness plan` calls this on a model without weights.
        """
        raise NotImplementedError

    def initialise(self, policy: PolicyT) -> None:
        """Sets initial values that depend on the weights, after quantization. All ranks get those of rank 0."""

    def start(self, policy: PolicyT, optimizer: Callable[[], Optimizer]) -> None:
        """Runs once the policy is placed, before a checkpoint is restored. `optimizer` returns the current one."""

    def plan(self, name: str, parameter: nn.Parameter) -> ParameterPlan:
        """Returns how a parameter is updated. `name` is its name in the policy."""
        return ParameterPlan(decays=parameter.ndim > 1)  # biases and norm weights do not decay

    def phase(self, step: int) -> Phase | None:
        """Returns the parameters that are frozen at a step, if that ever changes. The settings must need `PHASES`."""
        return None

    def before_step(self, step: int) -> None:
        """Runs before a step's forward passes."""

    def before_update(self, step: int, tensors: UpdateTensors) -> None:
        """Runs once the gradients are reduced, before they are clipped. The settings must need `WHOLE_GRADIENTS`."""

    def after_update(self, step: int, tensors: UpdateTensors) -> None:
        """Runs after the optimizer, while the clipped gradients exist. The settings must need `WHOLE_GRADIENTS`."""

    def after_step(self, step: int) -> Mapping[str, float] | None:
        """Runs after a step's update. It may return metrics, which are logged under `train/`."""
        return None

    def save(self, policy: PolicyT, tensors: Mapping[str, Tensor], folder: Path) -> Mapping[str, Tensor]:
        """Returns the tensors to store in the adapter's file. It may also write other files into `folder`.

        `tensors` are those that the method added or trained, unsharded and on the CPU, by their names in `policy.lm`.
        Only rank 0 calls this, so it must not read the policy's own weights, which may be sharded.
        """
        return tensors

    def load(self, policy: PolicyT, tensors: Mapping[str, Tensor], folder: Path) -> Mapping[str, Tensor]:
        """Undoes `save`: given the stored tensors, returns the values to assign, by their names in `policy.lm`."""
        return tensors

    def merge(self, policy: PolicyT) -> None:
        """Folds the adapter into the base model's weights, and removes the modules that `adapt` added.

        The weights are in fp32 on the CPU, and gradients are off. Without this hook, the adapter cannot be merged.
        """
        raise NotImplementedError

    @property
    def has_update_hooks(self) -> bool:
        """Whether the method overrides `before_update` or `after_update`."""
        own = type(self)
        return own.before_update is not Method.before_update or own.after_update is not Method.after_update

    @property
    def can_merge(self) -> bool:
        """Whether the method overrides `merge`."""
        return type(self).merge is not Method.merge

    @property
    def has_custom_adapter(self) -> bool:
        """Whether the method overrides `save`, `load` or `merge`."""
        return self.can_merge or type(self).save is not Method.save or type(self).load is not Method.load
