"""A report's files."""

from base64 import b64encode
from pathlib import Path

import jinja2

from harness.reporting.figures import Picture, pictures_of
from harness.reporting.findings import Report
from harness.reporting.formats import to_csv, to_latex, to_markdown
from harness.reporting.records import cell_records, difference_records
from harness.reporting.tables import METHOD, Table, failures_of, tables_of
from harness.storage.files import publishing, write_text
from harness.studies import states

PICTURES = "plots"
WARNINGS_SHOWN = 6


def write_report(report: Report, folder: Path) -> None:
    parts: list[Table | Picture] = []
    for comparison in report.comparisons:
        findings, all_cells = tables_of(comparison)
        parts += [*findings, *pictures_of(comparison, report.ledger), *all_cells]
    summary, warnings = f"Members: {states.tally(report.members)}.", report.warnings()
    write_text(folder / "report.tex", to_latex(warnings, [part for part in parts if isinstance(part, Table)]))
    parts += failures_of(report)
    linked = [part if isinstance(part, Table) else _saved(part, folder) for part in parts]
    write_text(folder / "report.md", to_markdown(report.name, summary, warnings, linked))
    write_text(folder / "report.html", _page(name=report.name, summary=summary, warnings=warnings, parts=parts))
    write_text(folder / "report.csv", to_csv(cell_records(report)))
    if differences := difference_records(report):
        write_text(folder / "report_differences.csv", to_csv(differences))
    else:
        (folder / "report_differences.csv").unlink(missing_ok=True)


def _saved(picture: Picture, folder: Path) -> str:
    name = f"{PICTURES}/{picture.name}.svg"
    with publishing(folder / name) as draft:
        draft.write_bytes(picture.svg)
    return name


def _page(**content: object) -> str:
    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    return template.render(**content, method=METHOD, base64=b64encode, warnings_shown=WARNINGS_SHOWN)
