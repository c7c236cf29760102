"""The settings of `method=peft`, which presets such as `vera` and `ia3` share."""

from collections.abc import Iterator, Mapping
from typing import Self

from pydantic import JsonValue, field_validator, model_validator

from harness.core.settings.base import SettingsContext
from harness.core.settings.capabilities import KEPT_BUFFERS, WHOLE_GRADIENTS
from harness.core.settings.registry import register
from harness.methods.settings import AdapterSettings
from harness.models.adapters.peft_types import REFUSED_TYPES, SUPPORTED_TYPES, AdapterType

KEYS_BY_OPTION = {
    "target_modules": "method.target",
    "modules_to_save": "method.extra_modules",
    "layers_to_transform": "method.layers",
    "layers_pattern": "method.layers",
    "peft_type": "method.type",
}
REFUSED_OPTIONS = {
    "total_step": "it is the run's number of steps",
    "use_asa": "it needs a callback of the Trainer in transformers",
    "runtime_offload_base_weight": "the engine places the weights",
}


@register("peft")
class PeftSettings(AdapterSettings):
    """The settings of any weight adapter that PEFT has."""

    implementation = "harness.methods.peft_adapter.method:build_method"

    type: str | None = None
    """The adapter's type as PEFT names it, such as `vera` or `loha`."""
    options: dict[str, JsonValue] = {}
    """The fields of PEFT's config class for that type, such as `r`."""

    @field_validator("type")
    @classmethod
    def _check_is_not_refused(cls, kind: str | None) -> str | None:
        kind = kind and kind.strip().lower()
        if kind == "lora":
            raise ValueError("LoRA is method=lora, which takes PEFT's fields under method.peft")
        if kind in REFUSED_TYPES:
            raise ValueError(f"this type is not supported: {REFUSED_TYPES[kind]}")
        return kind

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if not self.type:
            raise ValueError(f"method=peft needs method.type. Choose one of {', '.join(SUPPORTED_TYPES)}")
        for option, value in self.options.items():
            if option in KEYS_BY_OPTION:
                raise ValueError(f"method.options.{option} has a key of its own. Use {KEYS_BY_OPTION[option]}")
            if option in REFUSED_OPTIONS and value:
                raise ValueError(f"method.options.{option} is not supported: {REFUSED_OPTIONS[option]}. Remove it")
        size_option = self.facts.size_option
        if self.trainable and not size_option:
            raise ValueError(f"method.trainable: {self.type} has no rank that sets its size. Remove it")
        if self.trainable and size_option in self.options:
            raise ValueError(f"method.trainable chooses method.options.{size_option}, which is set too. Keep one")
        return self

    @property
    def facts(self) -> AdapterType:
        """What is known about the type. One from a newer PEFT or a plug-in is taken to be like LoRA."""
        return SUPPORTED_TYPES.get(self.type or "", AdapterType())

    @property
    def display_name(self) -> str:
        return str(self.type)

    @property
    def default_lr_scale(self) -> float:  # type: ignore[override]
        return self.facts.lr_scale

    def with_size(self, size: int) -> Self:
        """Returns the settings with this value of the option that sets the size, in place of `trainable`."""
        return self.model_copy(update={"options": {**self.options, self.facts.size_option: size}, "trainable": None})

    def needs(self) -> Mapping[str, str]:
        needs = {KEPT_BUFFERS: "DeepSpeed would round the buffers that PEFT's adapters keep"}
        if self.type == "adalora":
            needs[WHOLE_GRADIENTS] = "AdaLoRA ranks its singular values by whole gradients"
        if self.type == "osf":
            needs[WHOLE_GRADIENTS] = "OSF projects each whole gradient"
        return needs

    def unused_key_warnings(self, context: SettingsContext) -> Iterator[str]:
        for option, value in self.options.items():
            if option.endswith("dropout") and value and not context.allows_dropout:
                yield f"stage={context.stage_name} turns all dropout off, method.options.{option} too."
