"""Writes a report's files: HTML, Markdown, LaTeX, CSV and the plots."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import jinja2

from harness.reporting.breakdown import Breakdown
from harness.reporting.disagreements import find_disagreements
from harness.reporting.records import get_breakdown_records, get_difference_records, get_group_records
from harness.reporting.render.figures import Plot
from harness.reporting.render.formats import to_csv, to_markdown
from harness.reporting.render.latex import to_latex
from harness.reporting.render.options import RenderOptions
from harness.reporting.render.output_folder import OutputFolder
from harness.reporting.render.paper_table import build_paper_table
from harness.reporting.render.plots import draw_plots
from harness.reporting.render.summary import describe_intervals, summarise
from harness.reporting.render.tables import ReportTable, build_breakdown_table, build_failure_tables, build_tables
from harness.reporting.report import Report
from harness.sweeps import states

PLOTS_FOLDER = "plots"
WARNINGS_SHOWN = 6
"""The HTML page collapses any further warnings."""
HTML_WIDTH = 145
"""About how many characters of a table fit the page."""

Part = ReportTable | list[Plot]


def write_report(
    report: Report, folder: OutputFolder, options: RenderOptions = RenderOptions(), breakdowns: Sequence[Breakdown] = ()
) -> Path:
    """Writes the report in every format, and returns the path of the HTML page."""
    parts = build_parts(report, options, breakdowns)
    _write_latex(report, folder, options, [part for part in parts if isinstance(part, ReportTable)])
    parts += build_failure_tables(report)
    findings, note, warnings = _describe(report)
    folder.write("report.md", to_markdown(report.name, findings, note, warnings, _save_plots(parts, folder)))
    folder.write("report.csv", to_csv(get_group_records(report)))
    _write_csv_or_discard(folder, "report_differences.csv", get_difference_records(report))
    _write_csv_or_discard(folder, "report_by_column.csv", get_breakdown_records(breakdowns))
    return folder.write("report.html", render_page(report, parts, options))


def build_parts(report: Report, options: RenderOptions, breakdowns: Sequence[Breakdown] = ()) -> list[Part]:
    """Returns the tables and the plots, in the order of the page."""
    parts: list[Part] = []
    for comparison in report.comparisons:
        main_tables, detail_tables = build_tables(comparison, options)
        splits = [build_breakdown_table(each, options) for each in breakdowns if each.comparison is comparison]
        plots = list(draw_plots(comparison, options))
        parts += [*main_tables[:1], plots, *splits, *main_tables[1:], *detail_tables]
    return parts


def _describe(report: Report) -> tuple[list[str], str, list[str]]:
    """Returns the findings, a note on the runs and the intervals, and the warnings."""
    findings = [text for comparison in report.comparisons for text in summarise(comparison)]
    note = f"Runs: {states.format_state_counts(report.members)}. {describe_intervals(report.comparisons)}"
    return findings, note, report.warnings()


def render_page(report: Report, parts: Sequence[Part], options: RenderOptions) -> str:
    """Returns the report as one HTML page, which needs no other file."""
    findings, note, warnings = _describe(report)
    disagreements = [each for comparison in report.comparisons for each in find_disagreements(comparison, options.pair)]
    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    return (
        jinja2.Environment(autoescape=True, trim_blocks=True)
        .from_string(source)
        .render(
            name=report.name,
            findings=findings,
            note=note,
            warnings=warnings,
            warnings_shown=WARNINGS_SHOWN,
            parts=[
                each for part in parts for each in (part.split(HTML_WIDTH) if isinstance(part, ReportTable) else [part])
            ],
            disagreements=disagreements,
            base64=b64encode,
        )
    )


def _write_latex(report: Report, folder: OutputFolder, options: RenderOptions, tables: list[ReportTable]) -> None:
    """Writes the table for a paper, and all the tables, as for its appendix."""
    paper_tables = [build_paper_table(comparison, options) for comparison in report.comparisons if comparison.selected]
    folder.write("report_table.tex", to_latex(report.name, paper_tables))
    intervals = describe_intervals(report.comparisons)
    explained = [replace(table, note=f"{table.note} {intervals}") for table in tables[:1]]
    folder.write("report.tex", to_latex(f"{report.name} full", [*explained, *tables[1:]]))


def _write_csv_or_discard(folder: OutputFolder, name: str, records: Sequence[Mapping[str, object]]) -> None:
    if records:
        folder.write(name, to_csv(records))
    else:
        folder.discard(name)


def _save_plots(parts: Sequence[Part], folder: OutputFolder) -> list[ReportTable | str]:
    """Writes each plot as SVG and PDF. Returns the parts with the path of each SVG file in place of its plot."""
    subfolder = folder.subfolder(PLOTS_FOLDER)
    linked: list[ReportTable | str] = []
    written = []
    for part in parts:
        if isinstance(part, ReportTable):
            linked.append(part)
            continue
        for plot in part:
            svg = folder.write(f"{subfolder}/{plot.name}.svg", plot.svg)
            written += [svg, folder.write(f"{subfolder}/{plot.name}.pdf", plot.pdf)]
            linked.append(svg.relative_to(folder.path).as_posix())
    folder.discard_others(subfolder, written)
    return linked
