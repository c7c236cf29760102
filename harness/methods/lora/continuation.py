"""Checking the settings against a saved LoRA adapter that continues to train, and whose shape cannot change."""

import copy
import logging

from torch import nn

from harness.core.errors import UserError
from harness.methods.lora.config import make_lora_config
from harness.methods.lora.settings import LoraSettings, settings_from_peft_config
from harness.methods.vlm_components import get_adapted_components
from harness.models.adapters.constants import PeftConfigDict
from harness.models.adapters.weight_deltas import attach_saved_adapter
from harness.models.introspection import filter_names, match_modules
from harness.models.policy import Policy

log = logging.getLogger(__name__)

NEW_ADAPTER_HINT = "Remove it, or set method.new_adapter=true to merge that adapter and start another."


def check_continuation(settings: LoraSettings, saved: PeftConfigDict, meta_model: Policy) -> None:
    """Raises `UserError` if a setting asks for another adapter than the saved one."""
    expansion = meta_model.source.expansion
    additions = {
        "new_tokens": meta_model.new_token_ids,
        "expand_layers": expansion.layers,
        "vision_tower": expansion.vlm,
    }
    for key, is_set in additions.items():
        if is_set:
            raise UserError(f"model.{key} would not fit the adapter being continued. {NEW_ADAPTER_HINT}")
    if keys := _find_conflicting_keys(settings, saved, meta_model):
        raise UserError(f"method.{keys[0]} differs from that of the adapter being continued. {NEW_ADAPTER_HINT}")
    log.info(
        "The adapter goes on training with its own rank (%s), alpha (%s) and targets.", saved["r"], saved["lora_alpha"]
    )


def _find_conflicting_keys(settings: LoraSettings, saved: PeftConfigDict, meta_model: Policy) -> list[str]:
    values = settings_from_peft_config(saved)
    keys = settings.changed_keys("pissa", "trainable")
    keys += [key for key in ("rank", "alpha", "bias", "rslora", "dora") if getattr(settings, key) != values[key]]
    keys += _compare_targets(settings, values["target"], meta_model)
    keys += _compare_extra_modules(settings, values["extra_modules"], meta_model)
    options = settings.peft.changed_keys("rank_pattern", "alpha_pattern", "lora_bias", "init_lora_weights")
    keys += [f"peft.{key}" for key in options if getattr(settings.peft, key) != saved.get(key)]
    if settings.peft.target_parameters and not saved.get("target_parameters"):
        keys.append("peft.target_parameters")
    return keys + _compare_components(settings, saved, meta_model)


def _compare_targets(settings: LoraSettings, saved_target: list[str], meta_model: Policy) -> list[str]:
    """Returns the key to blame if the settings select other modules than the saved adapter has."""
    narrowing_keys = settings.changed_keys("layers", "llama_pro")
    if settings.peft.exclude_modules:
        narrowing_keys.append("peft")
    if settings.target == saved_target and not narrowing_keys:
        return []
    saved_modules = filter_names(saved_target, dict(meta_model.lm.named_modules()))
    if set(make_lora_config(settings, meta_model).target_modules) == set(saved_modules):
        return []
    return narrowing_keys[:1] or ["target"]


def _compare_extra_modules(settings: LoraSettings, saved_modules: list[str], meta_model: Policy) -> list[str]:
    modules = dict(meta_model.lm.named_modules())

    def get_parameters(suffixes: list[str]) -> set[nn.Parameter]:
        return {parameter for name in filter_names(suffixes, modules) for parameter in modules[name].parameters()}

    match_modules("method.extra_modules", sorted(set(settings.extra_modules) - set(saved_modules)), modules)
    return [] if get_parameters(settings.extra_modules) == get_parameters(saved_modules) else ["extra_modules"]


def _compare_components(settings: LoraSettings, saved: PeftConfigDict, meta_model: Policy) -> list[str]:
    if not settings.parts.given:
        return []
    adapted = meta_model.with_lm(copy.deepcopy(meta_model.lm))
    attach_saved_adapter(adapted, saved)
    modes = dict.fromkeys(("language_model", "tower", "connector"), "frozen") | get_adapted_components(adapted)
    return [
        f"parts.{key}" for key in settings.parts.given if key in modes and getattr(settings.parts, key) != modes[key]
    ]
