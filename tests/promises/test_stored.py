"""What earlier versions stored opens and goes on. `scripts/stored_fixtures.py` adds each new format."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from harness import api
from harness.settings.former_defaults import with_former_defaults
from harness.settings.validation import to_settings
from stored_fixtures import ROOT, TARGET
from tests.support.reference import assert_equal
from tests.support.runs import RunOutputs
from tests.support.tiny.language_models import load_plain

FORMATS = sorted(Path(__file__).parent.glob("format-*"))


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name)
def commands(request, tmp_path):
    """Those that made the runs, which now lie in the working folder."""
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    for file in (file for file in tmp_path.rglob("*") if file.suffix in (".json", ".yaml")):
        file.write_text(file.read_text(encoding="utf-8").replace(ROOT, str(tmp_path)), encoding="utf-8")
    return json.loads(Path("commands.json").read_text())


def test_the_present_format_is_among_them():
    assert TARGET in FORMATS


def test_an_interrupted_run_ends_as_it_would_have(harness, commands):
    assert harness.command(*commands["interrupted"]).status == 0, harness.last
    assert "Resuming from" in harness.last.out
    unbroken = [json.loads(line) for line in Path("unbroken.jsonl").read_text().splitlines()]
    for then, now in zip(unbroken, RunOutputs(Path("interrupted")).read_metrics(), strict=True):
        names = [name for name in then if not name.startswith("perf/")]
        assert_equal([now[name] for name in names], [then[name] for name in names])


@pytest.mark.slow
def test_a_finished_run_and_its_checkpoints_open_for_every_purpose(harness, commands):
    run, probe = RunOutputs(Path("finished")), torch.arange(9)[None]
    assert harness.command(*commands["finished"]).status == 0 and "already finished" in harness.last.out
    assert harness.command(*commands["finished"], "run.dir=branch", f"run.resume={run.checkpoint(2)}").status == 0
    assert_equal(RunOutputs(Path("branch")).weights(), run.weights())
    assert harness.command("eval", run.path).status == 0
    assert_equal(run.record["evaluations"][0]["metrics"]["eval/loss"], run.column("eval/loss")[-1])
    assert harness.command("export", run.checkpoint(4), "merged", "--merge").status == 0
    assert_equal(load_plain(Path("merged"))(probe).logits, api.load(run.path)[0](probe).logits)
    assert harness.command("train", "--config-name", run.config_file, "run.dir=again").status == 0, harness.last
    assert_equal(RunOutputs(Path("again")).column("train/loss"), run.column("train/loss"))


def test_a_sweep_knows_its_members_and_runs_only_new_ones(harness, commands, started):
    losses = [RunOutputs(folder.parent).column("eval/loss")[-1] for folder in Path("sweep").glob("*/run.json")]
    assert harness.command("status", "sweep").status == harness.command("report", "sweep").status == 0
    assert sorted(api.results("sweep")["eval/loss"]) == sorted(losses) and len(losses) == 2
    wider = [word.replace("seed=0,1", "seed=0,1,2") for word in commands["sweep"]]
    assert harness.command(*wider).status == 0, harness.last
    assert len(started) == 1 and list(api.results("sweep")["state"]) == ["finished"] * 3


def test_an_old_run_and_its_new_seed_are_one_seed_group(harness, commands):
    shutil.copytree("finished", "both/old")
    old = RunOutputs(Path("both/old"))
    stored = with_former_defaults(to_settings(old.read_config()))
    new = RunOutputs(shutil.copytree(old.path, Path("both/new")))
    new.write_config(stored.to_dict() | {"seed": 9})
    assert list(api.results("both", by="cell")["n"]) == [2]


def test_harness_resume_goes_on_with_a_stored_run(harness, commands):
    assert harness.command("resume", "interrupted").status == 0, harness.last
    unbroken = [json.loads(line) for line in Path("unbroken.jsonl").read_text().splitlines()]
    expected = [line["train/loss"] for line in unbroken if "train/loss" in line]
    assert_equal(RunOutputs(Path("interrupted")).column("train/loss"), expected)
