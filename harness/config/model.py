"""The `model` group."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, field_validator, model_validator

from harness.config.base import Location, Locations, Section, absolute, split_at_commas
from harness.config.features import EXACT_BASE, FROZEN_BASE, QUANTIZED_WEIGHTS

PLAIN_TEMPLATE = "plain"


class Quantization(Section):
    bits: Literal[4, 8] | None = None
    """Hold the frozen linear layers in 4 bits, or as LLM.int8."""
    type: Literal["nf4", "fp4"] = "nf4"
    """The 4-bit code."""
    double: bool = True
    """Quantize the scales of 4-bit blocks too."""

    @model_validator(mode="after")
    def _check_keys_suit_bits(self) -> Self:
        for key in self.changed_keys("type", "double") if self.bits != 4 else ():
            raise ValueError(f"model.quantization.{key} works only with model.quantization.bits=4. Remove it")
        return self


class ModelSettings(Section):
    incidental = frozenset({"trust_remote_code", "fast_path"})
    locating = frozenset({"name", "revision", "adapters", "chat_template"})

    name: Location
    """A hub id, a model or adapter folder, a run folder or a checkpoint."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    adapters: Locations = []
    """LoRA adapters or runs to apply, in order."""
    chat_template: str | None = None
    """A Jinja file, or `plain`. Null takes the tokenizer's own."""
    new_tokens: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(split_at_commas)] = []
    """Tokens to add to the vocabulary. The embedding and the head then train."""
    expand_layers: NonNegativeInt = 0
    """LLaMA-Pro: add so many layers, evenly spread, that at first change nothing."""
    quantization: Quantization = Quantization()
    router_loss: NonNegativeFloat = 0.0
    """The weight of each row's load-balancing loss, for a mixture of experts."""
    trust_remote_code: bool = False
    """Run the Python files that come with the model."""
    fast_path: bool = True
    """False forces the plain, padded forward."""

    @field_validator("chat_template")
    @classmethod
    def _anchor_template_file(cls, template: str | None) -> str | None:
        return template if template in (None, PLAIN_TEMPLATE) else absolute(str(template))

    @property
    def template_file(self) -> Path | None:
        return Path(self.chat_template) if self.chat_template and self.chat_template != PLAIN_TEMPLATE else None

    def needs(self) -> Mapping[str, str]:
        if not self.quantization.bits:
            return {}
        return {
            FROZEN_BASE: "model.quantization.bits makes weights that cannot train",
            QUANTIZED_WEIGHTS: "model.quantization.bits makes weights that it would hold whole until the backward pass",
        }

    def offers(self) -> frozenset[str]:
        return frozenset() if self.quantization.bits else frozenset({EXACT_BASE})

    def packages(self) -> Mapping[str, str]:
        return {"bitsandbytes": "model.quantization.bits"} if self.quantization.bits else {}
