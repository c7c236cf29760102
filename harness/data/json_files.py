"""JSON Lines, and JSON arrays of any size."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from harness.data.rows import MAX_ROW_SIZE, BadRowError, Place, Row, is_too_deep, too_deep, too_large
from harness.data.text_files import numbered_lines
from harness.errors import UserError

CHUNK = 2**20
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
# One object on one line, or the start of one. A pretty-printed object opens with a brace alone.
OPENS_JSON_LINES = re.compile(r'[\s\ufeff]*\{ *["}]')


class _WrittenNumber(float):
    """An answer of 1.10 is trained on as 1.10."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


DECODER = json.JSONDecoder(parse_float=_WrittenNumber, strict=False)  # not strict: people paste tabs into strings


def read_json(text: TextIO, file: Path, opening: str) -> Iterator[Row]:
    """Files are misnamed often enough that `opening`, the start of the text, decides how it is read."""
    return _read_lines(text, file) if OPENS_JSON_LINES.match(opening) else _ValueStream(text, file).rows()


def _read_lines(text: TextIO, file: Path) -> Iterator[Row]:
    for place, line in numbered_lines(text, file):
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        try:
            yield _as_row(place, DECODER.decode(line))
        except RecursionError:
            raise too_deep(place) from None
        except ValueError as error:
            yield Row(place, BadRowError(None, f"not valid JSON ({_reason(error)}). Put one object on each line"))


def _as_row(place: Place, value: Any) -> Row:
    if is_too_deep(value):
        raise too_deep(place)
    if value is None or isinstance(value, dict):
        return Row(place, value or {})
    return Row(place, BadRowError(None, f"expected an object with named fields, found {type(value).__name__}"))


def _reason(error: ValueError) -> str:
    return error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else str(error)


class _ValueStream:
    """The items of arrays, or bare values, decoded one at a time from a window on the text."""

    def __init__(self, text: TextIO, file: Path) -> None:
        self.text, self.file = text, file
        self.window = ""
        self.position = 0
        self.line = 1

    def rows(self) -> Iterator[Row]:
        in_array = False
        while character := self._next_character():
            if character == ("]" if in_array else "["):
                in_array = not in_array
                self._advance_to(self.position + 1)
            else:
                yield _as_row(Place(self.file, self.line), self._decode())
        if in_array:
            raise UserError(f"{Place(self.file, self.line)}: the array is never closed. Is the file cut short?")

    def _next_character(self) -> str:
        while True:
            self._advance_to(BETWEEN_VALUES.match(self.window, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.window) or not self._read_more():
                return self.window[self.position : self.position + 1]

    def _decode(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self.window, self.position)
            except RecursionError:
                raise too_deep(Place(self.file, self.line)) from None
            except ValueError as error:
                at = getattr(error, "pos", self.position)
                ran_out = at > len(self.window) - 16 or str(error).startswith("Unterminated")
                place = Place(self.file, self.line + self.window.count("\n", self.position, at))
                if not (ran_out and self._read_more()):
                    raise UserError(f"{place}: not valid JSON ({_reason(error)}). Mend the file there.") from None
            else:
                self._advance_to(end)
                return value

    def _read_more(self) -> bool:
        unread = self.window[self.position :]
        if len(unread) > MAX_ROW_SIZE:
            raise too_large(Place(self.file, self.line))
        # Doubling keeps a long row linear in time.
        more = self.text.read(min(max(CHUNK, len(unread)), MAX_ROW_SIZE + 1 - len(unread)))
        self.window, self.position = unread + more, 0
        return bool(more)

    def _advance_to(self, position: int) -> None:
        self.line += self.window.count("\n", self.position, position)
        self.position = position
