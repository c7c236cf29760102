"""Results stay usable after their runs have moved, and after their parents have been made longer."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from harness import api
from harness.models.io.writing import writer
from harness.training.saving import earlier_results
from tests.support.exports import export_run
from tests.support.reference import assert_equal
from tests.support.runs import RunOutputs, assert_same_run
from tests.support.tiny.language_models import load_plain
from tests.support.tiny.lm_eval_tasks import write_tasks
from tests.support.tiny.rows import chats, stage_rows, write_jsonl

TOKENS = torch.arange(5, 30)[None]
JOB = ("train.max_steps=2", "optimizer.lr=0.01", "train.batch_size=2")


@pytest.fixture
def no_lasting_links(monkeypatch):
    """In format 1, an adapter names its parent's `model/` itself."""
    monkeypatch.setattr(writer, "make_stable_link", lambda name, fingerprint: name)


def logits_of(run):
    return api.load(run, device="cpu")[0](TOKENS).logits


def train(harness, name, *overrides, stage="sft"):
    """Trains in cluster/runs, on rows in cluster/data."""
    Path("cluster/data").mkdir(parents=True, exist_ok=True)
    rows, held_out = (stage_rows(stage, count, "cluster/data") for count in (6, 3))
    data = (f"stage={stage}", f"data.path={rows}", f"data.eval_path={held_out}")
    return harness.train(*JOB, *data, *overrides, into=RunOutputs(Path("cluster/runs", name).absolute()))


def assert_evaluates_as_in_training(harness, run, *options):
    assert harness.command("eval", run.path, *options).status == 0, harness.last
    assert_equal(run.record["evaluations"][-1]["metrics"]["eval/loss"], run.column("eval/loss")[-1])


@pytest.mark.slow
def test_a_longer_run_keeps_its_earlier_result_and_the_children_find_it(harness):
    parent = train(harness, "parent", "method=full", "train.keep_checkpoints=1")
    on_parent = (f"model.name={parent.path}", "train.save_every=1", "train.keep_checkpoints=null")
    child = train(harness, "child", *on_parent, stage="dpo")
    assert harness.command("eval", parent.path, f"data.test_path={stage_rows('sft', 2)}").status == 0
    (parent.model / "notes.txt").write_text("mine")
    exported_before = export_run(harness, child.path, into="before")
    before = RunOutputs(parent.model).snapshot()
    record = parent.record
    expected = {run: logits_of(run) for run in (child.path, child.checkpoint(2), parent.checkpoint(2))}
    for steps in (4, 6):
        train(harness, "parent", "method=full", "train.keep_checkpoints=1", f"train.max_steps={steps}")
    kept = RunOutputs(parent.earlier / "step-2")
    assert {kept.model / file.name: content for file, content in before.items()} == RunOutputs(kept.model).snapshot()
    assert kept.record == record and "evaluations" not in parent.record
    assert parent.checkpoint_steps() == [2, 4, 6]
    for run, logits in expected.items():
        assert_equal(logits_of(run), logits)
    for adapter in (child.model, exported_before, export_run(harness, child.path)):
        assert_equal(load_plain(adapter)(TOKENS).logits, expected[child.path])
    assert_evaluates_as_in_training(harness, child)
    assert_evaluates_as_in_training(harness, kept)
    assert_same_run(train(harness, "branch", *on_parent, f"run.resume={child.checkpoint(1)}", stage="dpo"), child)
    for steps in (3, 4):
        train(harness, "child", *on_parent, f"train.max_steps={steps}", stage="dpo")
        assert child.record["model"]["name"] == str(kept.model)


@pytest.mark.slow
def test_a_kill_while_the_result_is_set_aside_loses_nothing(harness, monkeypatch):
    run = train(harness, "run")
    weights = run.weights()
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(earlier_results, "move_keeping_links", lambda source, destination: 1 / 0)
        train(harness, "run", "train.max_steps=3")
    train(harness, "run", "train.max_steps=3")
    (kept,) = run.earlier_results()
    assert_equal(RunOutputs(kept.path).weights(), weights)


