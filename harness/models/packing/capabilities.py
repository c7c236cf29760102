"""Chooses between the packed and the padded forward pass.

The table of families and the model's config say what is permitted. A comparison with the padded pass confirms it.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from pydantic import JsonValue
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from harness.models.dropout import has_dropout
from harness.models.families import UNKNOWN_FAMILY, get_family
from harness.models.fused.layers import (
    fuse_decoder_layers,
    fuse_layers,
    get_fused_kinds,
    has_fusable_decoder_layers,
    join_frozen_weights,
)
from harness.models.introspection import get_decoder, get_transformers
from harness.models.packing.collate import Collator, PackedCollator, PaddedCollator
from harness.models.packing.probe import ForwardProbe, GatherReasons, RunMicroBatch
from harness.models.packing.sequence_layers import find_missing_kernels, get_mixers, prepare_sequence_layers
from harness.models.policy import Policy, Sharding

log = logging.getLogger(__name__)

ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
PACKABLE_LAYERS = ATTENTION_LAYERS | {"chunked_attention", "mlp", "moe"}
MIXER_LAYERS = {"linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding"}
KERNEL_DEVICES = ("cuda",)


@dataclass(frozen=True)
class ForwardPath:
    """How a policy's micro-batches are run, and why."""

    collator: Collator
    padding_reason: str | None
    """Why they are padded. It is None if they are packed."""
    model_type: str
    is_listed_family: bool
    fused_layers: Sequence[str]

    def describe(self) -> dict[str, JsonValue]:
        """Returns the entry for `run.json`."""
        return {
            "model_type": self.model_type,
            "listed_family": self.is_listed_family,
            "packing": isinstance(self.collator, PackedCollator),
            "padding_reason": self.padding_reason,
            "prefix_sharing": isinstance(self.collator, PackedCollator) and self.collator.shares_prefixes,
            "fused_layers": list(self.fused_layers),
        }


def choose_forward_path(
    policy: Policy,
    run: RunMicroBatch,
    gather: GatherReasons,
    *,
    fast_path: bool,
    max_length: int,
    in_fp32: bool,
    allows_dropout: bool,
    sharding: Sharding,
    device: torch.device,
) -> ForwardPath:
    """Fuses a placed policy's layers, and returns its fastest correct path for sequences of up to `max_length` tokens.

    All ranks must call it, and they get the same path.
    """
    reason: str | None = "model.fast_path is false"
    if fast_path:
        fuse_layers(policy.lm, has_unsharded_layers=sharding.has_unsharded_layers)
        reason = unsupported_reason(policy, max_length, has_unsharded_layers=sharding.has_unsharded_layers)
    probe = ForwardProbe(policy, run, gather, in_fp32=in_fp32)
    has_kernels = _has_mixer_kernels(policy, device)
    collator = None
    if not reason:
        layout = choose_packed_layout(policy, allows_dropout=allows_dropout)
        collator, reason = _find_packed_collator(policy, probe, layout, has_kernels, sharding)
    if not collator:
        log.info("%s takes the plain, padded path: %s.", policy.source.base.name, reason)
        collator = _find_padded_collator(policy, probe, max_length)
    is_listed = get_family(policy.config) is not UNKNOWN_FAMILY
    return ForwardPath(collator, reason, policy.config.model_type, is_listed, get_fused_kinds(policy.lm))


def unsupported_reason(policy: Policy, max_length: int, *, has_unsharded_layers: bool = True) -> str | None:
    """Returns why the family, the config or the engine rules out packing, or None. This needs no weights."""
    if not has_unsharded_layers and _get_all_mixers(policy):
        return "its recurrent or convolutional layers would run once for each row, which ZeRO-3 cannot follow"
    reasons = (_unsupported_reason(model, max_length) for model in get_transformers(policy.lm))
    return next(filter(None, reasons), None)


def _unsupported_reason(model: PreTrainedModel, max_length: int) -> str | None:
    """Checks the config of listed families too, since a short probe might not show these."""
    config = model.config.get_text_config()
    # Hybrid models do not declare this, although their attention layers take any implementation.
    is_declared = all(getattr(part, "_supports_attention_backend", True) for part in (model, get_decoder(model)))
    if not (is_declared or get_mixers(model)):
        return "its attention cannot be replaced"
    known_layers = PACKABLE_LAYERS | MIXER_LAYERS if get_mixers(model) else PACKABLE_LAYERS
    if unknown := sorted(_get_layer_types(model) - known_layers):
        return f"it has layers of the type {unknown[0]}"
    if _is_stateful(model) and not get_mixers(model):
        return "it has recurrent layers"
    if rope_depends_on_length(config, max_length):
        return "its rotary embedding changes with the length of the sequence"
    if not get_family(config).packing:
        return f"the packed attention does not support {config.model_type} models"
    return None


