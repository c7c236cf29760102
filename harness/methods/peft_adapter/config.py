"""Turning the settings of `method=peft` into PEFT's config for a given model."""

import re

import peft
from peft.utils import (
    TRANSFORMERS_MODELS_TO_IA3_FEEDFORWARD_MODULES_MAPPING,
    TRANSFORMERS_MODELS_TO_IA3_TARGET_MODULES_MAPPING,
)
from transformers.pytorch_utils import Conv1D

from harness.core.errors import UserError, not_one_of
from harness.methods.adapter_targets import filter_by_layer, select_modules_to_save, select_targets
from harness.methods.peft_adapter.settings import KEYS_BY_OPTION, PeftSettings
from harness.methods.peft_options import get_field_names, make_peft_dataclass
from harness.methods.settings import ALL
from harness.models.adapters.peft_types import REFUSED_TYPES
from harness.models.introspection import filter_names, is_within, match_modules
from harness.models.param_kinds import NAME_PATTERNS
from harness.models.policy import Policy


def get_config_class(kind: str) -> type[peft.PeftConfig]:
    """Returns PEFT's config class for a type."""
    classes = {str(getattr(key, "value", key)).lower(): each for key, each in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
    if kind not in classes:
        raise UserError(not_one_of("method.type", kind, classes.keys() - REFUSED_TYPES.keys() - {"lora"}))
    if "target_modules" not in get_field_names(classes[kind]):
        raise UserError(f"method.type={kind} adapts no weight. Choose another type.")
    return classes[kind]


def make_adapter_config(
    settings: PeftSettings, policy: Policy, defaults: dict[str, object], required: dict[str, object]
) -> peft.PeftConfig:
    """Returns a config that lists its modules by their full names.

    The user's options take precedence over `defaults`, and cannot change `required`.
    """
    config_class = get_config_class(str(settings.type))
    fields = get_field_names(config_class)
    options = {name: value for name, value in defaults.items() if name in fields} | settings.options
    modules_to_save = select_modules_to_save(settings, policy)
    excluded = _to_names(options.pop("exclude_modules", None))
    targets = [name for name in _select_layers(settings, policy, excluded) if not is_within(name, modules_to_save)]
    if not targets:
        raise UserError("method.target leaves no layer to adapt. Name one that the other method keys allow.")
    if settings.type == "ia3":
        options["feedforward_modules"] = _select_feedforward(options.get("feedforward_modules"), targets, policy)
    untouched = peft.PeftConfig()
    own = {name: getattr(untouched, name) for name in get_field_names(peft.PeftConfig)} | dict.fromkeys(KEYS_BY_OPTION)
    own |= {
        "task_type": policy.peft_task,
        "target_modules": targets,
        "modules_to_save": modules_to_save or None,
        "fan_in_fan_out": any(isinstance(policy.lm.get_submodule(name), Conv1D) for name in targets),
    }
    own = {name: value for name, value in own.items() if name in fields}
    return make_peft_dataclass(config_class, options, "method.options", own | required)


def _to_names(value: object) -> list[str]:
    return [str(name) for name in value] if isinstance(value, list) else [str(value)] if value else []


def _select_layers(settings: PeftSettings, policy: Policy, excluded: list[str]) -> list[str]:
    """Returns the layers to adapt. For two types, `all` means those that the method's paper adapts."""
    if settings.type == "ln_tuning":
        return _select_norms(settings, policy, excluded)
    targets = select_targets(settings, policy, excluded, "method.options.exclude_modules")
    if settings.type == "ia3" and settings.target == [ALL]:
        usual = TRANSFORMERS_MODELS_TO_IA3_TARGET_MODULES_MAPPING.get(policy.config.model_type, ())
        return filter_names(usual, targets) or targets
    return targets


def _select_norms(settings: PeftSettings, policy: Policy, excluded: list[str]) -> list[str]:
    norms = {
        name: module
        for name, module in policy.lm.named_modules()
        if "Norm" in type(module).__name__ and any(True for _ in module.parameters())
        if policy.get_component(f"lm.{name}") == "language_model"
    }
    chosen = list(norms) if ALL in settings.target else match_modules("method.target", settings.target, norms)
    left_out = match_modules("method.options.exclude_modules", excluded, norms)
    return filter_by_layer([name for name in chosen if name not in left_out], settings, policy)


def _select_feedforward(given: object, targets: list[str], policy: Policy) -> list[str]:
    """Returns the layers whose input IA3 scales, in place of their output. By default, each MLP's last."""
    if isinstance(given, str | list):
        return match_modules("method.options.feedforward_modules", _to_names(given), dict.fromkeys(targets))
    usual = TRANSFORMERS_MODELS_TO_IA3_FEEDFORWARD_MODULES_MAPPING.get(policy.config.model_type, ())
    return filter_names(usual, targets) or [name for name in targets if re.search(NAME_PATTERNS["mlp_down"], name)]
