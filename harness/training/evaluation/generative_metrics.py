"""`eval.metrics`: completions of the validation and test prompts, their scores, and the predictions file."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from harness.core.environment import Trajectory
from harness.core.settings.stage import StageSettings
from harness.core.types import Example
from harness.data.dataset import Dataset, DatasetSlice
from harness.data.sampling.batching import batched
from harness.data.settings import DEFAULT_SOURCE
from harness.execution.stage_context import RunStageContext
from harness.settings.evaluation import EvalSettings
from harness.stages.rl.environments.collector import TrajectoryCollector
from harness.stages.rl.rewards.evaluator import RewardEvaluator, get_question
from harness.stages.rl.rewards.reference_answers import get_column
from harness.stages.rl.rewards.text_overlap import CORPUS_SCORES
from harness.stages.rl.rollouts import SAMPLES_SHOWN, describe_sample, describe_transcript
from harness.storage.example_files import ExampleFiles, ExampleResults, add_result
from harness.storage.run_folder import write_jsonl
from harness.training.signals import SignalHandler


@dataclass(frozen=True)
class Prediction:
    """One prompt's greedy trajectory, with its scores."""

    source: str
    trajectory: Trajectory
    scores: dict[str, float | None]
    """By the metric's name. None means that the metric does not apply."""


@dataclass
class _SourceResult:
    """What was generated for the prompts of one source, or of all."""

    predictions: list[Prediction] = field(default_factory=list)
    failures: int = 0
    """The number of prompts that have no prediction, because their environment failed."""


