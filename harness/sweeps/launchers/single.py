"""Starts a single run on this machine: in this process, or with one process for each rank."""

import tempfile
import uuid
from datetime import datetime
from pathlib import Path

from harness.core.errors import STOP_SIGNALS, Interrupted, RunError, UserError
from harness.core.settings.base import import_implementation
from harness.distributed.env import read_dist_env
from harness.distributed.settings import LocalSettings
from harness.distributed.visible_gpus import list_visible_gpus
from harness.settings.aggregate import Settings
from harness.sweeps.launchers.spawn import count_processes, run_ranks
from harness.sweeps.launchers.worker import TRAIN_ENTRY_POINT, WorkerTask
from harness.tracking.notebook import NotebookProgress, is_in_notebook


def assign_run_dir(settings: Settings) -> Settings:
    """Returns the settings with a new folder under `runs/` as `run.dir`, unless that is already set."""
    if settings.run.dir:
        return settings
    if settings.run.resume == "must":
        raise UserError("run.resume=must needs the run's folder. Set run.dir.")
    # The random suffix distinguishes two launches in the same second.
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{settings.stage.name}-{settings.method.name}-{uuid.uuid4().hex[:4]}"
    return settings.changed("run", dir=str(Path.cwd() / "runs" / name))


def run_locally(settings: Settings, entry_point: str = TRAIN_ENTRY_POINT, **arguments: object) -> int:
    """Calls `entry_point` with the settings and the arguments on every rank, and returns the exit status.

    Under torchrun or srun, this process is already one of the ranks, and no others are started.
    """
    world_size = 1 if read_dist_env() else count_processes(settings, list_visible_gpus())
    if world_size == 1:
        import_implementation(entry_point)(settings, **arguments)
        return 0
    task = WorkerTask(settings.to_dict(defaults=False), entry_point=entry_point, arguments=arguments)
    status = run_ranks(task, world_size)
    if status - 128 in STOP_SIGNALS:
        raise Interrupted(status - 128, "")  # the ranks have already reported the signal
    return status


def train_in_subprocess(settings: Settings) -> Path:
    """Trains in other processes, so that this one holds no device memory afterwards. Returns the run's folder."""
    if not isinstance(settings.cluster, LocalSettings):
        raise UserError(f"cluster={settings.cluster.name}: this trains on this machine. To submit a job, use a sweep.")
    settings = assign_run_dir(settings)
    with tempfile.TemporaryDirectory() as folder:
        failure_file = Path(folder) / "failure"
        task = WorkerTask(settings.to_dict(defaults=False), failure_file=str(failure_file))
        size = count_processes(settings, list_visible_gpus())
        if is_in_notebook():
            with Path(folder, "output").open("a") as output:
                status = run_ranks(task, size, output, NotebookProgress(Path(output.name)).update)
        else:
            status = run_ranks(task, size)
        cause = failure_file.read_text("utf-8") if failure_file.exists() else f"The run ended with status {status}."
    if status - 128 in STOP_SIGNALS:
        raise KeyboardInterrupt(f"To continue, add run.dir={settings.run.dir}")
    if status == UserError.exit_status:
        raise UserError(cause)
    if status:
        raise RunError(cause)
    return Path(str(settings.run.dir))
