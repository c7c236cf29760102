"""What each task of a SLURM job runs."""

import logging
import os
import signal
import subprocess
import sys

from harness.studies.worker import Task, run_task

log = logging.getLogger(__name__)

# USR2 warns of the time limit. Pre-emption and `scontrol requeue` send only SIGTERM.
REQUEUE_SIGNALS = (signal.SIGUSR2, signal.SIGTERM)


def run_job(task: Task) -> None:
    for number in REQUEUE_SIGNALS:  # submitit's handlers would act in the middle of a step, and on one rank
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, REQUEUE_SIGNALS)  # they wait until the run can save
    status = run_task(task)
    if status - 128 in REQUEUE_SIGNALS:
        if os.environ["SLURM_PROCID"] != "0":
            return  # a failing status would have the leader killed before it can requeue
        _requeue(task.config["cluster"]["max_requeues"])
    if status:
        sys.exit(status)


def _requeue(limit: int) -> None:
    from submitit import JobEnvironment

    job = JobEnvironment().job_id  # of this member alone: SLURM_JOB_ID may stand for its whole array
    listing = ["squeue", "--noheader", "--format=%T", "--states=all", f"--jobs={job}"]
    state = subprocess.run(listing, capture_output=True, text=True, check=False).stdout.strip()
    if state not in ("RUNNING", "SIGNALING"):
        log.info("The job is %s: SLURM has cancelled or requeued it.", state or "gone")
    elif int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= limit:
        log.warning("Not requeued, as cluster.max_requeues is %d. The sweep's command continues it.", limit)
    else:
        log.info("Requeueing.")
        subprocess.run(["scontrol", "requeue", job], check=True)
