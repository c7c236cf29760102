"""The local sampler, which generates completions in the training process, through the policy's engine."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PretrainedConfig

from harness.core.sampler import Sample, SampleRequest, SamplingParams, SamplingSpec
from harness.engines.base import Engine
from harness.execution.generation.graphs import GRAPH_DEVICES, GraphRecorder
from harness.execution.generation.packed_decoder import PackedDecoder
from harness.execution.generation.padded_decoder import PaddedDecoder
from harness.models.fused.linear import constant_weights
from harness.models.introspection import get_layer_configs
from harness.models.packing.capabilities import rope_depends_on_length
from harness.models.packing.collate import Collator, PackedCollator
from harness.models.packing.decoding import DecodingBatch

ACTIVATIONS_PER_WIDTH = 32
"""A generous number of entries that a layer holds for each token of a prompt, as a multiple of the model's width."""
MERGED_MEMORY_FRACTION = 0.1
"""The part of a device's memory that a copy of the weights, with the adapters merged into it, may take."""
MIN_MERGED_TOKENS = 32
"""Merging takes as long as it saves on about this many tokens."""


@dataclass(frozen=True)
class LocalSampler:
    """A `Sampler` that runs the policy itself, with a KV cache.

    It is exact: each token follows from the logits and from one number of its request's random stream.
    """

    engine: Engine
    collator: Collator
    """The one that the start-up probe has chosen for the model."""
    batch_size: int
    """The number of completions that a rank samples at once. A request for more runs alone."""

    @staticmethod
    def estimate_bytes(
        spec: SamplingSpec, config: PretrainedConfig, prompts_per_rank: int, max_length: int, dtype: torch.dtype
    ) -> int:
        """Returns the largest size of one rank's KV cache. It is freed before the update."""
        n = spec.completions_per_prompt
        rows = n * min(prompts_per_rank, max(1, spec.batch_size // n))
        per_token = sum(_count_kv_entries(layer) for layer in get_layer_configs(config))
        return rows * max_length * per_token * dtype.itemsize

    def sync_weights(self) -> None:
        """There is nothing to copy, since this sampler reads the weights that are being trained."""

    @torch.no_grad()
    def sample(self, requests: Sequence[SampleRequest]) -> list[list[Sample]]:
        ranks = self.engine.ranks.world  # a row is not split while it is sampled, so every rank takes its own rows
        local: dict[int, list[Sample]] = {}
        self.engine.policy.eval()
        decoder = self._choose_decoder(requests)
        shares = [own for indices in _group_alike(requests) if (own := indices[ranks.rank :: ranks.size])]
        needed = (self._estimate_peak([requests[index] for index in share]) for share in shares)
        with self.engine.generating(max(needed, default=0)), self._with_constant_weights(requests):
            for share in shares:
                own_requests = [requests[index] for index in share]
                local.update(zip(share, decoder.decode(own_requests, self._count_at_once(own_requests)), strict=True))
            self._run_dummy_forwards(decoder)
        samples = {index: group for shard in ranks.gather(local) for index, group in shard.items()}
        return [samples[index] for index in range(len(requests))]

    def _choose_decoder(self, requests: Sequence[SampleRequest]) -> PackedDecoder | PaddedDecoder:
        """A model whose sequences can share a prefix needs nothing of earlier tokens but their keys and values."""
        config = self.engine.policy.config
        shares_prefixes = isinstance(self.collator, PackedCollator) and self.collator.shares_prefixes
        is_latent = hasattr(config, "kv_lora_rank")  # the model's own cache may hold those compressed
        if shares_prefixes and not is_latent and not rope_depends_on_length(config, _find_longest(requests)):
            return PackedDecoder(self.engine, self._compute_logits, self._recorder)
        return PaddedDecoder(self.engine, self._compute_logits)

    @functools.cached_property
    def _recorder(self) -> GraphRecorder:
        return GraphRecorder(self.engine.ranks.device.type in GRAPH_DEVICES and self.engine.can_record_passes)

    def _with_constant_weights(self, requests: Sequence[SampleRequest]) -> AbstractContextManager[object]:
        """Adapters are merged only in fp32. In half precision, a weight is too coarse to take a small update."""
        if self.engine.shards_weights:
            return nullcontext()
        is_long = any(request.max_new_tokens >= MIN_MERGED_TOKENS for request in requests)
        return constant_weights(
            merges=self.engine.precision.compute == torch.float32 and is_long and self._has_room_to_merge
        )

    @functools.cached_property
    def _has_room_to_merge(self) -> bool:
        weight_bytes = sum(parameter.nbytes for parameter in self.engine.policy.parameters())
        return weight_bytes <= MERGED_MEMORY_FRACTION * self.engine.ranks.describe_devices().memory

    def _count_at_once(self, requests: Sequence[SampleRequest]) -> int:
        return min(len(requests), max(1, self.batch_size // requests[0].n))

    def _estimate_peak(self, requests: Sequence[SampleRequest]) -> int:
        """Returns the bytes for one batch: twice its KV cache, which may be copied, and one layer's activations."""
        config = self.engine.policy.config
        cached = 2 * requests[0].n * sum(map(_count_kv_entries, get_layer_configs(config)))
        per_token = cached + ACTIVATIONS_PER_WIDTH * getattr(config, "hidden_size", 0)
        tokens = self._count_at_once(requests) * _find_longest(requests)
        return int(tokens * per_token * self.engine.precision.compute.itemsize)

    def _compute_logits(self, batch: DecodingBatch) -> Tensor:
        if self.engine.shards_weights:
            self.engine.ranks.gather(True)  # tells the ranks in `_run_dummy_forwards` that another pass follows
        return self.engine.forward(batch)["next_logits"]

    def _run_dummy_forwards(self, decoder: PackedDecoder | PaddedDecoder) -> None:
        """A sharded engine hangs unless all ranks run the same number of passes, so a finished rank runs dummy ones."""
        ranks = self.engine.ranks
        while self.engine.shards_weights and any(ranks.gather(False)):
            self.engine.forward(decoder.make_dummy_batch())


def _group_alike(requests: Sequence[SampleRequest]) -> Iterable[list[int]]:
    """Returns the indices of the requests that can be decoded together, from the shortest prompt to the longest."""
    groups: dict[tuple[SamplingParams, int], list[int]] = defaultdict(list)
    for index in sorted(range(len(requests)), key=lambda index: len(requests[index].prompt_ids)):
        groups[requests[index].params, requests[index].n].append(index)
    return groups.values()


def _find_longest(requests: Sequence[SampleRequest]) -> int:
    return max((len(request.prompt_ids) + request.max_new_tokens for request in requests), default=0)


def _count_kv_entries(layer: PretrainedConfig) -> int:
    """Returns how many numbers one token adds to a layer's KV cache."""
    if not getattr(layer, "num_attention_heads", None):
        return 0
    head_dim = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
    kv_heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
    return int(2 * kv_heads * head_dim)