class GenerativeEvaluator:
    """Computes the metrics on generated text, overall and for each source."""

    def __init__(
        self,
        settings: EvalSettings,
        stage: StageSettings,
        dataset: Dataset,
        context: RunStageContext,
        signals: SignalHandler,
        files: ExampleFiles,
    ) -> None:
        self._settings = settings
        self._prompts = dataset.prompts
        self._context = context
        self._signals = signals
        self._files = files
        self._environment = settings.get_environment(stage)
        self._rewards = RewardEvaluator("eval.metrics", settings.metrics, settings.max_new_tokens, context)
        greedy = settings.sampling_spec(stage)
        count = settings.completions or max(settings.pass_at, default=1)
        sampled = greedy._replace(top_k=0, temperature=settings.temperature, completions_per_prompt=count)
        self._greedy = TrajectoryCollector(context, greedy, self._environment, self._rewards)
        self._sampled = TrajectoryCollector(context, sampled, self._environment, self._rewards)
        self._sampler = context.get_sampler(settings.generation_batch)
        # A mean of sentences' BLEU is not the BLEU of the corpus, so the two have different names.
        named = zip(settings.metric_names, settings.metrics, strict=False)
        self._sentence_names = {name: f"sentence_{name}" for name, metric in named if metric.name in CORPUS_SCORES}

    def evaluate(self, role: str, step: int, results: ExampleResults) -> dict[str, float]:
        """Returns the metrics of a split, writes its predictions file, and adds each example's scores to `results`."""
        by_source = {part.origin.source: self._predict(part) for part in self._prompts[role]}
        predictions = [prediction for result in by_source.values() for prediction in result.predictions]
        if not predictions:
            return {}
        file = self._files.predictions_file(role, step)
        self._context.once(lambda: write_jsonl(file, list(map(self._to_record, predictions))))
        for prediction in predictions:
            for name, score in prediction.scores.items():
                if score is not None:
                    add_result(results, str(prediction.trajectory.row.id), name, score, 1)
        self._context.show(
            [{**each.scores, **describe_sample(each.trajectory)} for each in predictions[:SAMPLES_SHOWN]]
        )
        overall = _SourceResult(predictions, sum(result.failures for result in by_source.values()))
        metrics = self._summarise(role, overall)
        for source in sorted(by_source.keys() - {DEFAULT_SOURCE}):
            metrics |= self._summarise(f"{role}/{source}", by_source[source])
        return dict(sorted(metrics.items()))

    def _predict(self, part: DatasetSlice) -> _SourceResult:
        settings = self._settings
        batch_size = settings.generation_batch * self._context.executor.ranks.dp.size
        # Every run meets the same episodes, whatever its seed, and the run's own generator is left alone.
        for_greedy, for_sampled = np.random.default_rng(0), np.random.default_rng(1)
        result = _SourceResult()
        for rows in batched(islice(part, settings.max_examples), batch_size):
            self._signals.check()
            batch = self._greedy.collect(rows, self._sampler, for_greedy)
            pass_rates = self._estimate_pass_rates(rows, for_sampled) if settings.pass_at else {}
            result.failures += len(batch.failures)
            for trajectory in batch.trajectories:
                scores = {**trajectory.rewards, **pass_rates.get(trajectory.group, {})}
                own = {self._sentence_names.get(name, name): _none_for_nan(value) for name, value in scores.items()}
                result.predictions.append(Prediction(part.origin.source, trajectory, own))
        return result

    def _estimate_pass_rates(self, rows: Sequence[Example], random: np.random.Generator) -> dict[int, dict[str, float]]:
        """Returns pass@k of each metric, by the index of the row."""
        scores: dict[tuple[int, str], list[float]] = defaultdict(list)
        for trajectory in self._sampled.collect(rows, self._sampler, random).trajectories:
            for name, score in trajectory.rewards.items():
                scores[trajectory.group, name] += [] if math.isnan(score) else [score]
        rates: dict[int, dict[str, float]] = defaultdict(dict)
        for (row, name), own in scores.items():
            passed = sum(score >= 1 for score in own)
            rates[row] |= {f"{name}_pass@{k}": estimate_pass_at(k, len(own), passed) for k in self._settings.pass_at}
        return rates

    def _to_record(self, prediction: Prediction) -> dict[str, object]:
        """Returns a line of the predictions file. Its answer is from the first column that a metric names."""
        metrics = self._settings.metrics
        answer_column = next((metric for metric in metrics if metric.changed_keys("column")), metrics[0]).column
        trajectory = prediction.trajectory
        turn = trajectory.turns[-1]
        return {
            "id": trajectory.row.id,
            "source": prediction.source,
            "prompt": get_question(trajectory.row.fields),
            "answer": get_column(trajectory.row.fields, answer_column),
            "reply": turn.text,
            "reasoning_content": turn.message["reasoning_content"],
            "content": turn.message["content"],
            "tool_calls": turn.message["tool_calls"],
            "cut_off": trajectory.is_truncated,
            "scores": prediction.scores,
            **describe_transcript(trajectory),
        }

    def _summarise(self, prefix: str, result: _SourceResult) -> dict[str, float]:
        """Returns each metric's mean over the rows that it applies to, and the scores of the corpus."""
        values: dict[str, list[float]] = defaultdict(list)
        for name, value in self._list_values(result):
            values[name].append(value)
        means = {name: statistics.fmean(own) for name, own in values.items()}
        corpus = self._rewards.score_corpus([prediction.trajectory for prediction in result.predictions])
        return {f"{prefix}/{name}": value for name, value in (means | corpus).items()}

    def _list_values(self, result: _SourceResult) -> Iterator[tuple[str, float]]:
        for prediction in result.predictions:
            yield from ((name, score) for name, score in prediction.scores.items() if score is not None)
            if self._environment.is_interactive:
                own = {"failed": 0, "turns": len(prediction.trajectory.turns), **prediction.trajectory.metrics}
                yield from ((f"episodes/{name}", value) for name, value in own.items())
        yield from [("episodes/failed", 1)] * result.failures


def estimate_pass_at(k: int, total: int, passed: int) -> float:
    """Returns the unbiased estimate of the chance that one of k completions passes. It is NaN for fewer than k."""
    return 1 - math.comb(total - passed, k) / math.comb(total, k) if total >= k else math.nan


def _none_for_nan(value: float) -> float | None:
    return None if math.isnan(value) else value
