"""The checkpoint format: `checkpoint.json`, and safetensors files for each named part. A part may add a folder."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from safetensors import SafetensorError

from harness.storage.checksums import find_checksum_mismatch
from harness.storage.run_folder import JsonObject, read_checkpoint_manifest
from harness.storage.tensors import StoredState


class DamagedCheckpointError(Exception):
    """A checkpoint cannot be read, or does not match its checksums."""


@dataclass(frozen=True)
class Checkpoint:
    """An open checkpoint, whose tensors are read on demand."""

    folder: Path
    step: int
    run: JsonObject
    """The description of the run that wrote it: its settings, model and data."""
    parts: Mapping[str, StoredState]

    @classmethod
    def open(cls, folder: Path, cache: Path | None = None) -> Self:
        """Opens a checkpoint. Given the cache of file hashes, it also compares every file with its checksum."""
        try:
            manifest = read_checkpoint_manifest(folder)
            if cache and (mismatch := find_checksum_mismatch(folder, manifest.get("checksums", {}), cache)):
                raise ValueError(mismatch)
            # safetensors compares each file's length with its header, so truncation shows here.
            parts = {
                name: StoredState(part["values"], [folder / file for file in part["files"]])
                for name, part in manifest["parts"].items()
            }
            return cls(folder, manifest["step"], manifest["run"], parts)
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise DamagedCheckpointError(f"{folder} is damaged ({error})") from error
