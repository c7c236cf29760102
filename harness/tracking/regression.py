"""Notices a run that ends far worse than it began."""

import statistics
from collections.abc import Mapping, Sequence

WINDOW = 5
"""The number of steps over which a training metric is averaged at each end."""
MIN_CHANGE = 0.1
# Each metric with its sign as a cost, and the fraction of its first value by which it may worsen without a warning.
VALIDATION_METRICS = (("eval/reward", -1, 0.5), ("eval/loss", 1, 0.5))
TRAINING_METRICS = (("train/reward", -1, 0.75), ("train/loss", 1, 0.75))


def describe_regression(lines: Sequence[Mapping[str, float]]) -> str | None:
    """Returns a warning, given the lines of `metrics.jsonl` up to the step whose weights are kept."""
    for name, sign, allowed in (*VALIDATION_METRICS, *TRAINING_METRICS):
        values = [line[name] for line in lines if name in line]
        window = 1 if name.startswith("eval/") else min(WINDOW, len(values) // 2)
        if len(values) < (2 if name.startswith("eval/") else 4):
            continue
        first, last = statistics.fmean(values[:window]), statistics.fmean(values[-window:])
        if sign * (last - first) <= max(MIN_CHANGE, allowed * abs(first)):
            return None
        return (
            f"The run ends far worse than it began: {name} went from {first:.3g} to {last:.3g}. "
            "Try a lower optimizer.lr or fewer steps, or set eval.keep=best."
        )
    return None
