"""On a job's PYTHONPATH, this lets a test hold a run at a step, or break one rank of one run.

While FAULTS/hold-N exists, step N waits, and each rank puts its process id in FAULTS/held-N-RANK.
FAULTS/hold-save does the same in the middle of writing a checkpoint.
While FAULTS/break-SEED exists, rank 1 of the run with that seed raises at step 2.
"""

import os
import sys
import time
from pathlib import Path


def install(folder, rank):
    from harness.training.state import OptimizerState
    from harness.training.trainer import Trainer

    def hold(point):
        if (folder / f"hold-{point}").exists():
            (folder / f"pid-{rank}").write_text(str(os.getpid()))
            (folder / f"pid-{rank}").rename(folder / f"held-{point}-{rank}")
        while (folder / f"hold-{point}").exists():
            time.sleep(0.05)

    def half_saved(part, original=OptimizerState.state):
        hold("save")
        yield from original(part)

    def train_step(trainer, step, original=Trainer.step):
        hold(step)
        if rank == "1" and step == 2 and (folder / f"break-{trainer.runtime.services.seed}").exists():
            raise ValueError("planted on rank 1")
        return original(trainer, step)

    Trainer.step = train_step
    OptimizerState.state = half_saved


def install_once(rank):
    # Taken out of the environment, so that a rank's own helper processes are left alone.
    if folder := os.environ.pop("FAULTS", None):
        install(Path(folder), rank)


def watch_for_rank(event, arguments):
    """A worker that is forked from a sweep's server gets its rank only after Python has started."""
    if event == "os.putenv" and arguments[0] == b"RANK":
        install_once(arguments[1].decode())


if RANK := os.environ.get("RANK") or (os.environ.get("SLURM_STEP_ID") and os.environ.get("SLURM_PROCID")):
    install_once(RANK)
elif "FAULTS" in os.environ:
    sys.addaudithook(watch_for_rank)
