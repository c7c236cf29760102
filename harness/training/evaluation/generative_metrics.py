"""`eval.metrics`: greedy completions of the validation and test prompts, their scores, and the predictions file."""

import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from harness.core.environment import Trajectory
from harness.core.sampler import SamplingSpec
from harness.data.dataset import Dataset, DatasetSlice
from harness.data.sampling.batching import batched
from harness.data.settings import DEFAULT_SOURCE
from harness.execution.generation.local_sampler import LocalSampler
from harness.execution.stage_context import RunStageContext
from harness.settings.evaluation import EvalSettings
from harness.stages.rl.rewards.evaluator import RewardEvaluator, get_question
from harness.stages.rl.rewards.reference_answers import get_column
from harness.stages.rl.rollouts import SAMPLES_SHOWN
from harness.stages.rl.trajectories import TrajectoryCollector
from harness.storage.example_files import ExampleFiles, ExampleResults, add_result
from harness.storage.run_folder import write_jsonl
from harness.training.signals import SignalHandler


class Prediction(NamedTuple):
    """One greedy completion, with its scores."""

    source: str
    trajectory: Trajectory
    scores: dict[str, float | None]
    """By the metric's name. None means that the metric does not apply."""


class GenerativeEvaluator:
    """Computes the metrics on generated text, overall and for each source."""

    def __init__(
        self,
        settings: EvalSettings,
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
        self._reward_evaluator = RewardEvaluator("eval.metrics", settings.metrics, settings.max_new_tokens, context)
        self._collector = TrajectoryCollector(context, SamplingSpec(settings.max_new_tokens, top_k=1))
        self._sampler = LocalSampler(context.executor.engine, context.executor.collator, settings.generation_batch)

    def evaluate(self, role: str, step: int, results: ExampleResults) -> dict[str, float]:
        """Returns the metrics of a split, writes its predictions file, and adds each example's scores to `results`."""
        by_source = {part.origin.source: list(self._predict(part)) for part in self._prompts[role]}
        predictions = [prediction for of_source in by_source.values() for prediction in of_source]
        if not predictions:
            return {}
        file = self._files.predictions_file(role, step)
        self._context.once(lambda: write_jsonl(file, list(map(self._to_record, predictions))))
        for prediction in predictions:
            for name, score in prediction.scores.items():
                if score is not None:
                    add_result(results, str(prediction.trajectory.row.id), name, score, 1)
        self._context.show([_to_sample(prediction) for prediction in predictions[:SAMPLES_SHOWN]])
        metrics = self._compute_means(role, predictions)
        for source in by_source.keys() - {DEFAULT_SOURCE}:
            metrics |= self._compute_means(f"{role}/{source}", by_source[source])
        return dict(sorted(metrics.items()))

    def _predict(self, part: DatasetSlice) -> Iterator[Prediction]:
        settings = self._settings
        batch_size = settings.generation_batch * self._context.executor.ranks.dp.size
        random = np.random.default_rng(0)  # greedy decoding ignores its seeds, so the run's generator is left alone
        for rows in batched(islice(part, settings.max_examples), batch_size):
            self._signals.check()
            trajectories = self._collector.collect(rows, self._sampler, random)
            for trajectory, *scores in zip(trajectories, *self._reward_evaluator.score(trajectories), strict=True):
                values = [None if math.isnan(score) else score for score in scores]
                yield Prediction(part.origin.source, trajectory, dict(zip(settings.metric_names, values, strict=True)))

    def _to_record(self, prediction: Prediction) -> dict[str, object]:
        """Returns a line of the predictions file. Its answer is from the first column that a metric names."""
        metrics = self._settings.metrics
        answer_column = next((metric for metric in metrics if metric.changed_keys("column")), metrics[0]).column
        row = prediction.trajectory.row.fields
        (turn,) = prediction.trajectory.turns
        return {
            "id": prediction.trajectory.row.id,
            "source": prediction.source,
            "prompt": get_question(row),
            "answer": get_column(row, answer_column),
            "reply": turn.text,
            "reasoning_content": turn.message["reasoning_content"],
            "content": turn.message["content"],
            "tool_calls": turn.message["tool_calls"],
            "cut_off": prediction.trajectory.is_truncated,
            "scores": prediction.scores,
        }

    def _compute_means(self, prefix: str, predictions: Sequence[Prediction]) -> dict[str, float]:
        """Returns each metric's mean over the rows that it applies to."""
        means = {}
        for name in self._settings.metric_names:
            scores = [score for prediction in predictions if (score := prediction.scores[name]) is not None]
            if scores:
                means[f"{prefix}/{name}"] = statistics.fmean(scores)
        return means


def _to_sample(prediction: Prediction) -> dict[str, object]:
    """Returns a line of `samples.jsonl`."""
    (turn,) = prediction.trajectory.turns
    prompt = get_question(prediction.trajectory.row.fields)
    return {**prediction.scores, "prompt": prompt, "reply": turn.text, "content": turn.message["content"]}
