"""Finds the examples on which two arms disagree most."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from harness.core.errors import UserError, not_one_of
from harness.reporting.comparison import MAX_ARMS_FOR_ALL_PAIRS, Comparison
from harness.reporting.groups import SeedGroup
from harness.storage.run_folder import JsonObject

EXAMPLES_EACH_WAY = 5


class ArmAnswer(NamedTuple):
    """How one arm did on one example."""

    score: float
    """The mean over the arm's seeds."""
    completion: str | None
    """That of the seed whose score is nearest to the mean, or None if the model wrote none."""


class DisputedExample(NamedTuple):
    """An example, with the answer of each of the two arms."""

    description: JsonObject
    first: ArmAnswer
    second: ArmAnswer


@dataclass(frozen=True)
class Disagreement:
    """The examples that most favour one of two arms, and then those that most favour the other."""

    first: SeedGroup
    second: SeedGroup
    metric: str
    examples: list[DisputedExample]
    wins: tuple[int, int]
    """The number of examples on which each arm is the better."""


def find_disagreements(comparison: Comparison, pair: tuple[str, str] | None = None) -> Iterator[Disagreement]:
    """Yields the disagreement of the two named arms, or else that of the best arm with each other."""
    metric = _choose_metric(comparison)
    if metric is None:
        return
    groups = {group.arm: group for group in comparison.selected if metric in group.example_scores}
    best, others = comparison.compare_with_best(metric)
    pairs = [(best.arm, other.arm) for other, _ in others[: MAX_ARMS_FOR_ALL_PAIRS - 1]] if best else []
    for first, second in [pair] if pair else pairs:
        if first in groups and second in groups:
            yield _compare(groups[first], groups[second], metric, lower_is_better=comparison.get_mode(metric) == "min")


def check_pair(comparisons: list[Comparison], pair: tuple[str, str]) -> None:
    """Rejects a name for `--pair` that is not an arm's."""
    arms = {group.arm for comparison in comparisons for group in comparison.selected}
    for name in pair:
        if name not in arms:
            raise UserError(not_one_of("--pair", name, arms))


def _choose_metric(comparison: Comparison) -> str | None:
    """Returns the first compared metric with per-example results. A score of completions goes before a loss."""
    metrics = [
        metric
        for metric in comparison.compared_metrics
        if sum(metric in group.example_scores for group in comparison.selected) > 1
    ]
    return min(metrics, key=lambda metric: metric.endswith(("/loss", "/perplexity")), default=None)


def _compare(first: SeedGroup, second: SeedGroup, metric: str, *, lower_is_better: bool) -> Disagreement:
    descriptions, own = _collect_answers(first, metric)
    _, other = _collect_answers(second, metric)
    sign = -1 if lower_is_better else 1
    leads = {key: sign * (own[key].score - other[key].score) for key in own if key in other}
    ahead = sorted((key for key in leads if leads[key] > 0), key=lambda key: -leads[key])
    behind = sorted((key for key in leads if leads[key] < 0), key=leads.__getitem__)
    shown = [*ahead[:EXAMPLES_EACH_WAY], *behind[:EXAMPLES_EACH_WAY]]
    examples = [DisputedExample(descriptions[key], own[key], other[key]) for key in shown]
    return Disagreement(first, second, metric, examples, (len(ahead), len(behind)))


def _collect_answers(group: SeedGroup, metric: str) -> tuple[dict[str, JsonObject], dict[str, ArmAnswer]]:
    """Returns the descriptions and the answers, under keys that two arms share only for the same example."""
    descriptions = {}
    by_seed: dict[str, list[ArmAnswer]] = {}
    for run in group.example_scores[metric].values():
        for example, total, count in zip(run.examples, run.sums, run.counts, strict=True):
            key = f"{example['id']} {example['unit']}"
            descriptions[key] = example
            by_seed.setdefault(key, []).append(ArmAnswer(total / count, run.evaluation.completions.get(example["id"])))
    return descriptions, {key: _summarise(answers) for key, answers in by_seed.items()}


def _summarise(answers: list[ArmAnswer]) -> ArmAnswer:
    mean = statistics.fmean(answer.score for answer in answers)
    return ArmAnswer(mean, min(answers, key=lambda answer: abs(answer.score - mean)).completion)
