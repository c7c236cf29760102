"""Formats estimates with as many digits as their intervals justify."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from harness.reporting.stats import MeanCI

MISSING = "-"
MAX_DECIMALS = 6
LARGEST_PLAIN = 1e5


@dataclass(frozen=True)
class NumberFormat:
    """How the values of one metric are written. All in a column have the same number of decimals."""

    decimals: int
    is_percent: bool = False

    @classmethod
    def suiting(cls, estimates: Iterable[MeanCI | None], is_percent: bool, decimals: int | None = None) -> Self:
        """Returns the format in which a typical interval has two digits, unless `decimals` is given."""
        scale = 100 if is_percent else 1
        widths = [scale * (each.half_width or 0) for each in estimates if each and each.varies]
        if decimals is None and widths:
            decimals = min(max(0, 1 - math.floor(math.log10(statistics.median_low(widths)))), MAX_DECIMALS)
        if decimals is None:
            decimals = 1 if is_percent else 4
        return cls(decimals, is_percent)

    def format(self, value: float) -> str:
        value *= 100 if self.is_percent else 1
        if abs(value) >= LARGEST_PLAIN or (self.decimals >= 4 and 0 < abs(value) < 10**-self.decimals / 2):
            return f"{value:.1e}"
        return f"{value:z.{self.decimals}f}"

    def format_estimate(self, estimate: MeanCI | None) -> str:
        """Returns `MEAN ± WIDTH`, or `MEAN [LOW, HIGH]` for an interval that is not symmetric."""
        if estimate is None:
            return MISSING
        mean = self.format(estimate.mean)
        bounds = estimate.bounds
        if bounds is None or bounds[0] == bounds[1] or not (estimate.varies or estimate.is_share):
            return mean  # values that happen to be equal are no evidence of certainty
        if estimate.is_symmetric:
            return f"{mean} ± {self._format_width((bounds[1] - bounds[0]) / 2)}"
        return f"{mean} [{self.format(bounds[0])}, {self.format(bounds[1])}]"

    def _format_width(self, width: float) -> str:
        """Rounds up where a narrow interval would otherwise read as none."""
        smallest = 10**-self.decimals / (100 if self.is_percent else 1)
        return self.format(max(width, smallest))


def format_p_value(p: float | None) -> str:
    if p is None:
        return MISSING
    return "<0.001" if p < 0.001 else f"{p:.3f}" if p < 0.1 else f"{p:.2f}"


def format_cost(estimate: MeanCI | None) -> str:
    if estimate is None:
        return MISSING
    return f"{estimate.mean:,.0f}" if estimate.mean >= 100 else f"{estimate.mean:.3g}"
