"""Truncated backpropagation through time. Each chunk attends to the earlier ones through a detached KV cache."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor
from transformers import DynamicCache

from harness.core.errors import UserError
from harness.core.requirements import StageRequirements, TbpttSpec
from harness.core.types import Example, Outputs, State, Tokens, Update, Wants
from harness.engines.base import Engine
from harness.execution.executor import AuxModel, Executor, Retries
from harness.execution.metric_accumulator import MetricAccumulator
from harness.execution.micro_batches import MicroBatch, pad_with_empty, shard_micro_batches
from harness.models.packing import capabilities
from harness.models.packing.collate import PaddedCollator
from harness.models.policy import Policy

StreamCache = list[Tensor]
"""The KV cache of one stream: the keys and then the values of each layer."""


def check_can_be_chunked(requirements: StageRequirements, meta_model: Policy, *, has_router_loss: bool) -> None:
    """Raises `UserError` if truncated backpropagation cannot train this model."""
    key = "stage.stream_length" if requirements.data.stream_length else "stage.chunk_length"
    if not meta_model.can_decode() or capabilities.has_non_attention_state(meta_model.lm):
        raise UserError(f"{key} carries a KV cache, and this model has another kind of state. Remove it.")
    if has_router_loss:
        raise UserError(f"{key} splits each example, and model.router_loss is computed over a whole one. Keep one.")


class TbpttExecutor(Executor):
    """An executor that runs each example one chunk at a time. It suits losses with a term for each token.

    A stream is a document that continues over several steps. See `StreamBatchSampler`.
    """

    collator: PaddedCollator

    def __init__(self, engine: Engine, token_budget: int, spec: TbpttSpec, aux_models: Mapping[str, AuxModel]) -> None:
        super().__init__(engine, PaddedCollator(), token_budget, aux_models, Retries(are_allowed=False))
        self._spec = spec
        self._caches: dict[str, StreamCache] = {}

    def train(self, update: Update, accumulator: MetricAccumulator) -> None:
        # A stream stays on one rank until its document ends, but a resume gives every rank the caches of all.
        micro_batches = self._shard(update.examples, update.wants)[self.ranks.dp.rank]
        local = {example.fields["stream_id"] for micro_batch in micro_batches for example in micro_batch}
        self._caches = {stream_id: cache for stream_id, cache in self._caches.items() if stream_id in local}
        super().train(update, accumulator)

    def _shard(self, examples: Sequence[Example], wants: Wants) -> list[list[MicroBatch]]:
        if wants.aux_models:
            raise UserError("Truncated backpropagation carries no KV cache for an auxiliary model. Keep one of them.")
        streams = [
            replace(example, fields={"position": 0, "continues": False, "stream_id": f"row{index}", **example.fields})
            for index, example in enumerate(examples)
        ]
        per_rank = shard_micro_batches(streams, self.collator, self.ranks.dp.size, self.token_budget)
        return pad_with_empty([list(self._split_into_chunks(micro_batches)) for micro_batches in per_rank])

    def _split_into_chunks(self, micro_batches: Sequence[MicroBatch]) -> Iterator[MicroBatch]:
        for micro_batch in micro_batches:
            for length, equally_long in groupby(micro_batch, _get_length):
                examples = list(equally_long)
                target_count = length - 1
                size = self._spec.chunk_length or target_count
                for start in range(0, target_count, size):
                    yield [_slice_example(example, start, min(start + size, target_count)) for example in examples]

    def _forward(self, examples: MicroBatch, wants: Wants, own_aux_model: str | None = None) -> Outputs:
        if not examples:
            return super()._forward(examples, wants)
        device = self.ranks.device
        position = examples[0].fields["position"]
        batch = self.collator.collate(examples, device)
        rows, width = batch.input_ids.shape
        cache = self._take_cache([example.fields["stream_id"] for example in examples] if position else [])
        mask = batch.attention_mask.new_ones(rows, cache.get_seq_length() + width)
        positions = torch.arange(position, position + width, device=device).expand(rows, width)
        continuing = {self.engine.policy.cache_argument: cache, "position_ids": positions, "use_cache": True}
        outputs = self.engine.forward(replace(batch, attention_mask=mask, continuing=continuing), wants)
        self._keep_cache(cache, examples)
        return outputs

    def _take_cache(self, stream_ids: list[str]) -> DynamicCache:
        cache = DynamicCache()  # without a config, so that no layer drops tokens by itself
        streams = [self._caches.pop(stream_id) for stream_id in stream_ids]
        tensors = [torch.stack(each).to(self.ranks.device) for each in zip(*streams, strict=True)]
        for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            cache.update(keys, values, layer)
        return cache

    def _keep_cache(self, cache: DynamicCache, examples: MicroBatch) -> None:
        kept = slice(-(self._spec.context or 0), None)
        tensors = [each.detach()[:, :, kept] for layer in cache.layers for each in (layer.keys, layer.values)]
        for index, example in enumerate(examples):
            if example.fields["continues"]:
                self._caches[example.fields["stream_id"]] = [tensor[index] for tensor in tensors]

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the KV caches, one rank's at a time."""
        local = {
            f"{stream_id}/{index}": tensor.to("cpu", copy=True)
            for stream_id, cache in self._caches.items()
            for index, tensor in enumerate(cache)
        }
        seen: set[str] = set()
        for rank in range(self.ranks.dp.size):
            received = self.ranks.dp.broadcast(rank, local)
            yield from ((key, tensor) for key, tensor in received.items() if key not in seen)
            seen |= received.keys()

    def restore(self, state: State) -> None:
        keys = sorted((key.split("/") for key in state), key=lambda parts: int(parts[1]))
        for stream_id, index in keys:
            self._caches.setdefault(stream_id, []).append(state[f"{stream_id}/{index}"])


def _get_length(example: Example) -> int:
    return len(example.sequences[0].ids)


def _slice_example(example: Example, start: int, end: int) -> Example:
    """Returns the chunk whose supervised tokens are those after `start`, up to and including `end`."""
    tokens = example.sequences[0]
    ids = tokens.ids[start : end + 1].copy()
    supervised = tokens.supervised[start : end + 1].copy()
    supervised[0] = False
    fields = {
        **example.fields,
        "position": example.fields["position"] + start,
        "continues": example.fields["continues"] or end < _get_length(example) - 1,
    }
    return Example((Tokens(ids, supervised),), fields)
