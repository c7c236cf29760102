"""Running other models on the policy's base, by switching from the adapter that trains to a frozen one or to none."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from harness.models.adapters.constants import CLASSIFIER_HEADS, is_lora
from harness.models.adapters.weight_deltas import load_adapter_weights, make_peft_config, read_adapter_weights
from harness.models.io.sources import WeightDelta
from harness.models.policy import Policy

CONVERTED_FIELDS = ("target_modules", "target_parameters", "rank_pattern", "alpha_pattern")
"""The fields that PEFT rewrites when it loads an adapter that was made for separate experts."""


def is_switchable(delta: WeightDelta, *, is_continued: bool = False) -> bool:
    """Returns whether the delta is a LoRA adapter that leaves the base's own parameters unchanged.

    PEFT needs all of a model's adapters to have the same `target_parameters`, as the one that is continued has.
    """
    config = delta.adapter_config or {}
    own_modules = set(config.get("modules_to_save") or ()) - CLASSIFIER_HEADS
    own_tensors = (config.get("target_parameters") and not is_continued) or config.get("trainable_token_indices")
    changes_base = own_modules or own_tensors or config.get("bias", "none") != "none"
    return is_lora(config) and not changes_base


def attach_frozen_adapter(policy: Policy, name: str, delta: WeightDelta) -> None:
    """Adds a saved adapter under `name`, inactive and frozen."""
    flags = {parameter: parameter.requires_grad for parameter in policy.parameters()}
    config = make_peft_config(policy, delta.adapter_config or {})
    if delta in policy.source.deltas[-1:] and delta not in policy.save_info.merged:  # it is the one being continued
        continued = policy.adapter.active_peft_config
        config = replace(config, **{key: getattr(continued, key) for key in CONVERTED_FIELDS})
    with _without_conversion(policy):
        policy.adapter.add_adapter(name, config)
    for parameter in policy.parameters():
        if parameter not in flags:
            parameter.data = parameter.data.float()
        parameter.requires_grad_(flags.get(parameter, False))
    load_adapter_weights(policy, read_adapter_weights(policy, delta), name)


@contextmanager
def _without_conversion(policy: Policy) -> Iterator[None]:
    """By a mixture's `model_type`, PEFT would take each MLP layer that has an adapter already for an expert's."""
    model_type = policy.lm.config.model_type
    policy.lm.config.model_type = ""
    try:
        yield
    finally:
        policy.lm.config.model_type = model_type


@contextmanager
def use_adapter(policy: Policy, name: str) -> Iterator[None]:
    """Activates the named adapter, or the bare base model if no adapter has that name.

    PEFT's own `set_adapter` would also change which parameters require gradients.
    """
    layers = {layer: layer._active_adapter for layer in policy.lm.modules() if hasattr(layer, "_active_adapter")}
    for layer in layers:
        vars(layer)["_active_adapter"] = [name]
    try:
        with policy.use_head(name):
            yield
    finally:
        for layer, active in layers.items():
            vars(layer)["_active_adapter"] = active
