"""The table for a paper: one row for each arm, with short headers and only the columns that a reader needs."""

from collections.abc import Sequence
from dataclasses import replace

from harness.core.errors import UserError, not_one_of
from harness.reporting.comparison import Comparison
from harness.reporting.groups import HASH_COLUMN, NOT_APPLICABLE, TRAINABLE, format_value, is_number
from harness.reporting.render.numbers import MISSING, format_cost
from harness.reporting.render.options import RenderOptions
from harness.reporting.render.tables import COSTS, ReportColumn, ReportTable, build_metric_column, find_bold_rows
from harness.sweeps.manifest import UNTUNED
from harness.tracking.metric_names import LM_EVAL_PREFIX

ARM = "arm"
SEEDS = "n"
SHORT_TITLES = {
    ARM: "Method",
    SEEDS: "Seeds",
    "optimizer.lr": "LR",
    TRAINABLE: "Trainable",
    "perf/peak_memory_gib": "Memory (GiB)",
    "perf/mean_tokens_per_second": "Tokens/s",
    "perf/device_hours": "Hours",
}
ALIASES = {
    "trainable": TRAINABLE,
    "memory": "perf/peak_memory_gib",
    "speed": "perf/mean_tokens_per_second",
    "hours": "perf/device_hours",
}
"""The short names by which the flags take the costs."""


def build_paper_table(comparison: Comparison, options: RenderOptions) -> ReportTable:
    """Returns the table of the selected seed groups, with the columns, the names and the digits that were chosen."""
    chosen = [ALIASES.get(name, name) for name in options.columns]
    names = [name for name in chosen if name in _list_columns(comparison)] or _choose_columns(comparison)
    names = list(dict.fromkeys([ARM, *names] if any(comparison.arms) else names))
    titles = _shorten_titles(names, comparison) | {ALIASES.get(old, old): new for old, new in options.names.items()}
    columns = [replace(_build_column(comparison, name, options), title=titles[name]) for name in names]
    title = f"{comparison.step}: results" if comparison.step else "Results"
    return ReportTable(title, _write_caption(comparison, names, any(column.bold for column in columns)), columns)


def check_options(comparisons: Sequence[Comparison], options: RenderOptions) -> None:
    """Rejects a name in `--columns`, `--rename` or `--digits` that the report does not have."""
    columns = {*ALIASES, *(name for comparison in comparisons for name in _list_columns(comparison))}
    arms = {arm for comparison in comparisons for arm in comparison.arms}
    given = {
        "--columns": (options.columns, columns),
        "--rename": (options.names, columns | arms),
        "--digits": (options.digits, columns),
    }
    for flag, (names, known) in given.items():
        for name in names:
            if name and name not in known:
                raise UserError(not_one_of(flag, name, known))


def _list_columns(comparison: Comparison) -> list[str]:
    metrics = [name for group in comparison.selected for name in group.metrics]
    return list(dict.fromkeys([ARM, SEEDS, *comparison.groups[0].values, *metrics]))


def _choose_columns(comparison: Comparison) -> list[str]:
    groups = comparison.selected
    names = [key for key in comparison.varied_keys if key != HASH_COLUMN]
    if len({repr(group.estimate(TRAINABLE)) for group in groups if group.role != UNTUNED}) > 1:
        names.append(TRAINABLE)
    if len(_count_seeds(comparison)) > 1:
        names.append(SEEDS)
    return [*names, *comparison.compared_metrics]


def _count_seeds(comparison: Comparison) -> set[int]:
    return {comparison.count_runs(group) for group in comparison.selected if group.role != UNTUNED}


def _shorten_titles(names: Sequence[str], comparison: Comparison) -> dict[str, str]:
    titles = {}
    for name in names:
        if name == ARM and "method" not in comparison.groups[0].values:
            titles[name] = "Variant"
        elif name in SHORT_TITLES:
            titles[name] = SHORT_TITLES[name]
        elif name in comparison.groups[0].values:
            titles[name] = _capitalise(name.rpartition(".")[2])
        else:
            unit = " (%)" if comparison.is_share(name) else ""
            titles[name] = f"{shorten_metric(name, names)}{unit} {'↓' if comparison.get_mode(name) == 'min' else '↑'}"
    return titles


