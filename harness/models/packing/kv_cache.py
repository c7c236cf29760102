"""The sampler's KV cache, and attention over it. Nothing here waits for the device, so a CUDA graph can replay it.

The cache has a row for each prompt. A row holds its prompt once, and a slot for each of that prompt's completions.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from harness.models.packing.segment_attention import AttentionOptions
from harness.models.packing.segments import MaskSpec


class CacheShape(NamedTuple):
    """The sizes of a KV cache, or of the part that is in use."""

    rows: int
    slots: int
    """The number of completions in a row."""
    prompt_length: int
    completion_length: int


class _LayerCache(NamedTuple):
    """One layer's tensors. The first dimension of each has the keys and then the values."""

    prompts: Tensor
    """(2, rows, heads, positions, head width)"""
    completions: Tensor
    """(2, rows, heads, slots, positions, head width)"""


class KvCache:
    """The keys and values of all layers. A layer's tensors are allocated in full when it first runs."""

    def __init__(self, shape: CacheShape) -> None:
        self.shape = shape
        self._layers: list[_LayerCache] = []
        self._cleared_length = 0

    def get_layer(self, index: int, key: Tensor) -> _LayerCache:
        """Returns the tensors for a pass's attention call of that number, whose keys are (1, heads, tokens, width)."""
        if index == len(self._layers):
            rows, slots, prompt_length, completion_length = self.shape
            _, heads, _, width = key.shape
            prompts = key.new_zeros(2, rows, heads, prompt_length, width)
            self._layers.append(_LayerCache(prompts, key.new_empty(2, rows, heads, slots, completion_length, width)))
        return self._layers[index]

    def clear_up_to(self, length: int) -> None:
        """Clears the positions that come into use, since a mask cannot hide a NaN. A CPU never touches the others."""
        if length > self._cleared_length:
            for layer in self._layers:
                layer.completions[..., self._cleared_length : length, :].zero_()
            self._cleared_length = length

    def move_row(self, source: int, target: int) -> None:
        for prompts, completions in self._layers:
            prompts[:, target] = prompts[:, source]
            in_use = completions[..., : self._cleared_length, :]
            in_use[:, target] = in_use[:, source]


@dataclass
class PromptWriter:
    """Stores the keys and values of one packed pass over prompts. Each tensor has an entry for each token to store."""

    cache: KvCache
    tokens: Tensor
    """Its index in the pass. A token that several prompts share is stored for each."""
    rows: Tensor
    positions: Tensor

    def __post_init__(self) -> None:
        self._calls = itertools.count()

    def store(self, key: Tensor, value: Tensor) -> None:
        layer = self.cache.get_layer(next(self._calls), key)
        for cached, new in zip(layer.prompts, (key, value), strict=True):
            cached[self.rows, :, self.positions] = new[0].transpose(0, 1)[self.tokens]


@dataclass
class DecodingStep:
    """Attention for one pass over the next token of every slot in use. A row's slots are all at the same position."""

    cache: KvCache
    in_use: CacheShape
    prompt_lengths: Tensor
    steps: Tensor
    """For each row, the index of the new tokens in their completions."""

    def __post_init__(self) -> None:
        self._calls = itertools.count()
        self._masks: dict[MaskSpec, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Takes tensors of the shape (1, heads, tokens, head width), and returns (1, tokens, heads, head width)."""
        rows, slots, prompt_length, completion_length = self.in_use
        layer = self.cache.get_layer(next(self._calls), key)
        prompts = layer.prompts[:, :rows, :, :prompt_length]
        completions = layer.completions[:, :rows, :, :, :completion_length]
        for cached, new in zip(completions, (key, value), strict=True):
            by_slot = new[0].unflatten(1, (rows, slots)).transpose(0, 1).unsqueeze(3)
            cached.scatter_(3, self.steps.view(-1, 1, 1, 1, 1).expand_as(by_slot), by_slot)

        # (rows, key heads, slots, query heads for each key head, width). All of a row's slots read its prompt at once.
        queries = query[0].unflatten(0, (key.shape[1], -1)).unflatten(2, (rows, slots)).permute(2, 0, 3, 1, 4)
        queries = queries.contiguous()
        with torch.autocast(query.device.type, enabled=False):
            parts = (prompts.flatten(1, 2), completions.flatten(1, 3))
            scores = torch.cat([_score(queries, keys) for keys, _ in parts], dim=-1)
            weights = self._compute_weights(scores, options).to(value.dtype)
            output = _sum_values(weights, [values for _, values in parts])
        return output.transpose(1, 2).reshape(1, rows * slots, query.shape[1], -1)

    def _compute_weights(self, scores: Tensor, options: AttentionOptions) -> Tensor:
        scale = options.scale
        if options.softcap:
            scores = torch.tanh(scores * (scale / options.softcap))
            scale = options.softcap
        scores = torch.add(self._get_mask(options.mask), scores, alpha=scale)
        if options.sinks is None:
            return scores.softmax(dim=-1)
        sinks = options.sinks.to(scores.dtype).view(scores.shape[1], 1, -1, 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(dim=-1)[..., :-1]

    def _get_mask(self, spec: MaskSpec) -> Tensor:
        """Returns an additive mask over each row's prompt and then its completions. All layers share it."""
        if spec not in self._masks:
            device = self.steps.device
            lengths = self.prompt_lengths[:, None]
            query = lengths + self.steps[:, None]
            in_prompt = torch.arange(self.in_use.prompt_length, device=device)
            in_completion = lengths + torch.arange(self.in_use.completion_length, device=device)
            # The padding after a prompt counts as a later token.
            keys = torch.cat([torch.where(in_prompt < lengths, in_prompt, query + 1), in_completion], dim=1)
            is_visible = keys <= query
            if spec.window:
                is_visible &= query - keys < spec.window
            if spec.chunk:
                is_visible &= query // spec.chunk == keys // spec.chunk
            self._masks[spec] = is_visible.float().log()[:, None, None, None]
        return self._masks[spec]


def _score(queries: Tensor, keys: Tensor) -> Tensor:
    """Returns the products in fp32, as a fused kernel has them. Each matrix of keys serves as many of the queries."""
    batched = queries.view(len(keys), -1, queries.shape[-1])
    return _multiply_in_fp32(batched, keys.mT).view(*queries.shape[:-1], -1)


def _multiply_in_fp32(first: Tensor, second: Tensor) -> Tensor:
    if first.is_cuda and first.dtype != torch.float32:
        return torch.bmm(first, second, out_dtype=torch.float32)
    return torch.bmm(first.float(), second.float())


def _sum_values(weights: Tensor, parts: Sequence[Tensor]) -> Tensor:
    """Returns the weighted sum over the values of the prompts and those of the completions."""
    shape = (*weights.shape[:-1], parts[0].shape[-1])
    output = weights.new_empty(shape)
    lengths = [values.shape[1] for values in parts]
    for index, (own, values) in enumerate(zip(weights.split(lengths, dim=-1), parts, strict=True)):
        batched = output.view(len(values), -1, shape[-1])
        batched.baddbmm_(own.reshape(len(values), -1, values.shape[1]), values, beta=index)
    return output
