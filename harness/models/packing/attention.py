"""Attention over packed sequences, registered with transformers.

Each segment attends to itself and to the segments that it continues, such as a shared prompt. The segments are passed
as an argument of `forward`, because gradient checkpointing replays nothing else.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from harness.models.packing.context_parallel import exchange_heads_for_tokens, exchange_tokens_for_heads
from harness.models.packing.flash_attention import attend_in_one_call, is_flash_available
from harness.models.packing.kv_cache import DecodingStep, PromptWriter
from harness.models.packing.segment_attention import AttentionOptions, attend_by_segment, attend_padded
from harness.models.packing.segments import MaskSpec, Segments
from harness.models.packing.unsupported import report_unsupported

PACKED_ATTENTION = "harness_packed"
UNSUPPORTED_ARGUMENTS = {
    "position_bias": "has a position bias",
    "alibi": "has ALiBi",
    "head_mask": "masks heads",
    "indices": "is sparse",
}


def make_packed_inputs(lm: PreTrainedModel, positions: Tensor, segments: Segments) -> dict[str, object]:
    """Returns the model's keyword arguments for packed tokens, and switches it to this attention."""
    lm.config.get_text_config()._attn_implementation = PACKED_ATTENTION
    return {
        "position_ids": positions,
        # With no mask, transformers would search the positions for sequence starts, and wait for the device.
        "attention_mask": torch.ones_like(positions),
        "segments": segments,
        "use_cache": False,
    }


def _describe_mask(
    *, local_size: int | None = None, use_vmap: bool = False, config: PreTrainedConfig | None = None, **others: object
) -> MaskSpec | None:
    """Replaces transformers' mask function. It sets `use_vmap` where a model adds rules of its own to the mask."""
    if use_vmap:
        return None
    if "allow_is_bidirectional_skip" in others:
        return MaskSpec(local_size and local_size + 1, is_causal=False)
    if local_size and "chunked_attention" in (getattr(config, "layer_types", None) or ()):
        return MaskSpec(None, chunk=local_size)
    return MaskSpec(local_size)


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MaskSpec | Tensor | None,
    *,
    segments: Segments | None = None,
    kv_cache: PromptWriter | DecodingStep | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """Takes tensors of the shape (1, heads, tokens, head width), and returns (1, tokens, heads, head width).

    `s_aux` is transformers' name for the sinks.
    """
    if segments is None:
        return _skip_unsupported("is not told where sequences end", query, value), None
    if feature := _find_unsupported_argument(others):
        return _skip_unsupported(feature, query, value), None
    if not isinstance(attention_mask, MaskSpec):
        return _skip_unsupported("has a mask of its own", query, value), None
    cp = segments.cp
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    sinks = None if s_aux is None else s_aux.flatten().chunk(cp.size)[cp.rank]
    value_width = value.shape[-1]
    query, key, value = _match_widths_and_dtypes(query, key, value)
    query, key, value = exchange_tokens_for_heads(query, key, value, cp)
    options = AttentionOptions(attention_mask, scale, dropout, softcap, sinks)
    if isinstance(kv_cache, PromptWriter):
        kv_cache.store(key, value)
    if isinstance(kv_cache, DecodingStep):
        output = kv_cache.attend(query, key, value, options)
    else:
        output = _attend(query, key, value, segments, options)
    if output.shape[-1] > value_width:
        output = output[..., :value_width]
    return exchange_heads_for_tokens(output, cp), None


def _match_widths_and_dtypes(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Pads the heads with zeros to one width, which fused kernels need and latent attention (MLA) does not have."""
    width = max(query.shape[-1], value.shape[-1])
    # Under autocast, the rotary embedding leaves queries and keys in fp32 while values are in half precision.
    tensors = (query.to(value.dtype), key.to(value.dtype), value)
    return [each if each.shape[-1] == width else functional.pad(each, (0, width - each.shape[-1])) for each in tensors]


def _attend(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    """Runs the fastest implementation that can compute this attention."""
    if chunk := options.mask.chunk:
        segments = segments.cut_at_chunks(chunk)
        options = replace(options, mask=MaskSpec(None))
    if not (options.softcap or options.dropout) and is_flash_available(query.device, query.dtype, query.shape[-1]):
        return attend_in_one_call(query, key, value, segments, options)
    if options.mask == MaskSpec(None, is_causal=False) and not options.needs_scores and query.device.type != "cpu":
        return attend_padded(query, key, value, segments, options)
    return attend_by_segment(query, key, value, segments, options)


def _find_unsupported_argument(arguments: Mapping[str, object]) -> str | None:
    return next((text for name, text in UNSUPPORTED_ARGUMENTS.items() if arguments.get(name) is not None), None)


def _skip_unsupported(feature: str, query: Tensor, value: Tensor) -> Tensor:
    """Reports the feature to the start-up probe, and returns zeros so that the pass can finish."""
    report_unsupported(f"its attention {feature}")
    return query.new_zeros(*query.transpose(1, 2).shape[:-1], value.shape[-1])


# It is not compiled: it is one kernel already, and would be compiled again for every set of lengths.
AttentionInterface.register(PACKED_ATTENTION, torch.compiler.disable(packed_attention))
AttentionMaskInterface.register(PACKED_ATTENTION, _describe_mask)
