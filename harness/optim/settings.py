"""The settings of the `optimizer` and `schedule` groups."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from harness.core.settings.base import BaseSettings, RegisteredSettings
from harness.core.settings.capabilities import (
    ADAM,
    ADAPTIVE,
    FREED_OPTIMIZER_STATE,
    PLAIN_OPTIMIZER_STATE,
    WHOLE_GRADIENTS,
)
from harness.core.settings.field_types import DecayRate, Fraction, ModuleKind, ParameterRole, PositiveFraction
from harness.core.settings.registry import register

LearningRate = Annotated[float, Field(ge=0, le=1e6)]
# bitsandbytes keeps the state of smaller tensors in fp32, and gives each block of larger ones a scale.
MIN_8_BIT_SIZE = 4096
BLOCK_SIZE_8_BIT = 256


class PatternLrSettings(BaseSettings):
    """One entry of `optimizer.lr_by_pattern`."""

    pattern: str
    """A regular expression, searched for in each parameter's name."""
    lr: LearningRate
    """The peak learning rate of the parameters whose names match the pattern."""

    @field_validator("pattern")
    @classmethod
    def _check_compiles(cls, pattern: str) -> str:
        try:
            return re.compile(pattern).pattern
        except re.error as error:
            raise ValueError(f"is no regular expression ({error})") from None


def _parse_lr_patterns(rates: object) -> object:
    """Turns a mapping, or its JSON, into a list, which keeps its order wherever it is stored or hashed."""
    try:
        rates = json.loads(rates) if isinstance(rates, str) else rates or []
    except ValueError:
        raise ValueError("should map patterns to learning rates, as in {embeddings:1e-5}") from None
    return [{"pattern": pattern, "lr": lr} for pattern, lr in rates.items()] if isinstance(rates, dict) else rates


class ModuleScaleSettings(BaseSettings):
    """One entry of `optimizer.module_scales`."""

    scale: PositiveFloat
    """The multiplier of the learning rate of a kind of module."""
    final: PositiveFloat | None = None
    """The value that the learning rate's multiplier moves to linearly. Null keeps it constant."""
    start: Fraction = 0.0
    """The fraction of the run after which the learning rate's multiplier starts to move."""
    end: Fraction = 1.0
    """The fraction of the run at which the learning rate's multiplier reaches `final`."""

    @model_validator(mode="before")
    @classmethod
    def _take_bare_number(cls, value: object) -> object:
        return {"scale": value} if isinstance(value, int | float) else value

    @model_validator(mode="after")
    def _check_moves_forward(self) -> Self:
        if self.start > self.end or (self.final is None and self.changed_keys("start", "end")):
            raise ValueError("start and end need a final scale, and must be in that order")
        return self


class OptimizerSettings(RegisteredSettings):
    """The settings that every optimizer has."""

    group_name = "optimizer"
    amplifies_rounding: ClassVar[bool] = False
    """Whether rounding can change a choice made in the first step. `harness verify` then compares from the second."""

    lr: LearningRate | None = None
    """The learning rate at the peak of the schedule. Null uses the default of the stage and the method."""
    weight_decay: NonNegativeFloat = 0.0
    """The coefficient of weight decay, which is never applied to biases and norm weights."""
    final_weight_decay: NonNegativeFloat | None = None
    """The weight decay at the last step, which is approached linearly. Null keeps it constant."""
    tower_lr: LearningRate | None = None
    """The peak learning rate of a VLM's vision encoder. Null uses `optimizer.lr`."""
    connector_lr: LearningRate | None = None
    """The peak learning rate of a VLM's projector. Null uses `optimizer.lr`."""
    lr_by_pattern: Annotated[tuple[PatternLrSettings, ...], BeforeValidator(_parse_lr_patterns)] = ()
    """The peak learning rates of single parameters, as a list or as a mapping from pattern to learning rate. The last
    match wins.
    """
    module_scales: dict[ModuleKind, ModuleScaleSettings] = {}
    """A multiplier of the learning rate for each kind of module, as a number or as `{scale, final, start, end}`."""

    def __hash__(self) -> int:
        return hash((self.name, self.lr))  # pydantic's own hash fails on a mapping

    def offers(self) -> frozenset[str]:
        return frozenset({FREED_OPTIMIZER_STATE})

    @property
    def default_lr_scale(self) -> float:
        """The factor on the default learning rate of the stage and the method."""
        return 1.0

    @property
    def is_composite(self) -> bool:
        """Whether it runs inside a `CompositeOptimizer`, which hands it whole tensors."""
        return WHOLE_GRADIENTS in self.needs()

    def check(self) -> None:
        """Raises `UserError` if the optimizer cannot be used. It is called before the weights load."""

    def get_group_entries(self) -> Mapping[str, object]:
        """Returns further entries for its parameter groups."""
        return {}

    def for_role(self, role: ParameterRole) -> "OptimizerSettings":
        """Returns the settings of the optimizer that updates parameters with this role."""
        return self

    def state_bytes(self, shape: Sequence[int], itemsize: int) -> int:
        """Returns the size of the optimizer state for one parameter of this shape and element size."""
        raise NotImplementedError