@pytest.mark.slow
@pytest.mark.parametrize("stored_format", [1, 2])
def test_runs_that_are_copied_together_find_each_other(harness, request, stored_format):
    if stored_format == 1:
        request.getfixturevalue("no_lasting_links")
    first = train(harness, "first", "method=full")
    second = train(harness, "second", f"model.name={first.path}")
    train(harness, "third", f"model.name={second.path}", "method.new_adapter=true", stage="dpo")
    names = ("second", "third", "third/checkpoints/step-2")
    expected = [logits_of(f"cluster/runs/{name}") for name in names]
    if stored_format == 1:
        without_what_format_2_added(Path("cluster/runs"))
    Path("home").mkdir()
    Path("cluster").rename("home/laptop")
    for name, logits in zip(names, expected, strict=True):
        out = export_run(harness, f"home/laptop/runs/{name}", into=name.replace("/", "-"))
        assert_equal(load_plain(out)(TOKENS).logits, logits)
    assert (out / "README.md").read_text().count("- stage: ") == 3
    for name in ("second", "third"):
        assert_evaluates_as_in_training(harness, RunOutputs(Path("home/laptop/runs", name)))
    assert harness.command("repeat", "home/laptop/runs/third", "run.dir=again").status == 0, harness.last


def without_what_format_2_added(runs):
    for file in runs.rglob("tuneharness.json"):
        file.unlink()
    for file in (*runs.rglob("run.json"), *runs.rglob("checkpoint.json")):
        values = json.loads(file.read_text())
        for key in ("history", "fingerprints"):
            del values.get("run", values)[key]
        file.write_text(json.dumps(values | {"format": 1}))
    for folder in list(runs.rglob(".backup")):
        shutil.rmtree(folder)


@pytest.mark.slow
def test_base_names_a_model_that_lies_elsewhere_and_no_other_is_taken(harness, models):
    shutil.copytree(models(), "models/original")
    run = train(harness, "run", "model.name=models/original", stage="dpo")
    expected = logits_of(run.path)
    Path("models/original").rename("renamed")
    assert "is not there" in harness.command("export", run.path, "out").err and "--base" in harness.last.err
    shutil.copytree(models(seed=1), "models/original")
    for command in (("export", run.path, "out"), ("chat", run.path), ("eval", run.path)):
        assert harness.command(*command).status == 2 and "has changed" in harness.last.err
        assert harness.command(*command, "--base", models(seed=1)).status == 2
    out = export_run(harness, run.path, "--base", models(seed=1), "--base", "renamed")
    assert_equal(load_plain(out)(TOKENS).logits, expected)
    assert_evaluates_as_in_training(harness, run, "--base", "renamed")
    load_plain(Path("renamed")).save_pretrained("resharded", max_shard_size="50KB")
    resharded = export_run(harness, run.path, "--merge", "--base", "resharded", into="merged")
    assert_equal(load_plain(resharded)(TOKENS).logits, expected)


def test_a_reference_that_has_changed_is_not_measured_against(harness, models):
    shutil.copytree(models(), "start")
    run = train(harness, "run", "model.name=start", "method=full", stage="dpo")
    shutil.copytree(models(seed=1), "start", dirs_exist_ok=True)
    assert harness.command("eval", run.path).status == 2 and "has changed since" in harness.last.err


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["sft", "pt", "kto", "rm", "embed"])
def test_eval_on_new_rows_needs_neither_the_training_file_nor_the_parent(harness, models, stage):
    shutil.copytree(models(), "start")
    run = train(harness, "run", "model.name=start", "method=full", stage=stage)
    shutil.copy(stage_rows(stage, 3, "cluster/data"), "new.jsonl")
    shutil.rmtree("cluster/data")
    if stage != "kto":  # whose reference it is
        shutil.rmtree("start")
    for key in ("test_path", "path"):
        assert harness.command("eval", run.path, f"data.{key}=new.jsonl").status == 0, harness.last
        assert_equal(run.record["evaluations"][-1]["metrics"]["test/loss"], run.column("eval/loss")[-1])


@pytest.mark.slow
def test_data_path_also_says_where_the_training_rows_are_now(harness):
    rows = write_jsonl(Path("rows.jsonl"), chats(12))
    run = harness.train(*JOB, f"data.path={rows}", "data.eval_fraction=0.25")
    Path("rows.jsonl").rename("moved.jsonl")
    assert_evaluates_as_in_training(harness, run, "data.path=moved.jsonl")
    result = harness.command("eval", run.path, "data.path=moved.jsonl", "data.test_path=moved.jsonl")
    assert result.status == 0 and "share a prompt with the training data" in result.err, result


