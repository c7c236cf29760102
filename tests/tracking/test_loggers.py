"""TensorBoard, MLflow and a plug-in, each read back with its own client."""

import json
from pathlib import Path

import pytest

from tests.support import plugins
from tests.support.sweeps import list_runs

JOB = ("schedule=constant", "data.max_examples=8", "train.batch_size=2")
FAILING = """
from harness import api

class Failing(api.RunLogger):
    def log(self, step, metrics):
        raise OSError("the server is down")

@api.register("failing")
class FailingSettings(api.LoggerSettings):
    implementation = Failing
"""


@pytest.fixture
def mlflow_client(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")  # the package without a server has no database
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    from mlflow import MlflowClient

    return MlflowClient()


def read_mlflow_runs(client, experiment):
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def read_events(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(run.path / "tensorboard")).Reload()


@pytest.mark.slow
def test_two_loggers_each_get_every_step_of_a_resumed_run_once(harness, mlflow_client):
    job = (*JOB, "logger=[tensorboard,mlflow]", "logger.experiment=study", "eval.metrics=length")
    run = harness.train(*job, "eval.max_new_tokens=2", "train.max_steps=2")
    assert harness.command("resume", run.path, "train.max_steps=4").status == 0, harness.last
    assert "Warning: logger" not in harness.last.err
    expected = list(enumerate(run.column("train/loss"), start=1))

    events = read_events(run)
    assert [(each.step, pytest.approx(each.value)) for each in events.Scalars("train/loss")] == expected
    assert {"config/text_summary", "eval/samples/text_summary"} <= set(events.Tags()["tensors"])

    (logged,) = read_mlflow_runs(mlflow_client, "study")
    history = mlflow_client.get_metric_history(logged.info.run_id, "train/loss")
    assert sorted((each.step, each.value) for each in history) == expected
    assert (logged.info.status, logged.info.run_name) == ("FINISHED", run.path.name)
    assert logged.data.params["method.rank"] == "8"
    assert logged.data.metrics["eval/loss"] == run.record["metrics"]["eval/loss"]
    samples = mlflow_client.list_artifacts(logged.info.run_id, "samples")
    assert "samples/eval-step-4.json" in [each.path for each in samples]


@pytest.mark.slow
def test_mlflow_groups_the_runs_of_a_sweep_and_shows_a_failure(harness, mlflow_client, started):
    Path("failing.py").write_text(
        "from harness import api\n"
        "class Failing(api.Callback):\n"
        "    def on_step_begin(self, step):\n"
        "        raise api.RunError('planted')\n"
    )
    harness.attempt(
        "-m", *JOB, "logger=mlflow", "train.max_steps=3", "callbacks=[],[failing.py:Failing]", "run.dir=root"
    )
    logged = {run.info.run_name: run for run in read_mlflow_runs(mlflow_client, "tuneharness")}
    assert [logged[run.path.name].info.status for run in list_runs("root")] == ["FINISHED", "FAILED"]
    assert {run.data.tags["group"] for run in logged.values()} == {"root"}


def test_a_plugin_logs_beside_one_that_fails(harness):
    folder = plugins.write_example()
    (folder / "logger/failing.py").write_text(FAILING)
    (folder / "logger/failing.yaml").write_text("name: failing\n")
    run = harness.train(
        "--config-dir", folder, *JOB, "logger=[failing,lines]", "logger.file=my.txt", "train.max_steps=2"
    )
    assert harness.last.err.count("logger=failing failed") == 1 and "the server is down" in harness.last.err
    lines = map(json.loads, Path(run.path, "my.txt").read_text().splitlines())
    assert [(line["step"], line.get("train/loss")) for line in lines] == [
        (0, None),
        *enumerate(run.column("train/loss"), 1),
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("logger=[wandb,tensorbord]", "Did you mean tensorboard?"),
        ("logger=[tensorboard,mlflow] logger.project=a", "or use logger=wandb"),
        ("logger=mlflow logger.tracking_uri=postgresql://me:secret@127.0.0.1/db", "MLFLOW_TRACKING_URI"),
    ],
)
def test_a_mistake_is_named(harness, overrides, message):
    assert message in harness.refusal(*overrides.split()) and "secret" not in harness.last.err
