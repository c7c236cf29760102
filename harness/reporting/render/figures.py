"""What all of a report's plots share: their style, their axes and legends, and their files."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from harness.reporting.groups import format_value, is_number

MAX_LEGEND_ENTRIES = 10
MAX_TICKS = 12
MAX_LABEL_LENGTH = 30
SIZE_IN_INCHES = (5.5, 3.2)
"""That of the text in most papers, so that the fonts need no scaling."""
STYLE = {
    "text.parse_math": False, "text.usetex": False, "svg.hashsalt": "report", "font.size": 9, "axes.grid": True,
    "grid.alpha": 0.3, "axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False,
    "axes.formatter.useoffset": False,
    "pdf.fonttype": 42,  # publishers reject the default, Type 3
}  # fmt: skip


@dataclass(frozen=True)
class Plot:
    """A rendered plot, with the stem of its file names."""

    name: str
    caption: str
    svg: bytes
    pdf: bytes

    @classmethod
    def from_axes(cls, axes: Axes, name: str, caption: str) -> Self:
        """Leaves out the date and other metadata, so that the same results always give the same bytes."""
        figure = axes.figure
        assert isinstance(figure, Figure)
        svg = io.BytesIO()
        pdf = io.BytesIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type"]))
        figure.savefig(pdf, format="pdf", metadata=dict.fromkeys(["CreationDate", "Creator", "Producer"]))
        return cls(re.sub(r"[^\w-]+", "_", name), caption, svg.getvalue(), pdf.getvalue())


def make_axes() -> Axes:
    return Figure(figsize=SIZE_IN_INCHES, layout="constrained").add_subplot()


def add_legend(axes: Axes, handles: Sequence[tuple[str, Artist]]) -> None:
    if not any(label for label, _ in handles) or len(handles) > MAX_LEGEND_ENTRIES:
        return
    # The labels are set afterwards, since matplotlib would hide one that starts with an underscore.
    legend = axes.figure.legend([handle for _, handle in handles], [" "] * len(handles), loc="outside right upper")
    for text, (label, _) in zip(legend.get_texts(), handles, strict=True):
        text.set_text(shorten_label(label))


def shorten_label(text: str) -> str:
    text = text if text.isprintable() else repr(text)
    return text if len(text) <= MAX_LABEL_LENGTH else f"...{text[3 - MAX_LABEL_LENGTH :]}"


def set_up_x_axis(axes: Axes, values: Sequence[object]) -> Sequence[float]:
    """Makes the x axis categorical, logarithmic or linear to suit the values, and returns their positions on it."""
    numbers = [value for value in values if is_number(value)]
    if len(numbers) < len(values):
        names = sorted(set(map(format_value, values)))
        if len(names) <= MAX_TICKS:
            axes.set_xticks(range(len(names)), list(map(shorten_label, names)), rotation=20, ha="right")
        return [names.index(format_value(value)) for value in values]
    if numbers and min(numbers) > 0 and max(numbers) >= 8 * min(numbers):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1,) if max(numbers) > 300 * min(numbers) else (1, 3)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: _format_tick(value)))
    return numbers


def _format_tick(value: float) -> str:
    """Returns a short label, since those of learning rates and parameter counts would run into each other."""
    if value == 0 or 0.01 <= abs(value) < 1e4:
        return f"{value:.6g}"
    mantissa, _, exponent = f"{value:.3e}".partition("e")
    return f"{float(mantissa):g}e{int(exponent)}"
