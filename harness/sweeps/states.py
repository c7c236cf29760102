"""Determines the state of each run in a sweep: from its folder first, then from SLURM or the local launcher."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.core.errors import RunError, UserError
from harness.storage.atomic import is_locked
from harness.storage.result_manifest import find_evident_damage
from harness.sweeps.launchers import local, slurm
from harness.sweeps.manifest import LOCAL, TUNING, ManifestEntry, SweepManifest

log = logging.getLogger(__name__)

FINISHED = "finished"
PRUNED = "pruned"
RUNNING = "running"
QUEUED = "queued"
INTERRUPTED = "interrupted"
FAILED = "failed"
BLOCKED = "blocked"
NOT_STARTED = "not started"
DIVERGED = "diverged"
"""A kind of failure that reports count separately."""
OUTCOMES = (FINISHED, PRUNED, RUNNING, QUEUED, INTERRUPTED, FAILED, BLOCKED, NOT_STARTED, DIVERGED)
ACTIVE = (RUNNING, QUEUED)
COMPLETED = (FINISHED, PRUNED)

MAX_NAMES_SHOWN = 8

RunRecord = Mapping[str, Any]
"""The parsed content of a `run.json`."""


@dataclass(frozen=True)
class MemberStatus:
    """The state of one run of a sweep."""

    entry: ManifestEntry
    state: str
    record: RunRecord
    """The run's `run.json`, or an empty mapping if it has none."""
    cause: str = ""
    """Why the run is in this state, if there is more to say."""
    log: Path | None = None

    @property
    def outcome(self) -> str:
        """The state, or `DIVERGED` for a run that failed in that way."""
        return DIVERGED if self.state == FAILED and self.record.get("diverged") else self.state

    @property
    def is_diverged_tuning_run(self) -> bool:
        """Whether it tried a value that is too high. That is a result, and no failure of the sweep."""
        return self.entry.role == TUNING and self.outcome == DIVERGED


def query_slurm(manifest: SweepManifest) -> slurm.Queue:
    """Returns the sweep's jobs. SLURM is asked only if a run may be active, so a finished sweep reads anywhere."""
    if manifest.uses_slurm and any(_may_be_active(manifest, entry) for entry in manifest.members.values()):
        return slurm.read_queue(manifest)
    return {}


def get_current_statuses(manifest: SweepManifest) -> list[MemberStatus]:
    """Returns the status of every run for display. If SLURM does not answer, it warns and uses the folders alone."""
    try:
        queue = query_slurm(manifest)
    except RunError as error:
        log.warning("%s. Runs that are queued or running will show as not started or killed.", error)
        queue = {}
    return list(get_statuses(manifest, queue).values())


def get_statuses(
    manifest: SweepManifest, queue: slurm.Queue, *, runs_locally: bool | None = None
) -> dict[str, MemberStatus]:
    """Returns the status of every run by its identity.

    `queue` is read before the run folders, so that a job which ends in between has already written its record.
    `runs_locally` says whether a local launcher is at work. By default, the sweep's lock decides.
    """
    if runs_locally is None:
        runs_locally = local.is_running(manifest)
    statuses: dict[str, MemberStatus] = {}
    for identity, entry in manifest.members.items():  # parents come first
        own = _get_own_status(manifest, entry, queue, runs_locally)
        statuses[identity] = _account_for_parents(own, [statuses[parent] for parent in entry.parents])
    return statuses


def ignore_model_damage(members: Iterable[MemberStatus]) -> list[MemberStatus]:
    """Counts a run as finished if only its `model/` is damaged, since its metrics and its checkpoint are intact."""
    return [
        MemberStatus(member.entry, FINISHED, {**member.record, "status": FINISHED})
        if "damage" in member.record and member.state not in ACTIVE
        else member
        for member in members
    ]


def _may_be_active(manifest: SweepManifest, entry: ManifestEntry) -> bool:
    status = _read_record(manifest, entry).get("status")
    return status != FINISHED and not (status == PRUNED and _is_record_current(manifest, entry))


def _is_record_current(manifest: SweepManifest, entry: ManifestEntry) -> bool:
    """Returns whether the latest attempt wrote the run's record, rather than an earlier one."""
    return manifest.run(entry).record_file.stat().st_mtime >= entry.launched


def _account_for_parents(own: MemberStatus, parents: Sequence[MemberStatus]) -> MemberStatus:
    """Marks a run as pruned or blocked if a parent will not produce the result that it needs."""
    if own.state in (*COMPLETED, RUNNING):
        return own
    for parent in parents:
        if parent.state == PRUNED:
            return MemberStatus(own.entry, PRUNED, own.record, f"with {parent.entry.name}")
        waits_in_vain = own.state == QUEUED and parent.state == NOT_STARTED
        if parent.state in (FAILED, BLOCKED, INTERRUPTED) or waits_in_vain:
            return MemberStatus(own.entry, BLOCKED, own.record, f"{parent.entry.name}: {parent.outcome}")
    if own.cause == "DependencyNeverSatisfied":  # its parent has been launched again without it
        return MemberStatus(own.entry, BLOCKED, own.record, "it waits for an earlier job")
    return own


