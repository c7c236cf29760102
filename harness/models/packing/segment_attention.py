"""Attention with a call for each segment, which works on every device. Its memory is linear in a segment's length."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from harness.models.packing.segments import MaskSpec, Segments, make_mask

# A segment that needs a mask or explicit scores runs in blocks of queries, which the backward pass recomputes.
MAX_BLOCK_QUERIES = 1024
MIN_BLOCK_QUERIES = 16
CPU_BLOCK_SCORES = 2**23
ACCELERATOR_BLOCK_SCORES = 2**27


@dataclass(frozen=True)
class AttentionOptions:
    """What one layer's attention computes, besides its queries, keys and values."""

    mask: MaskSpec
    scale: float
    dropout: float = 0.0
    softcap: float | None = None
    sinks: Tensor | None = None
    """For each head, the score of an extra key whose value is zero, as in gpt-oss."""

    @property
    def needs_scores(self) -> bool:
        """Whether the scores must be computed explicitly, because SDPA has no such option."""
        return bool(self.softcap) or self.sinks is not None


def attend_by_segment(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """Takes tensors of the shape (1, heads, tokens, head width), and returns (1, tokens, heads, head width)."""
    parts = zip(segments.split_queries(query), segments.split_visible(key), segments.split_visible(value), strict=True)
    outputs = [_attend_in_segment(q, k, v, segments, options).transpose(1, 2).flatten(0, 1) for q, k, v in parts]
    # A single output is copied too, because a view of another shape would make compiled code recompile.
    return torch.cat(outputs)[None]


def _attend_in_segment(q: Tensor, k: Tensor, v: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    needs_no_mask = q.shape[2] == k.shape[2] <= (options.mask.window or k.shape[2])
    is_short = q.shape[2] <= MAX_BLOCK_QUERIES
    keeps_scores = bool(options.dropout) and q.device.type == "cpu"  # its fused kernel has no dropout
    if options.needs_scores or not (is_short or (needs_no_mask and not keeps_scores)):
        return _attend_in_blocks(q, k, v, options)
    return _run_sdpa(q, k, v, None if needs_no_mask else segments.get_shared_mask(q, k, options.mask), options)


def count_block_queries(score_rows: int, keys: int, *, on_cpu: bool) -> int:
    """Returns the number of queries in a block, where each query has `score_rows` rows of `keys` scores."""
    budget = CPU_BLOCK_SCORES if on_cpu else ACCELERATOR_BLOCK_SCORES
    return min(MAX_BLOCK_QUERIES, max(MIN_BLOCK_QUERIES, budget // (score_rows * keys)))


def _attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    keys = k.shape[2]
    window = options.mask.window or keys
    score_rows = q.shape[0] * q.shape[1] if options.needs_scores or options.dropout else 1
    size = count_block_queries(score_rows, min(keys, window + MAX_BLOCK_QUERIES), on_cpu=q.device.type == "cpu")
    outputs = []
    position = keys - q.shape[2]
    for block in q.split(size, dim=2):
        end = position + block.shape[2]
        visible = slice(max(0, position - window + 1), end if options.mask.is_causal else end + window - 1)
        inputs = (block, k[:, :, visible], v[:, :, visible], position - visible.start, options)
        outputs.append(
            checkpoint(_attend_in_block, *inputs, use_reentrant=False, preserve_rng_state=bool(options.dropout))
        )
        position = end
    return torch.cat(outputs, dim=2)


def _attend_in_block(q: Tensor, k: Tensor, v: Tensor, offset: int, options: AttentionOptions) -> Tensor:
    mask = make_mask(q, k, offset, options.mask)
    if not options.needs_scores:
        return _run_sdpa(q, k, v, mask, options)
    scores = q @ repeat_heads(k, q.shape[1]).transpose(2, 3)
    if cap := options.softcap:
        scores = cap * torch.tanh(scores * (options.scale / cap)) + mask
    else:
        scores = scores * options.scale + mask
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
    weights = scores.softmax(dim=-1, dtype=torch.float32)[..., : k.shape[2]].to(v.dtype)
    return functional.dropout(weights, options.dropout) @ repeat_heads(v, q.shape[1])


def _run_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: AttentionOptions) -> Tensor:
    enable_gqa = q.device.type == "cpu"  # a GPU's kernel for masks and for fp32 has no grouped queries
    if not enable_gqa:
        k = repeat_heads(k, q.shape[1])
        v = repeat_heads(v, q.shape[1])
    is_causal = mask is None and options.mask.is_causal
    return functional.scaled_dot_product_attention(
        q, k, v, mask, options.dropout, is_causal, scale=options.scale, enable_gqa=enable_gqa
    )


def attend_padded(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    """Pads an encoder's segments for this call alone. It has many short ones, and needs dropout."""
    index = segments.get_padded_index(query.device)

    def pad(tensor: Tensor) -> Tensor:
        rows = tensor[0].transpose(0, 1).index_select(0, index.to_padded).unflatten(0, index.is_real.shape)
        return repeat_heads(rows.transpose(1, 2), query.shape[1])

    output = functional.scaled_dot_product_attention(
        pad(query), pad(key), pad(value), index.is_real[:, None, None], options.dropout, scale=options.scale
    )
    return output.transpose(1, 2).flatten(0, 1).index_select(0, index.to_packed)[None]


def repeat_heads(shared: Tensor, heads: int) -> Tensor:
    """Repeats each head of grouped keys or values, until there are this many."""
    return shared if shared.shape[1] == heads else shared.repeat_interleave(heads // shared.shape[1], dim=1)
