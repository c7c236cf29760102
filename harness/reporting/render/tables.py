"""Builds a report's tables as plain text. Each output format then escapes that text in its own way."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from harness.reporting.breakdown import Breakdown
from harness.reporting.comparison import Comparison
from harness.reporting.differences import PairedDifference
from harness.reporting.groups import NOT_APPLICABLE, TRAINABLE, SeedGroup, format_value
from harness.reporting.render.numbers import MISSING, NumberFormat, format_cost, format_p_value
from harness.reporting.render.options import RenderOptions
from harness.reporting.report import Report
from harness.sweeps import states
from harness.sweeps.manifest import TUNING
from harness.sweeps.schema import TIE_BREAKER

COSTS = {
    TRAINABLE: "trainable",
    "perf/peak_memory_gib": "peak GiB",
    "perf/mean_tokens_per_second": "tokens/s",
    "perf/device_hours": "device hours",
}
"""The column title of each metric that measures cost."""
BEST_MARK = "*"
TIE_MARK = "="


@dataclass(frozen=True)
class ReportColumn:
    """One column of a table, with the text of each row."""

    title: str
    texts: list[str]
    is_numeric: bool = False
    bold: Collection[int] = ()
    """The rows that have the best value, or one that cannot be told from it."""

    @property
    def width(self) -> int:
        """About how many characters wide it is, if its title may wrap."""
        return max(map(len, [*self.texts, *self.title.split()]), default=0) + 3


@dataclass(frozen=True)
class ReportTable:
    """A table with its title and its explanatory note."""

    title: str
    note: str
    columns: list[ReportColumn]
    marked: list[bool] = field(default_factory=list)
    """Whether each row is highlighted as a selected seed group."""

    @property
    def header(self) -> list[str]:
        return [column.title for column in self.columns]

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return list(zip(*(column.texts for column in self.columns), strict=True))

    def split(self, max_width: int) -> list["ReportTable"]:
        """Returns the table in parts of about `max_width` characters. Each repeats the columns that name the rows."""
        count = next((index for index, column in enumerate(self.columns) if column.is_numeric), len(self.columns))
        leading = self.columns[:count]
        parts: list[list[ReportColumn]] = [[]]
        for column in self.columns[count:]:
            if len(parts[-1]) > 1 and sum(each.width for each in (*leading, *parts[-1], column)) > max_width:
                parts.append([])
            parts[-1].append(column)
        first, *others = (replace(self, columns=[*leading, *part]) for part in parts)
        return [first, *(replace(table, title=f"{self.title}, continued", note="") for table in others)]


def build_tables(
    comparison: Comparison, options: RenderOptions = RenderOptions()
) -> tuple[list[ReportTable], list[ReportTable]]:
    """Returns the main tables, and the tables of the seed groups that the selection chose among."""
    differences = [_build_difference_table(comparison, options)] if len(comparison.selected) > 1 else []
    tuning = [group for group in comparison.groups if group.role == TUNING]
    others = [group for group in comparison.groups if group.role != TUNING]
    details = [_build_full_table(comparison, tuning, "Tuning runs", options)] if tuning else []
    if len(comparison.selected) == len(others):
        note = " ".join(_describe_fixed_values(comparison))
        results = [_build_selected_table(comparison, "Results", note, options)] if others else []
        return [*results, *differences], details
    full_table = _build_full_table(comparison, others, "All seed groups", options)
    if not differences and not comparison.test_metrics:
        return [full_table], details
    note = "" if tuning else f"Each has {_describe_criterion(comparison)}."
    if comparison.test_metrics and not tuning:
        note += " Test metrics played no part in that."
    selected = _build_selected_table(comparison, "Selected seed groups", note, options)
    return [selected, *differences], [*details, full_table]


def build_breakdown_table(breakdown: Breakdown, options: RenderOptions) -> ReportTable:
    """Returns a table with a row for each value of the column, and a column for each arm."""
    comparison = breakdown.comparison
    parts = breakdown.parts
    estimates = [estimate for part in parts for estimate in part.estimates.values()]
    style = NumberFormat.suiting(estimates, comparison.is_share(breakdown.metric), options.get_digits(breakdown.metric))
    columns = [
        ReportColumn(breakdown.column, [part.value for part in parts]),
        ReportColumn("examples", [f"{part.examples:,}" for part in parts], is_numeric=True),
    ]
    for group in comparison.selected:
        texts = [style.format_estimate(part.estimates.get(group)) for part in parts]
        columns.append(ReportColumn(group.arm or "mean", texts, is_numeric=True))
    title = f"{_title_metric(breakdown.metric, style)} by {breakdown.column}"
    note = "These intervals are not corrected for the number of rows."
    return ReportTable(f"{comparison.step}: {title}" if comparison.step else title, note, columns)


def build_failure_tables(report: Report) -> list[ReportTable]:
    """Returns the table of the failed runs and their causes, if there are any."""
    failed = [
        member for member in report.members if member.state == states.FAILED and not member.is_diverged_tuning_run
    ]
    if not failed:
        return []
    names = ReportColumn("member", [member.entry.name for member in failed])
    causes = ReportColumn("cause", [member.cause for member in failed])
    return [ReportTable("Failures", "These runs are not included in any mean.", [names, causes])]


def _format_title(comparison: Comparison, title: str) -> str:
    return f"{comparison.step}: {title.lower()}" if comparison.step else title


def _describe_criterion(comparison: Comparison) -> str:
    best = "lowest" if comparison.select.mode == "min" else "highest"
    scope = " of its arm" if len(comparison.arms) > 1 else ""
    return f"the {best} mean {comparison.select.metric}{scope}"


def _build_selected_table(comparison: Comparison, title: str, note: str, options: RenderOptions) -> ReportTable:
    groups = comparison.selected
    columns = _build_key_columns(comparison, groups)
    if any(map(comparison.get_tuning_groups, comparison.arms)):
        counts = [str(len(comparison.get_tuning_groups(group.arm))) for group in groups]
        columns.append(ReportColumn("tuning runs", counts, is_numeric=True))
    columns.append(_build_count_column(comparison, groups))
    for metric in (comparison.select.metric, *comparison.test_metrics):
        column = build_metric_column(comparison, groups, metric, options)
        columns.append(replace(column, bold=find_bold_rows(comparison, metric)))
    return ReportTable(_format_title(comparison, title), note, [*columns, *_build_last_columns(comparison, groups)])


def find_bold_rows(comparison: Comparison, metric: str) -> list[int]:
    """Returns the best selected group in a compared metric, and those that tie with it. Without a test, none."""
    best, others = comparison.compare_with_best(metric) if metric in comparison.compared_metrics else (None, [])
    if not any(difference.p_holm is not None for _, difference in others):
        return []
    bold = {best, *(group for group, difference in others if not difference.is_significant)}
    return [index for index, group in enumerate(comparison.selected) if group in bold]


def _build_full_table(
    comparison: Comparison, groups: list[SeedGroup], title: str, options: RenderOptions
) -> ReportTable:
    is_tuning = groups[0].role == TUNING
    notes = [] if is_tuning else _describe_fixed_values(comparison)
    columns = [*_build_key_columns(comparison, groups), _build_count_column(comparison, groups)]
    columns.append(build_metric_column(comparison, groups, comparison.select.metric, options))
    is_best = [group is comparison.winners.get(group.arm) or group.selected for group in groups]
    ties = [comparison.ties_with_winner(group) for group in groups]
    has_tie_breaker = comparison.select.metric != TIE_BREAKER and any(TIE_BREAKER in group.metrics for group in groups)
    if any(ties) and has_tie_breaker:
        columns.append(build_metric_column(comparison, groups, TIE_BREAKER, options))
    if any(is_best):
        marks = [BEST_MARK if best else TIE_MARK if tie else "" for best, tie in zip(is_best, ties, strict=True)]
        columns.append(ReportColumn("best", marks))
        legend = [f"{BEST_MARK} has {_describe_criterion(comparison)}."]
        if any(ties):
            reason = (
                f"the lower {TIE_BREAKER} broke the tie" if has_tie_breaker else "the choice between them is arbitrary"
            )
            legend.append(f"{TIE_MARK} ties with it, and {reason}.")
        notes = [*legend, *notes]
    if is_tuning:
        notes.append("These runs have a seed of their own, and are in no other mean.")
    columns += _build_last_columns(comparison, groups)
    return ReportTable(_format_title(comparison, title), " ".join(notes), columns, marked=is_best)


def _describe_fixed_values(comparison: Comparison) -> list[str]:
    """Returns a sentence for each arm about the keys that have no column, because every arm holds them fixed."""
    notes = []
    for arm, groups in comparison.arms.items():
        values = groups[0].values
        fixed = {key: format_value(value) for key, value in values.items() if key not in comparison.varied_keys}
        if settings := [f"{key}={text}" for key, text in fixed.items() if text not in (arm, NOT_APPLICABLE)]:
            notes.append(f"{arm} has {', '.join(settings)}.")
    return notes


def _build_key_columns(comparison: Comparison, groups: Sequence[SeedGroup]) -> list[ReportColumn]:
    columns = [ReportColumn("arm", [group.arm for group in groups])] if any(comparison.arms) else []
    for key in comparison.varied_keys:
        columns.append(ReportColumn(key, [format_value(group.values[key]) for group in groups]))
    return columns


def _build_count_column(comparison: Comparison, groups: Sequence[SeedGroup]) -> ReportColumn:
    return ReportColumn("n", [str(comparison.count_runs(group)) for group in groups], is_numeric=True)


def build_metric_column(
    comparison: Comparison, groups: Sequence[SeedGroup], metric: str, options: RenderOptions
) -> ReportColumn:
    """Returns the estimates of a metric. One from fewer runs than the row's `n` says how many."""
    estimates = [group.estimate_shown(metric) for group in groups]
    style = NumberFormat.suiting(estimates, comparison.is_share(metric), options.get_digits(metric))
    texts = []
    for group, estimate in zip(groups, estimates, strict=True):
        has_fewer = estimate and estimate.n != comparison.count_runs(group)
        texts.append(style.format_estimate(estimate) + (f" (n={group.count(metric)})" if has_fewer else ""))
    return ReportColumn(_title_metric(metric, style), texts, is_numeric=True)


