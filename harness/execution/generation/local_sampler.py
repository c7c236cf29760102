"""The local sampler, which generates completions in the training process, through the policy's engine."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, PretrainedConfig

from harness.core.sampler import FinishReason, Sample, SampleRequest, SamplingParams, SamplingSpec, Seed
from harness.data.sampling.batching import batched
from harness.engines.base import Engine
from harness.models.introspection import get_layer_configs
from harness.models.packing.collate import DecodingBatch, find_image_tokens
from harness.models.packing.segments import to_device

ACTIVATIONS_PER_WIDTH = 32
"""A generous number of entries that a layer holds for each token of a prompt, as a multiple of the model's width."""


@dataclass(frozen=True)
class LocalSampler:
    """A `Sampler` that runs the policy itself, with a KV cache.

    It is exact: each token follows from the logits and from one number of its request's random stream.
    """

    engine: Engine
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
        batches = list(self._divide_into_batches(requests))
        needed = (self._estimate_peak([requests[i] for i in indices[ranks.rank :: ranks.size]]) for indices in batches)
        with self.engine.generating(max(needed, default=0)):
            for indices in batches:
                if own := indices[ranks.rank :: ranks.size]:
                    local.update(zip(own, self._decode([requests[index] for index in own]), strict=True))
                self._run_dummy_forwards()
        samples = {index: group for shard in ranks.gather(local) for index, group in shard.items()}
        return [samples[index] for index in range(len(requests))]

    def _estimate_peak(self, requests: Sequence[SampleRequest]) -> int:
        """Returns the bytes for one batch: its KV cache twice, since that is copied, and one layer's activations."""
        config = self.engine.policy.config
        length = max((len(request.prompt_ids) + request.max_new_tokens for request in requests), default=0)
        cached = 2 * sum(request.n for request in requests) * sum(map(_count_kv_entries, get_layer_configs(config)))
        activations = len(requests) * ACTIVATIONS_PER_WIDTH * getattr(config, "hidden_size", 0)
        return int(length * (cached + activations) * self.engine.precision.compute.itemsize)

    def _divide_into_batches(self, requests: Sequence[SampleRequest]) -> Iterator[list[int]]:
        """Yields the indices of the requests that the ranks decode together: similar lengths, and equal parameters."""
        by_params: dict[SamplingParams, list[int]] = defaultdict(list)
        for index in sorted(range(len(requests)), key=lambda index: len(requests[index].prompt_ids)):
            by_params[requests[index].params].append(index)
        for indices in by_params.values():
            per_rank = max(1, self.batch_size // max(requests[index].n for index in indices))
            yield from batched(indices, per_rank * self.engine.ranks.world_size)

    def _decode(self, requests: list[SampleRequest]) -> list[list[Sample]]:
        """Decodes one batch. It has a row for each completion, and a row leaves the batch when it finishes."""
        device = self.engine.ranks.device
        params = requests[0].params
        request_indices = np.repeat(np.arange(len(requests)), [request.n for request in requests])
        limits = [requests[index].max_new_tokens for index in request_indices]
        noise = torch.from_numpy(_stack_noise(requests)).to(device)
        log_probs = torch.zeros(noise.shape, device=device)
        completions: list[list[int]] = [[] for _ in limits]
        reasons: list[FinishReason | None] = [None] * len(limits)

        # Each prompt is read once. Its completions then take copies of its row of the KV cache.
        cache = DynamicCache(config=self.engine.policy.lm.config)
        batch = collate_left_padded([request.prompt_ids for request in requests], cache, device)
        logits = self._compute_logits(batch)[to_device(request_indices, device)]
        active = np.arange(len(limits))
        cache_rows = request_indices
        for position in range(max(limits)):
            rows = to_device(active, device)
            tokens, log_probs[rows, position] = sample_token(logits, noise[rows, position], params)
            for row, token in zip(active, tokens.tolist(), strict=True):
                completions[row].append(token)
                reasons[row] = self._get_finish_reason(completions[row], params, limits[row])
            unfinished = np.flatnonzero([reasons[row] is None for row in active])
            if not len(unfinished):
                break
            batch = _append_tokens(batch, cache_rows[unfinished], tokens[to_device(unfinished, device)])
            logits = self._compute_logits(batch)
            active = active[unfinished]
            cache_rows = np.arange(len(active))

        groups: list[list[Sample]] = [[] for _ in requests]
        for index, ids, values, reason in zip(request_indices, completions, log_probs.cpu(), reasons, strict=True):
            assert reason
            groups[index].append(Sample(np.array(ids, dtype=np.int32), values[: len(ids)].numpy(), reason))
        return groups

    def _get_finish_reason(self, ids: list[int], params: SamplingParams, limit: int) -> FinishReason | None:
        """Returns None while the completion goes on."""
        if ids[-1] in params.stop_token_ids:
            return "stop"
        if params.stop_strings:
            window = max(len(text.encode()) for text in params.stop_strings) + 1  # a token has at least one byte
            tail = self.engine.policy.tokenizer.decode(ids[-window:], skip_special_tokens=True)
            if any(text in tail for text in params.stop_strings):
                return "stop"
        return "length" if len(ids) >= limit else None

    def _compute_logits(self, batch: DecodingBatch) -> Tensor:
        if self.engine.shards_weights:
            self.engine.ranks.gather(True)  # tells the ranks in `_run_dummy_forwards` that another pass follows
        return self.engine.forward(batch)["next_logits"]

    def _run_dummy_forwards(self) -> None:
        """A sharded engine hangs unless all ranks run the same number of passes, so a finished rank runs dummy ones."""
        ranks = self.engine.ranks
        while self.engine.shards_weights and any(ranks.gather(False)):
            self.engine.forward(collate_left_padded([np.zeros(1, dtype=np.int32)], None, ranks.device))


def _count_kv_entries(layer: PretrainedConfig) -> int:
    """Returns how many numbers one token adds to a layer's KV cache."""
    if not getattr(layer, "num_attention_heads", None):
        return 0
    head_dim = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
    kv_heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
    return int(2 * kv_heads * head_dim)


def uniform_noise(seed: Seed, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the uniform numbers that follow the seed's position in its stream."""
    bits = np.random.PCG64(0)
    bits.state = {
        "bit_generator": "PCG64",
        "state": {"state": seed.state, "inc": seed.increment},
        "has_uint32": 0,
        "uinteger": 0,
    }
    return np.random.Generator(bits.advance(seed.offset)).random(shape)


def _stack_noise(requests: Sequence[SampleRequest]) -> np.ndarray:
    """Returns a row of uniform numbers for each completion, padded to the largest `max_new_tokens`."""
    width = max(request.max_new_tokens for request in requests)
    blocks = [uniform_noise(request.seed, (request.n, request.max_new_tokens)) for request in requests]
    return np.concatenate([np.pad(block, ((0, 0), (0, width - block.shape[1]))) for block in blocks])


def sample_token(logits: Tensor, uniform: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """Returns each row's token and its log-probability. It is where the cumulative probability passes `uniform`."""
    logits = logits.float() / params.temperature
    candidates = None
    if params.top_k or params.top_p < 1:
        logits, candidates = logits.topk(min(params.top_k or logits.shape[1], logits.shape[1]))
    probs = logits.softmax(dim=-1)
    if params.top_p < 1:
        probs = probs.masked_fill(probs.cumsum(dim=-1) - probs >= params.top_p, 0)
    cumulative = probs.cumsum(dim=-1, dtype=torch.float64)
    total = cumulative[:, -1:]
    indices = (cumulative <= uniform[:, None] * total).sum(dim=-1, keepdim=True)  # 0 where the logits are NaN
    tokens = indices if candidates is None else candidates.gather(1, indices)
    log_probs = (probs.gather(1, indices) / total).log().float()
    return tokens[:, 0], log_probs[:, 0]


def collate_left_padded(prompts: list[np.ndarray], cache: DynamicCache | None, device: torch.device) -> DecodingBatch:
    """Returns a batch in which all the prompts end at the last position."""
    width = max(map(len, prompts))
    padded = np.stack([np.pad(prompt, (width - len(prompt), 0)) for prompt in prompts])
    mask = to_device(np.stack([np.arange(width) >= width - len(prompt) for prompt in prompts]), device)
    images = find_image_tokens(list(padded), list(np.arange(padded.size).reshape(padded.shape)))
    return DecodingBatch(
        to_device(padded.clip(min=0), device), mask, (mask.cumsum(dim=1) - 1).clamp(min=0), cache, images
    )


def _append_tokens(batch: DecodingBatch, rows: np.ndarray, tokens: Tensor) -> DecodingBatch:
    """Returns the batch for the next position: only these rows of the cache, each with one more token."""
    mask = batch.attention_mask
    positions = batch.position_ids[:, -1:]
    if not np.array_equal(rows, np.arange(len(mask))):
        index = to_device(rows, mask.device)
        batch.cache.reorder_cache(index)
        mask = mask[index]
        positions = positions[index]
    return DecodingBatch(tokens[:, None], torch.nn.functional.pad(mask, (0, 1), value=1), positions + 1, batch.cache)