def _get_own_status(
    manifest: SweepManifest, entry: ManifestEntry, queue: slurm.Queue, runs_locally: bool
) -> MemberStatus:
    """Returns a run's status without regard to its parents."""
    run = manifest.run(entry)
    record = _read_record(manifest, entry)
    job_state, reason = queue.get(entry.job or "", ("", ""))
    attempt_status = record["status"] if record and _is_record_current(manifest, entry) else None
    if record.get("status") == FINISHED or attempt_status == PRUNED:
        return MemberStatus(entry, record["status"], record)
    if job_state in slurm.RUNNING_STATES or (entry.job is None and is_locked(run.lock_file)):
        return MemberStatus(entry, RUNNING, record)
    if job_state and job_state not in slurm.FINAL_STATES:
        return MemberStatus(entry, QUEUED, record, "" if reason == "None" else reason)

    log_file = next((file for file in (manifest.job_log(entry), run.log_file) if file.exists()), None)
    if attempt_status == FAILED:
        return MemberStatus(entry, FAILED, record, record.get("error", ""), log_file)
    failure_file = manifest.failure_file(entry, entry.launched)
    if failure_file.exists():
        return MemberStatus(entry, FAILED, record, failure_file.read_text("utf-8"), log_file)
    if entry.job == LOCAL and runs_locally and attempt_status != INTERRUPTED:
        return MemberStatus(entry, RUNNING if attempt_status else QUEUED, record)

    # No process is working on the run, and none has recorded a failure.
    has_started = bool(attempt_status) or (entry.job != LOCAL and manifest.job_log(entry).exists())
    if has_started and attempt_status != INTERRUPTED and job_state != "CANCELLED":
        return MemberStatus(entry, FAILED, record, _describe_kill(job_state, log_file), log_file)
    if record.get("status") in (FAILED, PRUNED):
        return MemberStatus(entry, record["status"], record, record.get("error", ""), log_file)
    cause = "cancelled" if job_state == "CANCELLED" else record.get("damage", "")
    return MemberStatus(entry, INTERRUPTED if record else NOT_STARTED, record, cause, log_file)


def _read_record(manifest: SweepManifest, entry: ManifestEntry) -> RunRecord:
    """Returns a run's record, with its status changed if the record or the saved model is damaged."""
    run = manifest.run(entry)
    try:
        record = run.read_record() if run.holds_run() else {}
        # Without a checkpoint the model cannot be rebuilt, so the run stays finished and its metrics still count.
        can_rebuild = record.get("status") == FINISHED and any(run.checkpoint_root.glob("step-*/*.safetensors"))
        if can_rebuild and (damage := find_evident_damage(run.model)):
            return {**record, "status": INTERRUPTED, "damage": f"model/ is damaged: {damage}"}
    except UserError as error:
        return {"status": FAILED, "error": str(error)}
    return {**record, "status": INTERRUPTED} if _is_too_short(record, manifest.length) else record


def _is_too_short(record: RunRecord, length: Mapping[str, float]) -> bool:
    """Returns whether a run has finished at a length that the sweep has since raised. One that stopped early stays."""
    if not length or record.get("status") != FINISHED or record["metrics"]["step"] < record["total_steps"]:
        return False
    if "max_steps" in length:
        return bool(record["total_steps"] < length["max_steps"])
    return bool(record["metrics"].get("train/epoch", 0) < length["epochs"] - 1e-9)


def _describe_kill(job_state: str, log_file: Path | None) -> str:
    """Returns the likely cause for a run that was killed before it could record one."""
    parts = ["killed"]
    if job_state:
        parts.append(f"SLURM says {job_state}")
    lines = read_last_lines(log_file) if log_file else []
    if errors := [line for line in lines if "error" in line.lower()]:
        parts.append(errors[-1].strip()[:200])
    return "; ".join(parts)


def read_last_lines(file: Path, size: int = 8192) -> list[str]:
    """Returns the complete lines within the last `size` bytes of a file."""
    with file.open("rb") as stream:
        start = stream.seek(max(0, file.stat().st_size - size))
        return stream.read().decode(errors="replace").split("\n")[1 if start else 0 : -1]


def format_state_counts(members: Sequence[MemberStatus]) -> str:
    """Returns a text such as "3 finished, 1 failed"."""
    counts = Counter(member.outcome for member in members)
    return ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in OUTCOMES if counts[outcome])


def format_names(names: Sequence[str]) -> str:
    """Returns the first few names, and how many more there are."""
    more = f" and {len(names) - MAX_NAMES_SHOWN:,} more" if len(names) > MAX_NAMES_SHOWN else ""
    return ", ".join(names[:MAX_NAMES_SHOWN]) + more


def get_recorded_code(record: RunRecord) -> dict[str, str]:
    """Returns the version of each plug-in and user file that a `run.json` lists."""
    return {**record.get("plugins", {}), **record.get("user_code", {})}


def get_code_warnings(members: Sequence[MemberStatus]) -> list[str]:
    """Returns a warning for each piece of user code, and for the harness, if the runs used several versions of it."""
    warnings = []
    for name, runs_by_version in _group_by_code_version(members).items():
        if len(runs_by_version) > 1:
            versions = "; ".join(f"{version} in {format_names(runs)}" for version, runs in runs_by_version.items())
            warnings.append(f"The results mix {len(runs_by_version)} versions of {name}: {versions}.")
    harness_versions = {version for member in members for version in member.record.get("code", ())}
    if len(harness_versions) > 1:
        warnings.append(
            f"The runs used {len(harness_versions)} versions of the harness; see `code` in run.json. "
            "Use --rerun to repeat runs."
        )
    return warnings


def _group_by_code_version(members: Sequence[MemberStatus]) -> dict[str, dict[str, list[str]]]:
    """Returns the names of the finished runs, by plug-in or file and then by its version."""
    runs: dict[str, dict[str, list[str]]] = {}
    for member in members:
        if member.state != FINISHED:
            continue
        code = member.entry.code
        if code is None:
            code = {name: [version] for name, version in get_recorded_code(member.record).items()}
        for name, versions in code.items():
            for version in versions:
                runs.setdefault(name, {}).setdefault(version, []).append(member.entry.name)
    return runs
