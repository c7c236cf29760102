"""Context parallelism, as in DeepSpeed-Ulysses: the ranks of a group each run a share of a micro-batch's tokens.

Around attention they exchange tokens for heads, so that each sees the whole row for some of the heads. In a group of
one rank, nothing here does anything.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn import functional

from harness.distributed.mesh import RankGroup
from harness.models.packing.collate import Targets
from harness.models.packing.segment_attention import repeat_heads
from harness.models.packing.segments import Segment, Segments, to_device


@dataclass(frozen=True)
class TokenShare:
    """This rank's consecutive share of a micro-batch's tokens. The last share is padded to the others' length."""

    group: RankGroup
    tokens: int
    """The number of tokens in the whole micro-batch."""

    @property
    def _length(self) -> int:
        return math.ceil(self.tokens / self.group.size)

    @property
    def _padding(self) -> int:
        return -self.tokens % self.group.size

    def cut(self, tensor: Tensor) -> Tensor:
        """Returns the share of a tensor that has an entry for each token in its second dimension."""
        if self.group.size == 1:
            return tensor
        start = self.group.rank * self._length
        own = tensor[:, start : start + self._length]
        return functional.pad(own, (0, 0) * (tensor.ndim - 2) + (0, self._length - own.shape[1]))

    def pad_segments(self, segments: Segments) -> Segments:
        """Returns the segments of all the shares together, in which the padding is a sequence of its own."""
        if self.group.size == 1:
            return segments
        padding = [Segment(self._padding, None)] if self._padding else []
        return Segments([*segments.segments, *padding], self.group)

    def cut_targets(self, targets: Targets) -> Targets:
        """Returns the targets that this share's positions predict. There may be none."""
        if self.group.size == 1:
            return targets
        own = self._find_own(targets)
        aux_states = {name: model._replace(states=model.states[own]) for name, model in targets.aux_states.items()}
        positions = targets.positions[own] % self._length
        return replace(targets, positions=positions, ids=targets.ids[own], aux_states=aux_states)

    def join_outputs(self, outputs: dict[str, Tensor], targets: Targets) -> dict[str, Tensor]:
        """Returns the outputs for all of the micro-batch's targets, given those for the targets of this share."""
        if self.group.size == 1:
            return outputs
        own = self._find_own(targets)
        return {
            name: self.sum(values.new_zeros(len(targets.ids), *values.shape[1:]).index_copy(0, own, values))
            for name, values in outputs.items()
        }

    def _find_own(self, targets: Targets) -> Tensor:
        own = np.flatnonzero(targets.host_positions // self._length == self.group.rank)
        return to_device(own, targets.positions.device)

    def sum(self, tensor: Tensor) -> Tensor:
        """Returns the sum over the group. Every rank computes the whole loss, so the gradient goes to its own term."""
        total: Tensor = tensor if self.group.size == 1 else _SumOverRanks.apply(tensor, self.group)
        return total


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce whose backward pass gives each rank the gradient that it has itself."""

    @staticmethod
    def forward(ctx: object, tensor: Tensor, group: RankGroup) -> Tensor:
        total = tensor.to(torch.int32 if tensor.dtype == torch.bool else tensor.dtype, copy=True).contiguous()
        distributed.all_reduce(total, group=group.device_group)
        return total.to(tensor.dtype)

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _AllToAll(torch.autograd.Function):
    """Sends entry `i` of a tensor's first dimension to rank `i`, and returns what each rank has sent to this one."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: RankGroup) -> Tensor:  # torch has no type that takes attributes
        ctx.group = group
        sent = tensor.contiguous()
        received = torch.empty_like(sent)
        distributed.all_to_all_single(received, sent, group=group.device_group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


def exchange_tokens_for_heads(query: Tensor, key: Tensor, value: Tensor, group: RankGroup) -> list[Tensor]:
    """Turns (1, all heads, own tokens, width) into (1, own heads, all tokens, width), in one collective."""
    if group.size == 1:
        return [query, key, value]
    key_heads = math.lcm(key.shape[1], group.size)  # every rank needs the keys of its own queries
    tensors = (query, repeat_heads(key, key_heads), repeat_heads(value, key_heads))
    by_rank = [tensor[0].unflatten(0, (group.size, -1)).transpose(1, 2) for tensor in tensors]
    by_token = _AllToAll.apply(torch.cat(by_rank, dim=2), group).flatten(0, 1)
    return [part.transpose(0, 1)[None] for part in by_token.split([part.shape[2] for part in by_rank], dim=1)]


def exchange_heads_for_tokens(output: Tensor, group: RankGroup) -> Tensor:
    """Turns (1, all tokens, own heads, width) into (1, own tokens, all heads, width)."""
    if group.size == 1:
        return output
    by_rank: Tensor = _AllToAll.apply(output[0].unflatten(0, (group.size, -1)), group)
    return by_rank.transpose(0, 1).flatten(1, 2)[None]


def gather_tokens(hidden: Tensor, group: RankGroup) -> Tensor:
    """Turns (1, own tokens, width) into (1, all tokens, width)."""
    if group.size == 1:
        return hidden
    by_rank: Tensor = _AllToAll.apply(hidden.expand(group.size, -1, -1), group)
    return by_rank.flatten(0, 1)[None]