class AdamSettings(OptimizerSettings):
    """The settings of the optimizers that update some or all parameters with Adam."""

    betas: tuple[DecayRate, DecayRate] = (0.9, 0.999)
    """The decay factors of Adam's running averages of the gradient and of its square."""
    eps: PositiveFloat = 1e-8
    """The term that is added to Adam's denominator."""

    def offers(self) -> frozenset[str]:
        return frozenset({ADAM, ADAPTIVE, FREED_OPTIMIZER_STATE})

    def plain_adamw(self) -> "AdamWSettings":
        """Returns the settings of torch's AdamW with the same betas and epsilon."""
        return AdamWSettings(name="adamw", betas=self.betas, eps=self.eps)


@register("adamw")
class AdamWSettings(AdamSettings):
    """The settings of torch's AdamW."""

    implementation = "harness.optim.optimizers:build_adamw"

    def offers(self) -> frozenset[str]:
        return super().offers() | {PLAIN_OPTIMIZER_STATE}

    def state_bytes(self, shape: Sequence[int], itemsize: int) -> int:
        return 2 * math.prod(shape) * itemsize


@register("adamw_8bit", "paged_adamw_8bit")
class AdamW8BitSettings(AdamSettings):
    """The settings of bitsandbytes' AdamW with 8-bit state, paged or not."""

    implementation = "harness.optim.adamw_8bit:AdamW8Bit"

    def needs(self) -> Mapping[str, str]:
        return {WHOLE_GRADIENTS: "it quantizes its state in blocks of each whole tensor"}

    def offers(self) -> frozenset[str]:
        return super().offers() - ({FREED_OPTIMIZER_STATE} if self.name.startswith("paged") else set())

    def packages(self) -> Mapping[str, str]:
        return {"bitsandbytes": f"optimizer={self.name}"}

    def for_role(self, role: ParameterRole) -> OptimizerSettings:
        """Embeddings use plain AdamW, because their rows differ too much in scale for 8 bits."""
        return self.plain_adamw() if role == "embedding" else self

    def state_bytes(self, shape: Sequence[int], itemsize: int) -> int:
        size = math.prod(shape)
        return 8 * size if size < MIN_8_BIT_SIZE else 2 * (size + 4 * math.ceil(size / BLOCK_SIZE_8_BIT))


@register("muon")
class MuonSettings(AdamSettings):
    """The settings of Muon, which updates the layers' matrices. AdamW updates all other parameters."""

    implementation = "harness.optim.optimizers:build_muon"

    momentum: DecayRate = 0.95
    """The momentum factor of the optimizer."""

    def needs(self) -> Mapping[str, str]:
        return {WHOLE_GRADIENTS: "it orthogonalises each whole update"}

    def offers(self) -> frozenset[str]:
        return frozenset({FREED_OPTIMIZER_STATE})

    def for_role(self, role: ParameterRole) -> OptimizerSettings:
        return self if role == "matrix" else self.plain_adamw()

    def state_bytes(self, shape: Sequence[int], itemsize: int) -> int:
        return math.prod(shape) * itemsize


