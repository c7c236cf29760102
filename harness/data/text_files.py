"""Opening a file, compressed or not, as text."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO

import chardet
import pyarrow as pa

from harness.data.rows import MAX_ROW_SIZE, Place, Warn, too_large

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
USUAL_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
SAMPLE_BYTES = 200_000


def open_bytes(file: Path) -> IO[bytes]:
    stream: IO[bytes] = pa.input_stream(file, compression=COMPRESSIONS.get(file.suffix.lower()))
    return stream


def open_text(file: Path, encoding: str, newline: str | None = None) -> TextIO:
    return io.TextIOWrapper(open_bytes(file), encoding, newline=newline)


def encoding_of(file: Path, warn: Warn) -> str:
    with open_bytes(file) as stream:
        encoding = chardet.detect(stream.read(SAMPLE_BYTES), include_encodings=USUAL_ENCODINGS)["encoding"]
    if encoding == "Windows-1252":
        warn("is not UTF-8, and is read as cp1252. If that is wrong, set data.encoding")
    return "utf-8" if encoding in (None, "ascii") else str(encoding)  # only a sample was ASCII


def numbered_lines(text: TextIO, file: Path) -> Iterator[tuple[Place, str]]:
    lines = iter(lambda: text.readline(MAX_ROW_SIZE + 1), "")
    for number, line in enumerate(lines, start=1):
        if len(line) > MAX_ROW_SIZE:
            raise too_large(Place(file, number))
        yield Place(file, number), line
