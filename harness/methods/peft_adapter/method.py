"""Chooses the class that implements an adapter type."""

from harness.methods.peft_adapter.adalora import AdaLora
from harness.methods.peft_adapter.adapter import PeftAdapter
from harness.methods.peft_adapter.osf import Osf
from harness.methods.peft_adapter.settings import PeftSettings

TYPES_WITH_HOOKS = {"adalora": AdaLora, "osf": Osf}
"""The types that do more during training than run their layers."""


def build_method(settings: PeftSettings) -> PeftAdapter:
    return TYPES_WITH_HOOKS.get(str(settings.type), PeftAdapter)(settings)
