"""Hydra's own keys are honoured as Hydra honours them, or refused."""

from datetime import datetime, timedelta
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from hydra import compose, initialize_config_dir

from harness.settings.composition import composer as our_compose
from tests.support.sweeps import list_runs, mock_slurm_commands, parse_table

BLOCK = """
name: trial
hydra:
  run: {dir: "out/${name}/${hydra.job.override_dirname}"}
  sweep: {dir: "many/${name}", subdir: "${hydra.job.override_dirname}/${hydra.job.num}"}
  job:
    chdir: false
    config:
      override_dirname:
        kv_sep: "-"
        item_sep: _
        exclude_keys: [experiment, model.name, logger, train.precision, engine.device,
                       train.max_steps, data.max_examples]
"""
MINE = ("--config-dir", "mine", "experiment=own")
QUICK = ("train.max_steps=1", "data.max_examples=4")


def write_experiment(text):
    Path("mine/experiment").mkdir(parents=True, exist_ok=True)
    Path("mine/experiment/own.yaml").write_text(f"# @package _global_\n{text}")


def resolved(harness, *arguments):
    result = harness.command("train", "--cfg", "job", "--resolve", *arguments)
    assert result.status == 0, result.err
    return yaml.safe_load(result.out)


def folder(harness, *arguments):
    return str(Path(resolved(harness, *arguments)["run"]["dir"]).relative_to(Path.cwd()))


@pytest.mark.slow
def test_a_run_goes_where_hydra_would_put_it(harness):
    overrides = ["seed=3", "+method.rank=4", "method=dora"]
    Path("plain").mkdir()
    Path("plain/config.yaml").write_text(f"seed: 0\ndefaults: [_self_, method: dora]\n{BLOCK}")
    Path("plain/method").mkdir()
    Path("plain/method/dora.yaml").write_text("name: lora\n")
    with initialize_config_dir(str(Path("plain").absolute()), version_base="1.3"):
        expected = compose("config", overrides, return_hydra_config=True).hydra.run.dir
    write_experiment(BLOCK)
    assert harness.attempt(*MINE, *QUICK, *overrides).status == 0
    assert Path(expected, "run.json").exists()


@pytest.mark.slow
def test_the_command_line_wins_and_two_folders_must_agree(harness):
    write_experiment(BLOCK)
    assert folder(harness, *MINE, "run.dir=a") == folder(harness, *MINE, "hydra.run.dir=a") == "a"
    assert folder(harness, "hydra.run.dir=b/${hydra:job.override_dirname}", "seed=1") == "b/seed=1"
    assert folder(harness, "run.dir=b/${hydra:job.override_dirname}", "seed=1") == "b/seed=1"
    write_experiment("run: {dir: a}\nhydra: {run: {dir: b}}")
    assert "name different folders" in harness.refusal(*MINE)
    assert folder(harness, *MINE, "hydra.run.dir=c") == "c"
    write_experiment("run: {dir: a}\nhydra: {run: {dir: '${run.dir}'}}")
    assert folder(harness, *MINE) == "a"
    write_experiment("run: {dir: '${hydra:runtime.output_dir}'}\nhydra: {run: {dir: b}}")
    assert folder(harness, *MINE) == "b"
    write_experiment("hydra: {run: {dir: 'outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}'}}")  # Hydra's own default
    assert folder(harness, *MINE).startswith("outputs/")


def test_interpolations_describe_this_run(harness):
    names = ("job.name", "job.config_name", "runtime.cwd", "runtime.output_dir", "runtime.choices.method", "mode")
    labels = [f"logger.labels.{number}=${{hydra:{name}}}" for number, name in enumerate(names)]
    found = resolved(harness, "hydra.run.dir=a", *labels)["logger"]["labels"]
    assert list(found.values()) == ["train", "config", str(Path.cwd()), str(Path("a").absolute()), "lora", "RUN"]


@pytest.mark.slow
def test_a_sweep_has_hydras_root_and_folders_and_still_knows_its_members(harness, started, monkeypatch, tmp_path):
    write_experiment(BLOCK)
    sweep = ("-m", *MINE, *QUICK)
    assert harness.attempt(*sweep, "seed=0,1").status == 0
    assert [str(run.path.relative_to(Path.cwd())) for run in list_runs("many/trial")] == [
        "many/trial/seed-0/0", "many/trial/seed-1/1",
    ]  # fmt: skip
    rows = parse_table(harness.attempt(*sweep, "seed=1,2", "--dry-run").out, "member")
    assert rows == [["seed-1/1", "skip (finished)"], ["seed-2/1", "start"]]
    ((name, action),) = parse_table(harness.attempt(*sweep, "seed=0", "train.max_steps=2", "--dry-run").out, "member")
    assert (name[:-8], action) == ("seed-0/0-", "start")
    assert harness.attempt(*sweep, "seed=0", "--rerun", "*").status == 0
    assert len(list(Path("many/trial/replaced").rglob("run.json"))) == 1

    mock_slurm_commands(tmp_path / "slurm", monkeypatch)
    assert harness.attempt(*MINE, "cluster=slurm", "--dry-run").out.startswith("out/trial/cluster-slurm: 1 of 1")


def test_all_members_see_the_same_time(harness, monkeypatch):
    moments = (datetime(2020, 1, 1) + timedelta(seconds=number) for number in count())
    monkeypatch.setattr(our_compose, "datetime", SimpleNamespace(now=moments.__next__))
    result = harness.attempt("-m", "seed=0,1", "hydra.sweep.dir=at/${now:%Y-%S}", "--dry-run")
    assert result.out.startswith("at/2020-00: 2 of 2")


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("hydra: {job: {chdir: true}}", "hydra.job.chdir cannot be honoured"),
        ("hydra: {job: {env_set: {A: b}}}", "cluster.setup"),
        ("hydra: {launcher: {timeout_min: 5}}", "timeout_min"),
        ("hydra: {callbacks: {a: {_target_: b}}}", "hydra.callbacks.a._target_ cannot be honoured"),
        ("hydra: {mode: MULTIRUN}", "add -m"),
        ("defaults: [override /hydra/job_logging: disabled]", "hydra.job_logging"),
        ("hydra: {run: {dir: '${nothing}'}}", "'nothing' not found"),
    ],
)
def test_what_a_file_asks_for_in_vain_is_refused(harness, block, message):
    write_experiment(block)
    assert message in harness.refusal(*MINE)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("hydra/launcher=joblib", "submitit_slurm"),
        ("hydra/launcher=submitit_slurm hydra.launcher.partion=a", "Did you mean partition?"),
        ("hydra.sweep.dir=a", "is for a sweep"),
        ("-m hydra.run.dir=a", "is for a single run"),
        ("-m hydra.sweep.dir=a,b", "cannot be swept"),
        ("-m seed=0,1 hydra.sweep.dir=${hydra.job.override_dirname}", "hydra.sweep.subdir names the folder"),
        ("-m hydra.sweep.subdir=../a", "inside the sweep directory"),
        ("-m hydra.sweep.subdir=.sweep", "inside the sweep directory"),
        ("hydra.job.config.override_dirname.exclude_keys=seed", "a list of keys"),
        ("run.dir=${hydra:job.id}", "run.dir: ${hydra:job.id} has no value"),
        ("run.dir=${hydra:job.num}", "has no value"),
        ("-m run.dir=a model.revision=${hydra:runtime.output_dir}", "has no value"),
    ],
)
def test_what_the_command_line_asks_for_in_vain_is_refused(harness, overrides, message):
    assert message in harness.refusal(*overrides.split())