def _title_metric(metric: str, style: NumberFormat) -> str:
    return f"{metric} (%)" if style.is_percent else metric


def _build_last_columns(comparison: Comparison, groups: Sequence[SeedGroup]) -> list[ReportColumn]:
    """Returns the costs, and the runs that are in no mean."""
    columns = []
    for metric, title in COSTS.items():
        if any(metric in group.metrics for group in groups):
            columns.append(
                ReportColumn(title, [format_cost(group.estimate(metric)) for group in groups], is_numeric=True)
            )
    excluded = [_describe_excluded(group, comparison.select.metric) for group in groups]
    if any(excluded):
        columns.append(ReportColumn("not counted", excluded))
    return columns


def _describe_excluded(group: SeedGroup, metric: str) -> str:
    """Counts the runs that are not in the mean. A finished run is among them only if it lacks the metric."""
    return states.format_state_counts(group.get_excluded(metric)).replace(states.FINISHED, f"without {metric}")


def _build_difference_table(comparison: Comparison, options: RenderOptions) -> ReportTable:
    differences = comparison.differences
    styles = {
        metric: NumberFormat.suiting(
            (each.shown for each in differences if each.metric == metric),
            comparison.is_share(metric),
            options.get_digits(metric),
        )
        for metric in comparison.compared_metrics
    }
    rows = [_format_difference(difference, styles[difference.metric]) for difference in differences]
    titles = ["first", "second", "metric", "pairs", "first - second", "detectable", "p", "p (Holm)"]
    significant = [index for index, difference in enumerate(differences) if difference.is_significant]
    columns = [
        ReportColumn(title, list(texts), is_numeric=index > 2, bold=significant if title == titles[-1] else ())
        for index, (title, texts) in enumerate(zip(titles, zip(*rows, strict=True), strict=True))
    ]
    by_example = " and by example" if any(difference.total for difference in differences) else ""
    note = (
        f"The selected seed groups are paired by seed{by_example}. Two differ if p (Holm), which is corrected for the "
        "number of pairs, is below 0.05. Before that correction, the detectable difference is found four times in five."
    )
    if not comparison.test_metrics:
        note += (
            " There are no test metrics, and differences in the selection metric favour the arm with the larger grid."
        )
    return ReportTable(_format_title(comparison, "Differences"), note, columns)


def _format_difference(difference: PairedDifference, style: NumberFormat) -> list[str]:
    estimate = difference.shown
    detectable = estimate and estimate.detectable
    return [
        difference.first.arm,
        difference.second.arm,
        _title_metric(difference.metric, style),
        str(estimate.n if estimate else 0),
        style.format_estimate(estimate),
        style.format(detectable) if detectable else MISSING,
        format_p_value(estimate.p_value if estimate else None),
        format_p_value(difference.p_holm),
    ]
