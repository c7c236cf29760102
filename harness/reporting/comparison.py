"""Selects the best seed group of each arm by a validation metric, and compares those groups on the test metrics."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from harness.reporting.differences import PairedDifference, compare_pairs
from harness.reporting.groups import SeedGroup
from harness.sweeps.manifest import FINAL, TUNING, UNTUNED
from harness.sweeps.schema import TIE_BREAKER, SelectSettings
from harness.sweeps.states import MemberStatus
from harness.tracking.metric_names import LM_EVAL_PREFIX, Mode, infer_mode

MAX_ARMS_FOR_ALL_PAIRS = 8
"""With more arms than this, each is compared only with the best."""
DIAGNOSTIC_METRICS = ("reply_length", "cut_off", "unscored", "baseline", "kl", "router_loss")
"""These are in the CSV file, but not in the tables."""


@dataclass
class Comparison:
    """The seed groups of a sweep, or of one step of a pipeline. Creating it marks the best group of each arm."""

    step: str
    select: SelectSettings
    groups: list[SeedGroup]
    tuned_key: str | None = None

    def __post_init__(self) -> None:
        for groups in self.arms.values():
            if ranked := self._rank_with_untuned(self._get_candidates(groups)):
                ranked[0].selected = True

    def _get_candidates(self, groups: Sequence[SeedGroup]) -> list[SeedGroup]:
        """Returns the groups of an arm that may be selected. Tuning has made that choice already, on its own seed."""
        if not any(group.role for group in groups):
            return [group for group in groups if not group.was_pruned]
        final = [group for group in groups if group.role in (FINAL, UNTUNED)]
        return [group for group in final if group.is_latest or not any(each.is_latest for each in groups)]

    def get_tuning_groups(self, arm: str) -> list[SeedGroup]:
        """Returns the tuning runs of an arm: those of its latest launch, if it was part of that."""
        groups = [group for group in self.arms[arm] if group.role == TUNING]
        return [group for group in groups if group.is_latest] or groups

    @cached_property
    def winners(self) -> dict[str, SeedGroup]:
        """For each arm, the group that won its selection. In a tuned arm, that is a tuning run."""
        winners = {group.arm: group for group in self.selected}
        for arm in self.arms:
            if ranked := self.rank(self.get_tuning_groups(arm)):
                value = winners[arm].values.get(str(self.tuned_key)) if arm in winners else None
                winners[arm] = next(
                    (each for each in ranked if each.values.get(str(self.tuned_key)) == value), ranked[0]
                )
        return winners

    def ties_with_winner(self, group: SeedGroup) -> bool:
        """Returns whether a group that did not win has the same mean of the selection metric as the one that did."""
        winner = self.winners.get(group.arm)
        if winner is None or winner is group or winner.role != group.role or not group.count(self.select.metric):
            return False
        return self._get_costs(group)[0] == self._get_costs(winner)[0]

    @cached_property
    def arms(self) -> dict[str, list[SeedGroup]]:
        """The seed groups of each arm."""
        arms: dict[str, list[SeedGroup]] = {}
        for group in self.groups:
            arms.setdefault(group.arm, []).append(group)
        return arms

    @cached_property
    def selected(self) -> list[SeedGroup]:
        """The best group of each arm, with the best of all first."""
        return self._rank_with_untuned([group for group in self.groups if group.selected])

    def _rank_with_untuned(self, groups: Sequence[SeedGroup]) -> list[SeedGroup]:
        """The untuned model needs no selection, so it counts also where it lacks the metric, such as `train/loss`."""
        ranked = self.rank(groups)
        return [
            *ranked,
            *(group for group in groups if group.role == UNTUNED and group.finished and group not in ranked),
        ]

    def count_runs(self, group: SeedGroup) -> int:
        """Returns the number of runs in a group's means."""
        return len(group.finished) if group.role == UNTUNED else group.count(self.select.metric)

    @cached_property
    def varied_keys(self) -> list[str]:
        """The keys that take several values within some arm."""
        return [key for key in self.groups[0].values if any(_varies(key, groups) for groups in self.arms.values())]

    def rank(self, groups: Sequence[SeedGroup]) -> list[SeedGroup]:
        """Returns the groups that have the selection metric, from best to worst."""
        return sorted((group for group in groups if group.count(self.select.metric)), key=self._get_costs)

    def _get_costs(self, group: SeedGroup) -> tuple[float, float]:
        estimates = {metric: group.estimate(metric) for metric in (self.select.metric, TIE_BREAKER)}
        return self.select.get_costs({metric: estimate.mean for metric, estimate in estimates.items() if estimate})

    def is_test_metric(self, metric: str) -> bool:
        """Returns whether a metric is from the test split or a benchmark, and played no part in the selection."""
        return metric.startswith(("test/", LM_EVAL_PREFIX)) and metric != self.select.metric

    def may_show(self, group: SeedGroup, metric: str) -> bool:
        """Returns whether a report shows this value. Test metrics are shown only for the selected groups."""
        return group.selected or not self.is_test_metric(metric)

    @cached_property
    def test_metrics(self) -> list[str]:
        """The test metrics for the tables, starting with the counterpart of the selection metric."""
        counterpart = f"test/{self.select.metric.removeprefix('eval/')}"
        names = dict.fromkeys(name for group in self.selected for name in group.metrics if self.is_test_metric(name))
        added = {name for group in self.selected for member in group.finished for name in _get_added_metrics(member)}
        main = [name for name in names if name == counterpart or _is_main_metric(name, was_added=name in added)]
        return sorted(main, key=lambda name: name != counterpart)

    @property
    def compared_metrics(self) -> list[str]:
        """The metrics in which the arms are compared: the test metrics, or else the selection metric."""
        return self.test_metrics or [self.select.metric]

    @cached_property
    def differences(self) -> list[PairedDifference]:
        """The differences between the selected groups, in each of the compared metrics."""
        selected = self.selected
        if len(selected) <= MAX_ARMS_FOR_ALL_PAIRS:
            pairs = list(combinations(selected, 2))
        else:
            pairs = [(selected[0], other) for other in selected[1:]]
        return [difference for metric in self.compared_metrics for difference in compare_pairs(pairs, metric)]

    def get_mode(self, metric: str) -> Mode:
        """Returns whether a metric is better when it is lower or higher."""
        is_selection_metric = metric.partition("/")[2] == self.select.metric.partition("/")[2]
        return (self.select.mode if is_selection_metric else None) or infer_mode(metric)

    def is_share(self, metric: str) -> bool:
        """Returns whether the metric is a score from 0 to 1, which is shown as a percentage."""
        groups = [group for group in self.selected or self.groups if metric in group.metrics]
        is_in_range = all(0 <= value <= 1 for group in self.groups for value in group.metrics.get(metric, {}).values())
        return is_in_range and bool(groups) and all(group.is_share(metric) for group in groups)

    def compare_with_best(self, metric: str) -> tuple[SeedGroup | None, list[tuple[SeedGroup, PairedDifference]]]:
        """Returns the selected group with the best mean of a metric, and each other with its difference from that."""
        sign = 1 if self.get_mode(metric) == "min" else -1
        means = {group: sign * estimate.mean for group in self.selected if (estimate := group.estimate(metric))}
        if not means:
            return None, []
        best, *others = sorted(means, key=means.__getitem__)
        known = {frozenset((each.first, each.second)): each for each in self.differences if each.metric == metric}
        if all(frozenset((best, other)) in known for other in others):
            return best, [(other, known[frozenset((best, other))]) for other in others]
        return best, list(zip(others, compare_pairs([(best, other) for other in others], metric), strict=True))


def _varies(key: str, groups: Sequence[SeedGroup]) -> bool:
    return len({repr(group.values[key]) for group in groups}) > 1


def _is_main_metric(metric: str, *, was_added: bool) -> bool:
    """Returns whether the tables show a test metric. `was_added` says that it comes from `harness eval`."""
    if metric.startswith(LM_EVAL_PREFIX) or metric == "test/rewards/accuracy":
        return True
    *prefixes, name = metric.split("/")
    if name in DIAGNOSTIC_METRICS:
        return False
    return len(prefixes) == 1 or (was_added and {"rewards", "logps"}.isdisjoint(prefixes))


def _get_added_metrics(member: MemberStatus) -> list[str]:
    """Returns the names of the metrics that `harness eval` added to a run."""
    return [metric for evaluation in member.record.get("evaluations", ()) for metric in evaluation["metrics"]]
