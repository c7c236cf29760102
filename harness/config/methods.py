"""The `method` group."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from harness.config.base import Choice, Names, as_list
from harness.config.registry import register


class MethodSettings(Choice):
    group_name = "method"

    default_lr_scale: ClassVar[float] = 1.0
    """Multiplies the stage's default learning rate."""
    trained_share: ClassVar[float] = 1.0
    """Roughly how much of a model trains, to estimate the disk that checkpoints take."""

    @property
    def continues_adapter(self) -> bool:
        """Whether the last of the model's adapters goes on training. The others are always merged."""
        return False

    def continuing(self, adapter_config: Mapping[str, Any]) -> Self:
        """These settings, with the adapter's own values for the keys that were not given."""
        return self


@register("full")
class FullSettings(MethodSettings):
    implementation = "harness.methods.full:Full"


@register("lora")
class LoraSettings(MethodSettings):
    implementation = "harness.methods.lora:Lora"
    default_lr_scale = 10.0
    trained_share = 0.01

    rank: PositiveInt = 8
    """The inner dimension."""
    alpha: NonNegativeFloat | None = None
    """The update is scaled by alpha / rank. Null or 0 is twice the rank."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout on the adapter's input."""
    target: Annotated[Names, Field(min_length=1)] = ["all"]
    """Suffixes of module names. `all` is every linear layer of the decoder."""
    extra_modules: Names = []
    """Modules that train whole and are saved with the adapter."""
    bias: Literal["none", "all", "lora_only"] = "none"
    """Which of the model's biases train too."""
    new_adapter: bool = False
    """Merge the model's last adapter too and start a new one, instead of continuing it."""

    @model_validator(mode="after")
    def _resolve_alpha(self) -> Self:
        object.__setattr__(self, "alpha", self.alpha or 2.0 * self.rank)
        return self

    @property
    def continues_adapter(self) -> bool:
        return not self.new_adapter

    def continuing(self, adapter_config: Mapping[str, Any]) -> Self:
        return self.model_copy(
            update={
                key: value for key, value in saved_shape(adapter_config).items() if key not in self.model_fields_set
            }
        )


def saved_shape(adapter_config: Mapping[str, Any]) -> dict[str, Any]:
    """A PEFT config under our keys."""
    return {
        "rank": adapter_config["r"],
        "alpha": float(adapter_config["lora_alpha"]),
        "bias": adapter_config.get("bias", "none"),
        "target": sorted(as_list(adapter_config.get("target_modules")) or ["all"]),
        "extra_modules": sorted(adapter_config.get("modules_to_save") or []),
    }
