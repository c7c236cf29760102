"""Evaluating the policy on the validation and test data, for each source and overall."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from harness.core.errors import DivergedError, UserError
from harness.core.stage import Stage
from harness.core.types import Example
from harness.data.dataset import Dataset, DatasetSlice
from harness.data.sampling.batch_sampler import BatchSampler
from harness.data.settings import DEFAULT_SOURCE
from harness.execution.executor import Executor
from harness.execution.metric_accumulator import MetricAccumulator
from harness.execution.stage_context import RunStageContext
from harness.settings.evaluation import EvalSettings
from harness.storage.example_files import ExampleFiles, ExampleResults
from harness.training.evaluation.descriptions import describe_examples
from harness.training.evaluation.generative_metrics import GenerativeEvaluator
from harness.training.evaluation.samples import log_text_samples
from harness.training.signals import SignalHandler


@dataclass(frozen=True)
class Evaluator:
    """Computes the stage's metrics, the metrics on generated text, and the scores of lm-evaluation-harness."""

    dataset: Dataset
    batches: BatchSampler
    stage: Stage
    context: RunStageContext
    signals: SignalHandler
    generative_evaluator: GenerativeEvaluator | None
    run_benchmarks: Callable[[int], dict[str, float]] | None
    log_samples: Callable[[], None] | None
    files: ExampleFiles
    validates_at_start: bool
    evaluates_test: bool
    _described_splits: set[str] = field(default_factory=set)

    @classmethod
    def from_settings(
        cls,
        settings: EvalSettings,
        dataset: Dataset,
        batches: BatchSampler,
        stage: Stage,
        context: RunStageContext,
        signals: SignalHandler,
        *,
        files: ExampleFiles,
        build_executor: Callable[[int], Executor],
    ) -> Self:
        """`build_executor` returns an executor for sequences of up to the given number of tokens."""
        generative_evaluator = None
        if settings.metrics:
            generative_evaluator = GenerativeEvaluator(settings, stage.settings, dataset, context, signals, files)
        run_benchmarks = None
        if settings.lm_eval:
            from harness.training.evaluation.lm_eval_adapter import run_lm_eval  # lm-eval is an optional package

            run_benchmarks = partial(run_lm_eval, settings, context.executor, build_executor, signals, files)
        log_samples = None
        if settings.samples.prompts:
            log_samples = partial(log_text_samples, settings, context)
        return cls(
            dataset,
            batches,
            stage,
            context,
            signals,
            generative_evaluator,
            run_benchmarks,
            log_samples,
            files,
            settings.at_start,
            settings.test,
        )

    def evaluate(self, role: str, step: int) -> dict[str, float]:
        """Returns the metrics of the split `eval` or `test`, under their full names."""
        overall = self.context.begin(role, step)
        by_source: dict[str, float] = {}
        results: ExampleResults = {}
        for part in self.dataset.parts[role]:
            accumulator = self.context.new_accumulator()
            self.stage.evaluate(self._iterate_batches(part))
            overall.merge(accumulator)
            results |= accumulator.get_example_results()
            if part.origin.source != DEFAULT_SOURCE:
                means = self.compute_means(accumulator)
                by_source |= {f"{part.origin.source}/{name}": value for name, value in means.items()}
        metrics = assert_finite(role, self.compute_means(overall) | by_source, step)
        if role == "eval" and self.log_samples:
            self.log_samples()
        generative = self.generative_evaluator.evaluate(role, step, results) if self.generative_evaluator else {}
        if duplicates := sorted(generative.keys() & metrics.keys()):
            raise UserError(f"eval.metrics: the stage logs {duplicates[0]} too. Give your function another name.")
        if metrics or generative:
            self.context.once(lambda: self._write_results(role, step, results))
        return metrics | generative

    def _write_results(self, role: str, step: int, results: ExampleResults) -> None:
        if role not in self._described_splits:
            parts = [*self.dataset.parts[role], *self.dataset.prompts.get(role, ())]
            self.files.write_descriptions(role, describe_examples(parts, self.context.tokenizer))
            self._described_splits.add(role)
        self.files.write_results(role, step, results)

    def evaluate_final(self, step: int) -> dict[str, float]:
        """Returns the test metrics and the benchmarks. They are computed once, on the weights that the run keeps."""
        if not self.evaluates_test:
            return {}
        metrics = self.evaluate("test", step)
        return metrics | self.run_benchmarks(step) if self.run_benchmarks else metrics

    def compute_means(self, accumulator: MetricAccumulator) -> dict[str, float]:
        """Returns the means over all ranks, and the metrics that the stage derives from them."""
        means = accumulator.means(self.context.executor.ranks)
        return means | self.stage.summarise(means) if means else {}

    def _iterate_batches(self, part: DatasetSlice) -> Iterator[list[Example]]:
        for batch in self.batches.held_out(part, self.context.batch_size):
            self.signals.check()
            yield batch


def assert_finite(prefix: str, values: dict[str, float], step: int) -> dict[str, float]:
    """Returns the metrics with the prefix in their names. Raises `DivergedError` if one is not finite."""
    for name, value in values.items():
        if not math.isfinite(value):
            raise DivergedError(
                f"The run diverged: {prefix}/{name} is {value} at step {step}. Try a lower optimizer.lr."
            )
    return {f"{prefix}/{name}": value for name, value in values.items()}
