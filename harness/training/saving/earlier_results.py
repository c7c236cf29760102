"""Preserving a run's existing result before the run continues and writes a new one."""

import json
import logging
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from harness.storage.atomic import atomic_write, move_keeping_links, wrap_write_errors
from harness.storage.checksums import find_checksum_mismatch
from harness.storage.result_manifest import DamagedResultError, read_result_manifest
from harness.storage.run_folder import RunFolder
from harness.storage.stable_links import redirect_stable_links

log = logging.getLogger(__name__)

REPLACED = "replaced"


def keep_earlier_result(folder: RunFolder, total_steps: int, *, is_damaged: bool) -> None:
    """Moves `model/` into `earlier/`, with all that the user has put in it.

    If a finished run is being made longer, its record, config, metrics and predictions are copied there too, so that
    the earlier result is a finished run of its own.
    """
    if not folder.holds_run():
        return
    record = folder.read_record()
    is_longer = record["total_steps"] != total_steps
    if record["status"] == "finished" and is_longer:
        kept = _copy_run_records(folder, record["metrics"]["step"])
    else:
        kept = _find_unused_folder(folder, REPLACED)
    if folder.model.exists():
        with wrap_write_errors(kept.model):
            kept.path.mkdir(parents=True, exist_ok=True)
            if is_longer or not is_damaged:  # otherwise `model/` gets the same weights again
                redirect_stable_links(folder, kept.model)
            move_keeping_links(folder.model, kept.model)
        log.info("The run's earlier model is kept in %s.", kept.model)


def restore_configs(folder: RunFolder, tmp: Path, cache: Path) -> None:
    """If `tmp` has the weights of a result that it replaces, gives it that result's configs too.

    A config names library versions and paths, and is part of the fingerprint by which other runs find the result.
    """
    for replaced in folder.earlier.glob(f"{REPLACED}*/{folder.model.name}"):
        with suppress(DamagedResultError):
            manifest = read_result_manifest(replaced)
            if manifest and not find_checksum_mismatch(tmp, manifest.weights, cache):
                _copy_valid_configs(replaced, tmp)


def _copy_valid_configs(source: Path, destination: Path) -> None:
    for file in destination.rglob("*config.json"):
        with suppress(OSError, ValueError):
            content = (source / file.relative_to(destination)).read_bytes()
            json.loads(content)
            file.write_bytes(content)


def _copy_run_records(folder: RunFolder, step: int) -> RunFolder:
    """Copies the run's record, config, metrics and predictions into `earlier/`, and returns the copy."""
    record = folder.read_record()
    for kept in folder.earlier_results():
        is_copy = kept.holds_run() and kept.read_record() | {"format": 0} == record | {"format": 0}
        if is_copy and not (kept.model.exists() and folder.model.exists()):
            return kept  # an attempt was killed after it had made this copy
    kept = _find_unused_folder(folder, f"step-{step}")
    with atomic_write(kept.path, temp_folder=folder.path) as tmp:
        copy = RunFolder(tmp)
        copy.write_record(record)
        copy.write_config(folder.read_config())
        for file in filter(Path.exists, (folder.metrics_file, folder.samples_file)):
            shutil.copyfile(file, tmp / file.name)
        for subfolder in filter(Path.is_dir, (folder.predictions, folder.examples, folder.plots)):
            shutil.copytree(subfolder, tmp / subfolder.name)
    return kept


def _find_unused_folder(folder: RunFolder, name: str) -> RunFolder:
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return RunFolder(next(folder.earlier / name for name in names if not (folder.earlier / name).exists()))
