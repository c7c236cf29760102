"""`harness report --by COLUMN`: the scores of the selected seed groups, split by a column of the data."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.core.errors import UserError, not_one_of
from harness.reporting.comparison import Comparison
from harness.reporting.example_scores import ExampleScores, tabulate
from harness.reporting.groups import SeedGroup, format_value, is_number
from harness.reporting.stats import MeanCI
from harness.storage.run_folder import JsonObject

SOURCE = "source"
"""The name of the example's data source, which can be split by unless a column has that name."""
MAX_VALUES = 20
"""A column with more values is split into ranges if it holds numbers. Otherwise its rarest values are joined."""
RANGES = 5
MISSING = "(empty)"
OTHERS = "(others)"


@dataclass(frozen=True)
class BreakdownPart:
    """The examples that have one value of the column."""

    value: str
    examples: int
    estimates: dict[SeedGroup, MeanCI]


@dataclass(frozen=True)
class Breakdown:
    """One metric, split by one column."""

    comparison: Comparison
    metric: str
    column: str
    parts: list[BreakdownPart]


def break_down(comparisons: Sequence[Comparison], column: str) -> list[Breakdown]:
    """Returns the breakdown of every compared metric whose examples have the column."""
    breakdowns = []
    known: dict[str, str] = {}
    for comparison, metric, scores in _list_scores(comparisons):
        examples = list({each["id"]: each for runs in scores.values() for each in runs[0].examples}.values())
        names = [SOURCE, *(name for example in examples for name in example["columns"])]
        own = {name.strip().lower(): name for name in names}
        known |= own
        if name := (column if column in names else own.get(column.strip().lower())):
            breakdowns.append(Breakdown(comparison, metric, name, _split(examples, name, metric, scores)))
    if not known:
        raise UserError(
            "--by needs the result of each example, which these runs have not kept. Run `harness eval` on them first."
        )
    if not breakdowns:
        raise UserError(not_one_of("--by", column, known.values()))
    return breakdowns


def _list_scores(
    comparisons: Sequence[Comparison],
) -> Iterator[tuple[Comparison, str, dict[SeedGroup, list[ExampleScores]]]]:
    for comparison in comparisons:
        for metric in comparison.compared_metrics:
            groups = [group for group in comparison.selected if metric in group.example_scores]
            if groups:
                yield comparison, metric, {group: list(group.example_scores[metric].values()) for group in groups}


def _split(
    examples: Sequence[JsonObject], column: str, metric: str, scores: dict[SeedGroup, list[ExampleScores]]
) -> list[BreakdownPart]:
    labels, get_label = _make_labeller([_get_value(example, column) for example in examples])
    sizes = Counter(get_label(_get_value(example, column)) for example in examples)
    parts = []
    for label in filter(sizes.__getitem__, labels):

        def is_wanted(example: JsonObject, label: str = label) -> bool:
            return get_label(_get_value(example, column)) == label

        estimates = {group: _estimate([run.where(is_wanted) for run in runs]) for group, runs in scores.items()}
        known = {group: replace(each, is_share=group.is_share(metric)) for group, each in estimates.items() if each}
        parts.append(BreakdownPart(label, sizes[label], known))
    return parts


def _estimate(runs: Sequence[ExampleScores]) -> MeanCI | None:
    runs = [run for run in runs if run.examples]
    if not runs:
        return None
    table = tabulate(runs)
    return MeanCI.from_table(table) or MeanCI(len(runs), float(table.mean()), None, 0)


def _get_value(example: JsonObject, column: str) -> object:
    """Returns an example's value. A number counts as one whether the file held it as text or not."""
    value = example["columns"].get(column, example[SOURCE] if column == SOURCE else None)
    if not isinstance(value, str):
        return value
    try:
        return (
            number if np.isfinite(number := float(value)) and format_value(number) == value.strip() else value.strip()
        )
    except ValueError:
        return value.strip() or None


def _make_labeller(values: Sequence[object]) -> tuple[list[str], Callable[[object], str]]:
    """Returns the labels of the parts in their order, and a function from a value to its label."""
    numbers = [value for value in values if is_number(value)]
    is_numeric = len(numbers) == sum(value is not None for value in values)
    if is_numeric and len(set(numbers)) > MAX_VALUES:
        ends = np.unique(np.quantile(numbers, np.linspace(0, 1, RANGES + 1)[1:], method="lower"))
        starts = [min(numbers), *(min(number for number in numbers if number > end) for end in ends[:-1])]
        ranges = [
            f"{start:g} to {end:g}" if start < end else f"{end:g}" for start, end in zip(starts, ends, strict=True)
        ]
        return (
            [*ranges, MISSING],
            lambda value: (
                ranges[min(int(np.searchsorted(ends, value)), len(ranges) - 1)] if is_number(value) else MISSING
            ),
        )
    counts = Counter(format_value(value) for value in values if value is not None)
    kept = [text for text, _ in counts.most_common(MAX_VALUES)]

    def get_label(value: object) -> str:
        if value is None:
            return MISSING
        return format_value(value) if format_value(value) in kept else OTHERS

    return [*sorted(kept, key=float if is_numeric else str.lower), OTHERS, MISSING], get_label
