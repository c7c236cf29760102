"""Means with confidence intervals over seeds, or over seeds and examples, and the correction of their p-values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import nctdtrinc, stdtr, stdtridf, stdtrit

CONFIDENCE = 0.95
SIGNIFICANCE = 0.05
POWER = 0.8
ROUNDING_ERROR = 1e-12
"""A standard error below this fraction of the mean counts as zero."""
MIN_OUTCOMES = 10
"""With fewer successes or failures than this, Student's interval for a share is too short on one side."""


@dataclass(frozen=True)
class MeanCI:
    """The mean over `n` seeds, with its confidence interval."""

    n: int
    mean: float
    standard_error: float | None
    """None for a single value."""
    degrees_of_freedom: float
    units: int = 0
    """The number of independent examples that the interval covers, or 0 if it covers only seeds."""
    is_share: bool = False
    """Whether it is the mean of a score from 0 to 1."""

    @classmethod
    def from_values(cls, values: Sequence[float]) -> Self | None:
        """Returns the estimate over seeds alone, or None if there are no values."""
        n = len(values)
        if n == 0:
            return None
        mean = math.fsum(values) / n
        squares = math.fsum((value - mean) * (value - mean) for value in values)
        return cls(n, mean, math.sqrt(squares / (n - 1) / n) if n > 1 else None, n - 1)

    @classmethod
    def from_table(cls, table: np.ndarray) -> Self | None:
        """Returns the estimate from a row for each seed and a column for each example, or None for a single example."""
        seeds, units = table.shape
        if units < 2:
            return None
        mean = float(table.mean())
        by_example = float(table.mean(axis=0).var(ddof=1)) / units
        if seeds == 1:
            return cls(1, mean, math.sqrt(by_example), units - 1, units)
        by_seed = float(table.mean(axis=1).var(ddof=1)) / seeds
        residuals = table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + mean
        # Both variances above contain the noise of single results, which must count only once.
        noise = float(np.square(residuals).sum()) / ((seeds - 1) * (units - 1)) / (seeds * units)
        seeds_alone = max(0.0, by_seed - noise)
        variance = by_example + seeds_alone
        if variance == 0:
            return cls(seeds, mean, 0.0, units - 1, units)
        satterthwaite = variance**2 / (by_example**2 / (units - 1) + by_seed**2 / (seeds - 1))
        # Satterthwaite's degrees of freedom alone cover only 92% where three seeds contribute most of the variance.
        banerjee = _get_banerjee_degrees([(by_example, units - 1), (seeds_alone, seeds - 1)])
        return cls(seeds, mean, math.sqrt(variance), min(max(seeds - 1, satterthwaite), banerjee), units)

    @property
    def varies(self) -> bool:
        return self.standard_error is not None and self.standard_error > ROUNDING_ERROR * abs(self.mean)

    @property
    def half_width(self) -> float | None:
        """Half the width of the confidence interval, or None for a single value."""
        if self.standard_error is None:
            return None
        if self._needs_wilson:
            low, high = self._get_wilson_bounds()
            return (high - low) / 2
        return self._get_quantile((1 + CONFIDENCE) / 2) * self.standard_error

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The ends of the confidence interval. Those of a share lie from 0 to 1."""
        if (half_width := self.half_width) is None:
            return None
        if self._needs_wilson:
            return self._get_wilson_bounds()
        low, high = self.mean - half_width, self.mean + half_width
        return (max(low, 0.0), min(high, 1.0)) if self.is_share else (low, high)

    @property
    def is_symmetric(self) -> bool:
        """Whether the interval is the mean plus or minus `half_width`."""
        bounds = self.bounds
        return bounds is None or math.isclose(self.mean - bounds[0], bounds[1] - self.mean, rel_tol=1e-6, abs_tol=1e-12)

    @property
    def p_value(self) -> float | None:
        """The p-value of a two-sided t-test against a mean of 0, or None if the values do not vary."""
        if not self.varies or self.standard_error is None:
            return None
        return float(2 * stdtr(self.degrees_of_freedom, -abs(self.mean) / self.standard_error))

    @property
    def detectable(self) -> float | None:
        """The smallest true mean that a test would tell from 0 four times in five.

        It is 2.8 standard errors with many degrees of freedom, and twice that with two.
        """
        if not self.varies or self.standard_error is None:
            return None
        critical_value = self._get_quantile((1 + CONFIDENCE) / 2)
        return float(nctdtrinc(self.degrees_of_freedom, 1 - POWER, critical_value)) * self.standard_error

    def as_difference_of_shares(self) -> Self:
        """Returns an estimate that is no more certain than if a single example had differed."""
        return self if self.varies or not self.units else replace(self, standard_error=1 / self.units)

    def _get_quantile(self, probability: float) -> float:
        return float(stdtrit(self.degrees_of_freedom, probability))

    @property
    def _effective_size(self) -> float:
        """The number of independent trials whose share would have this standard error."""
        variance = self.mean * (1 - self.mean)
        return variance / self.standard_error**2 if self.varies and self.standard_error and variance > 0 else self.units

    @property
    def _needs_wilson(self) -> bool:
        if not (self.is_share and self.units):
            return False
        return not self.varies or self._effective_size * min(self.mean, 1 - self.mean) < MIN_OUTCOMES

    def _get_wilson_bounds(self) -> tuple[float, float]:
        size = self._effective_size
        weight = self._get_quantile((1 + CONFIDENCE) / 2) ** 2 / size
        centre = (self.mean + weight / 2) / (1 + weight)
        half_width = math.sqrt(weight * max(0.0, self.mean * (1 - self.mean)) + weight**2 / 4) / (1 + weight)
        return max(0.0, min(centre - half_width, self.mean)), min(1.0, max(centre + half_width, self.mean))


def _get_banerjee_degrees(parts: Sequence[tuple[float, int]]) -> float:
    """Returns the degrees of freedom of Banerjee's interval, which gives each variance its own quantile."""
    level = (1 + CONFIDENCE) / 2
    squared_width = sum(variance * stdtrit(degrees, level) ** 2 for variance, degrees in parts)
    return float(stdtridf(level, math.sqrt(squared_width / sum(variance for variance, _ in parts))))


def linearise(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns values whose plain mean in each row is the ratio of the row's sums to its counts, and varies as it does.

    Where every count is 1, they are the sums themselves.
    """
    ratios = sums.sum(axis=1, keepdims=True) / counts.sum(axis=1, keepdims=True)
    table: np.ndarray = ratios + (sums - ratios * counts) / counts.mean(axis=1, keepdims=True)
    return table


def correct_by_holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Returns the p-values corrected for their number, by Holm's method. A missing one stays so, and does not count."""
    ranked = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    corrected: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for position, (p, index) in enumerate(ranked):
        highest = max(highest, (len(ranked) - position) * p)
        corrected[index] = min(highest, 1.0)
    return corrected
