"""The segments of a packed micro-batch, and their description for each kind of attention kernel."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.distributed.mesh import RankGroup

MAX_OUTPUT_FRACTION = 0.9


class Segment(NamedTuple):
    """Consecutive tokens of a packed micro-batch: a sequence, a shared prefix, or what follows one."""

    length: int
    parent: int | None
    """The index of the segment that it continues."""


@dataclass(frozen=True)
class MaskSpec:
    """The description of an attention mask. The model passes it to each layer in place of the mask itself."""

    window: int | None
    """A query attends to the keys that are fewer than this many positions away."""
    is_causal: bool = True
    chunk: int | None = None
    """A query attends only within its own chunk of this many positions, as in Llama 4."""


class PaddedIndex(NamedTuple):
    """The indices that convert between packed tokens and one padded row for each segment."""

    is_real: Tensor
    """False at the padding."""
    to_padded: Tensor
    """For each padded position, the index of a packed token."""
    to_packed: Tensor
    """For each packed token, the index of its padded position."""


class CuSeqlens(NamedTuple):
    """The cumulative lengths for a variable-length kernel, which aligns a segment's queries with its last keys."""

    queries: Tensor
    keys: Tensor
    max_queries: int
    max_keys: int
    key_indices: Tensor | None
    """For each key, the index of its packed token. It is None if the keys are just the packed tokens."""


class OutputRows(NamedTuple):
    """The tokens whose outputs are read, which are all that the last layer must compute."""

    outputs: Tensor
    queries: Tensor
    """In each segment, the tokens from its first output on, since attention aligns queries with the last keys."""
    outputs_among_queries: Tensor
    segments: "Segments"
    """The segments with only those queries."""


