"""Warnings about whatever could make a comparison misleading."""

from collections.abc import Iterator, Sequence

from harness.core.errors import not_one_of
from harness.reporting.comparison import Comparison
from harness.reporting.groups import SeedGroup, format_value, is_number
from harness.reporting.split_checks import get_split_warnings
from harness.sweeps.states import MemberStatus

LOSS_DEFINING_KEYS = (
    "stage", "stage.loss", "stage.beta", "stage.gamma", "stage.label_smoothing", "stage.sft_weight",
    "model.router_loss",
)  # fmt: skip


def get_warnings(comparison: Comparison) -> Iterator[str]:
    """Yields each warning, with the step and the arm that it concerns in front."""
    for text in _check_comparability(comparison):
        yield _add_prefix(comparison.step, text)
    for arm, groups in comparison.arms.items():
        if comparison.get_tuning_groups(arm) and not any(group.selected for group in groups):
            yield f"{arm}: {_explain_missing_result(comparison.get_tuning_groups(arm))}"
    for group in comparison.selected:
        for text in _check_selection(comparison, group):
            yield _add_prefix(f"{comparison.step} {group.arm}".strip(), text)


def _explain_missing_result(tuning: Sequence[SeedGroup]) -> str:
    if all(member.is_diverged_tuning_run for group in tuning for member in group.members):
        return "every value that tuning has tried diverged. Start it from a lower one."
    return "it has no final run yet. If none is queued or running, the same command goes on with it."


def _add_prefix(prefix: str, text: str) -> str:
    return f"{prefix}: {text}" if prefix else text[0].upper() + text[1:]


def _check_comparability(comparison: Comparison) -> Iterator[str]:
    """Yields the warnings that concern all of the seed groups."""
    metric = comparison.select.metric
    groups = comparison.groups
    yield from get_split_warnings([member for group in groups for member in group.finished])
    schedules = {repr(member.record.get("schedule_changes", [])) for group in groups for member in group.finished}
    if len(schedules) > 1:
        yield "some runs were made longer as they went, so their learning rates took another course than the others'."
    known = {name for group in groups for name in group.metrics if not comparison.is_test_metric(name)}
    if known and not comparison.selected and metric not in known:
        yield not_one_of("the metric to select on", metric, known)
    loss_keys = [
        key
        for key in LOSS_DEFINING_KEYS
        if key in groups[0].values and (not comparison.tuned_key or key == comparison.tuned_key)
    ]
    if metric.endswith("/loss") and loss_keys:
        yield f"varying {loss_keys[0]} changes what the loss measures. Select on another metric, such as an accuracy."
    elif any(key in groups[0].values for key in LOSS_DEFINING_KEYS) and "test/loss" in comparison.test_metrics:
        yield "the arms have different losses, so their values of test/loss do not compare."
    yield from _check_same_data(metric, groups)
    if comparison.test_metrics:
        yield from _check_same_data(comparison.test_metrics[0], comparison.selected)
    for pair in comparison.differences:
        if not pair.estimate and pair.first.count(pair.metric) and pair.second.count(pair.metric):
            yield f"{pair.first.arm} and {pair.second.arm} have no seed in common, so {pair.metric} cannot be paired."


def _check_selection(comparison: Comparison, group: SeedGroup) -> Iterator[str]:
    """Yields the warnings about the group that was selected in an arm."""
    candidates = comparison.arms[group.arm]
    for key in comparison.varied_keys:
        value = group.values[key]
        tried = {other for candidate in candidates if is_number(other := candidate.values[key])}
        # Zero is a natural limit, so no wider grid is suggested for it.
        if is_number(value) and value != 0 and len(tried) > 1 and value in (min(tried), max(tried)):
            advice = "Raise the most values that tuning may try." if group.role else "Widen the grid."
            edge = "lowest" if value == min(tried) else "highest"
            yield f"the selected {key}={format_value(value)} is the {edge} that was tried. {advice}"
    if excluded := group.get_excluded(comparison.select.metric):
        yield f"the mean of the selected seed group leaves out {len(excluded)} of its {len(group.members)} runs."
    if not group.is_latest and any(candidate.is_latest for candidate in candidates):
        yield "the selected seed group is from an earlier launch. Give a sweep that has changed its own run.dir."


def _check_same_data(metric: str, groups: Sequence[SeedGroup]) -> Iterator[str]:
    measured = [member for group in groups for member in group.finished if metric in member.record["metrics"]]
    fingerprints = {fingerprint for member in measured if (fingerprint := _get_data_fingerprint(member, metric))}
    if len(fingerprints) > 1:
        yield f"the values of {metric} come from different examples, tokens or limits, and may not be comparable."


def _get_data_fingerprint(member: MemberStatus, metric: str) -> str | None:
    """Returns a hash of the examples that a metric was measured on. After `harness eval`, it also covers settings."""
    fingerprint = member.record.get("data", {}).get("splits", {}).get(metric.partition("/")[0])
    for evaluation in member.record.get("evaluations", ()):
        fingerprint = evaluation["conditions"].get(metric, fingerprint)
    return None if fingerprint is None else str(fingerprint)
