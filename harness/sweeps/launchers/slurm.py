"""Submits runs to SLURM as job arrays, through submitit, and queries their state."""

import getpass
import logging
import os
import pwd
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from harness.core.errors import RunError, UserError, first_line
from harness.distributed.settings import SlurmSettings
from harness.settings.aggregate import Settings
from harness.sweeps.launchers.batch_script import BatchScript, get_job_name
from harness.sweeps.launchers.local import LaunchRequest
from harness.sweeps.launchers.slurm_task import run_job
from harness.sweeps.manifest import SweepManifest
from harness.sweeps.members import Member

log = logging.getLogger(__name__)

RunT = TypeVar("RunT", Member, LaunchRequest)
Queue = Mapping[str, tuple[str, str]]
"""The state of each job and the reason for it, by job id."""

COMMAND_TIMEOUT_SECONDS = 120
DEFAULT_ARRAY_LIMIT = 1000
# How clients find and address the cluster. The other SLURM_* variables describe a job that encloses this process.
CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")

RUNNING_STATES = {"RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT"}
FINAL_STATES = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT",
}  # fmt: skip


def check_can_submit(manifest: SweepManifest) -> None:
    """Rejects a submission if there is no sbatch, or if SLURM would misread the path of the sweep directory."""
    if not shutil.which("sbatch"):
        raise UserError("cluster=slurm needs sbatch, which is not on the PATH. Submit from a login node.")
    if re.search(r"[%\\:]", str(manifest.root)) or not str(manifest.root).isprintable():
        raise UserError(f"run.dir={manifest.root}: a job cannot use a path with %, \\ or a colon. Name another.")


def render_scripts(
    manifest: SweepManifest, members: Sequence[Member], code: Path, wave_request: Path | None
) -> list[tuple[SlurmSettings, str]]:
    """Returns the script of the first array for each distinct resource request, with the settings of that request."""
    site_limit = _try_read_array_limit() or DEFAULT_ARRAY_LIMIT
    scripts = {}
    for group in _group_by_resources(members):
        script = _make_script(manifest, group[0].settings, code, wave_request)
        text = script.text(min(len(group), _get_array_size(script.cluster, site_limit)))
        scripts[text] = script.cluster
    return [(cluster, text) for text, cluster in scripts.items()]


def check_would_be_accepted(scripts: Sequence[tuple[SlurmSettings, str]]) -> None:
    """Has SLURM validate each script, without submitting it."""
    if _try_read_array_limit() is None:
        log.warning(
            "SLURM does not answer on this machine, so it has not checked the request, and a launch would fail."
        )
        return
    for cluster, text in scripts:
        try:
            with _clean_job_environment(cluster):
                _run_command("sbatch", "--test-only", standard_input=text)
        except RunError as error:
            raise UserError(f"SLURM would refuse the job: {error} Check the cluster keys.") from None


def submit(
    manifest: SweepManifest, requests: Sequence[LaunchRequest], code: Path, wave_request: Path | None = None
) -> None:
    """Submits the runs, and saves their job ids in the manifest after each array."""
    site_limit = _read_array_limit()
    previous_array = _cancel_stray_jobs(manifest, requests)
    manifest.uses_slurm = True
    manifest.submitters = sorted({*manifest.submitters, os.getuid()})
    manifest.save()
    for group in _group_by_resources(requests):
        script = _make_script(manifest, group[0].settings, code, wave_request)
        size = _get_array_size(script.cluster, site_limit)
        for start in range(0, len(group), size):
            previous_array = _submit_array(script, group[start : start + size], previous_array)
            manifest.save()


def _group_by_resources(runs: Sequence[RunT]) -> list[list[RunT]]:
    """Returns the runs in groups that can share an array. The steps of parents come first."""
    groups: dict[tuple[str, str, int | None], list[RunT]] = {}
    for run in runs:
        key = (run.entry.step, repr(run.settings.cluster), run.settings.count_processes_per_node())
        groups.setdefault(key, []).append(run)
    return list(groups.values())


def _make_script(manifest: SweepManifest, settings: Settings, code: Path, wave_request: Path | None) -> BatchScript:
    assert isinstance(settings.cluster, SlurmSettings)
    return BatchScript(manifest, settings.cluster, settings.count_processes_per_node(), code, wave_request)


def _get_array_size(cluster: SlurmSettings, site_limit: int) -> int:
    return min(cluster.max_array_size or site_limit, site_limit)


def _cancel_stray_jobs(manifest: SweepManifest, requests: Sequence[LaunchRequest]) -> str | None:
    """Cancels the jobs that a killed launch did not record, and those of blocked runs that are submitted again.

    Returns the id of the latest array that is still active.
    """
    active = {job for job, (state, _) in read_queue(manifest).items() if state not in FINAL_STATES}
    known = {entry.job for entry in manifest.members.values()} - {request.entry.job for request in requests}
    if strays := sorted(active - known):
        _run_command("scancel", *strays)
    return max((_get_array_id(job) for job in active if job in known), key=int, default=None)


def _get_array_id(job: str | None) -> str:
    return str(job).partition("_")[0]


