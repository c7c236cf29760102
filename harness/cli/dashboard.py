"""`harness dashboard`"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.cli.parser import shown
from harness.cli.report import ReportParser
from harness.errors import RunError, UserError, first_line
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
    import wandb

    from harness.reporting import sending, workspace

    file, destination = report.ledger.root / FILE, sending.destination_of(report, options.entity, options.project)
    url, logged, differences = _earlier_url(file), _logged_metrics(report), difference_records(report)
    if not options.dry_run:
        _check_can_send(wandb)
    try:
        if not options.dry_run:
            destination = sending.send_tables(report, destination)
            sent, members = sending.send_members(report, destination), sending.sendable(report)
            print(f"{sent:,} of {len(members):,} runs lacked something.")
        view = workspace.build_workspace(report, destination, logged, bool(differences))
        url = url if options.dry_run else workspace.save(view, url)
    except wandb.Error as error:
        raise RunError(f"W&B failed: {first_line(error)} The same command again sends the rest.") from None
    content = {**vars(destination), "url": url, "workspace": workspace.as_json(view)}
    write_text(file, json.dumps(content | {"report": cell_records(report), "differences": differences}, indent=1))
    print(f"Nothing was sent. The workspace and the tables are in {shown(file)}." if options.dry_run else url)
    return 0


def _check_can_send(wandb: Any) -> None:
    remedy = f"--dry-run writes the workspace to {FILE}."
    if (mode := os.environ.get("WANDB_MODE", "online")) != "online":
        raise UserError(f"WANDB_MODE={mode} lets nothing be sent. Unset it; {remedy}")
    if not wandb.login(prompt=False, verify=False):
        raise UserError(f"No W&B key is set. Run `wandb login`; {remedy}")


def _earlier_url(file: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        url: str | None = json.loads(file.read_text(encoding="utf-8"))["url"]
        return url
    return None


def _logged_metrics(report: Report) -> list[str]:
    """The record of a finished run names them, but also those that `harness eval` added, which have no history."""
    names: dict[str, None] = {}
    for member in report.members:
        has_plain_record = member.record.get("metrics") and not member.record.get("evaluations")
        for line in [member.record["metrics"]] if has_plain_record else report.ledger.run(member.entry).read_metrics():
            names |= dict.fromkeys(line)
    return list(names)