@register("sgd")
class SgdSettings(OptimizerSettings):
    """The settings of SGD."""

    implementation = "harness.optim.optimizers:build_sgd"

    momentum: DecayRate = 0.0
    """The momentum factor of the optimizer."""

    def state_bytes(self, shape: Sequence[int], itemsize: int) -> int:
        return math.prod(shape) * itemsize if self.momentum else 0


@register("adafactor")
class AdafactorSettings(OptimizerSettings):
    """The settings of Adafactor."""

    implementation = "harness.optim.optimizers:build_adafactor"

    def needs(self) -> Mapping[str, str]:
        return {WHOLE_GRADIENTS: "it averages over the rows and columns of each whole gradient"}

    def offers(self) -> frozenset[str]:
        return frozenset({ADAPTIVE, FREED_OPTIMIZER_STATE})

    def state_bytes(self, shape: Sequence[int], itemsize: int) -> int:
        return 4 * math.prod(shape[:-2]) * sum(shape[-2:])


class ScheduleSettings(RegisteredSettings):
    """The settings that every learning rate schedule has."""

    group_name = "schedule"

    warmup: NonNegativeFloat = 0.0
    """The length of a linear warm-up from 0: a number of steps, or a fraction of the run if it is below 1."""

    @field_validator("warmup")
    @classmethod
    def _check_whole_steps(cls, warmup: float) -> float:
        if warmup >= 1 and not warmup.is_integer():
            raise ValueError("must be a whole number of steps, or a fraction below 1")
        return warmup

    def warmup_steps(self, total_steps: int) -> int:
        # The product is rounded first, since 0.07 * 100 is slightly more than 7 in floating point.
        return math.ceil(round(self.warmup * total_steps, 9)) if self.warmup < 1 else int(self.warmup)


@register("constant")
class ConstantSettings(ScheduleSettings):
    """The settings of a constant learning rate."""

    implementation = "harness.optim.schedules:build_constant"


class DecayScheduleSettings(ScheduleSettings):
    """The settings of the schedules that decay to a minimum at the end of the run."""

    min_lr: NonNegativeFloat = 0.0
    """The learning rate at which the schedule ends."""


@register("cosine")
class CosineSettings(DecayScheduleSettings):
    """The settings of cosine decay."""

    implementation = "harness.optim.schedules:build_cosine"


@register("linear")
class LinearSettings(DecayScheduleSettings):
    """The settings of linear decay."""

    implementation = "harness.optim.schedules:build_linear"


@register("wsd")
class WsdSettings(DecayScheduleSettings):
    """The settings of the warmup-stable-decay schedule."""

    implementation = "harness.optim.schedules:build_wsd"

    decay_fraction: PositiveFraction = 0.1
    """The fraction of the run, at its end, over which the learning rate decays."""


@register("exponential")
class ExponentialSettings(ScheduleSettings):
    """The settings of exponential decay."""

    implementation = "harness.optim.schedules:build_exponential"

    gamma: PositiveFraction = 0.999
    """The factor that multiplies the learning rate at every step."""


@register("step")
class StepSettings(ScheduleSettings):
    """The settings of step decay."""

    implementation = "harness.optim.schedules:build_stepwise"

    gamma: PositiveFraction = 0.1
    """The factor that multiplies the learning rate every `schedule.step_size` steps."""
    step_size: PositiveInt | None = None
    """The number of steps between two decays of the learning rate. Null is a third of the run."""


@register("noam")
class NoamSettings(ScheduleSettings):
    """The settings of inverse square root decay."""

    implementation = "harness.optim.schedules:build_noam"

    warmup: PositiveFloat = 0.05
    """The length of the warm-up: a number of steps, or a fraction of the run if it is below 1. It also sets how fast
    the learning rate then decays.
    """
