"""Renders a report's tables as LaTeX. User text is escaped, so that it never becomes a command."""

import re
import textwrap
import unicodedata
from collections.abc import Sequence

from harness.data.sampling.batching import batched
from harness.reporting.render.formats import escape_control_characters
from harness.reporting.render.tables import ReportColumn, ReportTable

LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}",
    "<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "`": r"\textasciigrave{}",
    "-": "-{}", "[": "{[}", "*": "{*}", "±": r"$\pm$",
    "↑": r"$\uparrow$", "↓": r"$\downarrow$",
}  # fmt: skip
LATEX_SAFE_CHARACTER = re.compile("[ -~]|(?![ÐðÞþ×÷])[À-ÿ]")  # noqa: RUF001
"""Matches the characters that every LaTeX installation typesets without a package."""
LATEX_ROWS_PER_PAGE = 30
LATEX_MAX_CAPTION_LENGTH = 900
# Inside a document, \@nodocument is \relax.
LATEX_PREAMBLE = r"""% \input this file, or compile it by itself. It uses booktabs' rules where that is loaded.
\expandafter\ifx\csname @nodocument\endcsname\relax \def\harnessend{}\else
  \documentclass{article}\usepackage[margin=15mm]{geometry}\pagestyle{empty}
  \def\harnessend{\end{document}}\begin{document}
\fi
\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}\providecommand{\bottomrule}{\hline}
"""
MAX_WIDTH = 85
"""About how many characters of a small font fit the text of a paper with one column."""
POWER_OF_TEN = re.compile(r"(-?\d(?:\.\d+)?)e([-+]?)0*(\d+)")


def to_latex(name: str, tables: Sequence[ReportTable]) -> str:
    """Returns the tables, each with a caption and a label. A wide or a long one is continued in another."""
    lines = [LATEX_PREAMBLE]
    for whole in tables:
        label = _make_label(name, whole.title)
        for table in whole.split(MAX_WIDTH):
            for page, rows in enumerate(batched(range(len(table.rows)), LATEX_ROWS_PER_PAGE)):
                caption = f"{table.title}. {table.note}" if label else f"{whole.title}, continued."
                # LaTeX holds back only so many tables that do not fit the page.
                lines += [r"\clearpage"] if page else []
                lines += _render_table(table, rows, textwrap.shorten(caption, LATEX_MAX_CAPTION_LENGTH), label)
                label = ""
    return "\n".join([*lines, r"\harnessend", ""])


def _make_label(name: str, title: str) -> str:
    words = [re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-") for text in (name, title)]
    return ":".join(["tab", *filter(None, words)])


def _render_table(table: ReportTable, rows: Sequence[int], caption: str, label: str) -> list[str]:
    alignment = "".join("r" if column.is_numeric else "l" for column in table.columns)
    return [
        r"\begin{table}[htp]\centering\small",
        rf"\caption{{{_escape_latex(caption)}}}" + (rf"\label{{{label}}}" if label else "") + r"\smallskip",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        _render_row([_escape_latex(title) for title in table.header]),
        r"\midrule",
        *(_render_row([_render_cell(column, row) for column in table.columns]) for row in rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
        "",
    ]


def _render_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _render_cell(column: ReportColumn, row: int) -> str:
    text = column.texts[row]
    if not column.is_numeric:
        return _escape_latex(text)
    if power := POWER_OF_TEN.fullmatch(text):
        cell = rf"${power[1]} \times 10^{{{power[2].lstrip('+')}{power[3]}}}$"
    else:
        cell = "--" if text == "-" else re.sub(r"(?<!\w)-(?=\d)", "$-$", _escape_latex(text))
    return rf"\textbf{{{cell}}}" if row in column.bold else cell


def _escape_latex(text: str) -> str:
    escaped = "".join(map(_escape_latex_character, unicodedata.normalize("NFC", escape_control_characters(text))))
    return re.sub(r"-\{\}(?!-)", "-", escaped)  # a hyphen needs its braces only before another, to prevent a dash


def _escape_latex_character(character: str) -> str:
    if character in LATEX_ESCAPES:
        return LATEX_ESCAPES[character]
    return character if LATEX_SAFE_CHARACTER.match(character) else f"U+{ord(character):04X}{{}}"
