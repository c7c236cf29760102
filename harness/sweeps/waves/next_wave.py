"""What a SLURM job runs once its own run has ended: it submits the runs that the results now call for."""

import os
import sys
from pathlib import Path

from harness.settings.plugins import import_files
from harness.sweeps.sweep import Sweep
from harness.sweeps.waves.request import WaveRequest
from harness.tracking.console import run_with_exit_status, setup_logging


def submit_next_wave(folder: Path) -> int:
    """Goes on with the launch that `folder` describes, and returns the exit status."""
    request = WaveRequest.read(folder)
    os.chdir(request.working_dir)
    import_files(map(Path, request.plugins))
    sweep = Sweep([request.grid], request.make_composer(folder), request.config_name, rerun=[])
    sweep.root = Path(request.root)  # `run.dir` may hold the time of the launch
    sweep.launch_next_wave(request=folder)
    return 0


if __name__ == "__main__":
    setup_logging()
    sys.exit(run_with_exit_status(lambda: submit_next_wave(Path(sys.argv[1]))))