def _submit_array(script: BatchScript, requests: Sequence[LaunchRequest], previous_array: str | None) -> str:
    """Submits one job array, and returns its id."""
    import submitit

    options = script.sbatch_options()
    conditions = []
    if script.cluster.max_parallel and previous_array:
        conditions.append(f"afterany:{previous_array}")  # SLURM limits each array by itself, so they must take turns
    if options.get("dependency"):
        conditions.append(str(options["dependency"]))
    parent_arrays = sorted({_get_array_id(parent.job) for request in requests for parent in request.waits_for})
    if parent_arrays:
        options["kill-on-invalid-dep"] = "yes"
    if conditions or parent_arrays:
        options["dependency"] = ",".join([*conditions, *(f"afterany:{array}" for array in parent_arrays)])
    executor = submitit.SlurmExecutor(script.manifest.jobs_dir, python=script.python_command())
    executor.update_parameters(**(script.parameters(len(requests)) | {"additional_parameters": options}))
    try:
        with _clean_job_environment(script.cluster):
            jobs = executor.map_array(run_job, [request.task for request in requests])
    except submitit.core.utils.FailedJobError as error:
        raise UserError(
            f"SLURM refused the job: {' '.join(str(error).split())} Check the cluster keys. Where a site limits the "
            "jobs in its queue, lower cluster.max_array_size. The same command submits what is missing."
        ) from None
    except submitit.core.utils.FailedSubmissionError as error:
        raise RunError(f"{first_line(error)}. The same command cancels what was not recorded, and continues.") from None
    for request, job in zip(requests, jobs, strict=True):
        request.mark_launched(job.job_id)
    if parent_arrays:
        _narrow_dependencies(requests, conditions)
    return _get_array_id(jobs[0].job_id)


def _narrow_dependencies(requests: Sequence[LaunchRequest], conditions: list[str]) -> None:
    """Makes each job wait for its own parents only, since sbatch gives a whole array one dependency.

    If the update fails, the job keeps the array's dependency. It then starts later, and checks its parents itself.
    """
    jobs_by_dependency: dict[str, list[str]] = {}
    for request in requests:
        parents = [f"afterok:{parent.job}" for parent in request.waits_for]
        jobs_by_dependency.setdefault(",".join([*conditions, *parents]), []).append(str(request.entry.job))
    for dependency, jobs in jobs_by_dependency.items():
        with suppress(RunError):  # for example, if the job has already started
            _run_command("scontrol", "update", f"JobId={','.join(jobs)}", f"Dependency={dependency}")


@contextmanager
def _clean_job_environment(cluster: SlurmSettings) -> Iterator[None]:
    """Hides the variables of an enclosing job from sbatch.

    SBATCH_* variables take precedence over the script, so only those stay whose option the script leaves unset.
    """
    from submitit.helpers import clean_env

    defaults = [f"SBATCH_{key.upper()}" for key in ("account", "partition", "qos") if getattr(cluster, key) is None]
    kept = {name: value for name, value in os.environ.items() if name in (*CLIENT_VARIABLES, *defaults)}
    with clean_env():
        os.environ.update(kept)
        yield


def _read_array_limit() -> int:
    """Returns the largest job array that the site allows."""
    config = _run_command("scontrol", "show", "config")
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)
    return max(1, min(map(int, limits), default=DEFAULT_ARRAY_LIMIT))


def _try_read_array_limit() -> int | None:
    try:
        return _read_array_limit()
    except RunError:
        return None


def read_queue(manifest: SweepManifest) -> Queue:
    """Returns the sweep's jobs that SLURM still knows. This needs no accounting database."""
    lines = []
    # squeue filters by name only after it has fetched every job. The controller itself filters by a single user.
    for user in filter(_user_exists, manifest.submitters or [os.getuid()]):
        selection = (f"--user={user}", f"--name={get_job_name(manifest)}", "--states=all", "--all")
        lines += _run_command("squeue", "--noheader", "--array", "--format=%i|%T|%r", *selection).splitlines()
    rows = [line.split("|", 2) for line in lines if "|" in line]
    return {job: (state, reason) for job, state, reason in rows}


def _user_exists(user: int) -> bool:
    """Returns whether squeue accepts this user id. The sweep may have been copied from a cluster with other users."""
    try:
        pwd.getpwuid(user)
    except KeyError:
        return user == os.getuid()
    return True


def cancel(manifest: SweepManifest) -> None:
    """Cancels all of this user's jobs in the sweep."""
    _run_command("scancel", f"--name={get_job_name(manifest)}", f"--user={getpass.getuser()}")


def _run_command(*command: str, standard_input: str = "") -> str:
    """Runs a SLURM command, and returns its output. Raises `RunError` if it fails."""
    # Users set these to filter their own listings.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        result = subprocess.run(
            command,
            input=standard_input,
            env=environment,
            capture_output=True,
            text=True,
            timeout=COMMAND_TIMEOUT_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"{command[0]} did not answer: {first_line(error)}") from None
    if result.returncode:
        raise RunError(f"{command[0]} failed: {' '.join(result.stderr.split())}")
    return result.stdout
