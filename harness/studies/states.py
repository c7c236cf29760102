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
SLURM_ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT",
}  # fmt: skip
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
    """Only if a member that was sent there has not finished."""
    sent = (entry for entry in ledger.members.values() if entry.job not in (None, LOCAL))
    return slurm.queue(ledger) if any(_record(ledger, entry).get("status") != FINISHED for entry in sent) else {}


def standings(ledger: Ledger, queue: Queue, *, runs_locally: bool | None = None) -> dict[str, Standing]:
    """`queue` must be read first: a job that ends in between has then left its record."""
    is_driven = local.is_running(ledger) if runs_locally is None else runs_locally
    return {identity: _standing(ledger, entry, queue, is_driven) for identity, entry in ledger.members.items()}


def _standing(ledger: Ledger, entry: Entry, queue: Queue, is_driven: bool) -> Standing:
    record = _record(ledger, entry)
    status = record.get("status")
    job_state, reason = queue.get(entry.job or "", ("", ""))
    if status == FINISHED:
        return Standing(entry, FINISHED, record)
    if job_state and job_state not in SLURM_ENDED:
        is_waiting = job_state not in SLURM_RUNNING
        return Standing(
            entry, QUEUED if is_waiting else RUNNING, record, reason if is_waiting and reason != "None" else ""
        )
    run, note = ledger.run(entry), ledger.failure_note(entry)
    is_current = bool(record) and (entry.job != LOCAL or run.record_file.stat().st_mtime >= entry.launched)
    if entry.job == LOCAL and is_driven and not note.exists() and (status == RUNNING or not is_current):
        return Standing(entry, RUNNING if is_current else QUEUED, record)
    log = next((file for file in (ledger.job_log(entry), run.log_file) if file.exists()), None)
    if status == FAILED or note.exists():
        cause = record["error"] if status == FAILED and not note.exists() else note.read_text(encoding="utf-8")
        return Standing(entry, FAILED, record, record.get("error", cause) if is_current else cause, log)
    if status == INTERRUPTED or (job_state == "CANCELLED" and log):
        return Standing(entry, INTERRUPTED, record, "cancelled" if job_state == "CANCELLED" else "", log)
    if record or log:
        return Standing(entry, FAILED, record, _cause_of_death(job_state, log), log)
    return Standing(entry, UNSTARTED, record, job_state.lower())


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
