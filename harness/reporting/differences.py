"""Paired differences between seed groups, with p-values that are corrected for their number."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from harness.reporting.example_scores import tabulate
from harness.reporting.groups import SeedGroup, Seeds
from harness.reporting.stats import SIGNIFICANCE, MeanCI, correct_by_holm
from harness.sweeps.manifest import UNTUNED

T = TypeVar("T")


@dataclass(frozen=True)
class PairedDifference:
    """A metric of the first seed group minus that of the second, paired by seed and by example."""

    first: SeedGroup
    second: SeedGroup
    metric: str
    estimate: MeanCI | None
    """The estimate over seeds alone, or None if they have no seed in common."""
    total: MeanCI | None
    """The estimate over seeds and examples, or None if the examples' results were not kept."""
    p_holm: float | None = None

    @property
    def shown(self) -> MeanCI | None:
        return self.total or self.estimate

    @property
    def is_significant(self) -> bool:
        return self.p_holm is not None and self.p_holm < SIGNIFICANCE


def compare_pairs(pairs: Sequence[tuple[SeedGroup, SeedGroup]], metric: str) -> list[PairedDifference]:
    """Returns the difference of each pair. Their p-values are corrected as one family."""
    differences = [_subtract(first, second, metric) for first, second in pairs]
    corrected = correct_by_holm([each.shown.p_value if each.shown else None for each in differences])
    return [replace(each, p_holm=p) for each, p in zip(differences, corrected, strict=True)]


def _subtract(first: SeedGroup, second: SeedGroup, metric: str) -> PairedDifference:
    is_fixed = (first.role == UNTUNED, second.role == UNTUNED)
    values = pair_by_seed(first.metrics.get(metric, {}), second.metrics.get(metric, {}), is_fixed)
    estimate = MeanCI.from_values([one - other for one, other in values])
    total = None
    if scores := pair_by_seed(first.example_scores.get(metric, {}), second.example_scores.get(metric, {}), is_fixed):
        table = tabulate([each for pair in scores for each in pair])
        total = MeanCI.from_table(table[0::2] - table[1::2])
    if total and estimate:
        total = replace(total, mean=estimate.mean)
    if total and first.is_share(metric) and second.is_share(metric):
        total = total.as_difference_of_shares()
    return PairedDifference(first, second, metric, estimate, total)


def pair_by_seed(first: Mapping[Seeds, T], second: Mapping[Seeds, T], is_fixed: tuple[bool, bool]) -> list[tuple[T, T]]:
    """Pairs runs by their own seed. If that is not unique within a group, their ancestors' seeds count too.

    A side that `is_fixed` was not trained, so its one run stands for every seed.
    """
    if any(is_fixed) and first and second:
        if is_fixed[0]:
            return [(next(iter(first.values())), other) for other in second.values()]
        return [(one, next(iter(second.values()))) for one in first.values()]
    own_seed_is_unique = all(len({seeds[0] for seeds in side}) == len(side) for side in (first, second))

    def rekey(side: Mapping[Seeds, T]) -> dict[Seeds, T]:
        return {seeds[:1] if own_seed_is_unique else tuple(dict.fromkeys(seeds)): each for seeds, each in side.items()}

    others = rekey(second)
    return [(one, others[seeds]) for seeds, one in rekey(first).items() if seeds in others]
