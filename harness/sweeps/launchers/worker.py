"""The entry point of a worker process, which is one rank of one run."""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from harness.core.errors import Interrupted, RunError, describe_error
from harness.core.settings.base import import_implementation
from harness.distributed.env import DistEnv, read_dist_env
from harness.settings.aggregate import Settings
from harness.settings.plugins import import_files, imported_files
from harness.settings.validation import to_settings
from harness.storage.cache import cached_file_hash, get_cache_root
from harness.sweeps.search.pruning import Trial
from harness.tracking.console import run_with_exit_status, setup_logging

TRAIN_ENTRY_POINT = "harness.sweeps.launchers.worker:train"


@dataclass(frozen=True)
class WorkerTask:
    """All that a worker process needs to know. It is sent as JSON to a local process, and by submitit to a job."""

    config: dict[str, object]
    """The config as it was resolved at launch, so that later edits to config files change nothing."""
    files: dict[str, str] = field(default_factory=dict)
    """The hashes that the data and the weights had at launch."""
    failure_file: str | None = None
    """Where to write the cause of a failure."""
    plugins: list[str] = field(default_factory=lambda: list(map(str, imported_files().values())))
    """The files to import first."""
    entry_point: str = TRAIN_ENTRY_POINT
    """The function to call with the settings and the `arguments`, as `MODULE:NAME`."""
    arguments: dict[str, object] = field(default_factory=dict)
    images: str | None = None
    """The hash that the image files of the data had at launch."""


class _TrialFields(TypedDict):
    """A `Trial` in the form that can be sent as JSON."""

    journal: str
    study: str
    id: int
    metric: str


def train(settings: Settings, trial: _TrialFields | None = None) -> None:
    """Trains in this process. With a `trial`, the search may prune the run."""
    from harness.training import run
    from harness.training.memory.fit import fit_to_memory

    run.train(settings, Trial(**trial).should_prune if trial else None, fit_to_memory)


def run_task(task: WorkerTask) -> int:
    """Runs a task in this process, and returns the exit status."""
    rank = (read_dist_env() or DistEnv()).rank
    setup_logging(muted=rank > 0)
    # A notebook that has used W&B passes on the address of its W&B service, which may be gone or on another host.
    os.environ.pop("WANDB_SERVICE", None)

    def work() -> int:
        try:
            import_files(map(Path, task.plugins))
            settings = to_settings(task.config)
            if rank == 0:
                _check_files_unchanged(task.files, get_cache_root(settings.data.cache_dir))
                _check_images_unchanged(task.images, settings)
            import_implementation(task.entry_point)(settings, **task.arguments)
        except Exception as error:
            if task.failure_file and not isinstance(error, Interrupted):
                record_first_failure(Path(task.failure_file), describe_error(error, rank))
            raise
        return 0

    return run_with_exit_status(work)


def _check_files_unchanged(files: dict[str, str], cache: Path) -> None:
    """Fails if an input has changed. A run's identity covers their content, but they are too large to snapshot."""
    for name, expected in files.items():
        if not Path(name).exists() or cached_file_hash(Path(name), cache) != expected:
            raise RunError(f"{name} has changed or been removed since the sweep was launched. Launch it again.")


def _check_images_unchanged(expected: str | None, settings: Settings) -> None:
    if expected is None:
        return
    # Every command imports this module, and few need the data readers.
    from harness.data.images.hashes import hash_images
    from harness.data.sources.split_sources import resolve_split_sources

    data = settings.data
    actual = hash_images(
        data, settings.stage.requirements().data, resolve_split_sources(data), get_cache_root(data.cache_dir)
    )
    if actual != expected:
        raise RunError("Images of the data have changed or been removed since the sweep was launched. Launch it again.")


def record_first_failure(file: Path, cause: str) -> None:
    """Writes the cause of a failure, unless another rank or the launcher has already done so."""
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as stream:
            stream.write(cause)


def _exit_with_launcher() -> None:
    """Kills this process once the launcher's end of standard input closes. An orphan would keep the run locked."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGKILL)


def run_worker() -> int:
    """Runs the task that the launcher writes to standard input, and returns the exit status."""
    task = WorkerTask(**json.loads(sys.stdin.readline()))
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    return run_task(task)


if __name__ == "__main__":
    sys.exit(run_worker())
