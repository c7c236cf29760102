"""Changing the beginning of module names in a PEFT adapter's tensors and config. This needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from harness.models.adapters.constants import PeftConfigDict

T = TypeVar("T")

PEFT_PREFIX = "base_model.model."
LISTS_OF_NAMES = ("target_modules", "target_parameters", "modules_to_save", "exclude_modules")
MAPPINGS_BY_NAME = ("rank_pattern", "alpha_pattern", "trainable_token_indices")


@dataclass(frozen=True)
class ModuleRenaming:
    """Replaces the beginning of module names. With no prefixes, it changes nothing."""

    prefixes: Mapping[str, str]

    def inverse(self) -> "ModuleRenaming":
        return ModuleRenaming({new: old for old, new in self.prefixes.items()})

    def name(self, name: str) -> str:
        for old, new in self.prefixes.items():
            if f"{name}.".startswith(f"{old}."):
                return new + name.removeprefix(old)
        return name

    def tensors(self, tensors: Mapping[str, T]) -> dict[str, T]:
        """Renames the tensors of a PEFT adapter. Those of PEFT's own wrapper lie outside the model, and keep theirs."""
        return {self._tensor_name(name): tensor for name, tensor in tensors.items()}

    def _tensor_name(self, name: str) -> str:
        return PEFT_PREFIX + self.name(name.removeprefix(PEFT_PREFIX)) if name.startswith(PEFT_PREFIX) else name

    def config(self, config: PeftConfigDict) -> PeftConfigDict:
        """Renames the full names in a PEFT config. Suffixes and patterns fit both models as they are."""
        renamed = dict(config)
        for key in LISTS_OF_NAMES:
            if isinstance(config.get(key), list):
                renamed[key] = [self.name(name) for name in config[key]]
        for key in MAPPINGS_BY_NAME:
            if isinstance(config.get(key), dict):
                renamed[key] = {self.name(name): value for name, value in config[key].items()}
        return renamed
