"""Submitting members as job arrays, through submitit, and asking SLURM about them."""

import getpass
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from harness.config.cluster import SlurmSettings
from harness.errors import RunError, UserError, first_line
from harness.storage.cache import digest
from harness.studies.job import lines_after, lines_before, run_job
from harness.studies.ledger import Ledger
from harness.studies.local import Launchable

COMMAND_SECONDS = 120
DEFAULT_ARRAY_LIMIT = 1000
# How clients find and address the cluster. The other SLURM_* variables describe a job that we may be inside.
CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")

ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT",
}  # fmt: skip


def job_name(ledger: Ledger) -> str:
    """All of a sweep's jobs have it, and no others. Job ids are recycled."""
    return f"{re.sub(r'[^A-Za-z0-9_.-]', '_', ledger.root.name)[:40]}-{digest(ledger.root)[:6]}"


def check_can_submit(ledger: Ledger) -> None:
    if not shutil.which("sbatch"):
        raise UserError("cluster=slurm needs sbatch, which is not on the PATH. Submit from a login node.")
    if re.search(r"[%\\:]", str(ledger.root)) or not str(ledger.root).isprintable():
        raise UserError(f"run.dir={ledger.root}: a job cannot use a path with %, \\ or a colon. Name another.")


def submit(ledger: Ledger, members: Sequence[Launchable], code: Path) -> None:
    by_request: dict[tuple[str, str, int | None], list[Launchable]] = {}  # parents' steps come first
    for member in members:
        request = (member.entry.step, repr(member.settings.cluster), member.settings.engine.processes)
        by_request.setdefault(request, []).append(member)
    site_limit, previous = _array_limit(), _clear_strays(ledger, members)
    ledger.uses_slurm = True
    ledger.save()
    for group in by_request.values():
        size = min(getattr(group[0].settings.cluster, "max_array_size", None) or site_limit, site_limit)
        for start in range(0, len(group), size):
            previous = _submit_array(ledger, group[start : start + size], code, previous)
            ledger.save()


def _clear_strays(ledger: Ledger, members: Sequence[Launchable]) -> str | None:
    """Cancel the jobs that a killed launch did not get to record, and those of blocked members that are sent again.

    Returns the latest array that is under way.
    """
    active = {job for job, (state, _) in queue(ledger).items() if state not in ENDED}
    known = {entry.job for entry in ledger.members.values()} - {member.entry.job for member in members}
    if strays := sorted(active - known):
        _ask("scancel", *strays)
    return max((_array_of(job) for job in active if job in known), key=int, default=None)


def _array_of(job: str | None) -> str:
    return str(job).partition("_")[0]


def _submit_array(ledger: Ledger, members: Sequence[Launchable], code: Path, previous: str | None) -> str:
    import submitit

    settings = members[0].settings
    cluster = settings.cluster
    assert isinstance(cluster, SlurmSettings)
    executor = submitit.SlurmExecutor(ledger.jobs, python=_python_command(cluster, code))
    parameters = _parameters(cluster, settings.engine.processes, ledger)
    options = parameters["additional_parameters"]
    # SLURM limits each array by itself, so they take turns.
    conditions = [f"afterany:{previous}"] if cluster.max_parallel and previous else []
    conditions += filter(None, [options.get("dependency")])
    if parents := sorted({_array_of(parent.job) for member in members for parent in member.waits_for}):
        options["kill-on-invalid-dep"] = "yes"
    if conditions or parents:
        options["dependency"] = ",".join([*conditions, *(f"afterany:{array}" for array in parents)])
    executor.update_parameters(**parameters, array_parallelism=cluster.max_parallel or len(members))
    try:
        with _outside_any_job(parameters):
            jobs = executor.map_array(run_job, [member.task for member in members])
    except submitit.core.utils.FailedJobError as error:
        raise UserError(
            f"SLURM refused the job: {' '.join(str(error).split())} Check the cluster keys. Where a site limits the "
            "jobs in its queue, lower cluster.max_array_size. The same command submits what is missing."
        ) from None
    except submitit.core.utils.FailedSubmissionError as error:
        raise RunError(f"{first_line(error)}. The same command cancels what was not recorded, and goes on.") from None
    for member, job in zip(members, jobs, strict=True):
        member.mark_sent(job.job_id)
    if parents:
        _wait_for_own_parents(members, conditions)
    return _array_of(jobs[0].job_id)


