"""Reads the options of another trainer's file. Each is either converted or gets a note, so none is dropped silently."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from harness.core.errors import UserError, first_line
from harness.core.settings.base import to_absolute
from harness.settings.composition.yaml_files import MAX_BYTES
from harness.storage.remote.downloads import is_url
from harness.storage.remote.hub import could_be_hub_id

PLACEHOLDER = "FILL_IN"
"""Stands for a path that cannot be determined. A config with it composes, and training then reports it."""


@dataclass(frozen=True)
class ConfigChange:
    """Values for some keys, which are accepted or rejected together."""

    options: str
    """The names of the options that it comes from."""
    values: Mapping[str, object]
    """The values by dotted key."""


class SourceOptions:
    """The options of another trainer's file. It tracks which have been read, and collects notes for the user."""

    def __init__(self, values: Mapping[str, object], file: Path) -> None:
        self._file = file
        self._values = {str(name): value for name, value in values.items() if value is not None}
        self.unread = dict.fromkeys(self._values)
        self.notes: list[tuple[str, str]] = []
        self._aliases: dict[str, str] = {}

    def alias(self, aliases: Mapping[str, str]) -> None:
        """Lets converters read options under the names that transformers has for them. Notes keep the file's names."""
        self._aliases = {standard: own for standard, own in aliases.items() if own in self._values}

    def unnest(self, name: str) -> None:
        """Makes the entries of a mapping options of their own, where the file has no option of that name."""
        for inner, value in self.take(name, dict[str, object], {}).items():
            if value is not None and inner not in self:
                self._values[inner] = value
                self.unread[inner] = None

    def get_own_name(self, name: str) -> str:
        return self._aliases.get(name, name)

    def __contains__(self, name: str) -> bool:
        return self.get_own_name(name) in self._values

    def take(self, name: str, annotation: object, default: object = None) -> Any:
        """Marks an option as read. Returns its value, validated as the type `annotation`, or else the default."""
        name = self.get_own_name(name)
        self.unread.pop(name, None)
        if name not in self:
            return default
        return validate_value(self._values[name], annotation, f"{self._file}: {name}")

    def note(self, name: str, text: str) -> None:
        """Marks an option as read, and records what the user should know about it."""
        name = self.get_own_name(name)
        self.unread.pop(name, None)
        self.notes.append((name, text))

    def find(self, path: str) -> Path | None:
        """Finds a path that is relative to where the trainer was started: this folder, or one above the file."""
        try:
            candidates = [Path(to_absolute(path)), *(folder / path for folder in self._file.absolute().parents[:-1])]
            return next((candidate for candidate in candidates if candidate.exists()), None)
        except (OSError, ValueError):  # it is too long, or not a path at all
            return None

    def take_model_name(self, option: str) -> str:
        return self.resolve_name(option, self.take(option, str))

    def resolve_name(self, option: str, name: str) -> str:
        """Returns the absolute path of a local model, adapter or dataset, and any other name unchanged."""
        if path := self.find(name):
            return str(path)
        if not (is_url(name) or could_be_hub_id(name)):
            self.note(option, f"There is no {name} here. Correct that path in the experiment")
        return name

    def take_renamed(self, keys: Mapping[str, str], defaults: Mapping[str, object]) -> Iterator[ConfigChange]:
        """Converts the options that differ from a key only in name. `defaults` are the other trainer's."""
        for name, key in keys.items():
            if (value := self.take(name, object, defaults.get(name))) is not None:
                yield ConfigChange(name, {key: value})


def validate_value(value: object, annotation: Any, location: str) -> Any:
    """Returns the value as the type `annotation`. An error names `location`."""
    config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
    try:
        return TypeAdapter(annotation, config=config).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        location = ".".join([location, *map(str, problem["loc"])])
        raise UserError(f"{location} {problem['msg'].removeprefix('Input ')}. Correct it.") from None


def read_json_object(file: Path) -> dict[str, object]:
    """Reads a JSON file of limited size whose content must be an object."""
    try:
        with file.open("rb") as stream:
            return dict(validate_value(json.loads(stream.read(MAX_BYTES)), dict[str, object], str(file)))
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{file} is not a JSON object of at most {MAX_BYTES >> 20} MiB: {first_line(error)}") from None
