"""Reads the per-example results behind a run's final metrics, and arranges those of several runs in one table."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from harness.data.settings import DEFAULT_SOURCE
from harness.data.sources.split_sources import HELD_OUT
from harness.reporting.stats import linearise
from harness.storage.example_files import ExampleFiles
from harness.storage.run_folder import JsonObject, RunFolder
from harness.sweeps.states import RunRecord
from harness.tracking.metric_names import LM_EVAL_SPLIT

TOLERANCE = 1e-5
"""How far, relatively, the mean of the examples may be from the run's own value of a metric."""


@dataclass(frozen=True)
class Evaluation:
    """One evaluation of a run on one split."""

    files: ExampleFiles
    split: str
    step: int
    label: str | None = None
    """The label that `harness eval` gave its metrics."""

    @cached_property
    def completions(self) -> dict[str, str]:
        """What the model wrote for each example's id, if `eval.metrics` had it write."""
        return {
            line["id"]: line["reply"] for line in self.files.read_predictions(self.split, self.step) if "id" in line
        }


@dataclass(frozen=True)
class ExampleScores:
    """One metric of one run, for each example that it applies to."""

    evaluation: Evaluation
    examples: Sequence[JsonObject]
    """The `ExampleDescription` of each."""
    sums: np.ndarray
    counts: np.ndarray
    is_exponential: bool = False
    """Whether the metric is the exponential of the mean, as a perplexity is."""

    @property
    def value(self) -> float:
        mean = float(self.sums.sum() / self.counts.sum())
        return math.exp(min(mean, 700)) if self.is_exponential else mean

    @property
    def is_share(self) -> bool:
        """Whether the values are those of a score from 0 to 1. A loss never equals either end exactly."""
        values = self.sums / self.counts
        return bool(values.min() >= 0 and values.max() <= 1 and np.isin(values, (0, 1)).any())

    def where(self, is_wanted: Callable[[JsonObject], bool]) -> Self:
        """Returns the scores of some of the examples."""
        indices = [index for index, example in enumerate(self.examples) if is_wanted(example)]
        examples = [self.examples[index] for index in indices]
        return replace(self, examples=examples, sums=self.sums[indices], counts=self.counts[indices])


def read_example_scores(run: RunFolder, record: RunRecord) -> dict[str, ExampleScores]:
    """Returns the scores of each final metric that is the mean of its examples, by the metric's name."""
    if not run.examples.is_dir():
        return {}
    found = {}
    for evaluation in _list_evaluations(run, record):
        for name, scores in _read_evaluation(evaluation):
            # This also tells which of several evaluations gave the metric, and leaves out the results of a stage that
            # weights its examples in a way of its own.
            if math.isclose(scores.value, record["metrics"].get(name, math.nan), rel_tol=TOLERANCE, abs_tol=1e-9):
                found[name] = scores
    return found


def _list_evaluations(run: RunFolder, record: RunRecord) -> Iterator[Evaluation]:
    step = record.get("model_step", record["total_steps"])
    for number, evaluation in enumerate(record.get("evaluations", ()), start=1):
        for split, label in evaluation.get("labels", {}).items():
            yield Evaluation(ExampleFiles(run, number), split, step, label)
    for split in (*HELD_OUT, LM_EVAL_SPLIT):  # last, since reports prefer what training measured
        yield Evaluation(ExampleFiles(run), split, step)


def _read_evaluation(evaluation: Evaluation) -> Iterator[tuple[str, ExampleScores]]:
    """Yields each metric under its full name, over all sources and for each."""
    descriptions = evaluation.files.read_descriptions(evaluation.split)
    rows: dict[str, list[tuple[JsonObject, float, int]]] = {}
    for example_id, results in evaluation.files.read_results(evaluation.split, evaluation.step).items():
        for metric, (total, count) in results.items() if example_id in descriptions else ():
            rows.setdefault(metric, []).append((descriptions[example_id], total, count))
    prefix = "/".join(filter(None, [evaluation.split, evaluation.label]))
    sources = {source for each in descriptions.values() for source in _list_sources(each)} - {DEFAULT_SOURCE}
    for metric, own_rows in rows.items():
        examples, sums, counts = zip(*own_rows, strict=True)
        scores = ExampleScores(evaluation, examples, np.array(sums, dtype=float), np.array(counts, dtype=float))
        by_prefix = {prefix: scores} | {f"{prefix}/{source}": _select_source(scores, source) for source in sources}
        for own_prefix, own in by_prefix.items():
            if own.examples:
                yield f"{own_prefix}/{metric}", own
            if own.examples and metric == "loss":
                yield f"{own_prefix}/perplexity", replace(own, is_exponential=True)


def _select_source(scores: ExampleScores, source: str) -> ExampleScores:
    return scores.where(lambda example: source in _list_sources(example))


def _list_sources(example: JsonObject) -> list[str]:
    return [example["source"], *example.get("groups", ())]


def tabulate(runs: Sequence[ExampleScores]) -> np.ndarray:
    """Returns a row for each run and a column for each unit of examples. The mean of a row is that run's metric.

    A unit that a run lacks adds nothing to its sums or its counts, so runs on partly different examples still compare.
    """
    columns: Mapping[str, int] = {
        unit: index for index, unit in enumerate(dict.fromkeys(each["unit"] for run in runs for each in run.examples))
    }
    sums = np.zeros((len(runs), len(columns)))
    counts = np.zeros_like(sums)
    for row, run in enumerate(runs):
        indices = [columns[example["unit"]] for example in run.examples]
        np.add.at(sums[row], indices, run.sums)
        np.add.at(counts[row], indices, run.counts)
    table = linearise(sums, counts)
    for row, run in enumerate(runs):
        if run.is_exponential:  # to first order, around the mean
            table[row] = run.value * (1 + table[row] - table[row].mean())
    return table
