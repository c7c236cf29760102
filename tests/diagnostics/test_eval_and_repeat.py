import csv
from pathlib import Path

import pytest
import yaml

from tests.support import reference
from tests.support.reference import assert_equal
from tests.support.runs import RunOutputs, assert_same_run
from tests.support.sweeps import parse_table
from tests.support.tiny.language_models import load_plain
from tests.support.tiny.rows import chats, stage_rows, write_jsonl

QUICK = ("train.max_steps=2", "train.batch_size=3", "optimizer.lr=0.01", "train.keep_checkpoints=0")
SAMPLING = ("stage.rewards=[{name:regex,pattern:e},length]", "stage.max_new_tokens=3")


def data(stage):
    return (f"stage={stage}", f"data.path={stage_rows(stage, 6)}", f"data.eval_path={stage_rows(stage, 3)}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "overrides"),
    [
        ("sft", ["method=pissa", "model.new_tokens=[water]", "eval.metrics=length", "eval.max_new_tokens=3"]),
        ("pt", ["method=badam", "data.max_length=40"]),
        ("rm", []),
        ("dpo", ["method=full"]),
        ("kto", ["method=qlora"]),
        ("ppo", SAMPLING),
    ],
)
def test_eval_finds_what_training_found(harness, stage, overrides):
    run = harness.train(*QUICK, *data(stage), *overrides)
    before = run.record["metrics"]
    assert harness.command("eval", run.path).status == 0, harness.last.err
    (evaluation,) = run.record["evaluations"]
    assert_equal(evaluation["metrics"], {name: value for name, value in before.items() if name.startswith("eval/")})
    assert run.record["metrics"] == before


@pytest.mark.slow
def test_eval_adds_figures_that_the_report_finds_and_overwrites_none(harness, started):
    harness.attempt("-m", *QUICK, *data("sft"), "seed=0,1", "run.dir=root")
    first, second = (write_jsonl(f"{name}.jsonl", chats(3, seed)) for seed, name in enumerate(("first", "second"), 5))
    assert harness.command("eval", "root", f"data.test_path={first}").status == 0
    run = RunOutputs(started[0].folder)
    trained_with = run.record["metrics"]["eval/loss"]
    harness.command("eval", run.path, f"data.test_path={second}", f"data.eval_path={second}")
    harness.command("eval", run.path, "eval.metrics=length", "eval.max_new_tokens=2", "--name", "short")
    model = load_plain(run.model)
    final = run.record["metrics"]
    for name, file in (("test/loss", first), ("test/second/loss", second), ("eval/second/loss", second)):
        rows = harness.inputs(f"data.path={file}").dataset.examples("train")
        assert_equal(final[name], reference.sft_loss(model, list(rows)).item())
    assert final["eval/loss"] == trained_with and "eval/short/length" in final
    assert (run.predictions / "eval-evaluation-3.jsonl").exists()
    assert "test/second/loss" in harness.command("report", "root").out
    (row,) = csv.DictReader(Path("root/report.csv").read_text().splitlines())
    assert (row["n"], row["test/second/loss:n"], bool(row["test/loss:ci95"])) == ("2", "1", True)


@pytest.mark.slow
def test_a_new_file_is_measured_alone_and_read_in_its_own_way(harness):
    own = (f"data.sources.x.path={stage_rows('sft', 4)}", f"data.sources.x.test_path={stage_rows('sft', 2)}")
    run = harness.train(*QUICK, *own, "train.eval_every=1")
    assert "train.eval_every" in harness.last.err
    columns = "data.columns={prompt:problem,completion:solution}"
    for folder in "ab":
        file = write_jsonl(f"{folder}/new.jsonl", [{"problem": "how many", "solution": f"7 {folder}"}])
        result = harness.command("eval", run.path, f"data.test_path={file}", columns)
        assert "1 rows kept" in result.out and ("is replaced" in result.err) == (folder == "b")
        assert "train.eval_every" not in result.err
        rows = list(harness.inputs(f"data.path={file}", columns).dataset.examples("train"))
        expected = {"test/new/loss": reference.sft_loss(load_plain(run.model), rows).item()}
        assert_equal(run.record["evaluations"][-1]["metrics"], expected)
    bad = write_jsonl("bad.jsonl", [*chats(2, seed=3), {"messages": 7}])
    assert harness.command("eval", run.path, f"data.sources.x.test_path={bad}", "data.on_invalid=skip").status == 0


