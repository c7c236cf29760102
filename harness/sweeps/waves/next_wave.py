"""What a SLURM job runs once its own run has ended: it submits the runs that the results now call for."""

import sys
from pathlib import Path

from harness.sweeps.sweep import Sweep
from harness.sweeps.waves.stored_launch import StoredLaunch
from harness.tracking.console import run_with_exit_status, setup_logging


def submit_next_wave(folder: Path) -> int:
    """Goes on with the launch that `folder` describes, and returns the exit status."""
    stored = StoredLaunch.read(folder)
    root = Path(stored.root)
    sweep = Sweep(stored.grids, stored.make_composer(folder, root), stored.config_name, rerun=[])
    sweep.root = root  # `run.dir` may hold the time of the launch
    sweep.launch_next_wave(request=folder)
    return 0


if __name__ == "__main__":
    setup_logging()
    sys.exit(run_with_exit_status(lambda: submit_next_wave(Path(sys.argv[1]))))
