"""The MLflow logger. A resumed run goes on in the same MLflow run."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence

from harness.core.errors import Interrupted, Pruned
from harness.core.logger import RunIdentity, RunLogger
from harness.tracking.settings import MlflowSettings

DEFAULT_EXPERIMENT = "tuneharness"
ID_TAG = "harness.id"
MAX_PARAMETER_LENGTH = 6000
VARIABLES = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # By default, MLflow waits a quarter of an hour for a server that is down, while the GPUs stand idle.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


class MlflowLogger(RunLogger):
    """Logs the settings as parameters, the metrics, and the config and the samples as artifacts."""

    settings: MlflowSettings

    def __init__(self, settings: MlflowSettings, run: RunIdentity) -> None:
        super().__init__(settings, run)
        for name, value in VARIABLES.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient  # only now, since it reads those variables

        self._client = MlflowClient(settings.tracking_uri)
        self._id = self._open_run(self._open_experiment())
        self._client.log_dict(self._id, run.config, "config.yaml")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self._client.log_batch(self._id, [Metric(_to_key(name), value, now, step) for name, value in metrics.items()])

    def log_samples(self, step: int, role: str, samples: Sequence[Mapping[str, object]]) -> None:
        self._client.log_text(self._id, json.dumps(samples, indent=1, default=str), f"samples/{role}-step-{step}.json")

    def close(self, error: BaseException | None) -> None:
        status = "KILLED" if isinstance(error, Interrupted | KeyboardInterrupt) else "FAILED"
        self._client.set_terminated(self._id, "FINISHED" if error is None or isinstance(error, Pruned) else status)

    def _open_experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        name = self.settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", DEFAULT_EXPERIMENT)
        if not self._client.get_experiment_by_name(name):
            try:
                self._client.create_experiment(name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run of the sweep came first
                    raise
        return str(self._client.get_experiment_by_name(name).experiment_id)

    def _open_run(self, experiment: str) -> str:
        from mlflow.entities import Param

        for earlier in self._client.search_runs([experiment], f"tags.`{ID_TAG}` = '{self.run.id}'"):
            self._client.update_run(earlier.info.run_id, "RUNNING")
            return str(earlier.info.run_id)
        labels = {**self.settings.labels, "group": self.settings.group}
        tags = {ID_TAG: self.run.id, **{_to_key(name): value for name, value in labels.items() if value}}
        run_id = str(self._client.create_run(experiment, tags=tags, run_name=self.run.folder.name).info.run_id)
        parameters = {_to_key(key): text[:MAX_PARAMETER_LENGTH] for key, text in _flatten(self.run.config)}
        self._client.log_batch(run_id, params=[Param(*item) for item in parameters.items()])
        return run_id


def _flatten(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value)


def _to_key(name: str) -> str:
    """MLflow takes only some signs in a name, so `recall@10` becomes `recall_at_10`."""
    return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))
