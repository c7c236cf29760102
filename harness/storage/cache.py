"""Where caches live, and the hashes that name their entries."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from harness.storage.files import write_text


def cache_root(chosen: str | None) -> Path:
    if folder := chosen or os.environ.get("HARNESS_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tuneharness"


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def short_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered_digest(path: Path, cache: Path) -> str:
    """`file_digest`, remembered until the file is touched: a large model takes minutes to read."""
    status = path.stat()
    note = cache / "digests" / digest(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if not note.exists():
        write_text(note, file_digest(path))
    return note.read_text()
