"""What each task of a SLURM job runs, and the lines of the batch script that requeue it."""

import os
import shlex
import signal
import sys
from pathlib import Path

from harness.studies.worker import Task, run_task

# USR2 warns of the time limit. Pre-emption and `scontrol requeue` send only SIGTERM.
REQUEUE_SIGNALS = (signal.SIGUSR2, signal.SIGTERM)
NOTE_VARIABLE = "HARNESS_REQUEUE_NOTE"


def run_job(task: Task) -> None:
    for number in REQUEUE_SIGNALS:  # submitit's handlers would act in the middle of a step, and on one rank
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, REQUEUE_SIGNALS)  # they wait until the run can save
    status = run_task(task)
    if status - 128 in REQUEUE_SIGNALS:
        if os.environ["SLURM_PROCID"] != "0":
            return  # a failing status would have the leader killed before it leaves its note
        Path(os.environ[NOTE_VARIABLE]).touch()
    if status:
        sys.exit(status)


def lines_before(folder: Path) -> list[str]:
    return [f'export {NOTE_VARIABLE}={shlex.quote(str(folder))}/"$SLURM_JOB_ID-${{SLURM_RESTART_COUNT:-0}}".requeue']


def lines_after(max_requeues: int) -> list[str]:
    """The script requeues, not a task: a container has no `scontrol`, and a cancelled script never gets here."""
    # SLURM_JOB_ID of an array's last member stands for the whole array.
    job = "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
    return [
        "status=$?",
        f'if [ -e "${NOTE_VARIABLE}" ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt {max_requeues} ]; then',
        f'  for attempt in 1 2 3 4 5; do scontrol requeue "{job}" && break; sleep 10; done',
        "fi",
        "exit $status",
    ]
