"""Attention over packed rows, registered with transformers.

Each segment attends to itself and, if it is a reply, to the prompt that it follows. The segments travel as
a forward argument, because gradient checkpointing replays nothing else.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

PACKED_ATTENTION = "harness_packed"
UNSUPPORTED_ARGUMENTS = ("s_aux", "position_bias", "alibi", "head_mask", "indices")


class Segment(NamedTuple):
    length: int
    follows: int | None
    """The index of the segment that it continues."""


@dataclass(frozen=True)
class Reach:
    """Stands in for the mask. The model hands each layer the one that it would have masked with."""

    window: int | None


class Segments:
    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self._masks: dict[tuple[Any, ...], Tensor] = {}

    def split(self, tensor: Tensor) -> Sequence[Tensor]:
        """One split, not a slice each: the gradient of every slice would be as large as the whole."""
        return tensor.split([segment.length for segment in self.segments], dim=2)

    def visible(self, tensor: Tensor) -> list[Tensor]:
        """The keys or values that each segment can see."""
        pieces = self.split(tensor)
        return [
            piece if segment.follows is None else torch.cat([pieces[segment.follows], piece], dim=2)
            for segment, piece in zip(self.segments, pieces, strict=True)
        ]

    def mask(self, query: Tensor, key: Tensor, window: int | None) -> Tensor:
        """Additive, with the queries as the last of the keys. All layers share it."""
        queries, keys = query.shape[2], key.shape[2]
        identity = (queries, keys, window, query.dtype)
        if identity not in self._masks:
            positions = torch.arange(keys, device=query.device)
            distance = positions[keys - queries :, None] - positions
            hidden = (distance < 0) | (distance >= (window or keys))
            self._masks[identity] = query.new_zeros(queries, keys).masked_fill(hidden, -torch.inf)
        return self._masks[identity]


def _describe_mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Reach | None:
    """transformers sets `use_vmap` where a model adds rules of its own to the causal mask."""
    return None if use_vmap else Reach(local_size)


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    segments: Segments | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Tensors are (1, heads, tokens, width)."""
    has_extras = any(others.get(name) is not None for name in UNSUPPORTED_ARGUMENTS)
    if has_extras or segments is None or not isinstance(attention_mask, Reach):
        # This fails the start-up comparison. Raising would leave a sharded engine half way through a pass.
        return query.new_full((*query.transpose(1, 2).shape[:-1], value.shape[-1]), torch.nan), None
    # Under autocast, rotation leaves queries and keys in fp32 while values are in half precision.
    query, key = query.to(value.dtype), key.to(value.dtype)
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    window = attention_mask.window
    outputs = []
    for q, k, v in zip(segments.split(query), segments.visible(key), segments.visible(value), strict=True):
        if softcap:
            output = _capped_attention(q, k, v, segments.mask(q, k, window), dropout, scale, softcap)
        else:
            is_plain = q.shape[2] == k.shape[2] <= (window or k.shape[2])
            mask = None if is_plain else segments.mask(q, k, window)
            output = functional.scaled_dot_product_attention(q, k, v, mask, dropout, is_plain, scale=scale)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1), None


def _capped_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, dropout: float, scale: float, cap: float
) -> Tensor:
    scores = cap * torch.tanh(q @ k.transpose(2, 3) * (scale / cap)) + mask
    weights = scores.softmax(dim=-1, dtype=torch.float32).to(v.dtype)
    return functional.dropout(weights, dropout) @ v


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
AttentionMaskInterface.register(PACKED_ATTENTION, _describe_mask)
