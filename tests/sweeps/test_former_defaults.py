"""Runs and sweeps that began before a default changed keep its former value."""

import json
import shutil
from pathlib import Path

import pytest

from harness import api
from harness.sweeps.manifest import SweepManifest
from tests.support.runs import REPOSITORY, assert_same_run, compose_settings
from tests.support.sweeps import list_runs, parse_table
from tests.support.tiny.rows import stage_rows

PPO = ("stage=ppo", "stage.max_new_tokens=2", "stage.rewards=length", "train.batch_size=2", "train.max_steps=2")
OTHER_FORMER = (
    "data.max_length=1024",
    "method.untrained_tokens=false",
    "method.experts=false",
    "model.quantization.experts=false",
)
FORMER = (*OTHER_FORMER, "stage.temperature=0.95", "stage.top_p=0.7", "stage.top_k=50")
UNTRUNCATED = ("stage.temperature=1", "stage.top_p=1", "stage.top_k=0")


def sampling_of(run):
    stage = run.read_config()["stage"]
    return stage["temperature"], stage["top_p"], stage["top_k"]


def test_by_default_nothing_narrows_the_distribution():
    stage = compose_settings("stage=ppo").stage
    assert (stage.temperature, stage.top_p, stage.top_k) == (1, 1, 0)


def test_members_have_the_hashes_that_the_first_release_gave_them(harness):
    shutil.copytree(REPOSITORY / "tests/promises/format-1/base", "base")
    shutil.copy(REPOSITORY / "tests/promises/format-1/rows.jsonl", ".")

    def name(*overrides):
        result = harness.attempt("-m", *PPO, "model.name=base", "data.path=rows.jsonl", *overrides, "--dry-run")
        return parse_table(result.out, "member")[0][0]

    assert name(*FORMER) == "ppo-b2d033d1"
    assert name(*OTHER_FORMER) == name(*OTHER_FORMER, *UNTRUNCATED) == "ppo-81c831a6"


@pytest.mark.slow
def test_an_old_sweep_stays_finished_and_its_new_members_sample_as_the_old_did(harness, started):
    sweep = ("-m", *PPO, "run.dir=root")
    harness.attempt(*sweep, *FORMER)
    file = SweepManifest(Path("root")).file
    stored = json.loads(file.read_text())
    del stored["has_former_defaults"], stored["skips_experts"]
    file.write_text(json.dumps(stored))

    assert "0 of 1 runs to launch" in harness.attempt(*sweep).out
    assert "1 of 2 runs to launch" in harness.attempt(*sweep, "seed=0,1").out
    assert list(map(sampling_of, list_runs("root"))) == [(0.95, 0.7, 50)] * 2
    assert "1 of 1 runs to launch" in harness.attempt(*sweep, *UNTRUNCATED).out
    cells = api.results("root", by="cell")
    assert sorted(zip(cells["stage.top_p"], cells["n"], strict=True)) == [(0.7, 2), (1, 1)]


@pytest.mark.slow
def test_an_old_run_resumes_with_the_values_that_it_had(harness):
    old = harness.train(*PPO, *FORMER, "train.save_every=1")
    resume = f"run.resume={old.checkpoint(1)}"
    resumed = harness.train(*PPO, resume)
    assert sampling_of(resumed) == (0.95, 0.7, 50)
    assert_same_run(resumed, old)
    assert "stage.top_p: 0.7 -> 1.0" in harness.refusal(*PPO, resume, "stage.top_p=1")


@pytest.mark.slow
def test_a_run_from_before_a_key_existed_resumes_without_what_that_key_adds(harness):
    old = harness.train("train.max_steps=2", *OTHER_FORMER)
    config = old.read_config()
    del config["method"]["untrained_tokens"]
    old.write_config(config)
    harness.train("train.max_steps=3", into=old)
    assert (old.read_config()["data"]["max_length"], old.read_config()["method"]["untrained_tokens"]) == (1024, False)


@pytest.mark.parametrize(("stage", "full", "lora"), [("dpo", 5e-7, 5e-6), ("grpo", 1e-6, 1e-5)])
def test_the_default_learning_rates_are_those_of_trls_guide(stage, full, lora):
    job = (f"stage={stage}", *["stage.rewards=length"] * (stage == "grpo"))
    rates = [compose_settings(*job, f"method={name}", "data.path=a.jsonl").optimizer.lr for name in ("full", "lora")]
    assert rates == [full, lora]
    assert compose_settings(*job).optimizer.lr == 5e-5  # the demo is too short for less


@pytest.mark.slow
def test_an_old_dpo_sweep_and_its_runs_keep_their_learning_rate(harness, started):
    job = ("stage=dpo", f"data.path={stage_rows('dpo', 4)}", "train.batch_size=2", "train.max_steps=1")
    sweep = ("-m", *job, "run.dir=root")
    harness.attempt(*sweep, "optimizer.lr=5e-5")
    assert "1 of 1 runs would be launched" in harness.attempt(*sweep, "--dry-run").out
    file = SweepManifest(Path("root")).file
    stored = json.loads(file.read_text())
    del stored["has_former_learning_rates"]
    file.write_text(json.dumps(stored))

    assert "0 of 1 runs to launch" in harness.attempt(*sweep).out
    assert "1 of 2 runs to launch" in harness.attempt(*sweep, "seed=0,1").out
    assert [run.read_config()["optimizer"]["lr"] for run in list_runs("root")] == [5e-5] * 2

    old = harness.train(*job, "optimizer.lr=5e-5")
    harness.train(*job, "train.max_steps=2", into=old)
    assert old.read_config()["optimizer"]["lr"] == 5e-5
