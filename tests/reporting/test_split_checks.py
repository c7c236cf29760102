"""Overlap between splits and losses of held-out rows, from the data to the report, and sweeps that are refused."""

import csv
from pathlib import Path

import pytest

from harness import api
from tests.support.data import build_dataset, texts
from tests.support.runs import tiny
from tests.support.tiny.rows import assistant, user, write_jsonl

LONG = " water" * 60


def rows(numbers):
    return [{"prompt": f"q{number}", "completion": f"a{number}"} for number in numbers]


def test_overlap_and_losses_reach_the_reports_warnings_and_columns(harness):
    too_long = [{"prompt": LONG, "completion": "a"}, {"prompt": "cut", "completion": LONG}]
    run = harness.train(
        f"data.path={write_jsonl('a.jsonl', rows(range(4)))}",
        f"data.eval_path={write_jsonl('b.jsonl', rows(range(3, 8)))}",
        f"data.test_path={write_jsonl('c.jsonl', [*rows([0, 1, 5, 6, 7]), *too_long])}",
        "data.max_length=40",
        "train.max_steps=1",
    )
    assert run.record["data"]["held_out"]["test"] == {"kept": 6, "cut": 1, "dropped": 1}
    result = harness.command("report", run.path)
    forms = [result.err, *((run.path / f"report.{ending}").read_text() for ending in ("md", "html"))]
    for text in forms:
        assert "1 of 5 validation rows share a prompt with the training data" in text
        assert "2 of 6 test rows share a prompt with the training data" in text
        assert "3 of 6 test rows share a prompt with the validation data" in text
        assert "The metrics on the 7 test examples are incomplete: 1 dropped and 1 truncated" in text
    counts = {"eval_rows_in_train": 1, "test_rows_in_train": 2, "test_rows_in_eval": 3}
    counts |= {"test_rows_dropped": 1, "test_rows_cut": 1}
    (cell,) = csv.DictReader((run.path / "report.csv").read_text().splitlines())
    assert {name: int(value) for name, value in cell.items() if "_rows_" in name} == counts
    assert api.results(run.path).iloc[0][list(counts)].to_dict() == counts


@pytest.mark.parametrize("hold_out", ["random", "last"])
def test_losses_are_counted_within_a_held_out_fraction(hold_out):
    extras = [{}, {}, {}, {"completion": LONG}, {"system": LONG}]
    write_jsonl("a.jsonl", [row | extras[number % 5] for number, row in enumerate(rows(range(60)))])
    job = ("data.path=a.jsonl", "data.eval_fraction=0.5", f"data.hold_out={hold_out}")
    whole = texts(build_dataset(*job, "data.max_length=999"), "eval")
    dropped = sum("system\n water" in text for text in whole)
    cut = sum("water" in text for text in whole) - dropped
    assert dropped and cut
    counts = build_dataset(*job, "data.max_length=40").describe()["held_out"]
    assert counts == {"eval": {"kept": 30 - dropped, "cut": cut, "dropped": dropped}}


@pytest.fixture
def sweep(harness, models):
    write_jsonl("train.jsonl", rows(range(100, 110)))
    write_jsonl("val.jsonl", rows(range(10)))

    def sweep(*overrides):
        return harness.command("train", "-m", "--dry-run", *tiny(models(), "data.path=train.jsonl", *overrides))

    return sweep


def test_a_sweep_that_would_select_on_its_test_rows_is_refused(sweep, harness, models):
    Path("copy.csv").write_text("id,question,answer\n" + "".join(f"{n},q{n},a{n}\n" for n in reversed(range(10))))
    write_jsonl("most.jsonl", [{"messages": [user(f"q{n}"), assistant(f"a{n}")]} for n in range(3, 13)])
    write_jsonl("few.jsonl", rows(range(2)))
    write_jsonl("many.jsonl", rows(range(90)))
    expected = {"val.jsonl": "10 of 10", "copy.csv": "10 of 10", "most.jsonl": "7 of 10"}
    expected |= {"few.jsonl": "2 of 2 test rows", "many.jsonl": "10 of 10 validation rows"}
    for file, share in expected.items():
        result = sweep("optimizer.lr=0.1,0.2", "data.eval_path=val.jsonl", f"data.test_path={file}")
        assert result.status == 2
        assert "would select on its test data" in result.err and share in result.err

    job = ("optimizer.lr=0.1,0.2", "data.path=train.jsonl", "data.eval_fraction=0.2", "data.test_path=train.jsonl")
    result = harness.command("train", "-m", *tiny(models(), *job, "run.dir=root"))
    assert result.status == 2 and "data.eval_fraction draws from" in result.err
    assert not Path("root").exists()


def test_a_sweep_that_selects_on_other_rows_or_not_at_all_is_launched(sweep):
    write_jsonl("test.jsonl", rows(range(8, 18)))
    assert sweep("optimizer.lr=0.1,0.2", "data.eval_path=val.jsonl", "data.test_path=test.jsonl").status == 0
    assert sweep("seed=0,1", "data.eval_path=val.jsonl", "data.test_path=val.jsonl").status == 0
    for name in ("first", "second"):
        write_jsonl(f"{name}.jsonl", [{"prompt": "Write a poem.", "completion": f"{name} {n}"} for n in range(4)])
    assert sweep("optimizer.lr=0.1,0.2", "data.eval_path=first.jsonl", "data.test_path=second.jsonl").status == 0
