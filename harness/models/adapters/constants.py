"""Names and values from PEFT that several modules share. This needs no torch."""

import re
from typing import Any

PeftConfigDict = dict[str, Any]
"""A PEFT config as `adapter_config.json` holds it. Its fields depend on the version of PEFT that wrote it."""

EXACT_SVD = -1
"""The value of `method.pissa_iterations` that asks for the exact SVD."""
CLASSIFIER_HEADS = {"score", "classifier"}
"""The names under which PEFT saves a classifier's head. Such a head is loaded separately."""
BASE_CHANGING_INITS = ("pissa", "olora", "corda", "loftq", "astra", "lora_ga")
"""The values of `init_lora_weights` that change the base model's weights."""
PEFT_WRAPPING = re.compile(r"\.(token_adapter\.|base_layer\.|original_module\.|modules_to_save\.default\.)+")
"""Matches what PEFT's wrappers add to the name of one of the base model's tensors."""
ADAPTER_PARAMETER = re.compile(r"\.(lora_|modules_to_save\.|trainable_tokens_|default(\.|$))")
"""Matches the name of a parameter or a buffer that belongs to a PEFT adapter."""


def is_lora(config: PeftConfigDict | None) -> bool:
    """Returns whether a saved config is that of a LoRA adapter, as opposed to another of PEFT's types."""
    return config is not None and config.get("peft_type") == "LORA"
