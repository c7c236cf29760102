"""Where each member stands: from its run folder first, then from SLURM or the local launcher."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import UserError
from harness.studies import local, slurm
from harness.studies.ledger import LOCAL, Entry, Ledger

FINISHED, RUNNING, QUEUED, INTERRUPTED, FAILED, UNSTARTED = STATES = (
    "finished", "running", "queued", "interrupted", "failed", "not started",
)  # fmt: skip
ACTIVE = (RUNNING, QUEUED)
SLURM_RUNNING = {"RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT"}

Queue = Mapping[str, tuple[str, str]]


@dataclass(frozen=True)
class Standing:
    entry: Entry
    state: str
    record: Mapping[str, Any]
    """The member's `run.json`; empty if it has none."""
    cause: str = ""
    log: Path | None = None


def ask_slurm(ledger: Ledger) -> Queue:
    """Only if a member may still be there: a finished sweep can be read where there is no SLURM."""
    unfinished = (_record(ledger, entry).get("status") != FINISHED for entry in ledger.members.values())
    return slurm.queue(ledger) if ledger.uses_slurm and any(unfinished) else {}


def standings(ledger: Ledger, queue: Queue, *, runs_locally: bool | None = None) -> dict[str, Standing]:
    """`queue` must be read first: a job that ends in between has then left its record."""
    is_driven = local.is_running(ledger) if runs_locally is None else runs_locally
    return {identity: _standing(ledger, entry, queue, is_driven) for identity, entry in ledger.members.items()}


def _standing(ledger: Ledger, entry: Entry, queue: Queue, is_driven: bool) -> Standing:
    record = _record(ledger, entry)
    job_state, reason = queue.get(entry.job or "", ("", ""))
    if record.get("status") == FINISHED:
        return Standing(entry, FINISHED, record)
    if job_state in SLURM_RUNNING:
        return Standing(entry, RUNNING, record)
    if job_state and job_state not in slurm.ENDED:
        return Standing(entry, QUEUED, record, "" if reason == "None" else reason)
    run, note = ledger.run(entry), ledger.failure_note(entry, entry.launched)
    log = next((file for file in (ledger.job_log(entry), run.log_file) if file.exists()), None)
    # The record may be that of an earlier attempt, which this one has not reached.
    status = record["status"] if record and run.record_file.stat().st_mtime >= entry.launched else None
    if status == FAILED or note.exists():
        return Standing(entry, FAILED, record, record["error"] if status == FAILED else note.read_text("utf-8"), log)
    if entry.job == LOCAL and is_driven and status != INTERRUPTED:
        return Standing(entry, RUNNING if status else QUEUED, record)
    has_started = bool(status) or (entry.job != LOCAL and ledger.job_log(entry).exists())
    if has_started and status != INTERRUPTED and job_state != "CANCELLED":
        return Standing(entry, FAILED, record, _cause_of_death(job_state, log), log)
    if record.get("status") == FAILED:
        return Standing(entry, FAILED, record, record["error"], log)
    return Standing(entry, INTERRUPTED if record else UNSTARTED, record, "cancelled" * (job_state == "CANCELLED"), log)


def _record(ledger: Ledger, entry: Entry) -> dict[str, Any]:
    run = ledger.run(entry)
    try:
        return run.read_record() if run.holds_run() else {}
    except UserError as error:
        return {"status": FAILED, "error": str(error)}


def _cause_of_death(job_state: str, log: Path | None) -> str:
    """For a member that had no chance to say."""
    lines = last_lines(log) if log else []
    complaint = next((line for line in reversed(lines) if "error" in line.lower()), "")
    return "; ".join(filter(None, ["killed", job_state and f"SLURM says {job_state}", complaint.strip()[:200]]))


def last_lines(file: Path, size: int = 8192) -> list[str]:
    """Whole lines only."""
    with file.open("rb") as stream:
        start = stream.seek(max(0, file.stat().st_size - size))
        return stream.read().decode(errors="replace").split("\n")[1 if start else 0 : -1]


def tally(members: Sequence[Standing]) -> str:
    counts = Counter(member.state for member in members)
    return ", ".join(f"{counts[state]:,} {state}" for state in STATES if counts[state])


def code_warning(members: Sequence[Standing]) -> str | None:
    versions = {code for member in members for code in member.record.get("code", ())}
    if len(versions) < 2:
        return None
    return f"The members ran on {len(versions)} versions of the code; see `code` in run.json. --rerun repeats members."
