"""A report's results as flat records at full precision, for CSV files, data frames and W&B tables."""

from collections import Counter
from collections.abc import Sequence

from harness.reporting.breakdown import Breakdown
from harness.reporting.comparison import Comparison
from harness.reporting.groups import NOT_APPLICABLE, SeedGroup, get_final_metrics
from harness.reporting.report import Report
from harness.reporting.split_checks import get_split_counts
from harness.reporting.stats import MeanCI
from harness.sweeps import states

HELD_OUT_PREFIXES = ("eval/", "test/")
Record = dict[str, object]
"""One row of a table, by column name."""


def get_member_records(report: Report) -> list[Record]:
    """Returns a record for each run. A run that two arms share has one in each. Only finished runs have metrics."""
    has_roles = any(member.entry.role for member in report.members)
    records = []
    for comparison, group in _list_groups(report):
        for member in group.members:
            record = _start_record(comparison)
            record.update({"arm": group.arm, **group.values})
            record.update(seed=member.entry.seeds[0], state=member.outcome, selected=group.selected)
            record.update({"role": group.role} if has_roles else {})
            record.update(path=str(report.manifest.run(member.entry).path))
            if member.state == states.FINISHED:
                record.update(get_final_metrics(member))
                record.update(get_split_counts([member]))
            records.append(record)
    return records


def get_group_records(report: Report) -> list[Record]:
    """Returns a record for each seed group. All have the same columns."""
    groups = _list_groups(report)
    keys = dict.fromkeys(key for _, group in groups for key in group.values)
    shown = [name for comparison, group in groups for name in group.metrics if comparison.may_show(group, name)]
    metrics = sorted(dict.fromkeys(shown), key=lambda name: not name.startswith(HELD_OUT_PREFIXES))
    needs_own_count = {
        name
        for comparison, group in groups
        for name in group.metrics
        if group.count(name) != comparison.count_runs(group)
    }
    has_roles = any(group.role for _, group in groups)
    split_columns = get_split_counts([member for _, group in groups for member in group.finished])
    records = []
    for comparison, group in groups:
        record = _start_record(comparison)
        record["arm"] = group.arm
        record.update({key: group.values.get(key, NOT_APPLICABLE) for key in keys})
        record.update(n=comparison.count_runs(group), selected=group.selected)
        if has_roles:
            record.update(role=group.role, tuning_runs=len(comparison.get_tuning_groups(group.arm)))
        for metric in metrics:
            estimate = group.estimate(metric) if comparison.may_show(group, metric) else None
            record[f"{metric}:mean"] = estimate.mean if estimate else None
            record[f"{metric}:ci95"] = estimate.half_width if estimate else None
            if metric.startswith(HELD_OUT_PREFIXES):
                record.update(_describe_total(metric, group.estimate_total(metric) if estimate else None))
            if metric in needs_own_count:
                record[f"{metric}:n"] = estimate.n if estimate else None
        record.update(_count_excluded(group))
        record.update(dict.fromkeys(split_columns, 0) | get_split_counts(group.finished))
        records.append(record)
    return records


def get_difference_records(report: Report) -> list[Record]:
    """Returns a record for each metric and each pair of selected groups that have a seed in common."""
    records = []
    for comparison in report.comparisons:
        for difference in comparison.differences:
            if estimate := difference.estimate:
                record = _start_record(comparison)
                record.update(first=difference.first.arm, second=difference.second.arm, metric=difference.metric)
                record.update(n=estimate.n, mean=estimate.mean, ci95=estimate.half_width, p=estimate.p_value)
                total = difference.total
                record.update(ci95_total=total and total.half_width, p_total=total and total.p_value)
                record.update(p_holm=difference.p_holm, detectable=(total or estimate).detectable)
                records.append(record)
    return records


def get_breakdown_records(breakdowns: Sequence[Breakdown]) -> list[Record]:
    """Returns a record for each arm, metric and value of the column that `--by` names."""
    records = []
    for breakdown in breakdowns:
        for part in breakdown.parts:
            for group, estimate in part.estimates.items():
                record = _start_record(breakdown.comparison)
                record.update(arm=group.arm, metric=breakdown.metric, column=breakdown.column, value=part.value)
                record.update(examples=part.examples, n=estimate.n, mean=estimate.mean)
                record.update(ci95_total=estimate.half_width if estimate.units else None)
                records.append(record)
    return records


def _describe_total(metric: str, estimate: MeanCI | None) -> Record:
    low, high = (estimate and estimate.bounds) or (None, None)
    return {f"{metric}:ci95_total": estimate and estimate.half_width, f"{metric}:low": low, f"{metric}:high": high}


def _list_groups(report: Report) -> list[tuple[Comparison, SeedGroup]]:
    return [(comparison, group) for comparison in report.comparisons for group in comparison.groups]


def _start_record(comparison: Comparison) -> Record:
    return {"pipeline_step": comparison.step} if comparison.step else {}


def _count_excluded(group: SeedGroup) -> dict[str, int]:
    """Returns the number of runs that are in no mean, by the reason."""
    outcomes = Counter(member.outcome for member in group.members)
    ended = {outcome: outcomes[outcome] for outcome in (states.FAILED, states.DIVERGED, states.PRUNED)}
    return ended | {"unfinished": len(group.members) - len(group.finished) - sum(ended.values())}
