"""Writes a report's files into a folder that may also hold the user's, without ever overwriting the user's work."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from harness.storage.atomic import atomic_write, wrap_write_errors, write_text

RECORD = ".harness-written.json"
"""The file that lists the hashes of what the harness has written in a folder."""


class OutputFolder:
    """A folder in which a file is replaced only if the harness wrote it and nobody has changed it since.

    If a name is taken by any other file, `report.tex` becomes `report.new.tex`, then `report.new-2.tex`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.diverted: dict[Path, Path] = {}
        """Maps each file that was left alone to the one that was written in its place."""

    def write(self, name: str, content: str | bytes) -> Path:
        """Writes the file under the first of its names that loses nothing, and returns that path."""
        data = content.encode() if isinstance(content, str) else content
        default = self.path / name
        file = next(path for path in _list_candidate_paths(default) if self._may_replace(path, data))
        # The record comes first, so that a kill between the two writes leaves a file that is still recognised.
        self._record(file, data)
        with atomic_write(file) as tmp:
            tmp.write_bytes(data)
        self._remove(earlier for earlier in self.versions(name) if earlier != file)
        if file == default:
            self.diverted.pop(default, None)
        else:
            self.diverted[default] = file
        return file

    def discard(self, name: str) -> None:
        """Removes what was written under this name, unless it has been changed since."""
        self._remove(self.versions(name))

    def discard_others(self, subfolder: str, kept: Iterable[Path]) -> None:
        """Removes what only an earlier report wrote in a subfolder, unless it has been changed since."""
        recorded = {self.path / key for key in self._read_record()}
        self._remove(sorted(file for file in recorded - set(kept) if file.parent == self.path / subfolder))

    def versions(self, name: str) -> list[Path]:
        """Returns the files that exist under the name or one of its alternatives, with unchanged output first."""
        default = self.path / name
        recorded = {self.path / key for key in self._read_record()}
        files = {default, *(path for path in recorded if _is_alternative(path, default))}
        return sorted(
            (path for path in files if path.is_file()), key=lambda path: (not self._is_unchanged_output(path), path)
        )

    def subfolder(self, name: str) -> str:
        """Returns the name, or an alternative if a file has it."""
        return next(path.name for path in _list_candidate_paths(self.path / name) if path.is_dir() or _is_free(path))

    def _may_replace(self, file: Path, data: bytes) -> bool:
        """Returns whether nothing would be lost. Equal content counts, which covers a report that has no record."""
        return _is_free(file) or self._is_unchanged_output(file) or _hash_file(file) == _hash(data)

    def _is_unchanged_output(self, file: Path) -> bool:
        return _hash_file(file) in self._read_record().get(self._key(file), ())

    def _remove(self, files: Iterable[Path]) -> None:
        for file in filter(self._is_unchanged_output, files):
            with wrap_write_errors(file):
                file.unlink(missing_ok=True)

    def _record(self, file: Path, data: bytes) -> None:
        hashes = {_hash(data), _hash_file(file) or _hash(data)}
        record = self._read_record() | {self._key(file): sorted(hashes)}
        write_text(self.path / RECORD, json.dumps(record, indent=2) + "\n")

    def _read_record(self) -> dict[str, list[str]]:
        """Returns the hashes by file. If the record is missing or damaged, every file counts as the user's."""
        with suppress(OSError, ValueError, AttributeError, TypeError):
            stored = json.loads((self.path / RECORD).read_text(encoding="utf-8"))
            return {key: [str(each) for each in hashes] for key, hashes in stored.items()}
        return {}

    def _key(self, file: Path) -> str:
        return file.relative_to(self.path).as_posix()


def _list_candidate_paths(default: Path) -> Iterator[Path]:
    yield default
    yield default.with_stem(f"{default.stem}.new")
    for number in itertools.count(2):
        yield default.with_stem(f"{default.stem}.new-{number}")


def _is_alternative(path: Path, default: Path) -> bool:
    return (path.parent, path.suffix) == (default.parent, default.suffix) and path.stem.startswith(
        f"{default.stem}.new"
    )


def _is_free(path: Path) -> bool:
    return not path.exists() and not path.is_symlink()


def _hash_file(file: Path) -> str | None:
    """Returns the file's hash, or None for a link, a folder or an unreadable file, none of which the harness wrote."""
    if file.is_symlink() or not file.is_file():
        return None
    try:
        return _hash(file.read_bytes())
    except OSError:
        return None


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