@pytest.mark.slow
def test_a_model_that_is_offered_for_another_role_does_not_replace_the_base(harness, models):
    shutil.copytree(models(seed=1), "models/reference")
    run = train(harness, "run", "stage.ref_model=models/reference", stage="dpo")
    Path("models/reference").rename("renamed")
    assert harness.command("eval", run.path).status == 2
    assert_evaluates_as_in_training(harness, run, "--base", "renamed", "--base", run.path)


@pytest.mark.slow
def test_in_format_1_a_child_finds_the_adapter_that_it_was_trained_on(harness):
    parent = train(harness, "parent")
    on_parent = (f"model.name={parent.path}", "method.new_adapter=true")
    child = train(harness, "child", *on_parent, stage="dpo")
    expected = logits_of(child.checkpoint(2))
    without_what_format_2_added(Path("cluster/runs"))
    train(harness, "parent", "train.max_steps=4")
    assert_equal(logits_of(child.checkpoint(2)), expected)
    assert_evaluates_as_in_training(harness, child)
    shutil.copytree(child.checkpoint(2), child.checkpoint_root / "kept")
    train(harness, "child", *on_parent, "train.max_steps=3", stage="dpo")
    shutil.rmtree(parent.earlier)
    assert harness.command("export", child.checkpoint_root / "kept", "out").status == 2


@pytest.mark.slow
def test_in_format_1_a_child_finds_a_parent_that_was_rebuilt_in_other_bytes(harness, no_lasting_links):
    parent = train(harness, "parent", "method=full")
    config = parent.model / "config.json"
    config.write_text(config.read_text() + "\n")
    child = train(harness, "child", f"model.name={parent.path}")
    expected = logits_of(child.path).clone()
    without_what_format_2_added(Path("cluster/runs"))
    (parent.model / "model.safetensors").write_bytes(b"")
    for steps in (2, 4):
        train(harness, "parent", "method=full", f"train.max_steps={steps}")
        assert_equal(logits_of(child.path), expected)


@pytest.mark.slow
@pytest.mark.parametrize("linked", ["", "adapter_model.safetensors"])
def test_relative_links_in_a_result_survive_when_the_run_is_made_longer(harness, linked):
    run = train(harness, "run")
    expected = logits_of(run.path)
    link = run.model / linked
    target = link.rename(Path("large-disk").absolute())
    link.symlink_to(os.path.relpath(target, link.parent))
    train(harness, "run", "train.max_steps=3")
    assert_equal(logits_of(run.earlier / "step-2"), expected)
    assert (run.earlier / "step-2/model" / linked).resolve() == target


@pytest.mark.slow
def test_data_path_measures_all_rows_of_a_folder_or_a_pattern(harness):
    Path("old").mkdir()
    Path("new").mkdir()
    write_jsonl(Path("old/rows.jsonl"), chats(12))
    run = harness.train(*JOB, "data.path=old", "data.eval_fraction=0.25")
    for seed in (1, 2):
        write_jsonl(Path(f"new/{seed}.jsonl"), chats(4, seed))
    for path in ("new", "new/*.jsonl"):
        assert harness.command("eval", run.path, f"data.path={path}").status == 0, harness.last
        assert run.record["evaluations"][-1]["data"]["rows"]["test"] == 8
    Path("old").rename("moved")
    assert_evaluates_as_in_training(harness, run, "data.path=moved")


@pytest.mark.slow
def test_tasks_need_none_of_the_runs_rows(harness):
    run = train(harness, "run")
    shutil.rmtree("cluster/data")
    assert harness.command("eval", run.path, f"eval.lm_eval={write_tasks()[0]}").status == 0, harness.last
    assert any("choice" in name for name in run.record["metrics"])


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["ppo", "grpo"])
def test_eval_finds_the_reward_model_of_a_moved_run(harness, stage):
    reward_model = train(harness, "rm", stage="rm")
    train(harness, "run", f"stage.reward_model={reward_model.path}", "stage.max_new_tokens=3", stage=stage)
    Path("cluster").rename("laptop")
    run = RunOutputs(Path("laptop/runs/run"))
    assert harness.command("eval", run.path).status == 0, harness.last
    assert_equal(run.record["evaluations"][-1]["metrics"]["eval/rewards/model"], run.column("eval/rewards/model")[-1])
