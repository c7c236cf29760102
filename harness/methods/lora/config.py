"""Turning the settings of LoRA into PEFT's config for a given model."""

import logging
import re
from collections.abc import Collection

import peft
from peft import LoraConfig
from torch import nn
from transformers.pytorch_utils import Conv1D

from harness.core.errors import UserError
from harness.methods.adapter_targets import filter_by_layer, select_modules_to_save, select_targets
from harness.methods.lora.settings import COMPUTED_INITS, LoraSettings
from harness.methods.peft_options import make_peft_dataclass
from harness.methods.settings import ALL
from harness.models.adapters.untrained_tokens import find_untrained_template_rows
from harness.models.introspection import (
    LINEAR_TYPES,
    filter_names,
    get_vocabulary_module_names,
    is_tied,
    is_within,
    match_modules,
)
from harness.models.io.expansion import OUTPUT_PROJECTIONS
from harness.models.moe.experts import STACK_NAMES, get_expert_stacks
from harness.models.policy import Policy

log = logging.getLogger(__name__)


def make_lora_config(settings: LoraSettings, policy: Policy) -> LoraConfig:
    """Returns a config that lists its modules by their full names."""
    modules_to_save = select_modules_to_save(settings, policy)
    selected = select_targets(settings, policy, settings.peft.exclude_modules, "method.peft.exclude_modules")
    targets = [name for name in selected if not is_within(name, modules_to_save)]
    if not targets and settings.parts.language_model != "method":
        raise UserError("method.parts leaves LoRA no part to adapt. Use method=full, or mark one as lora.")
    if not targets and not settings.peft.target_parameters:
        raise UserError("method.target leaves no layer to adapt. Name one that the other method keys allow.")
    parameters = dict(policy.lm.named_parameters())
    target_parameters = match_modules("method.peft.target_parameters", settings.peft.target_parameters, parameters)
    if not target_parameters:
        target_parameters = [name for name in _select_experts(settings, policy) if not is_within(name, modules_to_save)]
    target_parameters = filter_by_layer(target_parameters, settings, policy)
    saves_vocabulary = bool(set(modules_to_save) & set(get_vocabulary_module_names(policy.lm)))
    return LoraConfig(
        task_type=policy.peft_task,
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=0.0 if are_expert_stacks(target_parameters) else settings.dropout,
        bias=settings.bias,
        use_rslora=settings.rslora,
        use_dora=settings.dora,
        target_modules=targets,
        target_parameters=target_parameters or None,
        modules_to_save=modules_to_save or None,
        ensure_weight_tying=is_tied(policy.lm) and saves_vocabulary,
        fan_in_fan_out=any(isinstance(policy.lm.get_submodule(name), Conv1D) for name in targets),
        **_get_other_fields(settings),
    )


def _select_experts(settings: LoraSettings, policy: Policy) -> list[str]:
    """Returns the stacks of experts' weights that `method.target=all` includes."""
    is_wanted = ALL in settings.target and settings.experts and settings.parts.language_model == "method"
    if not is_wanted or settings.key_that_skips_experts:
        return []
    stacks = get_expert_stacks(policy.lm)
    excluded = filter_names(settings.peft.exclude_modules, stacks)
    return [name for name in stacks if name not in excluded]


def are_expert_stacks(target_parameters: Collection[str]) -> bool:
    """Returns whether these are stacks of experts. PEFT would reject a config that has dropout on those."""
    return bool(target_parameters) and all(name.rpartition(".")[2] in STACK_NAMES for name in target_parameters)


def _get_other_fields(settings: LoraSettings) -> dict[str, object]:
    """Returns the fields that PEFT gets as they are. An initialisation that we run ourselves is not among them."""
    options = settings.peft
    fields = options.model_dump(include={"rank_pattern", "alpha_pattern", "lora_bias"})
    if options.init_lora_weights not in (*COMPUTED_INITS, "loftq"):
        fields["init_lora_weights"] = options.init_lora_weights
    if options.use_bdlora:
        fields["use_bdlora"] = make_peft_dataclass(peft.BdLoraConfig, options.use_bdlora, "method.peft.use_bdlora")
    return fields


def select_untrained_tokens(settings: LoraSettings, policy: Policy, config: LoraConfig) -> dict[str, list[int]]:
    """Returns the rows to train in the embedding and the head. Without them, an adapter cannot learn to stop."""
    if not settings.untrained_tokens or settings.parts.language_model != "method":
        return {}
    adapted = {*config.target_modules, *(config.modules_to_save or ())}
    rows = find_untrained_template_rows(policy.lm, policy.template_tokens, adapted)
    if ids := sorted({index for indices in rows.values() for index in indices}):
        tokens = ", ".join(policy.tokenizer.convert_ids_to_tokens(ids))
        log.info("The base model never trained %s, so their rows train with the adapter.", tokens)
    return rows


def check_lora_config(config: LoraConfig, settings: LoraSettings, meta_model: Policy) -> None:
    """Rejects options that PEFT would ignore, or would fail on only when the adapter is merged."""
    layers = {name: meta_model.lm.get_submodule(name) for name in sorted(config.target_modules)}
    adapted = [*layers, *(config.target_parameters or ())]
    adapts_outputs = any(OUTPUT_PROJECTIONS & set(name.split(".")) for name in adapted)
    if settings.llama_pro and meta_model.source.expansion.layers and not adapts_outputs:
        raise UserError("A new layer's outputs are zero, and method.target leaves them so. Add o_proj and down_proj.")
    for key in ("rank_pattern", "alpha_pattern"):
        for pattern in getattr(config, key):
            if not any(_matches(pattern, name) for name in adapted):
                raise UserError(f"method.peft.{key}: '{pattern}' matches no adapted layer. Name one, as in q_proj.")
    for name, layer in layers.items():
        if config.lora_bias and getattr(layer, "bias", None) is None:
            raise UserError(f"method.peft.lora_bias: {name} has no bias to merge it into. Remove it.")
        if settings.init_key:
            _check_suits_init(name, layer, config, settings)


def _check_suits_init(name: str, layer: nn.Module, config: LoraConfig, settings: LoraSettings) -> None:
    key = settings.init_key
    if not isinstance(layer, LINEAR_TYPES):
        raise UserError(f"{key} works on linear layers, and {name} is not one. Remove it from method.target.")
    rank = next((rank for pattern, rank in config.rank_pattern.items() if _matches(pattern, name)), config.r)
    vectors_per_rank = 2 if settings.peft.init_lora_weights == "lora_ga" else 1
    if rank * vectors_per_rank > min(layer.weight.shape):
        raise UserError(f"{key}: {name} has only {min(layer.weight.shape)} singular vectors. Lower method.rank.")


def _matches(pattern: str, name: str) -> bool:
    """Matches a key of `rank_pattern` or `alpha_pattern` in the way that PEFT does."""
    try:
        return bool(re.match(rf"(.*\.)?({pattern})$", name))
    except re.error:
        return False
