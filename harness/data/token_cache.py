"""The token cache: tokenized rows in a memory-mapped Arrow file, so that memory does not grow with the data."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.core.types import Example, Tokens
from harness.data.report import SourceReport
from harness.storage.cache import hash_to_int
from harness.storage.images import ImageRef

BATCH_TOKENS = 2**18
BATCH_ROWS = 4096
IMAGE_TYPE = pa.struct(
    {"path": pa.string(), "stamp": pa.string(), "id": pa.int64(), "width": pa.int32(), "height": pa.int32()}
)
SCHEMA = pa.schema(
    {
        "ids": pa.list_(pa.list_(pa.int32())),
        "supervised": pa.list_(pa.list_(pa.bool_())),
        "group_sizes": pa.list_(pa.int32()),
        "fields": pa.large_string(),
        "length": pa.int32(),
        "was_cut": pa.bool_(),
        "prompt_key": pa.uint64(),
        "split_key": pa.uint64(),
        "images": pa.list_(IMAGE_TYPE),
        "keys": pa.list_(pa.uint64()),
        "row_number": pa.int64(),
        "columns": pa.large_string(),
    }
)
# An image token's id is a hash of the image, and needs 64 bits.
SCHEMA_WITH_IMAGES = SCHEMA.set(0, pa.field("ids", pa.list_(pa.list_(pa.int64()))))


@dataclass(frozen=True)
class TokenizedRow:
    """One row of the token cache."""

    example: Example | None
    """None for a dropped row, which stays in the table so that the split does not depend on what is dropped."""
    was_cut: bool
    prompt_key: int
    """A hash of the prompt, by which the overlap between splits is measured."""
    split_key: int
    """Rows with the same key stay on the same side of the validation split."""
    images: tuple[ImageRef, ...] = ()
    keys: tuple[int, ...] = ()
    """Hashes by which batch samplers compare rows. For a piece of a document, whether it is the last piece."""
    row_number: int = 0
    """The number of the source's row that it comes from, counted from 1."""
    columns: str = ""
    """The row's other columns as JSON, by which a report can split the scores."""


def compute_key(*values: object) -> int:
    """Returns a 64-bit hash of JSON values."""
    return hash_to_int(json.dumps(values).encode())


