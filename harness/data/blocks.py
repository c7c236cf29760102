"""Documents laid end to end, and cut into blocks. That comes after the split, so no document is on both sides."""

import numpy as np

from harness.contracts import Example, Tokens
from harness.data.table import Table
from harness.storage.cache import digest, short_hash


class Blocks(Table):
    def __init__(self, table: Table, rows: np.ndarray, length: int) -> None:
        """The remainder is dropped, unless it is all there is."""
        self._table, self._rows = table, rows
        self._ends = np.cumsum(table.lengths[rows], dtype=np.int64)
        total = int(self._ends[-1]) if len(rows) else 0
        self._length = min(length, total)
        self.lengths = np.full(total // self._length if total > 1 else 0, self._length)
        content = digest(table.report["tokens_sha256"], short_hash(rows.tobytes()), length)
        self.report = table.report | {"tokens_sha256": content}

    def __getitem__(self, row: int) -> Example:
        start = int(row) * self._length
        first, last = np.searchsorted(self._ends, [start, start + self._length - 1], side="right")
        ids = np.concatenate([self._table[piece].sequences[0].ids for piece in self._rows[first : last + 1]])
        skipped = start - (int(self._ends[first - 1]) if first else 0)
        return Example((Tokens(ids[skipped : skipped + self._length], np.arange(self._length) > 0),))

    def image_counts(self) -> np.ndarray:
        return np.zeros_like(self.lengths)

    def count_tokens(self, rows: np.ndarray) -> tuple[int, int]:
        return len(rows) * self._length, len(rows) * (self._length - 1)
