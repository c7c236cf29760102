"""The cache folder, the hashes that name its entries, and the checksums that show an entry to be intact."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.storage.atomic import atomic_write, remove_stale_temp_files, write_text

SHA256 = re.compile(r"[0-9a-f]{64}")
ATOMIC_WRITE_FOLDERS = (
    "digests/", "downloads/*/", "features/", "images/", "layers/", "layers/*/", "models/", "models/*/", "reference/*/",
    "rows/", "tokens/", "top_k/*/", "weights/",
)  # fmt: skip
SAFETENSORS_TEMP_PATTERN = ".tmp" + "[0-9A-Za-z]" * 6


def get_cache_root(chosen: str | None) -> Path:
    """Returns the cache folder. `chosen` is the value of `data.cache_dir`."""
    if folder := chosen or os.environ.get("HARNESS_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tuneharness"


def hash_json(*values: object) -> str:
    """Returns the SHA-256 of the values' JSON. A value that JSON cannot hold counts as its string."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def hash_to_int(content: bytes) -> int:
    """Returns a 64-bit hash."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def hash_file(path: Path) -> str:
    """Returns the SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached_file_hash(path: Path, cache: Path) -> str:
    """Like `hash_file`, but cached until the file changes, because a large model takes minutes to read."""
    status = path.stat()
    hash_entry = cache / "digests" / hash_json(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    with suppress(OSError, ValueError):
        if SHA256.fullmatch(stored := hash_entry.read_text()):
            return stored
    computed = hash_file(path)
    write_text(hash_entry, computed)
    return computed


@contextmanager
def write_cache_entry(entry: Path) -> Iterator[Path]:
    """Like `atomic_write`, for a file or folder in the cache. Its checksum is stored beside it."""
    with atomic_write(entry) as temp:
        yield temp
        write_text(get_checksum_path(entry), hash_json([hash_file(file) for file in _list_files(temp)]))


def is_cached(entry: Path, cache: Path) -> bool:
    """Returns whether an entry exists and matches its checksum. If it does not, the caller computes it again."""
    try:
        found = hash_json([cached_file_hash(file, cache) for file in _list_files(entry)])
        return get_checksum_path(entry).read_text() == found
    except (OSError, ValueError):
        return False


def get_checksum_path(entry: Path) -> Path:
    return entry.with_name(f".{entry.name}.sha256")


def clean_cache_temp_files(cache: Path) -> None:
    """Deletes the half-written entries that killed processes have left. The user may keep other things in `cache`."""
    for pattern in ATOMIC_WRITE_FOLDERS:
        for folder in cache.glob(pattern):
            remove_stale_temp_files(folder)
    remove_stale_temp_files(cache / "weights", SAFETENSORS_TEMP_PATTERN)


def _list_files(entry: Path) -> list[Path]:
    return sorted(filter(Path.is_file, entry.rglob("*"))) if entry.is_dir() else [entry]