class TokenTable:
    """The tokenized examples of one source, read from a cache file."""

    longest_possible = 0
    """An upper bound on the length of any sequences that a subclass adds, which `lengths` does not cover."""

    def __init__(self, file: Path) -> None:
        reader = pa.ipc.open_file(pa.memory_map(str(file)))
        rows = reader.read_all()
        self._ids = rows["ids"]
        self._supervised = rows["supervised"]
        self._fields = rows["fields"]
        self._images = rows["images"]
        self._keys = rows["keys"]
        self._row_numbers = rows["row_number"]
        self._columns = rows["columns"]
        self._group_sizes = rows["group_sizes"]
        self.lengths: np.ndarray = rows["length"].to_numpy()
        """The length of each row's longest sequence, or 0 for a dropped row."""
        self._was_cut = rows["was_cut"]
        self.prompt_keys: np.ndarray = rows["prompt_key"].to_numpy()
        self.split_keys: np.ndarray = rows["split_key"].to_numpy()
        last = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)
        self.report: SourceReport = json.loads(last.custom_metadata["report"])

    def count_tokens(self, rows: np.ndarray) -> tuple[int, int]:
        """Returns the number of tokens in these rows, and the number of supervised tokens."""
        counts = [(len(mask), mask.true_count) for mask in self._read_values(self._supervised, rows)]
        return sum(tokens for tokens, _ in counts), sum(targets for _, targets in counts)

    def get_id(self, row: int) -> str:
        """Returns the number of the source's row, which is the same for every model and stage."""
        return str(self._row_numbers[row].as_py())

    def get_columns(self, row: int) -> dict[str, object]:
        return dict(json.loads(self._columns[row].as_py() or "{}"))

    def get_grouping_keys(self, row: int) -> tuple[int, int]:
        """Returns the row's split key and prompt key. Examples that share either are not independent."""
        return int(self.split_keys[row]), int(self.prompt_keys[row])

    def count_cut(self, rows: np.ndarray) -> int:
        """Returns how many of these rows were cut to the length limit."""
        return int(self._was_cut.take(rows).to_numpy().sum()) if self.report["cut"] else 0

    def count_image_tokens(self, rows: np.ndarray) -> int:
        return sum(pc.less(ids, 0).true_count for ids in self._read_values(self._ids, rows))

    def _read_values(self, column: pa.ChunkedArray, rows: np.ndarray) -> Iterator[pa.Array]:
        """Yields the flattened values of these rows, one Arrow chunk at a time."""
        is_wanted = np.zeros(len(self.lengths), dtype=bool)
        start = 0
        is_wanted[rows] = True
        for chunk in column.chunks:
            yield chunk.filter(is_wanted[start : start + len(chunk)]).flatten().flatten()
            start += len(chunk)

    def keys(self, rows: np.ndarray) -> np.ndarray:
        """Returns the `keys` of these rows, with the shape (rows, keys)."""
        return pc.list_flatten(self._keys.take(rows)).to_numpy().reshape(len(rows), -1)

    def ends_document(self, rows: np.ndarray) -> np.ndarray:
        """Returns whether each row is the last piece of its document. The rows must be pieces of documents."""
        return self.keys(rows)[:, 0] > 0 if len(rows) else np.zeros(0, dtype=bool)

    def in_epoch(self, row: int, epoch: int) -> Example:
        """Returns a row's example for an epoch. Only generated data differs between epochs."""
        return self[row]

    def image_counts(self) -> np.ndarray:
        """Returns the number of images in each row."""
        return pc.list_value_length(self._images).to_numpy()

    def stamps(self) -> Iterator[tuple[str, str]]:
        """Yields the path of each image file that the rows name, with its file stamp at the time of tokenization."""
        for chunk in pc.list_flatten(self._images).chunks:
            yield from zip(chunk.field("path").to_pylist(), chunk.field("stamp").to_pylist(), strict=True)
        yield from self.report.get("unusable_images", {}).items()

    def get_image(self, image_id: int) -> ImageRef | None:
        images, ids, positions = self._image_index
        found = int(np.searchsorted(ids, image_id))
        return ImageRef(**images[positions[found]].as_py()) if found < len(ids) and ids[found] == image_id else None

    @functools.cached_property
    def _image_index(self) -> tuple[pa.ChunkedArray, np.ndarray, np.ndarray]:
        images = pc.list_flatten(self._images)
        return images, *np.unique(pc.struct_field(images, "id").to_numpy(), return_index=True)

    def __getitem__(self, row: int) -> Example:
        sequences = zip(self._ids[row], self._supervised[row], strict=True)
        # Copying reads the file now, on the prefetching thread, and not during the forward pass.
        arrays = ((np.array(ids.values), np.array(mask.values)) for ids, mask in sequences)
        fields = json.loads(self._fields[row].as_py() or "{}")
        return Example(tuple(Tokens(*pair) for pair in arrays), fields, tuple(self._group_sizes[row].as_py()))


class DerivedTable(TokenTable):
    """A base class for tables whose examples are not rows of a file, and so have no columns."""

    def get_id(self, row: int) -> str:
        return str(row + 1)

    def get_columns(self, row: int) -> dict[str, object]:
        return {}

    def get_grouping_keys(self, row: int) -> tuple[int, int]:
        key = hash_to_int(self[row].sequences[0].ids.tobytes())
        return key, key