def shorten_metric(metric: str, others: Sequence[str] = ()) -> str:
    """Returns a metric's name in words. Its split is left out, unless one of the `others` has another."""
    split, _, name = metric.removeprefix(LM_EVAL_PREFIX).partition("/")
    splits = {other.partition("/")[0] for other in others} & {"eval", "test", "train"}
    if split in ("eval", "test", "train") and splits <= {split}:
        return _capitalise(name.removeprefix("rewards/"))
    return _capitalise(f"{'val.' if split == 'eval' else split} {name.removeprefix('rewards/')}")


def _capitalise(name: str) -> str:
    words = name.replace("_", " ").replace("/", " ")
    return words[:1].upper() + words[1:]


def _build_column(comparison: Comparison, name: str, options: RenderOptions) -> ReportColumn:
    groups = comparison.selected
    if name == ARM:
        return ReportColumn(name, [options.names.get(group.arm, group.arm) for group in groups])
    if name == SEEDS:
        return ReportColumn(name, [str(comparison.count_runs(group)) for group in groups], is_numeric=True)
    if name == TRAINABLE:
        counts = [estimate.mean if (estimate := group.estimate(name)) else None for group in groups]
        return ReportColumn(name, list(map(_format_count, counts)), is_numeric=True)
    if name in COSTS:
        return ReportColumn(name, [format_cost(group.estimate(name)) for group in groups], is_numeric=True)
    if name in groups[0].values:
        values = [group.values[name] for group in groups]
        is_numeric = all(is_number(value) or value == NOT_APPLICABLE for value in values)
        return ReportColumn(name, [_format_setting(name, value) for value in values], is_numeric)
    return replace(build_metric_column(comparison, groups, name, options), bold=find_bold_rows(comparison, name))


def _format_setting(key: str, value: object) -> str:
    if value == NOT_APPLICABLE:
        return MISSING
    if key.endswith("lr") and is_number(value) and value:
        mantissa, _, exponent = f"{value:.2e}".partition("e")
        return f"{float(mantissa):g}e{exponent}"
    return format_value(value)


def _format_count(count: float | None) -> str:
    if count is None:
        return MISSING
    rounded = float(f"{count:.3g}")
    size, suffix = next(
        each for each in ((1e9, "B"), (1e6, "M"), (1e3, "k"), (1, "")) if rounded >= each[0] or each[0] == 1
    )
    return f"{rounded / size:g}{suffix}"


def _write_caption(comparison: Comparison, names: Sequence[str], has_bold: bool) -> str:
    metrics = [name for name in names if name in comparison.compared_metrics] or comparison.compared_metrics
    estimates = [each for metric in metrics for group in comparison.selected if (each := group.estimate_shown(metric))]
    split = "test" if comparison.test_metrics else "validation" if metrics[0].startswith("eval/") else "training"
    seeds = " or ".join(map(str, sorted(_count_seeds(comparison))))
    sentences = [f"Means on the {split} data over {seeds} {'seed' if seeds == '1' else 'seeds'}"]
    if estimates and all(estimate.units for estimate in estimates):
        sizes = {
            len(run.examples)
            for metric in metrics
            for group in comparison.selected
            for run in group.example_scores.get(metric, {}).values()
        }
        examples = f"{min(sizes):,} examples" if len(sizes) == 1 else "examples"
        covered = f"the {examples} but not seeds" if seeds == "1" else f"the seeds and the {examples}"
        sentences[0] += f", with 95% confidence intervals that cover {covered}"
    elif any(estimate.units for estimate in estimates):
        sentences[0] += ", with 95% confidence intervals over seeds, and over examples where their results were kept"
    elif seeds != "1":
        sentences[0] += ", with 95% confidence intervals that cover seeds only"
    if has_bold:
        sentences.append(
            "Bold marks the best, and those that do not differ from it at p < 0.05 (paired, Holm-corrected)"
        )
    if counts := sorted({len(groups) for arm in comparison.arms if (groups := comparison.get_tuning_groups(arm))}):
        tuned = "learning rate" if comparison.tuned_key == "optimizer.lr" else comparison.tuned_key
        runs = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
        sentences.append(f"Each {tuned} was tuned on the validation data, in {runs} runs with a separate seed")
    return ". ".join(sentences) + "."
