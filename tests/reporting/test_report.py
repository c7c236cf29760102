"""The report's statistics, against scipy's from the run folders."""

import csv
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from harness.reporting.records import get_group_records
from harness.reporting.report import read_report
from tests.support.mocks.sweep_results import FakeSweep, write_fake_grid
from tests.support.runs import RunOutputs, tiny
from tests.support.sweeps import parse_table
from tests.support.tiny.rows import chats, stage_rows, write_jsonl

SWEEP = """
params: {seed: "0,1,2", train.max_steps: 4, train.batch_size: 2, optimizer: sgd, train.max_grad_norm: null}
arms:
  lora: {optimizer.lr: "0.01,0.3", method.rank: 2}
  full: {method: full, optimizer.lr: "0.05,1e6", optimizer.weight_decay: 0.5}
"""


def rows_of(file):
    with Path(file).open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def mean_and_width(values):
    interval = stats.ttest_1samp(values, 0).confidence_interval(0.95)
    return pytest.approx([sum(interval) / 2, (interval.high - interval.low) / 2], rel=1e-9)


@pytest.mark.slow
def test_a_real_sweep_ends_in_the_statistics_that_scipy_gives(harness, models, started):
    Path("s.yaml").write_text(SWEEP)
    data = [f"data.{key}={stage_rows('sft', rows)}" for key, rows in (("path", 5), ("eval_path", 2))]
    data.append(f"data.test_path={write_jsonl('test.jsonl', chats(3, seed=9))}")
    result = harness.command("sweep", "s.yaml", *tiny(models(), *data))
    assert result.status == 1, result
    finals = {}
    for run in sorted((RunOutputs(each.folder) for each in started), key=lambda run: run.read_config()["seed"]):
        config = run.read_config()
        finals.setdefault((config["method"]["name"], config["optimizer"]["lr"]), []).append(run.read_metrics()[-1])
    del finals["full", 1e6]
    best = {
        arm: min((key for key in finals if key[0] == arm), key=lambda key: sum(x["eval/loss"] for x in finals[key]))
        for arm in ("lora", "full")
    }
    *healthy, diverged = rows_of("runs/s/report.csv")
    assert list(diverged)[:7] == [
        "arm",
        "optimizer.lr",
        "method.rank",
        "method",
        "optimizer.weight_decay",
        "n",
        "selected",
    ]
    for row in healthy:
        key = (row["arm"], float(row["optimizer.lr"]))
        assert (row["n"], row["selected"], row["method"]) == ("3", str(key in best.values()).lower(), row["arm"])
        for metric in ("eval/loss", "train/loss", "test/loss"):
            figures = [row[f"{metric}:mean"], row[f"{metric}:ci95"]]
            if metric == "test/loss" and key not in best.values():
                assert figures == ["", ""]
            else:
                assert list(map(float, figures)) == mean_and_width([line[metric] for line in finals[key]])
    assert (diverged["n"], diverged["diverged"], diverged["method.rank"], diverged["eval/loss:mean"]) == (
        "0",
        "3",
        "n/a",
        "",
    )
    (difference,) = rows_of("runs/s/report_differences.csv")
    first, second = ([line["test/loss"] for line in finals[best[difference[side]]]] for side in ("first", "second"))
    assert [float(difference["mean"]), float(difference["ci95"])] == mean_and_width(
        [a - b for a, b in zip(first, second, strict=True)]
    )
    assert float(difference["p"]) == pytest.approx(stats.ttest_rel(first, second).pvalue)
    assert "3 diverged" in result.out and "The run diverged" in result.out
    assert "full: the selected optimizer.lr=0.05 is the lowest that was tried" in result.err
    assert all("diverged" in Path(f"runs/s/report.{ending}").read_text() for ending in ("html", "md", "tex"))


@given(st.lists(st.lists(st.tuples(*[st.floats(0, 9)] * 3), min_size=1, max_size=3), min_size=2, max_size=4))
def test_no_test_metric_changes_the_selection(cells):
    selections = []
    for variant in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            sweep = FakeSweep(folder)
            for index, cell in enumerate(cells):
                for seed, figures in enumerate(cell):
                    sweep.add("a", {"x": index}, seed, figures[0], figures[variant])
            records = get_group_records(read_report(sweep.saved()))
        assert all((record["test/loss:mean"] is not None) == record["selected"] for record in records)
        selections.append([record["selected"] for record in records])
    means = [statistics.fmean(figures[0] for figures in cell) for cell in cells]
    assert selections[0] == selections[1] == [index == means.index(min(means)) for index in range(len(cells))]


def test_an_unfinished_sweep_pairs_only_the_seeds_that_both_arms_have(harness):
    sweep = FakeSweep()
    scores = {"a": [3.0, 4.0, 6.0, 1.0], "b": [2.0, 2.5, 9.0, 0.75]}
    for seed in range(4):
        sweep.add(
            "a", {}, seed, 1, scores["a"][seed], **({"status": "failed", "error": "no disk"} if seed == 2 else {})
        )
    for seed in (3, 1, 0, 2):
        sweep.add("b", {}, seed, 2, scores["b"][seed], code=[str(seed)], status="finished" if seed else "interrupted")
    sweep.add("c", {}, 0, 3, 5)
    result = harness.command("report", sweep.saved())
    assert [(row[1], row[-1]) for row in parse_table(result.out, "arm")[:2]] == [
        ("3", "1 failed"),
        ("3", "1 interrupted"),
    ]
    first, second = rows_of("root/report_differences.csv")
    assert (first["n"], [float(first["mean"]), float(first["ci95"])]) == ("2", mean_and_width([1.5, 0.25]))
    assert (second["second"], second["n"], second["ci95"], second["p"]) == ("c", "1", "", "")
    for warning in (
        "not complete (1 interrupted)",
        "a: the mean of the selected seed group leaves out 1 of its 4",
        "4 versions",
    ):
        assert warning in result.err
    assert "member-2 failed: no disk" in result.out


