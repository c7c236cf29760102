"""`harness dashboard`"""

import json
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from harness.cli.parser import shown
from harness.cli.report import ReportParser
from harness.errors import HarnessError, RunError, UserError, first_line
from harness.reporting.findings import Report
from harness.reporting.records import cell_records, difference_records
from harness.storage.files import write_text

FILE = "dashboard.json"


def run(arguments: Sequence[str]) -> int:
    parser = ReportParser("dashboard", "Send W&B what it lacks of a sweep, log its table, and save a workspace.")
    parser.add_argument("--entity", help="the user or team (default: the members' logger.entity)")
    parser.add_argument("--project", help="(default: the members' logger.project)")
    parser.add_argument("--dry-run", action="store_true", help=f"send nothing, and only write {FILE}")
    options, report = parser.read(arguments)
    os.environ.setdefault("WANDB_SILENT", "true")
    from harness.reporting import sending, workspace  # W&B takes a second to import

    file, destination = report.ledger.root / FILE, sending.destination_of(report, options.entity, options.project)
    memory, failed, differences = _remembered(file), 0, difference_records(report)
    if not options.dry_run:
        with _talking_to_wandb(file):
            destination = sending.send_tables(report, destination, memory["report_run"])
            write_text(file, json.dumps(memory))
            outcomes = sending.send_members(report, destination)
        print(f"{outcomes['sent']:,} of {outcomes.total():,} runs lacked something.")
        failed = outcomes["failed"]
    view = workspace.build_workspace(report, destination, _logged_metrics(report), bool(differences))
    if not options.dry_run:
        with _talking_to_wandb(file):
            memory["url"] = workspace.save(view, memory["url"])
    content = {**vars(destination), **memory, "workspace": workspace.as_json(view)}
    write_text(file, json.dumps(content | {"report": cell_records(report), "differences": differences}, indent=1))
    print(f"Nothing was sent. The workspace and the tables are in {shown(file)}." if options.dry_run else memory["url"])
    return 1 if failed else 0


@contextmanager
def _talking_to_wandb(file: Path) -> Iterator[None]:
    import wandb

    remedy = f"--dry-run writes the workspace to {FILE}."
    if (mode := os.environ.get("WANDB_MODE", "online")) != "online":
        raise UserError(f"WANDB_MODE={mode} lets nothing be sent. Unset it; {remedy}")
    try:
        if not wandb.login(prompt=False, verify=False):
            raise UserError(f"No W&B key is set. Run `wandb login`; {remedy}")
        yield
    except HarnessError:
        raise
    except Exception as error:  # the two libraries' errors have no common class
        raise RunError(
            f"W&B failed: {first_line(error)}\nThe same command sends the rest. If the report's run was deleted "
            f"there, first delete {shown(file)}."
        ) from None


def _remembered(file: Path) -> dict[str, Any]:
    """So that the next time updates the same view, and the same run of tables."""
    memory = {"url": None, "report_run": uuid.uuid4().hex[:16]}
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(file.read_text(encoding="utf-8"))
        return {key: stored[key] for key in memory}
    return memory


def _logged_metrics(report: Report) -> list[str]:
    """The record of a finished run names them, but also those that `harness eval` added, which have no history."""
    names: dict[str, None] = {}
    for member in report.members:
        has_plain_record = member.record.get("metrics") and not member.record.get("evaluations")
        for line in [member.record["metrics"]] if has_plain_record else report.ledger.run(member.entry).read_metrics():
            names |= dict.fromkeys(line)
    return list(names)
