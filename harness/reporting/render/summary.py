"""The sentences with which a report opens: which arms differ, which cannot be told apart, and what could be found."""

import statistics
from collections.abc import Iterator, Sequence

from harness.reporting.comparison import Comparison
from harness.reporting.differences import PairedDifference
from harness.reporting.groups import SeedGroup
from harness.reporting.render.numbers import NumberFormat
from harness.sweeps.manifest import UNTUNED

MAX_METRICS = 3
MAX_NAMES = 8


def summarise(comparison: Comparison) -> list[str]:
    """Returns a paragraph for each of the first metrics, or none if there are not two arms to compare."""
    paragraphs = [
        " ".join(_describe_metric(comparison, metric)) for metric in comparison.compared_metrics[:MAX_METRICS]
    ]
    return [f"{comparison.step}: {text}" if comparison.step else text for text in paragraphs if text]


def _describe_metric(comparison: Comparison, metric: str) -> Iterator[str]:
    best, others = comparison.compare_with_best(metric)
    if best is None or not others:
        return
    style = NumberFormat.suiting(
        (each.estimate_shown(metric) for each in comparison.selected), comparison.is_share(metric)
    )
    estimate = best.estimate(metric)
    assert estimate
    extreme = "lowest" if comparison.get_mode(metric) == "min" else "highest"
    value = style.format(estimate.mean) + ("%" if style.is_percent else "")
    level = [group for group, each in others if each.estimate and each.estimate.mean == 0]
    yield f"On {metric}, {_join([best, *level])} {'have' if level else 'has'} the {extreme} mean, {value}."
    worse = [group for group, each in others if each.is_significant]
    untested = [group for group, each in others if each.p_holm is None and group not in level]
    tied = [group for group, _ in others if group not in (*worse, *untested, *level)]
    if tied:
        yield f"The study cannot tell {best.arm} from {_join(tied, 'or')}."
    if worse:
        yield f"{'It' if tied else 'The study'} shows that {best.arm} is better than {_join(worse)}."
    if untested:
        yield f"Its difference from {_join(untested)} cannot be tested without more seeds that vary."
    differences = [each for each in comparison.differences if each.metric == metric]
    yield from _describe_other_pairs([each for each in differences if best not in (each.first, each.second)])
    yield from _describe_detectable(differences, style.is_percent)


def _describe_other_pairs(differences: Sequence[PairedDifference]) -> Iterator[str]:
    tested = [each for each in differences if each.p_holm is not None]
    count = sum(each.is_significant for each in tested)
    if len(tested) == 1:
        verdict = "differ too" if count else "cannot be told apart"
        yield f"The other two, {tested[0].first.arm} and {tested[0].second.arm}, {verdict}."
    elif tested:
        yield f"Of the {len(tested)} other pairs, {count or 'none'} {'differs' if count < 2 else 'differ'}."


def _describe_detectable(differences: Sequence[PairedDifference], is_percent: bool) -> Iterator[str]:
    """Gives the median over the pairs of trained arms, which are what a study is for."""
    trained = [each for each in differences if UNTUNED not in (each.first.role, each.second.role)] or differences
    if sizes := [size for each in trained if each.shown and (size := each.shown.detectable)]:
        size = statistics.median(sizes)
        text = f"{float(f'{100 * size:.2g}'):g} points" if is_percent else f"{float(f'{size:.2g}'):g}"
        yield f"The smallest difference that the study would find four times in five is about {text}."


def describe_intervals(comparisons: Sequence[Comparison]) -> str:
    """Returns what the intervals of the compared metrics cover."""
    estimates = {
        (group, metric): estimate
        for comparison in comparisons
        for metric in dict.fromkeys([comparison.select.metric, *comparison.compared_metrics])
        for group in comparison.selected
        if (estimate := group.estimate_shown(metric))
    }
    without_examples = sorted({metric for (_, metric), estimate in estimates.items() if not estimate.units})
    opening = "Values are means over n seeds, with 95% confidence intervals."
    if not any(estimate.units for estimate in estimates.values()):
        return f"{opening} They cover seeds only, not the choice of examples, and one seed gives none."
    sentences = [opening, "They cover both the seeds and the choice of examples."]
    if any(estimate.n == 1 and group.role != UNTUNED for (group, _), estimate in estimates.items()):
        sentences.append("With one seed, they cover the examples but not the seeds.")
    if without_examples:
        sentences.append(f"Some for {', '.join(without_examples[:MAX_NAMES])} cover seeds only.")
    return " ".join(sentences)


def _join(groups: Sequence[SeedGroup], conjunction: str = "and") -> str:
    names = [group.arm for group in groups[:MAX_NAMES]]
    if len(groups) > MAX_NAMES:
        names.append(f"{len(groups) - MAX_NAMES} more")
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} {conjunction} {names[-1]}"