def test_flags_choose_the_metric_and_the_arms(harness):
    sweep = FakeSweep()
    for method in ("lora", "full"):
        for rate in (0.1, 0.2, 0.3):
            sweep.add(None, {"method": method, "optimizer.lr": rate}, 0, abs(rate - 0.19) + (method == "full"))

    def selected(*flags):
        assert harness.command("report", sweep.saved(), *flags, "--out", "out").status == 0
        return [(row["method"], row["optimizer.lr"]) for row in rows_of("out/report.csv") if row["selected"] == "true"]

    assert selected() == [("lora", "0.2")] and "Widen" not in harness.last.err
    assert selected("--arms", "method") == [("lora", "0.2"), ("full", "0.2")]
    assert selected("--mode", "max") == [("full", "0.3")] and "is the highest" in harness.last.err
    for flags, message in [
        ("--metric test/loss", "bias"),
        ("--metric eval/los", "eval/loss?"),
        ("--arms metod", "method?"),
    ]:
        assert harness.command("report", "root", *flags.split()).status == 2 and message in harness.last.err


@pytest.mark.slow
def test_a_key_that_is_swept_later_is_filled_in_for_earlier_members(harness, started):
    quick = ("-m", "train.max_steps=1", "data.max_examples=4", "run.dir=root")
    harness.attempt(*quick, "method.rank=2,4")
    harness.attempt(*quick, "method.rank=2", "data.max_length=30,40")
    cells = [(row["method.rank"], row["data.max_length"]) for row in rows_of("root/report.csv")]
    assert cells == [("2", "30"), ("2", "40"), ("2", "null"), ("4", "null")]
    assert "different examples, tokens" in harness.last.err


@pytest.mark.slow
def test_any_folder_of_runs_is_a_sweep(harness):
    for name, overrides in enumerate(["seed=0", "seed=1 train.log_every=5", "method.rank=2", "method.rank=2"]):
        harness.train(
            "train.max_steps=1", "data.max_examples=4", *overrides.split(), into=RunOutputs(Path(f"all/{name}"))
        )
    assert harness.command("report", "all").status == 0
    assert [(row["method.rank"], row["n"]) for row in rows_of("all/report.csv")] == [("2", "1"), ("2", "1"), ("8", "2")]
    assert harness.command("report", "all/0").status == 0
    assert rows_of("all/report.csv")[1]["settings and inputs"].endswith("again, in 3")
    first = RunOutputs(Path("all/2"))
    first.write_record(first.record | {"started": "2999-01-01T00:00:00+00:00"})
    assert "again, in 2" in harness.command("report", "all").out


@pytest.mark.slow
@pytest.mark.cold_start
def test_a_report_over_2000_runs_needs_no_torch():
    root = write_fake_grid(
        ["a", "b", "c", "dd", "ee"], rates=100, seeds=4
    )  # a longer name costs more, which makes a plot of the cost
    code = (
        "import json, sys; from harness.cli.main import main; main(sys.argv[1:]); print(json.dumps(list(sys.modules)))"
    )
    output = subprocess.run([sys.executable, "-c", code, "report", root], capture_output=True, text=True, check=True)
    assert not {"torch", "transformers", "wandb"} & set(json.loads(output.stdout.splitlines()[-1]))
    assert len(rows_of(root / "report.csv")) == 500 and len(list(root.glob("plots/*.svg"))) == 5


@pytest.mark.slow
def test_members_that_a_later_launch_replaced_do_not_compete(harness, started):
    def launch(*overrides):
        harness.attempt("-m", "train.max_steps=1", "data.eval_fraction=0.3", "run.dir=root", *overrides)
        return [(row["method.rank"], row["n"]) for row in rows_of("root/report.csv")]

    launch("method.rank=2,4")
    for seed in (0, 1):  # from the demo data to a file, which is then edited
        file = write_jsonl("rows.jsonl", chats(6, seed))
        assert launch("method.rank=2,4", f"data.path={file}") == [("2", "1"), ("4", "1")]
        assert f"{2 + 2 * seed} runs are left out" in harness.last.err
    assert harness.command("report", "root", "--all").status == 0 and len(rows_of("root/report.csv")) == 6
    launch("method.rank=2,4", f"data.path={file}", "optimizer.lr=0")
    assert "from an earlier launch" in harness.last.err


def test_arms_with_other_ancestors_pair_and_unlike_losses_and_damaged_records_are_flagged(harness):
    sweep = FakeSweep()
    for arm, beta in (("base", 0.1), ("tuned", 0.5)):
        for seed in range(3):
            sweep.add(arm, {"stage.beta": beta}, seed, 1, beta * seed)
    for entry in list(sweep.manifest.members.values())[3:]:
        entry.seeds.append(5)
    sweep.add("base", {"stage.beta": 0.1}, 3, float("nan"))
    sweep.add("base", {"stage.beta": 0.1}, 4, status="failed")
    result = harness.command("report", sweep.saved())
    assert rows_of("root/report_differences.csv")[0]["n"] == "3" and rows_of("root/report.csv")[0]["failed"] == "2"
    assert "changes what the loss measures" in result.err and "changes what" not in Path("root/report.tex").read_text()
    sweep.manifest.file.unlink()
    assert harness.command("report", "root").status == 0 and "is not the record of a run" in harness.last.out
