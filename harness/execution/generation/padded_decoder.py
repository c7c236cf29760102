"""Decoding with the model's own KV cache, which works for every model. A row leaves its batch when it finishes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from harness.core.sampler import Sample, SampleRequest
from harness.data.sampling.batching import batched
from harness.engines.base import Engine
from harness.execution.generation.completions import append_next_tokens, open_completions
from harness.models.packing.decoding import DecodingBatch, PaddedDecodingBatch, collate_left_padded
from harness.models.packing.segments import to_device


@dataclass(frozen=True)
class PaddedDecoder:
    """Decodes batches of left-padded prompts, with a row for each completion."""

    engine: Engine
    compute_logits: Callable[[DecodingBatch], Tensor]

    def make_dummy_batch(self) -> DecodingBatch:
        return collate_left_padded([np.zeros(1, dtype=np.int32)], None, self.engine.ranks.device)

    def decode(self, requests: Sequence[SampleRequest], at_once: int) -> list[list[Sample]]:
        """Returns the completions of requests that have the same parameters, `at_once` requests at a time."""
        return [group for batch in batched(requests, at_once) for group in self._decode_batch(batch)]

    def _decode_batch(self, requests: Sequence[SampleRequest]) -> list[list[Sample]]:
        device = self.engine.ranks.device
        groups = list(map(open_completions, requests))
        active = [completion for group in groups for completion in group]
        # Each prompt is read once. Its completions then take copies of its row of the KV cache.
        cache = DynamicCache(config=self.engine.policy.lm.config)
        batch = collate_left_padded([request.prompt_ids for request in requests], cache, device)
        cache_rows = np.repeat(np.arange(len(requests)), list(map(len, groups)))
        logits = self.compute_logits(batch)[to_device(cache_rows, device)]
        while True:
            append_next_tokens(active, logits, self.engine.policy.tokenizer)
            unfinished = [row for row, completion in enumerate(active) if not completion.finish_reason]
            if not unfinished:
                return [[completion.close() for completion in group] for group in groups]
            active = [active[row] for row in unfinished]
            tokens = to_device(np.array([completion.ids[-1] for completion in active]), device)
            batch = _append_tokens(batch, cache_rows[unfinished], tokens)
            logits = self.compute_logits(batch)
            cache_rows = np.arange(len(active))


def _append_tokens(batch: PaddedDecodingBatch, rows: np.ndarray, tokens: Tensor) -> PaddedDecodingBatch:
    """Returns the batch for the next position: only these rows of the cache, each with one more token."""
    mask = batch.attention_mask
    positions = batch.position_ids[:, -1:]
    if not np.array_equal(rows, np.arange(len(mask))):
        index = to_device(rows, mask.device)
        batch.cache.reorder_cache(index)
        mask = mask[index]
        positions = positions[index]
    return PaddedDecodingBatch(
        tokens[:, None], torch.nn.functional.pad(mask, (0, 1), value=1), positions + 1, batch.cache
    )