class Segments:
    """The segments of one micro-batch. Masks and indices are computed once, and shared by all layers."""

    def __init__(
        self,
        segments: Sequence[Segment],
        cp: RankGroup | None = None,
        *,
        outputs: np.ndarray | None = None,
        query_counts: Sequence[int] | None = None,
    ) -> None:
        """`outputs` are the indices of the tokens whose outputs are read, if those are not all.

        With `query_counts`, only that many of each segment's last tokens have queries.
        """
        self.segments = segments
        self._outputs = outputs
        self._lengths = [segment.length for segment in segments]
        self._query_counts = query_counts or self._lengths
        self.cp = cp or RankGroup()
        """The context-parallel group. Each of its ranks holds an equal, consecutive share of the tokens."""
        self._are_uniform = set(segments) == {Segment(segments[0].length, None)} and not query_counts
        self._masks: dict[tuple[object, ...], Tensor] = {}
        self._cu_seqlens: CuSeqlens | None = None
        self._padded_index: PaddedIndex | None = None
        self._by_chunk: dict[int, Segments] = {}

    @functools.cached_property
    def _starts(self) -> list[int]:
        """The position of each segment's first token in its sequence."""
        return [sum(self.segments[index].length for index in path[:-1]) for path in self._paths]

    def get_output_rows(self, device: torch.device) -> OutputRows | None:
        """Returns None if so many outputs are read that selecting them would save nothing."""
        if self._outputs is None or len(outputs := np.unique(self._outputs)) > MAX_OUTPUT_FRACTION * sum(self._lengths):
            return None
        ends = np.cumsum(self._lengths)
        first_outputs = np.append(outputs, ends[-1])[np.searchsorted(outputs, ends - self._lengths)]
        counts = (ends - first_outputs).clip(min=0)
        queries = np.concatenate([np.arange(end - count, end) for end, count in zip(ends, counts, strict=True)])
        among_queries = to_device(np.searchsorted(queries, outputs), device)
        segments = Segments(self.segments, query_counts=counts.tolist())
        return OutputRows(to_device(outputs, device), to_device(queries, device), among_queries, segments)

    def cut_at_chunks(self, chunk: int) -> "Segments":
        """Returns the same tokens in segments that never cross the edge of a chunk, nor continue across one."""
        if chunk not in self._by_chunk:
            pieces: list[Segment] = []
            last_pieces: list[int] = []
            for start, (length, parent) in zip(self._starts, self.segments, strict=True):
                follows = last_pieces[parent] if parent is not None and start % chunk else None
                edges = [start, *range(start - start % chunk + chunk, start + length, chunk), start + length]
                pieces += [Segment(end - begin, follows if begin == start else None) for begin, end in pairwise(edges)]
                last_pieces.append(len(pieces) - 1)
            self._by_chunk[chunk] = Segments(pieces)
        return self._by_chunk[chunk]

    def split(self, tensor: Tensor) -> Sequence[Tensor]:
        """Returns each segment's part. Independent segments of one length, as in pretraining, become one batch.

        It is one `split`, because the gradient of each separate slice would be as large as the whole tensor.
        """
        if self._are_uniform:
            return [tensor.squeeze(0).unflatten(1, (len(self.segments), -1)).transpose(0, 1)]
        return tensor.split(self._lengths, dim=2)

    def split_queries(self, query: Tensor) -> Sequence[Tensor]:
        """Returns the queries of each segment that has any."""
        return self.split(query) if self._are_uniform else query.split(list(filter(None, self._query_counts)), dim=2)

    def split_visible(self, tensor: Tensor) -> Sequence[Tensor]:
        """Returns the keys, or the values, that each segment with queries attends to."""
        parts = self.split(tensor)
        if self._are_uniform:
            return parts
        return [
            torch.cat([parts[index] for index in path], dim=2) if len(path) > 1 else parts[path[0]]
            for path in self._paths_with_queries
        ]

    @property
    def _paths_with_queries(self) -> list[list[int]]:
        return [path for path, count in zip(self._paths, self._query_counts, strict=True) if count]

    @functools.cached_property
    def _paths(self) -> list[list[int]]:
        """For each segment, the indices of its ancestors and then its own."""
        paths: list[list[int]] = []
        for index, segment in enumerate(self.segments):
            ancestors = [] if segment.parent is None else paths[segment.parent]
            paths.append([*ancestors, index])
        return paths

    def get_shared_mask(self, query: Tensor, key: Tensor, spec: MaskSpec) -> Tensor:
        """Returns the mask of a short segment, whose queries are aligned with its last keys. All layers share it."""
        cache_key = (query.shape[2], key.shape[2], spec, query.dtype)
        if cache_key not in self._masks:
            self._masks[cache_key] = make_mask(query, key, key.shape[2] - query.shape[2], spec)
        return self._masks[cache_key]

    def get_padded_index(self, device: torch.device) -> PaddedIndex:
        if self._padded_index is None:
            lengths = np.array([segment.length for segment in self.segments])
            is_real = np.arange(lengths.max()) < lengths[:, None]
            to_padded = to_device(is_real.cumsum() - 1, device)
            to_packed = to_device(np.flatnonzero(is_real), device)
            self._padded_index = PaddedIndex(to_device(is_real, device, bool), to_padded, to_packed)
        return self._padded_index

    def get_cu_seqlens(self, device: torch.device) -> CuSeqlens:
        if self._cu_seqlens is None:
            query_counts = list(filter(None, self._query_counts))
            indices = np.split(np.arange(sum(self._lengths)), np.cumsum(self._lengths)[:-1])
            visible = [np.concatenate([indices[index] for index in path]) for path in self._paths_with_queries]
            key_counts = list(map(len, visible))
            queries = to_device(np.cumsum([0, *query_counts]), device, np.int32)
            keys = to_device(np.cumsum([0, *key_counts]), device, np.int32)
            key_indices = None if key_counts == self._lengths else to_device(np.concatenate(visible), device)
            self._cu_seqlens = CuSeqlens(queries, keys, max(query_counts), max(key_counts), key_indices)
        return self._cu_seqlens


def make_mask(query: Tensor, key: Tensor, offset: int, spec: MaskSpec) -> Tensor:
    """Returns an additive mask. The first query has the position of the key with the index `offset`."""
    is_visible = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device)
    if spec.is_causal or spec.window:
        is_visible = is_visible.tril(offset if spec.is_causal else offset + (spec.window or 0) - 1)
    if spec.window:
        is_visible = is_visible.triu(offset - spec.window + 1)
    return query.new_full(is_visible.shape, -torch.inf).masked_fill_(is_visible, 0)


def to_device(array: np.ndarray, device: torch.device, dtype: type = np.int64) -> Tensor:
    """Copies an array to the device. A copy to a GPU goes through pinned memory, so that the CPU does not wait."""
    tensor = torch.from_numpy(array.astype(dtype))
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
