"""The size and SHA-256 of each file in a folder, recorded when it is written and compared when it is read."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

from harness.storage.cache import cached_file_hash, hash_file

HASHING_THREADS = 8


class Checksum(TypedDict):
    """The size and SHA-256 of one file."""

    size: int
    sha256: str


class ChecksumRecorder:
    """Hashes the files of a folder in background threads, while the next ones are still being written."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._threads = ThreadPoolExecutor(HASHING_THREADS)
        self._digests: dict[Path, Future[str]] = {}

    def add(self, file: Path) -> None:
        """Starts to hash a file that is complete."""
        if file not in self._digests:
            self._digests[file] = self._threads.submit(hash_file, file)

    def finish(self) -> dict[str, Checksum]:
        """Returns the checksum of every file in the folder, by its relative path."""
        for file in filter(Path.is_file, self._folder.rglob("*")):
            self.add(file)
        return self.get_added()

    def get_added(self) -> dict[str, Checksum]:
        """Returns the checksums of the files that were added. No other may be added afterwards."""
        self._threads.shutdown()
        return {
            file.relative_to(self._folder).as_posix(): Checksum(size=file.stat().st_size, sha256=digest.result())
            for file, digest in sorted(self._digests.items())
        }


def find_checksum_mismatch(folder: Path, checksums: Mapping[str, Checksum], cache: Path) -> str | None:
    """Describes the first file that is not as it was recorded. Returns None if all of them are."""
    for name, checksum in checksums.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        size = (folder / name).stat().st_size
        if size != checksum["size"]:
            return f"{name} has {size:,} bytes, and was written with {checksum['size']:,}"
    with ThreadPoolExecutor(HASHING_THREADS) as threads:
        digests = list(threads.map(lambda name: cached_file_hash(folder / name, cache), checksums))
    for name, found in zip(checksums, digests, strict=True):
        if found != checksums[name]["sha256"]:
            return f"{name} does not match its checksum"
    return None
