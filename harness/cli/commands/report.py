"""`harness report` prints a sweep's results, and writes them to files."""

import argparse
import logging
import textwrap
from collections.abc import Sequence
from pathlib import Path

from harness.cli.commands.status import print_failures
from harness.cli.output import display_path, make_printable, print_table
from harness.cli.parser import CommandParser
from harness.core.errors import UserError
from harness.core.settings.base import split_at_commas
from harness.reporting.breakdown import break_down
from harness.reporting.disagreements import check_pair
from harness.reporting.render.options import RenderOptions
from harness.reporting.render.output_folder import OutputFolder
from harness.reporting.render.paper_table import check_options
from harness.reporting.render.summary import describe_intervals, summarise
from harness.reporting.render.tables import ReportTable, build_breakdown_table, build_tables
from harness.reporting.report import Report, read_report

log = logging.getLogger(__name__)

LINE_WIDTH = 120


def run(arguments: Sequence[str]) -> int:
    parser = ReportArgsParser("report", "Print a sweep's results, and write them as HTML, Markdown, LaTeX and CSV.")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="where to write the files (default: the sweep directory)"
    )
    parser.add_argument("--by", metavar="COLUMN", help="also split the scores by this column of the data")
    parser.add_argument(
        "--pair",
        nargs=2,
        metavar="ARM",
        help="the two arms whose disagreements the HTML lists (default: the best and each other)",
    )
    parser.add_argument(
        "--columns",
        type=split_at_commas,
        default=[],
        metavar="NAMES",
        help="the columns of report_table.tex: metrics, swept keys, n, trainable, memory, speed or hours",
    )
    parser.add_argument(
        "--rename",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="the name to show for an arm or a column in report_table.tex and the plots; may be given several times",
    )
    parser.add_argument(
        "--digits",
        action="append",
        default=[],
        metavar="[METRIC=]N",
        help="the number of decimals, for one metric or for all (default: as suits the intervals)",
    )
    options, report = parser.read(arguments)
    names = dict(_parse_rename(text, report) for text in options.rename)
    pair = (options.pair[0], options.pair[1]) if options.pair else None
    render_options = RenderOptions(options.columns, names, dict(map(_parse_digits, options.digits)), options.by, pair)
    check_options(report.comparisons, render_options)
    if pair:
        check_pair(report.comparisons, pair)
    print_and_write_report(report, options.out, render_options)
    return 0


def _parse_rename(text: str, report: Report) -> tuple[str, str]:
    """Splits at the first `=`, unless that is inside the name of an arm, such as `rank=8`."""
    arms = [arm for comparison in report.comparisons for arm in comparison.arms if text.startswith(f"{arm}=")]
    old = max(arms, key=len, default=text.partition("=")[0])
    new = text[len(old) + 1 :].strip()
    if not old or not new:
        raise UserError(f"--rename {text}: write OLD=NEW, as in lora=LoRA.")
    return old.strip(), new


def _parse_digits(text: str) -> tuple[str, int]:
    metric, _, count = text.rpartition("=")
    if count.strip() not in list("0123456789"):
        raise UserError(f"--digits {text}: give a number from 0 to 9, as in 2 or test/loss=2.")
    return metric.strip(), int(count)


class ReportArgsParser(CommandParser):
    """A parser for a sweep directory and the flags that say how to compare its runs."""

    def read(self, arguments: Sequence[str]) -> tuple[argparse.Namespace, Report]:
        """Parses the arguments. Returns them, and the report that they describe."""
        self.add_argument("root", type=Path, metavar="DIR", help="a sweep directory, or any folder of runs")
        self.add_argument(
            "--metric", metavar="NAME", help="the metric to select on (default: the sweep's select.metric)"
        )
        self.add_argument("--mode", choices=["min", "max"], help="whether a lower or a higher metric is better")
        self.add_argument(
            "--arms", metavar="KEY", help="compare the best result for each value of a swept key, as in --arms method"
        )
        self.add_argument("--all", action="store_true", help="include the runs that a later launch has replaced")
        options = self.parse_args(arguments)
        return options, read_report(options.root, options.metric, options.mode, options.arms, options.all)


def print_and_write_report(
    report: Report, folder: Path | None = None, options: RenderOptions = RenderOptions()
) -> None:
    """Prints the findings, the tables and the warnings, and writes the files to `folder` or the sweep directory."""
    breakdowns = break_down(report.comparisons, options.by) if options.by else []
    for paragraph in (text for comparison in report.comparisons for text in summarise(comparison)):
        print(f"\n{textwrap.fill(make_printable(paragraph), LINE_WIDTH, break_on_hyphens=False)}")
    tables: list[ReportTable] = []
    for comparison in report.comparisons:
        main_tables, detail_tables = build_tables(comparison, options)
        tables += [*detail_tables, *reversed(main_tables)]  # the results come last, so that they stay on the screen
    for table in (*tables, *(build_breakdown_table(breakdown, options) for breakdown in breakdowns)):
        print(f"\n{make_printable(table.title)}")
        print_table(table.header, table.rows)
        if table.note:
            print(textwrap.fill(make_printable(table.note), LINE_WIDTH, break_on_hyphens=False))
    print(f"\n{textwrap.fill(describe_intervals(report.comparisons), LINE_WIDTH)}", flush=True)
    print_failures(report.members)
    for warning in report.warnings():
        log.warning("%s", make_printable(warning))
    from harness.reporting.render.files import write_report  # the tables need not wait for matplotlib

    output = OutputFolder((folder or report.manifest.root).absolute())
    page = write_report(report, output, options, breakdowns)
    print(f"Written: {display_path(page)}, and .md, .tex and .csv beside it.", flush=True)
    warn_of_diverted_files(output)


def warn_of_diverted_files(output: OutputFolder) -> None:
    """Tells the user which of their files were left alone, and where the new files went instead."""
    for kept, written in output.diverted.items():
        log.warning(
            "%s may hold your own work, so it is left as it is, and the new one is %s. Move or delete it to free "
            "the name.",
            display_path(kept),
            display_path(written),
        )
