"""Renders a report as CSV and Markdown. User text is escaped, so that it never becomes markup or a formula."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence

from harness.reporting.groups import format_value, is_number
from harness.reporting.render.tables import ReportTable

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
"""A spreadsheet evaluates a cell that starts with one of these."""
STATISTICS = ("mean", "ci95", "ci95_total", "low", "high", "n", "p", "p_total", "p_holm", "detectable")
MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]|~$!#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
LIST_MARKER = re.compile(r"^(\d*)([-+.)])")
"""A paragraph that starts with a name of the user's must not become a list."""


def to_csv(records: Sequence[Mapping[str, object]]) -> str:
    """Returns the records as CSV. All must have the same columns."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_escape_csv, records[0]))
    for record in records:
        writer.writerow(_format_csv_cell(column, value) for column, value in record.items())
    return text.getvalue()


def _format_csv_cell(column: str, value: object) -> object:
    """Returns a number as it is, and a missing statistic as an empty cell. A setting of None is written `null`."""
    is_statistic = column.rpartition(":")[2] in STATISTICS
    if is_number(value) or (value is None and is_statistic):
        return value
    return _escape_csv(format_value(value))


def _escape_csv(text: str) -> str:
    return f"'{text}" if text.lstrip(" \n").startswith(FORMULA_PREFIXES) else text


def to_markdown(
    name: str, findings: Sequence[str], note: str, warnings: Sequence[str], parts: Sequence[ReportTable | str]
) -> str:
    """Returns the report as Markdown. Each part is a table, or the path of a plot."""
    paragraphs = [LIST_MARKER.sub(r"\1\\\2", _escape_markdown(finding)) for finding in findings]
    blocks = [f"# {_escape_markdown(name)}", *paragraphs, f"*{_escape_markdown(note)}*"]
    blocks += [f"**Warning:** {_escape_markdown(warning)}" for warning in warnings]
    for part in parts:
        blocks += _render_markdown_table(part) if isinstance(part, ReportTable) else [f"![]({part})"]
    return "\n\n".join(blocks) + "\n"


def _render_markdown_table(table: ReportTable) -> list[str]:
    rule = ["---:" if column.is_numeric else "---" for column in table.columns]
    cells = [
        [
            f"**{_escape_markdown(text)}**" if index in column.bold else _escape_markdown(text)
            for index, text in enumerate(column.texts)
        ]
        for column in table.columns
    ]
    rows: list[Iterable[str]] = [map(_escape_markdown, table.header), rule, *zip(*cells, strict=True)]
    blocks = [f"## {_escape_markdown(table.title)}", "\n".join(f"| {' | '.join(row)} |" for row in rows)]
    if table.note:
        blocks.append(f"*{_escape_markdown(table.note.strip())}*")  # in italics, so that an arm's name starts no list
    return blocks


def _escape_markdown(text: str) -> str:
    escaped = MARKDOWN_SPECIAL.sub(r"\\\g<0>", escape_control_characters(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def escape_control_characters(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]
