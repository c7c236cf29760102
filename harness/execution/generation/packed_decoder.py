"""Decoding with the sampler's own KV cache, for the models whose layers mix tokens by attention alone.

Shapes change rarely, and the host waits for an accelerator only once in several tokens.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from harness.core.sampler import Sample, SampleRequest
from harness.core.types import Example
from harness.engines.base import Engine
from harness.execution.generation.completions import OpenCompletion, append_next_tokens, open_completions, sample_token
from harness.execution.generation.graphs import GraphRecorder, Pass
from harness.models.packing.collate import PackedCollator, read_as_input
from harness.models.packing.decoding import DecodingBatch, PackedDecodingBatch
from harness.models.packing.kv_cache import CacheShape, DecodingStep, KvCache, PromptWriter
from harness.models.packing.segments import Segment, Segments, to_device

PROMPT_TOKEN_BUDGET = 4096
CPU_TOKENS_PER_WAIT = 1
ACCELERATOR_TOKENS_PER_WAIT = 16
LENGTH_STEP = 16
GRAPH_LENGTH_STEP = 256
"""The part of the cache that attention reads grows by this many positions at a time. Each size needs a new graph."""
MIN_GRAPH_TOKENS = 16
"""Recording takes several passes, which fewer tokens than this would not repay."""

Group = list[OpenCompletion]
"""The completions of one request."""


@dataclass(frozen=True)
class PackedDecoder:
    """Decodes with a row of the cache for each prompt. A row whose completions have all ended takes the next prompt."""

    engine: Engine
    compute_logits: Callable[[DecodingBatch], Tensor]
    recorder: GraphRecorder

    def make_dummy_batch(self) -> DecodingBatch:
        zero = to_device(np.zeros((1, 1)), self.engine.ranks.device)
        return PackedDecodingBatch(zero, zero, Segments([Segment(1, None)]), kv_cache=None)

    def decode(self, requests: Sequence[SampleRequest], at_once: int) -> list[list[Sample]]:
        """Returns the completions of requests that have the same parameters and `n`, `at_once` requests at a time."""
        groups = list(map(open_completions, requests))
        if groups:
            _Decoding(self, groups, min(at_once, len(groups))).run()
        return [[completion.close() for completion in group] for group in groups]


class _Decoding:
    """The cache of one call of `decode`, and which request each of its rows holds."""

    def __init__(self, decoder: PackedDecoder, groups: Sequence[Group], rows: int) -> None:
        self._decoder = decoder
        self._device = decoder.engine.ranks.device
        self._tokenizer = decoder.engine.policy.tokenizer
        requests = [group[0].request for group in groups]
        self._params = requests[0].params
        longest = max(request.max_new_tokens for request in requests)
        self._records = decoder.recorder.is_enabled and longest >= MIN_GRAPH_TOKENS
        prompt_length = max(len(request.prompt_ids) for request in requests)
        self._cache = KvCache(CacheShape(rows, requests[0].n, _round_up(prompt_length), _round_up(longest)))
        self._waiting = deque(groups)
        self._rows: list[Group] = [[] for _ in range(rows)]
        self._pass: _TokenPass | None = None

    def run(self) -> None:
        while self._waiting or any(self._rows):
            if self._waiting and not all(self._rows):
                self._fill_free_rows()
            else:
                self._drop_free_rows()
                self._sample_tokens()
            self._rows = [[] if all(each.finish_reason for each in group) else group for group in self._rows]

    def _fill_free_rows(self) -> None:
        """Reads the next prompts, with what they start with computed once, and samples their first tokens."""
        free = [row for row, group in enumerate(self._rows) if not group][: len(self._waiting)]
        for row in free:
            self._rows[row] = self._waiting.popleft()
        examples = [replace(read_as_input(self._rows[row][0].request.prompt_ids), fields={"row": row}) for row in free]
        for micro_batch in PackedCollator().group(examples, PROMPT_TOKEN_BUDGET):
            logits = self._decoder.compute_logits(self._collate_prompts(micro_batch))
            completions = [each for example in micro_batch for each in self._rows[example.fields["row"]]]
            append_next_tokens(completions, logits.repeat_interleave(self._cache.shape.slots, dim=0), self._tokenizer)

    def _collate_prompts(self, examples: Sequence[Example]) -> PackedDecodingBatch:
        batch = PackedCollator().collate(examples, self._device)
        places = batch.targets.places
        rows = np.repeat([example.fields["row"] for example in examples], list(map(len, places)))
        positions = np.concatenate([np.arange(len(place)) for place in places])
        indices = (to_device(each, self._device) for each in (np.concatenate(places), rows, positions))
        writer = PromptWriter(self._cache, *indices)
        last_tokens = batch.targets.positions
        return PackedDecodingBatch(
            batch.input_ids, batch.position_ids, batch.segments, writer, last_tokens, batch.images
        )

    def _drop_free_rows(self) -> None:
        """Moves the rows in use to the front, once they are at most half."""
        in_use = [row for row, group in enumerate(self._rows) if group]
        if 2 * len(in_use) <= len(self._rows):
            for target, source in enumerate(in_use):
                if target != source:
                    self._cache.move_row(source, target)
            self._rows = [self._rows[row] for row in in_use]

    def _sample_tokens(self) -> None:
        """Samples several tokens for every slot. Those of a slot that has ended meanwhile are thrown away."""
        lengths = np.array([max((len(each.ids) for each in group), default=0) for group in self._rows])
        prompt_lengths = np.array([len(group[0].request.prompt_ids) if group else 0 for group in self._rows])
        left = (
            group[0].request.max_new_tokens - length for group, length in zip(self._rows, lengths, strict=True) if group
        )
        count = min(CPU_TOKENS_PER_WAIT if self._device.type == "cpu" else ACCELERATOR_TOKENS_PER_WAIT, *left)
        token_pass = self._get_pass(int(prompt_lengths.max()), int(lengths.max()) + count - 1)
        tokens, noise = self._list_inputs(count)
        token_pass.start(tokens, prompt_lengths, lengths)
        drawn = []
        for uniform in to_device(noise.T, self._device, np.float64):
            next_tokens, log_probs = sample_token(token_pass.compute_logits(), uniform, self._params)
            token_pass.advance(next_tokens)
            drawn += [next_tokens.double(), log_probs.double()]
        by_row = torch.stack(drawn, dim=1).view(len(self._rows), -1, count, 2).tolist()
        for group, by_slot in zip(self._rows, by_row, strict=True):
            for completion, pairs in zip(group, by_slot, strict=False):
                for token, log_prob in pairs:
                    completion.append(int(token), log_prob, self._tokenizer)

    def _list_inputs(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns each slot's last token, and its next uniform numbers. Those of a slot that has ended are zero."""
        slots = self._cache.shape.slots
        tokens = np.zeros(len(self._rows) * slots, dtype=np.int64)
        noise = np.zeros((len(tokens), count))
        for row, group in enumerate(self._rows):
            for slot, completion in enumerate(group, start=row * slots):
                if not completion.finish_reason:
                    tokens[slot] = completion.ids[-1]
                    noise[slot] = completion.noise[len(completion.ids) :][:count]
        return tokens, noise

    def _get_pass(self, prompt_length: int, completion_length: int) -> "_TokenPass":
        step = GRAPH_LENGTH_STEP if self._records else LENGTH_STEP
        whole = self._cache.shape
        prompt_length = min(_round_up(prompt_length, step), whole.prompt_length)
        completion_length = min(_round_up(completion_length, step), whole.completion_length)
        in_use = CacheShape(len(self._rows), whole.slots, prompt_length, completion_length)
        if not self._pass or self._pass.in_use != in_use:
            self._pass = None  # which frees its graph's memory first
            self._cache.clear_up_to(completion_length)
            self._pass = _TokenPass(self._decoder, self._cache, in_use, records=self._records)
        return self._pass