class PretokenizedTable(DerivedTable):
    """A base class for sources that already hold token ids, and so need no cache file."""

    def __init__(self, lengths: np.ndarray, content: str, hashes: list[str], highest_id: int) -> None:
        self.lengths = lengths
        count = len(lengths)
        self.prompt_keys = self.split_keys = np.arange(count, dtype=np.uint64) + np.uint64(compute_key(content) // 2)
        self.report = {"read": count, "kept": count, "cut": 0, "dropped": {}, "notes": [], "warnings": []}
        self.report |= {"sha256": hashes, "tokens_sha256": content, "highest_id": highest_id}

    def image_counts(self) -> np.ndarray:
        return np.zeros_like(self.lengths)


def write_table(
    file: Path, entries: Iterable[TokenizedRow], get_report: Callable[[], SourceReport], *, is_vlm: bool
) -> None:
    """Writes a cache file. `get_report` is called after the last entry, and is stored with a final, empty batch."""
    content_hash = hashlib.sha256()
    highest_id = 0
    schema = SCHEMA_WITH_IMAGES if is_vlm else SCHEMA
    with pa.ipc.new_file(str(file), schema) as writer:
        for batch in _batch_rows(entries):
            sequences = [entry.example.sequences if entry.example else () for entry in batch]
            for ids, supervised in chain.from_iterable(sequences):
                content_hash.update(ids.tobytes() + supervised.tobytes())
                highest_id = max(highest_id, int(ids.max()))
            fields = [_as_json(entry.example) for entry in batch]
            content_hash.update("".join(fields).encode())
            writer.write_batch(_to_record_batch(batch, fields, schema))
        report = get_report() | {"tokens_sha256": content_hash.hexdigest(), "highest_id": highest_id}
        empty = pa.RecordBatch.from_pylist([], schema=schema)
        writer.write_batch(empty, custom_metadata={"report": json.dumps(report)})


def encode_rows(entries: list[TokenizedRow], note: bytes) -> bytes:
    """Returns rows without images, and a note about them, in Arrow's format."""
    batch = _to_record_batch(entries, [_as_json(entry.example) for entry in entries], SCHEMA)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, SCHEMA) as writer:
        writer.write_batch(batch, custom_metadata={"note": note})
    return bytes(sink.getvalue())


def decode_rows(content: bytes) -> tuple[list[TokenizedRow], bytes]:
    """Returns what `encode_rows` was given."""
    batch, metadata = pa.ipc.open_stream(content).read_next_batch_with_custom_metadata()
    sequences = map(Tokens, _split_sequences(batch["ids"]), _split_sequences(batch["supervised"]))
    counts = pc.list_value_length(batch["ids"]).to_pylist()
    entries = []
    for count, row in zip(counts, batch.drop_columns(["ids", "supervised"]).to_pylist(), strict=True):
        example = Example(tuple(islice(sequences, count)), json.loads(row["fields"] or "{}"), tuple(row["group_sizes"]))
        others = {name: row[name] for name in ("was_cut", "prompt_key", "split_key", "row_number", "columns")}
        entries.append(TokenizedRow(example if count else None, keys=tuple(row["keys"]), **others))
    return entries, metadata["note"]


def _split_sequences(column: pa.Array) -> list[np.ndarray]:
    """Returns the values of each sequence of each row."""
    sequences = column.flatten()
    values = sequences.flatten().to_numpy(zero_copy_only=False)
    return [values[start:end] for start, end in pairwise(sequences.offsets.to_pylist())]


def _to_record_batch(batch: list[TokenizedRow], fields: list[str], schema: pa.Schema) -> pa.RecordBatch:
    sequences = [entry.example.sequences if entry.example else () for entry in batch]
    columns = {
        "fields": fields,
        "group_sizes": [entry.example.group_sizes if entry.example else () for entry in batch],
        "ids": [[sequence.ids for sequence in row] for row in sequences],
        "supervised": [[sequence.supervised for sequence in row] for row in sequences],
        "length": [max((len(sequence.ids) for sequence in row), default=0) for row in sequences],
        "was_cut": [entry.was_cut for entry in batch],
        "prompt_key": [entry.prompt_key for entry in batch],
        "split_key": [entry.split_key for entry in batch],
        "images": [[image._asdict() for image in entry.images] for entry in batch],
        "keys": [entry.keys for entry in batch],
        "row_number": [entry.row_number for entry in batch],
        "columns": [entry.columns for entry in batch],
    }
    return pa.record_batch(columns, schema=schema)


def _as_json(example: Example | None) -> str:
    return json.dumps(example.fields, default=str) if example and example.fields else ""


def _batch_rows(entries: Iterable[TokenizedRow]) -> Iterator[list[TokenizedRow]]:
    batch: list[TokenizedRow] = []
    tokens = 0
    for entry in entries:
        batch.append(entry)
        tokens += sum(len(sequence.ids) for sequence in entry.example.sequences) if entry.example else 0
        if tokens >= BATCH_TOKENS or len(batch) >= BATCH_ROWS:
            yield batch
            batch = []
            tokens = 0
    if batch:
        yield batch