def _get_layer_types(model: PreTrainedModel) -> set[str]:
    return set(getattr(model.config.get_text_config(), "layer_types", None) or ())


def _is_stateful(model: PreTrainedModel) -> bool:
    return any(getattr(part, "_is_stateful", False) for part in (model, get_decoder(model)))


def _get_all_mixers(policy: Policy) -> list[nn.Module]:
    return [mixer for model in get_transformers(policy.lm) for mixer in get_mixers(model)]


def choose_packed_layout(policy: Policy, *, allows_dropout: bool) -> PackedCollator:
    """Returns the layout that shares the most. A mixer cannot give its state after a prefix to several sequences."""
    if not get_family(policy.config).prefix_sharing or _get_all_mixers(policy):
        return PackedCollator(shares_prefixes=False)
    return PackedCollator(separates_examples=allows_dropout and has_dropout(policy, policy.config))


def has_non_attention_state(model: PreTrainedModel) -> bool:
    """Returns whether one token affects another by any means but plain attention over the KV cache."""
    return bool(get_mixers(model) or _is_stateful(model) or _get_layer_types(model) - ATTENTION_LAYERS)


def rope_depends_on_length(config: PreTrainedConfig, max_length: int) -> bool:
    """Returns whether sequences of up to this length make the rotary embedding rescale its frequencies."""
    settings = getattr(config, "rope_parameters", None) or {}
    for rope in (settings, *(value for value in settings.values() if isinstance(value, dict))):
        if rope.get("rope_type") in ("dynamic", "longrope"):
            return bool(max_length > rope.get("original_max_position_embeddings", config.max_position_embeddings))
    return False


def _has_mixer_kernels(policy: Policy, device: torch.device) -> bool:
    """Returns whether a hybrid model's mixers have their GPU kernels, and says which are missing."""
    mixers = _get_all_mixers(policy)
    if not mixers or device.type not in KERNEL_DEVICES:
        return False
    if missing := find_missing_kernels(mixers):
        log.warning(
            "%s has recurrent or convolutional layers, which run in plain PyTorch, slowly and in more memory. "
            "Run `pip install %s`.",
            policy.source.base.name,
            " ".join(missing),
        )
    return not missing


def _find_packed_collator(
    policy: Policy, probe: ForwardProbe, layout: PackedCollator, has_kernels: bool, sharding: Sharding
) -> tuple[Collator | None, str | None]:
    """Tries the ways of packing, from the fastest. Returns the first collator that passes, or why none does."""
    models = get_transformers(policy.lm)
    fuses = sharding.has_unsharded_layers and any(map(has_fusable_decoder_layers, models))
    collators = dict.fromkeys(map(policy.get_collator, (layout, PackedCollator(shares_prefixes=False))))
    reason = None
    for collator, is_fastest in product(collators, dict.fromkeys((has_kernels or fuses, False))):
        for model in models:
            prepare_sequence_layers(model, uses_kernels=is_fastest and has_kernels)
            fuse_decoder_layers(model, is_enabled=is_fastest and fuses)
        join_frozen_weights(policy.lm, set(map(policy.get_parameter, policy.ever_trainable_names())))
        if fault := probe.find_fault(collator):
            reason = fault
            continue
        if has_kernels and not is_fastest:
            log.warning("The recurrent layers run row by row, because with their kernels %s.", reason)
        elif fuses and not is_fastest:
            log.warning("The decoder layers run their own forward pass, because when they are fused, %s.", reason)
        return collator, None
    return None, reason


def _find_padded_collator(policy: Policy, probe: ForwardProbe, max_length: int) -> Collator:
    alone = rope_depends_on_length(policy.config, max_length)
    collator = policy.get_collator(PaddedCollator(alone))
    if reason := probe.find_fault(collator):
        log.warning("It computes the logits of all positions at once, which takes much memory: %s.", reason)
        return policy.get_collator(PaddedCollator(alone, uses_own_logits=True))
    return collator
