"""The base classes of the `stage` group."""

from collections.abc import Collection, Mapping
from typing import ClassVar, Literal, Self

from pydantic import model_validator

from harness.core.requirements import AuxModelSpec, AuxOutputs, ModelKeys, RowView, StageRequirements
from harness.core.settings.base import Location, Locations, RegisteredSettings

DEMO_SETS = {
    "demonstrations": "chat",
    "pairs": "pairs",
    "labelled": "labelled",
    "prompts": "sums",
    "documents": "text",
    "blocks": "text",
}


class StageSettings(RegisteredSettings):
    """The base class of every stage's keys."""

    group_name = "stage"

    default_lr: ClassVar[float] = 2e-5
    """The default learning rate for tuning all weights. A method may scale it."""
    min_demo_lr: ClassVar[float] = 0.0
    """The lowest default learning rate on the demo data, whose few steps should show that the model learns."""
    headline_metric: ClassVar[str | None] = None
    """The metric that is shown and plotted beside the loss."""

    def view(self) -> RowView:
        """Returns the data that the default `requirements` ask for."""
        return RowView("demonstrations")

    def requirements(self) -> StageRequirements:
        """Returns the data, the head, the auxiliary models and the sampling that the stage needs."""
        return StageRequirements(self.view())

    def aux_model(
        self,
        key: str | ModelKeys,
        reads: AuxOutputs = "logits",
        *,
        may_share_base: bool = False,
        is_evaluated_with: bool = True,
    ) -> AuxModelSpec:
        """Returns the model that `key` names. `KEY_revision`, `KEY_adapters` and `KEY_bits` apply where they exist."""
        keys = ModelKeys.from_key(key) if isinstance(key, str) else key
        return AuxModelSpec(
            keys,
            name=self.get_value(keys.name) if "." in keys.name else getattr(self, keys.name),
            revision=self.get_value(keys.revision),
            adapters=tuple(self.get_value(keys.adapters) or ()),
            bits=self.get_value(keys.bits),
            reads=reads,
            may_share_base=may_share_base,
            is_evaluated_with=is_evaluated_with,
        )

    def get_model_keys(self) -> list[ModelKeys]:
        """Returns the keys of the auxiliary models that are named."""
        return [spec.keys for spec in self.requirements().named_aux_models.values()]

    def with_aux_model(self, name: str, path: str) -> Self:
        """Returns these settings with a local model, without adapters, as the named auxiliary model."""
        keys = self.requirements().aux_models[name].keys
        values: dict[str, object] = {keys.name: path, keys.revision: None, keys.adapters: []}
        return self.with_values({key: value for key, value in values.items() if hasattr(self, key.partition(".")[0])})

    def get_path_keys(self) -> frozenset[str]:
        return super().get_path_keys().union(*self.get_model_keys())

    @property
    def demo_set(self) -> str:
        """The demo data that the stage trains on when no data is named."""
        return DEMO_SETS[self.requirements().data.kind]

    def packages(self) -> Mapping[str, str]:
        keys = [spec.bits_key for spec in self.requirements().aux_models.values() if spec.bits]
        return {"bitsandbytes": keys[0]} if keys else {}

    def validate_against(self, sources: Collection[str], batch_size: int) -> None:
        """Raises `UserError` if the keys do not suit the names of the data's sources, or the batch size."""

    def demo_defaults(self) -> dict[str, object]:
        """Returns the defaults that differ on the demo data."""
        return {}

    def missing_required(self) -> str | None:
        """Returns a message if a required key is not set, once the defaults are filled in."""
        return None

    def verify_overrides(self) -> dict[str, object]:
        """Returns the values that suit a tiny random model, for `harness verify`."""
        return {}


REFERENCE = "reference"


class ReferenceSettings(StageSettings):
    """The keys of every stage that compares the policy with a frozen reference."""

    path_keys = frozenset({"ref_model", "ref_revision", "ref_adapters"})
    reference_switch: ClassVar[str] = "beta"
    """The key whose value can turn the reference off."""

    ref_model: Location | None = None
    """The frozen reference model, as anything that `model.name` takes. Null means the policy at step 0."""
    ref_revision: str | None = None
    """The reference model's branch, tag or commit on the Hub."""
    ref_adapters: Locations = []
    """The adapters or runs to apply to the reference model, `stage.ref_model`."""
    ref_bits: Literal[4, 8] | None = None
    """The number of bits to which `stage.ref_model` is quantized. Null loads it unquantized."""

    @model_validator(mode="after")
    def _check_reference_is_named(self) -> Self:
        for key in ("ref_revision", "ref_adapters", "ref_bits"):
            if getattr(self, key) and not self.ref_model:
                raise ValueError(f"stage.{key} applies to stage.ref_model, which is not set. Set it too")
        if self.ref_model and not self.uses_reference:
            switch = f"stage.{self.reference_switch}={getattr(self, self.reference_switch)}"
            raise ValueError(f"{switch} uses no reference. Remove stage.ref_model")
        return self

    @property
    def uses_reference(self) -> bool:
        """Whether the loss needs the reference with these settings."""
        return True

    def requirements(self) -> StageRequirements:
        aux_models = {REFERENCE: self.aux_model("ref_model", "precomputed")} if self.uses_reference else {}
        return StageRequirements(self.view(), aux_models=aux_models)