class _TokenPass:
    """The forward pass over one token of each slot, for one shape. Its inputs are changed in place."""

    def __init__(self, decoder: PackedDecoder, cache: KvCache, in_use: CacheShape, *, records: bool) -> None:
        self.in_use = in_use
        self._decoder = decoder
        self._cache = cache
        self._records = records
        self._replay: Pass | None = None
        self._device = decoder.engine.ranks.device
        sizes = [in_use.rows * in_use.slots, *[in_use.rows] * 3]
        self._inputs = torch.zeros(sum(sizes), dtype=torch.int64, device=self._device)
        self._tokens, self._prompt_lengths, self._steps, self._is_in_use = self._inputs.split(sizes)
        self._segments = Segments([Segment(1, None)] * sizes[0])

    def start(self, tokens: np.ndarray, prompt_lengths: np.ndarray, lengths: np.ndarray) -> None:
        """Sets the inputs. `lengths` are those of each row's completions so far, and 0 for a free row."""
        inputs = np.concatenate([tokens, prompt_lengths, (lengths - 1).clip(min=0), lengths > 0])
        self._inputs.copy_(to_device(inputs, self._device))

    def advance(self, tokens: Tensor) -> None:
        self._tokens.copy_(tokens)
        self._steps += self._is_in_use

    def compute_logits(self) -> Tensor:
        if self._records and not self._replay:
            replay = self._decoder.recorder.record(self._run)
            self._records = self._decoder.recorder.is_enabled
            self._replay = replay if self._records else None
        return (self._replay or self._run)()

    def _run(self) -> Tensor:
        positions = (self._prompt_lengths + self._steps).repeat_interleave(self.in_use.slots)
        step = DecodingStep(self._cache, self.in_use, self._prompt_lengths, self._steps)
        return self._decoder.compute_logits(
            PackedDecodingBatch(self._tokens[None], positions[None], self._segments, step)
        )


def _round_up(length: int, step: int = LENGTH_STEP) -> int:
    return math.ceil(length / step) * step
