"""Running other models on the policy's base, by switching from the adapter that trains to a frozen one or to none."""

from collections.abc import Iterator
from contextlib import contextmanager

from harness.models.adapters.constants import CLASSIFIER_HEADS, is_lora
from harness.models.adapters.weight_deltas import load_adapter_weights, make_peft_config, read_adapter_weights
from harness.models.io.sources import WeightDelta
from harness.models.policy import Policy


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
    policy.adapter.add_adapter(name, make_peft_config(policy, delta.adapter_config or {}))
    for parameter in policy.parameters():
        if parameter not in flags:
            parameter.data = parameter.data.float()
        parameter.requires_grad_(flags.get(parameter, False))
    load_adapter_weights(policy, read_adapter_weights(policy, delta), name)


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
