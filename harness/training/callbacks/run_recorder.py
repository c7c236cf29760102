"""Writes a run's metrics, samples, plots and `run.json` as the run goes."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from harness.core.callback import Callback
from harness.core.errors import DivergedError, Interrupted, Pruned, describe_error
from harness.core.logger import Logger
from harness.settings.evaluation import EvalSettings
from harness.storage.atomic import remove
from harness.storage.run_folder import JsonObject, RunFolder
from harness.tracking.metrics import get_final_values
from harness.tracking.plots import plot_metrics
from harness.tracking.regression import describe_regression
from harness.training.callbacks.early_stopping import find_kept_line

log = logging.getLogger(__name__)


@dataclass
class RunRecorder(Callback):
    """The callback that records a run. Only rank 0 has one, and `harness.training.setup.recording` opens it."""

    folder: RunFolder
    record: JsonObject
    """The content of `run.json`."""
    local_loggers: Sequence[Logger]
    tracker: Logger
    """The loggers that the `logger` group chooses."""
    eval_settings: EvalSettings
    headline_metric: str | None
    keeps_checkpoints: bool
    """Whether any checkpoint stays once the run has finished."""

    def on_log(self, step: int, metrics: Mapping[str, float]) -> None:
        self.log(step, metrics)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for logger in (*self.local_loggers, self.tracker):
            logger.log(step, metrics)

    def log_samples(self, step: int, role: str, samples: Sequence[Mapping[str, object]]) -> None:
        for logger in (*self.local_loggers, self.tracker):
            logger.log_samples(step, role, samples)

    def summarise(self, metrics: Mapping[str, float]) -> None:
        for logger in (*self.local_loggers, self.tracker):
            logger.summarise(metrics)

    def update_record(self, fields: Mapping[str, object]) -> None:
        """Adds fields to `run.json`."""
        self.record |= fields
        self.folder.write_record(self.record)

    def close(self, error: BaseException | None) -> None:
        """Records how the run ended. The local files come before the tracker, whose server may be slow or down."""
        lines = self.folder.read_metrics()
        if error:
            metrics = get_final_values(lines)
            fields = _describe_early_end(error) | {"metrics": metrics}
        else:
            kept = find_kept_line(lines, self.eval_settings)
            validation = {name: value for name, value in kept.items() if name.startswith("eval/")}
            metrics = get_final_values([*lines, validation])
            all_metrics = _get_metrics_added_by_eval(self.record) | metrics
            fields = {"status": "finished", "model_step": kept["step"], "metrics": all_metrics}
        try:
            for logger in self.local_loggers:
                _close_logger(logger, metrics, error)
            if error is None and self.record["total_steps"]:
                plot_metrics(lines, self.headline_metric, self.folder.plots)
            if error is None and (warning := describe_regression(lines[: lines.index(dict(kept)) + 1])):
                log.warning("%s", warning)
            self.update_record({"ended": utc_now(), **fields})
            if fields["status"] in ("finished", "pruned") and not self.keeps_checkpoints:
                for step in self.folder.removable_steps():
                    remove(self.folder.checkpoint(step))
        finally:
            _close_logger(self.tracker, metrics, error)


def _describe_early_end(error: BaseException) -> dict[str, object]:
    if isinstance(error, Pruned):
        return {"status": "pruned"}
    if isinstance(error, Interrupted | KeyboardInterrupt):
        return {"status": "interrupted"}
    return {"status": "failed", "error": describe_error(error), "diverged": isinstance(error, DivergedError)}


def _get_metrics_added_by_eval(record: JsonObject) -> dict[str, float]:
    """Returns what `harness eval` had added to the metrics of a result that has now been written again."""
    return {
        name: evaluation["metrics"][name]
        for evaluation in record.get("evaluations", ())
        for name in evaluation["conditions"]
    }


def _close_logger(logger: Logger, summary: Mapping[str, float], error: BaseException | None) -> None:
    logger.summarise(summary)
    logger.close(error)


def utc_now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
