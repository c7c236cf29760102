"""A sweep's results: one row for each cell, the members that differ in nothing but the seed."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from harness.studies.states import FINISHED, Standing

CONFIDENCE = 0.95
Key = tuple[str | None, str]
"""An arm and a cell."""


@dataclass(frozen=True)
class Cell:
    labels: dict[str, Any]
    values: list[float]
    """The metric's final value in each finished member."""
    missing: list[Standing]
    """The members that gave none."""

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def half_width(self) -> float | None:
        """Of Student's interval for the mean."""
        from scipy.special import stdtrit

        count = len(self.values)
        if count < 2:
            return None
        return float(stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * statistics.stdev(self.values) / math.sqrt(count)


def default_metric(members: Sequence[Standing]) -> str:
    finished = [member.record["metrics"] for member in members if member.state == FINISHED]
    return "train/loss" if finished and not any("eval/loss" in metrics for metrics in finished) else "eval/loss"


def cells(members: Sequence[Standing], metric: str) -> list[Cell]:
    by_cell: dict[Key, list[Standing]] = {}
    for member in members:
        arms: Sequence[str | None] = member.entry.arms or [None]
        for arm in arms:
            by_cell.setdefault((arm, member.entry.cell), []).append(member)
    arm_order = list(dict.fromkeys(arm for arm, _ in by_cell))
    by_cell = dict(sorted(by_cell.items(), key=lambda item: arm_order.index(item[0][0])))
    labels = _labels({cell: group[0] for cell, group in by_cell.items()})

    def has_value(member: Standing) -> bool:
        return member.state == FINISHED and metric in member.record["metrics"]

    return [
        Cell(
            labels[cell],
            [member.record["metrics"][metric] for member in group if has_value(member)],
            [member for member in group if not has_value(member)],
        )
        for cell, group in by_cell.items()
    ]


def _labels(examples: dict[Key, Standing]) -> dict[Key, dict[str, Any]]:
    """The arm, and the keys whose values differ between cells."""
    rows = {cell: {"arm": cell[0], **member.entry.values} for cell, member in examples.items()}
    keys = dict.fromkeys(key for row in rows.values() for key in row if key != "seed")
    telling = [key for key in keys if len({repr(row.get(key)) for row in rows.values()}) > 1]
    labels = {cell: {key: row.get(key) for key in telling} for cell, row in rows.items()}
    if len({repr(label) for label in labels.values()}) < len(labels):  # as when a data file was edited in between
        return {cell: label | {"settings and inputs": cell[1][:8]} for cell, label in labels.items()}
    return labels