def test_eval_refuses_what_it_cannot_do(harness):
    run = harness.train(*QUICK, f"data.path={stage_rows('sft', 4)}")
    before = run.snapshot()
    Path("empty").mkdir()
    for arguments, message in [
        ([run.path], "nothing to be evaluated on"),
        ([run.path, "optimizer.lr=1"], "applies only to training"),
        ([run.path, "data.eval_fraction=0.5"], "examples that the run has trained on"),
        (["empty"], "holds no sweep and no run"),
    ]:
        assert harness.command("eval", *arguments).status == 2 and message in harness.last.err
    assert run.snapshot() == before
    run.write_config(run.read_config() | {"model": run.read_config()["model"] | {"trust_remote_code": True}})
    for command in ("eval", "repeat"):
        assert harness.command(command, run.path).status == 2 and "--trust-remote-code" in harness.last.err


@pytest.mark.slow
def test_eval_on_two_sharded_ranks(harness):
    run = harness.train(*QUICK, *data("dpo"))
    assert harness.command("eval", run.path, "engine=fsdp", "engine.processes=2", "engine.device=cpu").status == 0
    (evaluation,) = run.record["evaluations"]
    assert_equal(evaluation["metrics"], {name: run.record["metrics"][name] for name in evaluation["metrics"]})
    assert evaluation["hardware"]["ranks"] == 2 and "eval/rewards/margin" in evaluation["metrics"]


@pytest.mark.slow
def test_repeat_trains_the_same_run_and_says_what_differs(harness):
    file = write_jsonl("${odd} rows.jsonl", chats(6))
    run = harness.train(*QUICK, "data.path='\\${odd} rows.jsonl'", "method.dropout=0.1", "logger=wandb")
    result = harness.command("repeat", run.path, "run.dir=again")
    assert result.status == 0 and "bit for bit" in result.out and "are the same." in result.out
    assert_same_run(RunOutputs(Path("again")), run)
    assert not Path("again/wandb").exists() and yaml.safe_load(run.config_file.read_text())["run"]["dir"] == str(
        run.path
    )

    write_jsonl(file, chats(6, seed=1))
    run.write_record(run.record | {"code": ["older"], "versions": run.record["versions"] | {"torch": "1.0"}})
    result = harness.command("repeat", run.path)
    assert result.status == 1 and "The losses differ" in result.out
    differing = [row[0] for row in parse_table(result.out.partition("\n\nmetric")[0], "what differs")]
    assert differing == ["code", "version: torch", "data: content", "data: train rows of data"]
    assert harness.command("repeat", run.path, f"run.dir={run.path}").status == 2


@pytest.mark.slow
def test_eval_takes_a_model_an_export_and_a_checkpoint(harness, models):
    run = harness.train(*QUICK, *data("sft"), "train.keep_checkpoints=1")
    harness.command("export", run.path, "merged", "--merge")
    file = write_jsonl("new.jsonl", chats(3, seed=5))
    rows = list(harness.inputs(f"data.path={file}").dataset.examples("train"))
    on_cpu = (f"data.test_path={file}", "train.precision=fp32")
    for name, model, weights in [
        ("base", models(), models()),
        ("merged", "merged", run.model),
        ("step", run.checkpoint(2), run.model),
    ]:
        assert harness.command("eval", model, *on_cpu, f"run.dir=all/{name}").status == 0, harness.last.err
        assert "demo" not in harness.last.out
        expected = reference.sft_loss(load_plain(weights), rows).item()
        assert_equal(RunOutputs(Path("all", name)).record["metrics"]["test/loss"], expected)
    assert harness.command("eval", "all/base", "eval.metrics=length", "eval.max_new_tokens=2").status == 0
    assert "test/length" in RunOutputs(Path("all/base")).record["metrics"]
    assert "merged" in harness.command("report", "all").out and harness.last.status == 0
    for arguments, message in [
        (["eval", models()], "nothing to be evaluated on"),
        (["eval", "merged", *on_cpu, f"run.dir={run.path}"], "holds something else"),
        (["resume", "all/base"], "holds only an evaluation"),
    ]:
        assert harness.command(*arguments).status == 2 and message in harness.last.err
    assert not Path("runs").exists()
