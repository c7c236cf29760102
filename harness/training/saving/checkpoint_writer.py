"""Writes a checkpoint from all ranks. Each tensor is whole, under its own name, in the file of one of them."""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from harness.core.errors import RunError
from harness.distributed.context import DistContext
from harness.storage import tensors
from harness.storage.atomic import atomic_write, wrap_write_errors
from harness.storage.cache import hash_json
from harness.storage.checksums import Checksum, ChecksumRecorder
from harness.storage.run_folder import CHECKPOINT_MANIFEST, FORMAT

PartState = Iterable[tuple[str, object]]
"""The entries of one part: tensors, values that JSON can hold, and paths of folders to copy."""
MIN_SHARED_BYTES = 2**20
"""Rank 0 writes the smaller tensors. They include those that differ between ranks, such as BatchNorm's statistics."""


def write_checkpoint(
    folder: Path,
    step: int,
    run: Mapping[str, object],
    parts: Mapping[str, PartState],
    ranks: DistContext,
    shared_parts: Collection[str],
) -> None:
    """Writes a checkpoint atomically. All ranks must call it, and all raise the `RunError` if one cannot write.

    The `shared_parts` are those that give the same entries on every rank, in the same order. Rank 0 writes the others.
    """
    with ExitStack() as atomic:

        def begin() -> Path:
            temp = atomic.enter_context(atomic_write(folder))
            with wrap_write_errors(folder):
                temp.mkdir()
            return temp

        temp = ranks.run_on_main(begin)
        can_write = ranks.gather(temp.is_dir())  # a node may have a disk of its own
        writers = [rank for rank, sees_folder in enumerate(can_write) if sees_folder]
        writer = _RankWriter(temp, ranks.rank)
        values = {
            name: writer.write_part(name, state, writers if name in shared_parts else [0])
            for name, state in parts.items()
        }
        reports = ranks.gather(writer.finish())

        def finish() -> None:
            if error := next(filter(None, (report.error for report in reports)), None):
                raise RunError(f"Could not write {folder}: {error}.")
            if any(report.keys[name] != writer.keys[name] for report in reports for name in shared_parts):
                raise RunError(f"Could not write {folder}: the ranks do not hold the same tensors.")
            written = {
                name: {
                    "values": values[name],
                    "files": sorted(file for report in reports for file in report.files[name]),
                }
                for name in parts
            }
            all_checksums = {file: checksum for report in reports for file, checksum in report.checksums.items()}
            manifest = {"format": FORMAT, "step": step, "run": run, "parts": written, "checksums": all_checksums}
            with atomic:  # leaving it renames the folder
                (temp / CHECKPOINT_MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")

        ranks.run_on_main(finish)


class _RankReport(NamedTuple):
    """What one rank has written."""

    files: dict[str, list[str]]
    keys: dict[str, str]
    """For each part, a hash of the names of all the tensors that the rank saw."""
    checksums: dict[str, Checksum]
    error: str | None


class _RankWriter:
    """Writes one rank's files. After an error it only takes part in the gathering, so that no other rank hangs."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder = folder
        self._rank = rank
        self._checksums = ChecksumRecorder(folder)
        self.files: dict[str, list[str]] = {}
        self.keys: dict[str, str] = {}
        self.error: str | None = None

    def write_part(self, name: str, state: PartState, writers: list[int]) -> dict[str, object]:
        """Writes this rank's share of the part's tensors, and returns the part's JSON values."""
        self.files[name] = []
        values: dict[str, object] = {}
        pending: dict[str, Tensor] = {}
        pending_bytes = dict.fromkeys(writers, 0)
        keys = []
        for key, value in state:
            if isinstance(value, Tensor):
                keys.append(key)
                owner = min(writers, key=pending_bytes.__getitem__) if value.nbytes >= MIN_SHARED_BYTES else 0
                pending_bytes[owner] += value.nbytes
                if owner == self._rank:  # small ones are copied, since 8-bit optimizers share their tables
                    pending[key] = value.detach().to("cpu", copy=value.nbytes < MIN_SHARED_BYTES).contiguous()
                # All ranks write at the same time, or each in turn would keep the others waiting at the next gather.
                if pending_bytes[owner] >= tensors.SHARD_BYTES:
                    self._write_file(name, pending)
                    pending_bytes = dict.fromkeys(writers, 0)
            elif not isinstance(value, Path):
                values[key] = value
            elif self._rank == 0:
                self._copy_folder(value, key)
        self._write_file(name, pending)
        self.keys[name] = hash_json(keys)
        return values

    def _write_file(self, part: str, pending: dict[str, Tensor]) -> None:
        """Writes the pending tensors, and forgets them."""
        stem = f"{part}-rank{self._rank}" if self._rank else part
        file = self._folder / f"{stem}-{len(self.files[part]) + 1:05}.safetensors"
        if pending and not self.error:
            try:
                tensors.save_tensors(pending, file)
                with file.open("rb") as written:  # rank 0 could not flush another node's cache
                    os.fsync(written.fileno())
                self.files[part].append(file.name)
                self._checksums.add(file)
            except OSError as error:
                self.error = str(error.strerror or error)
        pending.clear()

    def _copy_folder(self, source: Path, name: str) -> None:
        try:
            for file in filter(Path.is_file, shutil.copytree(source, self._folder / name).rglob("*")):
                self._checksums.add(file)
        except OSError as error:
            self.error = str(error.strerror or error)

    def finish(self) -> _RankReport:
        try:
            return _RankReport(self.files, self.keys, self._checksums.get_added(), self.error)
        except OSError as error:
            return _RankReport(self.files, self.keys, {}, self.error or str(error.strerror or error))
