"""The keys of `stage=grpo`, which presets such as `dapo` and `gspo` share."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from harness.core.errors import UserError, not_one_of
from harness.core.settings.base import BaseSettings, SettingsContext
from harness.core.settings.field_types import Fraction
from harness.core.settings.registry import register
from harness.core.user_code import get_ref_file, to_absolute_ref
from harness.stages.rl.settings import GroupRolloutSettings

BUILT_IN_PARTS = {
    "advantage": ("grpo", "unscaled", "rloo", "gdpo"),
    "ratio_level": ("token", "sequence_mean", "sequence_sum"),
    "surrogate": ("ppo", "cispo", "sapo"),
    "averaging": ("token", "sequence", "constant"),
}
"""The keys that make up an objective, each with its choices. Each may also name a function of the user's."""
SURROGATE_KEYS = {
    "ppo": ("clip", "clip_high"),
    "cispo": ("ratio_cap",),
    "sapo": ("sapo_temperature", "sapo_negative_temperature"),
}


class GdpoSettings(BaseSettings):
    """The keys of `stage.advantage=gdpo`."""

    gate: Literal["off", "fixed", "percentile"] = "percentile"
    """How GDPO sets its gate. Where a completion's first reward is below the gate, its other rewards are set to 0."""
    threshold: float = 0.5
    """The value of GDPO's gate, for `stage.gdpo.gate=fixed`."""
    quantile: Fraction = 0.5
    """The quantile of each group's first reward that is GDPO's gate, for `stage.gdpo.gate=percentile`."""
    epsilon: PositiveFloat = 1e-6
    """The number that GDPO adds to each variance, to avoid a division by zero."""
    ema_decay: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The decay of the moving averages by which GDPO standardises the advantages again. 0 turns that off."""
    clip: NonNegativeFloat = 0.0
    """The absolute value to which GDPO clips the advantages. 0 turns clipping off."""

    @model_validator(mode="after")
    def _check_gate_keys(self) -> Self:
        for key, gate in (("threshold", "fixed"), ("quantile", "percentile")):
            if self.changed_keys(key) and self.gate != gate:
                raise ValueError(f"stage.gdpo.{key} works only with stage.gdpo.gate={gate}. Remove it")
        return self


@register("grpo")
class GrpoSettings(GroupRolloutSettings):
    """The keys of `stage=grpo`."""

    implementation = "harness.stages.rl.grpo.stage:GrpoStage"
    default_lr = 1e-6
    min_demo_lr = 5e-6
    reference_switch = "beta"

    advantage: str = "grpo"
    """How advantages are computed from rewards. `grpo` standardises the total reward within each group, `unscaled` does
    not divide by the group's standard deviation, `rloo` subtracts the mean of the others, and `gdpo` standardises each
    reward separately. Your own is `FILE.py:FUNCTION`.
    """
    gdpo: GdpoSettings = GdpoSettings()
    ratio_level: str = "token"
    """What has one probability ratio: each `token`, or each completion, from the mean (`sequence_mean`) or the sum
    (`sequence_sum`) of its tokens' log-ratios. Your own is `FILE.py:FUNCTION`.
    """
    surrogate: str = "ppo"
    """The policy loss of a token, given its ratio and advantage: `ppo`, `cispo`, `sapo` or `FILE.py:FUNCTION`."""
    averaging: str = "token"
    """How the tokens' losses are averaged: over all tokens (`token`), within each completion first (`sequence`), or as
    if every completion had the maximum length (`constant`). Your own is `FILE.py:FUNCTION`.
    """
    mini_batches: PositiveInt = 1
    """The number of parts into which a step's completions are divided, with one optimizer update for each."""
    epochs: PositiveInt = 1
    """The number of passes over each step's completions."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL penalty. With 0, no reference model is loaded."""
    kl_in_reward: bool = False
    """Whether the KL penalty is subtracted from each completion's reward, instead of being added to the loss."""
    clip: NonNegativeFloat = 0.2
    """The clipping range of the probability ratio below 1. With 0, the loss is the unclipped policy gradient."""
    clip_high: PositiveFloat | None = None
    """The clipping range of the probability ratio above 1. Null means the same as `stage.clip`."""
    ratio_cap: PositiveFloat = 5.0
    """The highest weight that `stage.surrogate=cispo` gives to a token's gradient."""
    sapo_temperature: PositiveFloat = 1.0
    """The temperature of the gate of `stage.surrogate=sapo`, where the advantage is positive."""
    sapo_negative_temperature: PositiveFloat = 1.05
    """The temperature of the gate of `stage.surrogate=sapo`, where the advantage is negative."""
    policy_weight: PositiveFloat = 1.0
    """The weight of the policy loss in the total loss."""
    dynamic_sampling: bool = False
    """Whether groups whose rewards are all equal are dropped, and replaced by those of further prompts."""
    max_refills: NonNegativeInt = 3
    """The number of times that `stage.dynamic_sampling` may sample further prompts in one step."""
    mask_truncated: bool = False
    """Whether completions that reached a length limit are left out of the loss. They still count in the baseline."""
    overlong_buffer: Fraction = 0.0
    """The last fraction of the length limit, over which a completion's penalty grows from 0 to 1. 0 turns it off."""

    @field_validator(*BUILT_IN_PARTS)
    @classmethod
    def _check_part_exists(cls, name: str, info: ValidationInfo) -> str:
        choices = BUILT_IN_PARTS[str(info.field_name)]
        if name not in choices and (":" not in to_absolute_ref(name) or name.endswith(".py")):
            raise UserError(f"{not_one_of(f'stage.{info.field_name}', name, choices)} Your own is FILE.py:FUNCTION.")
        return to_absolute_ref(name)

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        if self.changed_keys("gdpo") and self.advantage != "gdpo":
            raise ValueError("stage.gdpo applies with stage.advantage=gdpo. Set that too")
        if self.clip_high and not self.clip:
            raise ValueError("stage.clip=0 turns clipping off. Remove stage.clip_high, or set it to null")
        if self.changed_keys("max_refills") and not self.dynamic_sampling:
            raise ValueError("stage.max_refills applies with stage.dynamic_sampling=true. Set that too")
        return self

    @property
    def uses_reference(self) -> bool:
        return self.beta > 0

    def get_own_functions(self) -> dict[str, str]:
        """Returns the user's functions among the parts of the objective, by key."""
        return {key: name for key, choices in BUILT_IN_PARTS.items() if (name := getattr(self, key)) not in choices}

    def named_code(self) -> list[str]:
        return [*super().named_code(), *self.get_own_functions().values()]

    def code_files(self) -> dict[Path, str]:
        own = {file: f"stage.{key}" for key, name in self.get_own_functions().items() if (file := get_ref_file(name))}
        return super().code_files() | own

    def validate_against(self, sources: Collection[str], batch_size: int) -> None:
        if self.mini_batches > batch_size * self.group_size:
            raise UserError(
                f"stage.mini_batches={self.mini_batches} is more than a step's {batch_size * self.group_size} "
                "completions. Lower it, or raise train.batch_size."
            )

    def unused_key_warnings(self, context: SettingsContext) -> Iterator[str]:
        """These are no errors, since a preset sets such keys, and the user may then choose another surrogate."""
        if self.surrogate in SURROGATE_KEYS:
            others = [key for name, keys in SURROGATE_KEYS.items() if name != self.surrogate for key in keys]
            for key in self.changed_keys(*others):
                yield f"stage.{key} does nothing with stage.surrogate={self.surrogate}."
        if self.kl_in_reward and not self.beta:
            yield "stage.kl_in_reward does nothing with stage.beta=0."

    def verify_overrides(self) -> dict[str, object]:
        """A random model never ends a completion, so all of them would be masked."""
        return super().verify_overrides() | {"mask_truncated": False}
