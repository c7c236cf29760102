"""Tokenised rows in a memory-mapped Arrow file, so that memory does not grow with the data."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from harness.contracts import Example, Tokens

BATCH_TOKENS = 2**18
BATCH_ROWS = 4096
SCHEMA = pa.schema(
    {
        "ids": pa.list_(pa.list_(pa.int32())),
        "supervised": pa.list_(pa.list_(pa.bool_())),
        "fields": pa.large_string(),
        "length": pa.int32(),
        "prompt_key": pa.uint64(),
        "split_key": pa.uint64(),
    }
)


@dataclass(frozen=True)
class Entry:
    example: Example | None
    """None for a dropped row. It stays in the table, so that the split does not depend on what is dropped."""
    prompt_key: int
    split_key: int


class Table:
    longest_possible = 0
    """Where examples gain sequences that `lengths` does not cover."""

    def __init__(self, file: Path) -> None:
        reader = pa.ipc.open_file(pa.memory_map(str(file)))
        rows = reader.read_all()
        self._ids, self._supervised, self._fields = rows["ids"], rows["supervised"], rows["fields"]
        self.lengths: np.ndarray = rows["length"].to_numpy()
        """Of each row's longest sequence; 0 for a dropped row."""
        self.prompt_keys: np.ndarray = rows["prompt_key"].to_numpy()
        self.split_keys: np.ndarray = rows["split_key"].to_numpy()
        last = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)
        self.report: dict[str, Any] = json.loads(last.custom_metadata["report"])

    def count_tokens(self, rows: np.ndarray) -> tuple[int, int]:
        """All those of these rows, and their targets."""
        is_wanted = np.zeros(len(self.lengths), dtype=bool)
        is_wanted[rows] = True
        tokens = targets = start = 0
        for chunk in self._supervised.chunks:
            mask = chunk.filter(is_wanted[start : start + len(chunk)]).flatten().flatten()
            tokens, targets, start = tokens + len(mask), targets + mask.true_count, start + len(chunk)
        return tokens, targets

    def __getitem__(self, row: int) -> Example:
        sequences = zip(self._ids[row], self._supervised[row], strict=True)
        # As copies, so that the file is read now, and not when a pass needs it.
        arrays = ((np.array(ids.values), np.array(mask.values)) for ids, mask in sequences)
        return Example(tuple(Tokens(*pair) for pair in arrays), json.loads(self._fields[row].as_py() or "{}"))


def write_table(file: Path, entries: Iterable[Entry], report: Callable[[], dict[str, Any]]) -> None:
    """`report` is called once the entries are exhausted. It rides on a last, empty batch."""
    content = hashlib.sha256()
    highest_id = 0
    with pa.ipc.new_file(str(file), SCHEMA) as writer:
        for batch in _batches(entries):
            sequences = [entry.example.sequences if entry.example else () for entry in batch]
            for ids, supervised in (sequence for row in sequences for sequence in row):
                content.update(ids.tobytes() + supervised.tobytes())
                highest_id = max(highest_id, int(ids.max()))
            fields = [_as_json(entry.example) for entry in batch]
            content.update("".join(fields).encode())
            columns = {
                "fields": fields,
                "ids": [[sequence.ids for sequence in row] for row in sequences],
                "supervised": [[sequence.supervised for sequence in row] for row in sequences],
                "length": [max((len(sequence.ids) for sequence in row), default=0) for row in sequences],
                "prompt_key": [entry.prompt_key for entry in batch],
                "split_key": [entry.split_key for entry in batch],
            }
            writer.write_batch(pa.record_batch(columns, schema=SCHEMA))
        summary = report() | {"tokens_sha256": content.hexdigest(), "highest_id": highest_id}
        empty = pa.RecordBatch.from_pylist([], schema=SCHEMA)
        writer.write_batch(empty, custom_metadata={"report": json.dumps(summary)})


def _as_json(example: Example | None) -> str:
    return json.dumps(example.fields, default=str) if example and example.fields else ""


def _batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    tokens = 0
    for entry in entries:
        batch.append(entry)
        tokens += sum(len(sequence.ids) for sequence in entry.example.sequences) if entry.example else 0
        if tokens >= BATCH_TOKENS or len(batch) >= BATCH_ROWS:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch
