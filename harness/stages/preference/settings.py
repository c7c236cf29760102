"""The keys of `stage=rm`, `stage=dpo` and `stage=kto`."""

from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator

from harness.core.errors import UserError, not_one_of
from harness.core.requirements import RowView, StageRequirements
from harness.core.settings.registry import register
from harness.core.settings.stage import ReferenceSettings, StageSettings
from harness.stages.preference.loss_registry import LOSS_KEY, LOSSES


@register("rm")
class RewardModelSettings(StageSettings):
    """The keys of reward modelling."""

    implementation = "harness.stages.preference.reward_model:RewardModelStage"
    headline_metric = "rewards/accuracy"

    def view(self) -> RowView:
        return RowView("pairs")

    def requirements(self) -> StageRequirements:
        return StageRequirements(self.view(), head="score", allows_dropout=False)


@register("dpo")
class DpoSettings(ReferenceSettings):
    """The keys of direct preference optimization and its variants."""

    implementation = "harness.stages.preference.dpo:DpoStage"
    default_lr = 5e-7
    min_demo_lr = 5e-6
    headline_metric = "rewards/accuracy"
    reference_switch = "loss"

    loss: str = "sigmoid"
    """The preference loss: `sigmoid`, `hinge`, `ipo`, `kto_pair`, `orpo`, `simpo`, or one that a plug-in registers."""
    beta: PositiveFloat = 0.1
    """The β that scales the log-probability ratios. A higher β keeps the policy nearer to the reference model."""
    label_smoothing: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """The assumed probability that a preference label is flipped, for the `sigmoid` loss."""
    gamma: NonNegativeFloat = 0.5
    """The target margin of the `simpo` loss."""
    sft_weight: NonNegativeFloat = 0.0
    """The weight of the chosen completion's mean negative log-likelihood, added to the loss."""

    @field_validator("loss")
    @classmethod
    def _check_loss_exists(cls, loss: str) -> str:
        if loss not in LOSSES:
            raise UserError(not_one_of("stage.loss", loss, LOSSES))
        return loss

    @model_validator(mode="after")
    def _check_keys_suit_loss(self) -> Self:
        for key, loss in (("label_smoothing", "sigmoid"), ("gamma", "simpo")):
            if self.loss != loss and self.changed_keys(key):
                raise ValueError(f"stage.{key} works only with stage.loss={loss}. Remove it, or use that loss")
        return self

    @property
    def uses_reference(self) -> bool:
        return LOSSES[self.loss].uses_reference

    def view(self) -> RowView:
        return RowView("pairs")

    def requirements(self) -> StageRequirements:
        return replace(super().requirements(), allows_dropout=False)

    def chosen_parts(self) -> list[tuple[str, str]]:
        return [*super().chosen_parts(), (LOSS_KEY, self.loss)]


@register("kto")
class KtoSettings(ReferenceSettings):
    """The keys of Kahneman-Tversky optimization."""

    implementation = "harness.stages.preference.kto:KtoStage"
    default_lr = 5e-6
    headline_metric = "rewards/margin"

    beta: PositiveFloat = 0.1
    """The β that scales the log-probability ratios. A higher β keeps the policy nearer to the reference model."""
    desirable_weight: NonNegativeFloat = 1.0
    """The weight of a desirable example's loss."""
    undesirable_weight: NonNegativeFloat = 1.0
    """The weight of an undesirable example's loss."""
    sft_weight: NonNegativeFloat = 0.0
    """The weight of the desirable completions' mean negative log-likelihood, added to the loss."""

    def view(self) -> RowView:
        return RowView("labelled")

    def requirements(self) -> StageRequirements:
        return replace(super().requirements(), allows_dropout=False)
