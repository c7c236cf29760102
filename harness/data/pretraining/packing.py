"""Packs documents into blocks of equal length. This follows the split, so no document is on both sides."""

import math

import numpy as np

from harness.core.requirements import RowView
from harness.core.types import Example, Tokens
from harness.data.token_cache import DerivedTable, TokenTable
from harness.storage.cache import hash_json, hash_to_int


class PackedBlocks(DerivedTable):
    """A table whose rows are fixed-length blocks of the concatenated documents of another table.

    The remainder is dropped, unless it is all there is. With `stream_length`, each row is a whole stream.
    """

    def __init__(self, table: TokenTable, rows: np.ndarray, length: int, view: RowView) -> None:
        self._table = table
        self._rows = rows
        self._ends = np.cumsum(table.lengths[rows], dtype=np.int64)
        total = int(self._ends[-1]) if len(rows) else 0
        stays_in_document = view.random_windows or view.stream_length
        self._span = (self._find_common_length(at_least=length) if stays_in_document else 0) or total
        """The tokens are divided into spans of this length, and no block crosses from one into the next."""
        self.length = min(_compute_stream_length(length, view.stream_length or 1, self._span), self._span)
        self._span_count = total // self._span if total > 1 else 0
        self._blocks_per_span = self._span // self.length if total > 1 else 0
        self.lengths = np.full(self._span_count * self._blocks_per_span, self.length)
        content = hash_json(table.report["tokens_sha256"], hash_to_int(rows.tobytes()), self.length, self._span)
        self.report = table.report | {"tokens_sha256": content}

    def _find_common_length(self, at_least: int) -> int:
        """Returns the length of the documents if all have the same one and it holds a block, and otherwise 0."""
        lengths = np.diff(self._ends[self._table.ends_document(self._rows)], prepend=0)
        is_even = len(lengths) and lengths.sum() == self._ends[-1] and np.ptp(lengths) == 0
        return int(lengths[0]) if is_even and lengths[0] >= at_least else 0

    def __getitem__(self, row: int) -> Example:
        return self.in_epoch(row, 0)

    def in_epoch(self, row: int, epoch: int) -> Example:
        span, block = divmod(int(row), self._blocks_per_span)
        return self._read_block(span * self._span + block * self.length, epoch)

    def draw_window(self, random: np.random.Generator, epoch: int) -> Example:
        """Returns a block that starts at a random token."""
        span, start = random.integers([self._span_count, self._span - self.length + 1])
        return self._read_block(int(span * self._span + start), epoch)

    def _read_block(self, start: int, epoch: int) -> Example:
        end = start + self.length
        pieces = []
        first, last = np.searchsorted(self._ends, [start, end - 1], side="right")
        for index in range(first, last + 1):
            ids = self._table.in_epoch(self._rows[index], epoch).sequences[0].ids
            offset = int(self._ends[index]) - len(ids)
            pieces.append(ids[max(start - offset, 0) : end - offset])
        return Example((Tokens(np.concatenate(pieces).astype(np.int32), np.arange(self.length) > 0),))

    def image_counts(self) -> np.ndarray:
        return np.zeros_like(self.lengths)

    def count_tokens(self, rows: np.ndarray) -> tuple[int, int]:
        return len(rows) * self.length, len(rows) * (self.length - 1)


def _compute_stream_length(block_length: int, wanted: int, available: int) -> int:
    """Returns the length of enough whole blocks for `wanted` supervised tokens. Consecutive blocks share a token."""
    targets = block_length - 1
    return max(1, min(math.ceil(wanted / targets), (available - 1) // targets)) * targets + 1