def _wait_for_own_parents(members: Sequence[Launchable], conditions: list[str]) -> None:
    """sbatch gives a whole array one dependency. A job that keeps that one starts later, and checks its parents."""
    by_dependency: dict[str, list[str]] = {}
    for member in members:
        own = [f"afterok:{parent.job}" for parent in member.waits_for]
        by_dependency.setdefault(",".join([*conditions, *own]), []).append(str(member.entry.job))
    for dependency, jobs in by_dependency.items():
        with suppress(RunError):  # as when it has started already
            _ask("scontrol", "update", f"JobId={','.join(jobs)}", f"Dependency={dependency}")


def _parameters(cluster: SlurmSettings, processes: int | None, ledger: Ledger) -> dict[str, Any]:
    """For submitit, which quotes each value and leaves out those that are None."""
    gpus = ":".join(filter(None, [cluster.gpu_type, str(cluster.gpus_per_node)])) if cluster.gpus_per_node else None
    # Since SLURM 22.05, srun does not inherit the CPUs of each task from sbatch.
    srun = {"kill-on-bad-exit": 1, "cpus-per-task": cluster.cpus_per_task or False} | cluster.srun
    return {
        "job_name": job_name(ledger),
        "nodes": cluster.nodes,
        "ntasks_per_node": cluster.tasks_on_a_node(processes),
        "gpus_per_node": gpus,  # by node, not by task, or NCCL could not reach the node's other GPUs
        "cpus_per_task": cluster.cpus_per_task,
        "mem": f"{round(cluster.mem_gb * 1024)}M" if cluster.mem_gb else None,
        "partition": cluster.partition,
        "account": cluster.account,
        "qos": cluster.qos,
        "constraint": cluster.constraint,
        "time": cluster.timeout_min,
        "signal_delay_s": cluster.signal_seconds,
        "wckey": None,
        "stderr_to_stdout": True,
        "setup": [*cluster.setup, *lines_before(ledger.jobs)],
        "teardown": lines_after(cluster.max_requeues),
        "additional_parameters": {"requeue": True} | _given(cluster.sbatch),
        "srun_args": [f"--{key}" if value is True else f"--{key}={value}" for key, value in _given(srun).items()],
    }


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not False}


def _python_command(cluster: SlurmSettings, code: Path) -> str:
    """The snapshot comes first on the path, and -P keeps a checkout in the working folder off it."""
    path = f'PYTHONPATH={shlex.quote(str(code))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
    # Everything was fetched at submission, and a node with no network would only wait for it.
    return f"/usr/bin/env {path} HF_HUB_OFFLINE=1 {shlex.quote(cluster.python or sys.executable)} -P"


@contextmanager
def _outside_any_job(parameters: Mapping[str, Any]) -> Iterator[None]:
    """SBATCH_* variables would win over the script, so only those stay that fill a gap in it."""
    from submitit.helpers import clean_env

    defaults = [f"SBATCH_{key.upper()}" for key in ("account", "partition", "qos") if parameters[key] is None]
    kept = {name: value for name, value in os.environ.items() if name in (*CLIENT_VARIABLES, *defaults)}
    with clean_env():
        os.environ.update(kept)
        yield


def _array_limit() -> int:
    config = _ask("scontrol", "show", "config")
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)
    return max(1, min(map(int, limits), default=DEFAULT_ARRAY_LIMIT))


def queue(ledger: Ledger) -> dict[str, tuple[str, str]]:
    """The state and the reason of each job that SLURM still knows. This needs no accounting."""
    selection = (f"--name={job_name(ledger)}", "--states=all", "--all")
    lines = _ask("squeue", "--noheader", "--array", "--format=%i|%T|%r", *selection).splitlines()
    return {job: (state, reason) for job, state, reason in (line.split("|", 2) for line in lines if "|" in line)}


def cancel(ledger: Ledger) -> None:
    _ask("scancel", f"--name={job_name(ledger)}", f"--user={getpass.getuser()}")


def _ask(*command: str) -> str:
    # Users set these to filter their own listings.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=COMMAND_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"{command[0]} did not answer: {first_line(error)}") from None
    if result.returncode:
        raise RunError(f"{command[0]} failed: {' '.join(result.stderr.split())}")
    return result.stdout
