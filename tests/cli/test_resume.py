"""`harness resume`, against runs and sweeps that had their final settings from the start."""

import shutil
from pathlib import Path

import pytest

from harness.core.errors import RunError
from harness.training import trainer
from tests.support.runs import RunOutputs, assert_same_run
from tests.support.sweeps import list_runs

JOB = ("schedule=constant", "optimizer.lr=0.01", "data.max_examples=8", "train.batch_size=4", "data.eval_fraction=0")


def resume(harness, *arguments):
    result = harness.command("resume", *arguments)
    assert result.status == 0, result.err
    return result


def test_an_interrupted_run_goes_on_after_it_has_moved_and_its_config_files_are_gone(harness, monkeypatch):
    Path("mine/method").mkdir(parents=True)
    Path("mine/method/own.yaml").write_text("name: lora\nrank: 3\ndropout: 0.1\n")
    job = (*JOB, "--config-dir", "mine", "method=own", "train.max_steps=4", "train.save_every=2")
    whole = harness.train(*job)

    def fail_at_step_3(self, step, original=trainer.Trainer.step):
        if step == 3:
            raise RunError("the node is lost")
        return original(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "step", fail_at_step_3)
        run = harness.train(*job, status=1)
    assert f"`harness resume {run.path}`" in harness.refusal(*job, f"run.dir={run.path}", "method.rank=4")
    shutil.rmtree("mine")
    resume(harness, run.path.rename("moved"))
    assert_same_run(RunOutputs(Path("moved")), whole)


@pytest.mark.parametrize("length", ["train.max_steps=4", "train.epochs=2"])
def test_a_finished_run_gets_longer(harness, length):
    run = harness.train(*JOB, "train.max_steps=1")
    before = run.snapshot()
    assert "finished" in resume(harness, run.path).out and run.snapshot() == before
    resume(harness, run.path, length)
    assert_same_run(run, harness.train(*JOB, "train.max_steps=4"))


@pytest.mark.slow
def test_a_sweep_goes_on_and_gets_longer_from_any_folder(harness, started, monkeypatch, tmp_path):
    Path("mine/method").mkdir(parents=True)
    Path("mine/method/own.yaml").write_text("name: lora\nrank: 3\n")
    command = ("-m", "--config-dir", "mine", "method=own", *JOB, "train.max_steps=2", "seed=0,1", "run.dir=root")
    assert harness.attempt(*command).status == 0
    first, second = list_runs(tmp_path / "root")
    shutil.rmtree(second.path)
    Path("mine/method/own.yaml").rename("kept.yaml")
    monkeypatch.chdir("mine")
    assert "1 of 2 runs to launch" in resume(harness, "../root").out
    assert "2 of 2 runs to launch" in resume(harness, tmp_path / "root", "train.max_steps=3").out
    for seed, run in enumerate((first, second)):
        assert_same_run(run, harness.train(*JOB, "method.rank=3", "train.max_steps=3", f"seed={seed}"))
    assert "0 of 2 runs to launch" in resume(harness, "root").out
    Path("kept.yaml").rename("mine/method/own.yaml")
    assert "0 of 2 runs to launch" in harness.attempt(*command).out
    for override, message in [("optimizer.lr=1", "would make other runs"), ("train.max_steps=1", "less than the 3")]:
        assert harness.command("resume", "root", override).status == 2 and message in harness.last.err


def test_what_cannot_be_resumed_is_named_and_nothing_changes(harness):
    run = harness.train(*JOB, "train.max_steps=1")
    before = run.snapshot()
    for arguments, message in [
        (["nowhere"], "holds no run and no sweep"),
        ([run.path, "method.rank=2"], "method.rank"),
        ([run.path, "run.dir=other"], "RUN is the folder"),
    ]:
        assert harness.command("resume", *arguments).status == 2 and message in harness.last.err
    assert run.snapshot() == before
