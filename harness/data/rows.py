"""A raw row as it is read from a file, and the errors that one can cause."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeGuard

from harness.core.errors import UserError

MAX_ROW_SIZE = 256 * 2**20
MAX_NESTING = 128


class BadRowError(Exception):
    """An error that makes one row unusable, while the other rows may be fine."""

    def __init__(self, field: str | None, problem: str) -> None:
        super().__init__(f"field '{field}': {problem}" if field else problem)
        self.field = field
        self.problem = problem

    def __reduce__(self) -> tuple[type["BadRowError"], tuple[str | None, str]]:
        """Lets a row that could not be decoded go to a tokenizing process like any other."""
        return type(self), (self.field, self.problem)

    def at(self, location: "RowLocation") -> str:
        """Returns the message, preceded by the row's location."""
        return f"{location}{',' if self.field else ':'} {self}."


@dataclass(frozen=True)
class RowLocation:
    """The file and the line or row number of a row, for error messages."""

    file: Path
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"


Warn = Callable[[str], None]
"""A callback for warnings about how a file is read. They are cached with the tokens, and logged at every run."""


class TextChunk(str):
    """A chunk of a plain text file that is one long document."""

    ends_document = False


@dataclass(frozen=True)
class Row:
    """The columns of one row, or the error that kept it from being decoded."""

    location: RowLocation
    content: Mapping[str, object] | BadRowError


def make_too_large_error(location: RowLocation) -> UserError:
    return UserError(f"{location}: a row is over the limit of {MAX_ROW_SIZE // 2**20} MiB. Split or remove it.")


def make_too_deep_error(location: RowLocation) -> UserError:
    return UserError(f"{location}: a row nests deeper than the limit of {MAX_NESTING} levels. Remove it.")


def is_too_deep(value: object) -> bool:
    """Returns whether lists and dicts nest deeper than the limit. It does not recurse, so no depth overflows it."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        children: list[object] = []
        has_containers = False
        for item in level:
            if isinstance(item, dict | list):
                has_containers = True
                children += item.values() if isinstance(item, dict) else item
        if not has_containers:
            return False
        level = children
    return True


def is_blank(value: object) -> bool:
    """Returns whether a value is null, white space, or the NaN that pandas writes for a missing value."""
    return not value.strip() if isinstance(value, str) else value is None or value != value


def is_message(value: object) -> TypeGuard[Mapping[str, object]]:
    """Returns whether a value is one turn of a conversation, as opposed to a row or any other object."""
    if not isinstance(value, Mapping):
        return False
    has_role = "role" in value and not value.keys().isdisjoint(("content", "parts", "tool_calls", "function_call"))
    return has_role or {"from", "value"} <= value.keys() or {"type", "content"} <= value.keys()


def drop_nulls(value: object) -> object:
    """Returns the value without null fields. Arrow gives each struct the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: drop_nulls(item) for key, item in value.items() if item is not None}
    return [drop_nulls(item) for item in value] if isinstance(value, list) else value
