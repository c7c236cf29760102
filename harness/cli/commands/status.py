"""`harness status` shows the state and the progress of each run in a sweep."""

import logging
import statistics
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path

from harness.cli.output import display_path, print_table
from harness.cli.parser import CommandParser
from harness.storage.run_folder import parse_jsonl
from harness.sweeps import states
from harness.sweeps.manifest import LOCAL, OUTDATED, SweepManifest
from harness.tracking.metrics import get_final_values

log = logging.getLogger(__name__)


def run(arguments: Sequence[str]) -> int:
    manifest = parse_manifest("status", "Show the state and the progress of each run in a sweep.", arguments)
    members = states.get_current_statuses(manifest)
    rows = [_build_row(manifest, member) for member in members]
    print_table(["member", "state", "job", "step", "latest", "left"], rows)
    print(f"\n{states.format_state_counts(members)}")
    print_failures(members)
    for warning in states.get_code_warnings([member for member in members if member.entry.launch != OUTDATED]):
        log.warning("%s", warning)
    return 0


def parse_manifest(command: str, description: str, arguments: Sequence[str]) -> SweepManifest:
    """Parses a command line whose only argument is a sweep directory, and opens that sweep's manifest."""
    parser = CommandParser(command, description)
    parser.add_argument("root", type=Path, metavar="DIR", help="the sweep directory")
    return SweepManifest.open(parser.parse_args(arguments).root)


def print_failures(members: Sequence[states.MemberStatus]) -> None:
    """Prints the cause and the log file of each run that failed."""
    for member in members:
        if member.state == states.FAILED and not member.is_diverged_tuning_run:
            print(f"{member.entry.name} failed: {member.cause}")
            if member.log:
                print(f"  log: {display_path(member.log)}")


def _build_row(manifest: SweepManifest, member: states.MemberStatus) -> list[object]:
    entry = member.entry
    recent = _read_recent_metrics(manifest, member)
    latest = get_final_values(recent)
    step = int(latest.get("step", 0))
    total_steps = member.record.get("total_steps")
    preferred = (manifest.selections.get(entry.step, {}).get("metric", "eval/loss"), "train/loss")
    last_line = recent[-1] if recent else {}
    metric = next((name for name in preferred if name in last_line), None)
    time_left = None
    if member.state == states.RUNNING and total_steps:
        time_left = _estimate_duration(recent, total_steps - step)
    shows_cause = member.cause and member.state != states.FAILED  # the causes of failures follow the table
    return [
        entry.name,
        f"{member.state} ({member.cause})" if shows_cause else member.state,
        None if entry.job == LOCAL else entry.job,
        f"{step}/{total_steps}" if total_steps else None,
        f"{metric} {latest[metric]:.4g}" if metric else None,
        time_left,
    ]


def _read_recent_metrics(manifest: SweepManifest, member: states.MemberStatus) -> list[dict[str, float]]:
    if member.state == states.FINISHED:
        return [member.record["metrics"]]
    file = manifest.run(member.entry).metrics_file
    return parse_jsonl(states.read_last_lines(file)) if file.exists() else []


def _estimate_duration(recent: Sequence[Mapping[str, float]], steps: int) -> timedelta | None:
    """Returns the time that this many steps take at the recent speed, or None if no speed has been logged."""
    durations = [line["perf/step_seconds"] for line in recent if "perf/step_seconds" in line]
    return timedelta(seconds=round(statistics.fmean(durations) * steps)) if durations else None
