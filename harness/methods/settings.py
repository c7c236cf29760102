"""The settings of `method=full` and `method=freeze`, and the keys that several methods share."""

from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from harness.core.settings.base import Names
from harness.core.settings.capabilities import EVERY_WEIGHT, FROZEN_BASE
from harness.core.settings.method import MethodSettings
from harness.core.settings.registry import register

ALL = "all"
NonEmptyNames = Annotated[Names, Field(min_length=1)]


@register("full")
class FullSettings(MethodSettings):
    """The settings of full fine-tuning."""

    implementation = "harness.methods.full:Full"
    allows_frozen_lm = True

    def offers(self) -> frozenset[str]:
        return frozenset() if self.parts.language_model == "frozen" else frozenset({EVERY_WEIGHT})


class LayerSelectionSettings(MethodSettings):
    """The keys that restrict a method to some of the model's layers."""

    layers: int | None = None
    """The number of layers that the method applies to, counted from the last, or from the first if it is negative. Null
    uses all layers.
    """
    llama_pro: bool = False
    """Whether to space the `method.layers` evenly, as `model.expand_layers` spaces the added layers. The number of
    added layers is then the default.
    """

    @model_validator(mode="after")
    def _check_count_is_positive(self) -> Self:
        if self.llama_pro and self.layers is not None and self.layers <= 0:
            raise ValueError("method.llama_pro spreads the layers evenly, so method.layers must be positive")
        return self

    def defaults_for(self, expand_layers: int) -> dict[str, object]:
        return {"layers": expand_layers} if self.llama_pro and expand_layers else {}

    def verify_overrides(self) -> dict[str, object]:
        return super().verify_overrides() | ({"layers": 1} if self.llama_pro else {})


class AdapterSettings(LayerSelectionSettings):
    """The keys of the methods that attach one of PEFT's adapters."""

    trainable_fraction = 0.01

    trainable: Annotated[float, Field(ge=1, le=1e12)] | None = None
    """A number of trainable parameters, such as 2e6. The adapter gets the rank that comes nearest to it."""
    target: Names = [ALL]
    """The modules that get an adapter, as suffixes of their names or as regular expressions for whole names. `all`
    means every linear layer of the decoder.
    """

    @field_validator("target")
    @classmethod
    def _check_spelling_of_all(cls, target: list[str]) -> list[str]:
        if any(name.lower() in ("all-linear", "all_linear") for name in target):
            raise ValueError(f"here that is method.target={ALL}, which is the default")
        return target

    extra_modules: Names = []
    """The modules that are trained in full, and saved with the adapter."""
    untrained_tokens: bool = True
    """Whether the embedding rows of chat template tokens that the base model never trained must train too."""

    def offers(self) -> frozenset[str]:
        return frozenset({FROZEN_BASE})

    def verify_overrides(self) -> dict[str, object]:
        return super().verify_overrides() | ({"trainable": 1000.0} if self.trainable else {})


class ModuleSelectionSettings(LayerSelectionSettings):
    """The keys of the methods that train a selection of the model's own weights."""

    modules: NonEmptyNames = [ALL]
    """The modules to train in each selected layer, named as its direct children, such as `mlp` or `self_attn`."""
    extra_modules: Names = []
    """The modules outside the layers that are trained too, such as `embed_tokens`, `norm` or `lm_head`."""

    @property
    def selects(self) -> bool:
        """Whether any key narrows down what trains."""
        return self.layers is not None or self.modules != [ALL] or bool(self.extra_modules)


@register("freeze")
class FreezeSettings(ModuleSelectionSettings):
    """The settings of partial fine-tuning."""

    implementation = "harness.methods.freeze:Freeze"
    default_lr_scale = 2.5
    trainable_fraction = 0.2

    layers: int | None = 2
    """The number of layers to train, counted from the last, or from the first if it is negative. Null trains all
    layers.
    """
