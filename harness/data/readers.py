"""Rows from any supported file, streamed, with their text exactly as it was saved."""

from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from harness.config.data import Reading
from harness.data.columns import known_columns
from harness.data.csv_files import read_csv
from harness.data.json_files import read_json
from harness.data.rows import MAX_ROW_SIZE, BadRowError, Place, Row, RunningText, Warn, is_blank, too_large
from harness.data.text_files import COMPRESSIONS, encoding_of, numbered_lines, open_bytes, open_text
from harness.errors import UserError, first_line

FORMATS = {
    ".jsonl": "json", ".ndjson": "json", ".json": "json",
    ".csv": "csv", ".tsv": "csv",
    ".parquet": "parquet",
    ".txt": "text",
}  # fmt: skip
TEXT_STRETCH = 2**16
PARQUET_BATCH_ROWS = 256


def format_of(file: Path) -> str | None:
    name = file.with_suffix("") if file.suffix.lower() in COMPRESSIONS else file
    return FORMATS.get(name.suffix.lower())


def read_rows(file: Path, reading: Reading, warn: Warn) -> Iterator[Row]:
    """Blank lines and empty rows are left out."""
    last = 0
    try:
        for row in _read(file, reading, warn):
            last = row.place.number
            if isinstance(row.content, BadRowError) or not all(map(is_blank, row.content.values())):
                yield row
    except UnicodeError as error:
        raise UserError(
            f"{file}, after line {last}: the text is not valid {getattr(error, 'encoding', 'Unicode')}. "
            "Save it as UTF-8, or name its encoding, as in data.encoding=cp1252."
        ) from None
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{file} cannot be read: {first_line(error)}. Is it what its name says, and whole?") from None


def _read(file: Path, reading: Reading, warn: Warn) -> Iterator[Row]:
    kind = format_of(file)
    if kind != "text" and reading.text_unit != "file":
        warn("is not plain text, so data.text_unit does not apply")
    if kind == "parquet":
        yield from _read_parquet(file)
        return
    with open_text(file, reading.encoding or encoding_of(file, warn), newline="" if kind == "csv" else None) as text:
        if kind == "csv":
            yield from read_csv(text, file, known_columns(reading), warn)
        elif kind == "json":
            with open_text(file, text.encoding) as second_look:
                yield from read_json(text, file, second_look.read(TEXT_STRETCH))
        elif reading.text_unit == "line":
            yield from (Row(place, {"text": line.strip()}) for place, line in numbered_lines(text, file))
        else:
            yield from _read_running_text(text, file)


def _read_running_text(text: TextIO, file: Path) -> Iterator[Row]:
    stretches = iter(lambda: text.read(TEXT_STRETCH) + text.readline(TEXT_STRETCH), "")
    line = 1
    for stretch, following in pairwise(chain(stretches, [""])):
        piece = RunningText(stretch)
        piece.ends_document = not following
        yield Row(Place(file, line), {"text": piece})
        line += stretch.count("\n")


def _read_parquet(file: Path) -> Iterator[Row]:
    # Parquet is read from its end, so one that was compressed again has to be unpacked whole.
    source = pa.BufferReader(open_bytes(file).read()) if file.suffix.lower() in COMPRESSIONS else file
    with pq.ParquetFile(source, buffer_size=2**20, pre_buffer=False) as parquet:
        _check_row_sizes(parquet.metadata, file)
        batches = parquet.iter_batches(PARQUET_BATCH_ROWS)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            yield Row(Place(file, number, "row"), {name: _without_nulls(value) for name, value in row.items()})


def _check_row_sizes(metadata: Any, file: Path) -> None:
    """Before anything is unpacked, and so only by the mean of each group of rows."""
    first = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        if group.total_byte_size > MAX_ROW_SIZE * max(group.num_rows, 1):
            raise too_large(Place(file, first, "row"))
        first += group.num_rows


def _without_nulls(value: Any) -> Any:
    """Parquet gives every struct the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
