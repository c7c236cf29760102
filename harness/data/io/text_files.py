"""Opens files, which may be compressed, and detects their text encoding."""

import codecs
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO

import chardet
import pyarrow as pa

from harness.data.rows import MAX_ROW_SIZE, RowLocation, Warn, make_too_large_error

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
SAMPLE_BYTES = 200_000


def open_bytes(file: Path) -> IO[bytes]:
    stream: IO[bytes] = pa.input_stream(file, compression=COMPRESSIONS.get(file.suffix.lower()))
    return stream


def open_seekable(file: Path) -> IO[bytes]:
    """Opens a file that is read from its end. One that was compressed again has to be unpacked whole."""
    if file.suffix.lower() not in COMPRESSIONS:
        return file.open("rb")
    with open_bytes(file) as stream:
        return io.BytesIO(stream.read())


def open_text(file: Path, encoding: str, newline: str | None = None) -> TextIO:
    return io.TextIOWrapper(open_bytes(file), encoding, newline=newline)


def detect_encoding(file: Path, warn: Warn) -> str:
    """Returns the encoding that the detector finds in the start of the file."""
    with open_bytes(file) as stream:
        sample = stream.read(SAMPLE_BYTES)
    with warnings.catch_warnings(action="ignore"):  # chardet 7 has a new name for this argument, and 6 has not
        encoding = chardet.detect(sample, should_rename_legacy=True)["encoding"]
    # A start in ASCII says nothing about the rest. In UTF-16, such a start has zero bytes.
    if encoding is None or (sample.isascii() and b"\0" not in sample):
        return "utf-8"
    encoding = codecs.lookup(encoding).name
    if not encoding.startswith("utf"):
        warn(f"is not UTF-8, and is read as {encoding}. If that is wrong, set data.encoding")
    return encoding


def read_lines(text: TextIO, file: Path) -> Iterator[tuple[RowLocation, str]]:
    lines = iter(lambda: text.readline(MAX_ROW_SIZE + 1), "")
    for number, line in enumerate(lines, start=1):
        if len(line) > MAX_ROW_SIZE:
            raise make_too_large_error(RowLocation(file, number))
        yield RowLocation(file, number), line
