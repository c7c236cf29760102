"""Every held-out example's result is kept, with its id and its other columns."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import api
from harness.reporting.example_scores import read_example_scores
from harness.training.evaluation.descriptions import find_units
from tests.support.mocks.rollouts import wave_reward
from tests.support.reference import assert_equal, token_log_probs
from tests.support.runs import REPOSITORY
from tests.support.tiny.language_models import load_plain
from tests.support.tiny.rows import stage_rows, write_jsonl

ROWS = [
    {
        "id": f"q{index}",
        "question": f"What is {index // 2} and one?",
        "answer": "a b " * (1 + index % 3),
        "level": index % 4,
    }
    for index in range(20)
]
QUICK = ("train.max_steps=1", "train.batch_size=3", "train.micro_batch_tokens=70")


@pytest.mark.slow
def test_predictions_have_each_rows_own_loss_completion_and_columns(harness):
    data = (f"data.path={write_jsonl('rows.jsonl', ROWS)}", "data.eval_fraction=0.2", "data.test_fraction=0.3")
    run = harness.train(*QUICK, *data, "eval.metrics=exact_match", "eval.max_new_tokens=2", "eval.max_examples=4")
    frame = api.Run(run.path).predictions()
    model = load_plain(run.model)
    examples = list(harness.inputs(*data).dataset.examples("test"))
    losses = [-token_log_probs(model, example.sequences[0]) for example in examples]
    assert_equal(frame["loss"].tolist(), [each.mean().item() for each in losses])
    assert frame["loss:count"].tolist() == list(map(len, losses))
    own_rows = [ROWS[int(number) - 1] for number in frame["id"]]
    assert list(zip(frame["data.id"], frame["level"], strict=True)) == [(row["id"], row["level"]) for row in own_rows]
    assert all(row["question"] in prompt for row, prompt in zip(own_rows, frame["prompt"], strict=True))
    assert (len(frame), frame["unit"].nunique(), frame["completion"].count()) == (6, 3, 4)
    validation = api.Run(run.path).predictions("eval", step=0)
    assert len(validation) == 4 and set(validation["unit"]).isdisjoint(frame["unit"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "more", "metrics"),
    [
        ("pt", ["data.max_length=20"], {"loss", "perplexity"}),
        ("rm", [], {"loss", "rewards/accuracy"}),
        ("dpo", [], {"loss", "rewards/accuracy"}),
        ("dpo", ["stage.loss=kto_pair"], {"loss", "rewards/accuracy"}),
        ("kto", [], {"loss", "rewards/desirable"}),
        ("grpo", ["stage.group_size=2", "stage.max_new_tokens=2"], {"loss", "reward"}),
        ("embed", [], {"ndcg@10", "recall@1"}),
    ],
)
def test_the_examples_of_every_stage_add_up_to_its_metrics(harness, stage, more, metrics):
    reward = [wave_reward()] if stage == "grpo" else []
    run = harness.train(
        *QUICK, f"stage={stage}", f"data.path={stage_rows(stage, 12)}", "data.test_fraction=0.4", *more, *reward
    )
    scores = read_example_scores(run, run.record)  # it keeps only those whose mean is the logged value
    assert {f"test/{name}" for name in metrics} <= scores.keys()
    assert all(len(scores[f"test/{name}"].examples) > 1 for name in metrics)


@pytest.mark.slow
def test_sources_the_kept_step_and_a_later_evaluation_each_have_their_own_results(harness):
    files = [write_jsonl(f"{name}.jsonl", rows) for name, rows in (("a", ROWS[:10]), ("b", ROWS[10:]))]
    keeping = ("train.max_steps=2", "train.eval_every=1", "eval.keep=best", "eval.mode=max")
    run = harness.train(
        *keeping, f"data.sources=[{files[0]},{files[1]}]", "data.eval_fraction=0.6", "optimizer.lr=0.01"
    )
    assert harness.command("eval", run.path, f"data.test_path={files[0]}", "--name", "again").status == 0
    scores = read_example_scores(run, run.record)
    assert (
        run.record["model_step"] == 1
        and {"eval/loss", "eval/a/loss", "eval/b/loss", "test/again/loss"} <= scores.keys()
    )
    assert {example["id"][:2] for example in scores["eval/b/loss"].examples} == {"b:"}
    assert len(api.Run(run.path).predictions(evaluation=1)) == 10


def test_zero_steps_score_the_model_as_it_is(harness, models):
    data = (f"data.path={write_jsonl('rows.jsonl', ROWS)}", "data.test_fraction=0.3")
    run = harness.train("train.max_steps=0", *data)
    examples = harness.inputs(*data).dataset.examples("test")
    losses = [-token_log_probs(load_plain(models()), example.sequences[0]).mean().item() for example in examples]
    assert_equal(api.Run(run.path).predictions()["loss"].tolist(), losses)
    assert not harness.last.err.count("Warning")


@pytest.mark.parametrize("hold_out", ["random", "last"])
def test_a_test_fraction_takes_rows_that_neither_train_nor_validate(harness, hold_out):
    data = (f"data.path={write_jsonl('rows.jsonl', ROWS)}", "data.eval_fraction=0.2", f"data.hold_out={hold_out}")

    def list_ids(*more):
        dataset = harness.inputs(*data, *more).dataset
        return {role: [int(example.id) for example in dataset.examples(role)] for role in ("train", "eval", "test")}

    ids = list_ids("data.test_fraction=0.1")
    assert list(map(len, ids.values())) == [14, 4, 2] and sorted(sum(ids.values(), [])) == list(range(1, 21))  # noqa: RUF017
    assert ids["eval"] == (list_ids()["eval"] if hold_out == "random" else [15, 16, 17, 18])
    assert list_ids("data.test_fraction=0.1", "data.max_examples=2")["test"] == ids["test"]
    assert "Keep one" in harness.refusal(*data, "data.test_fraction=0.1", "data.test_path=rows.jsonl")


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=1, max_size=9))
def test_examples_are_one_unit_if_a_chain_of_shared_keys_joins_them(keys):
    units = [split for split, _ in keys]
    for _ in keys:
        units = [
            min(unit for unit, other in zip(units, keys, strict=True) if other[0] == own[0] or other[1] == own[1])
            for own in keys
        ]
    assert find_units(keys) == units


def test_a_run_of_format_1_says_that_it_kept_none():
    run = api.Run(shutil.copytree(REPOSITORY / "tests/promises/format-1/finished", "old"))
    with pytest.raises(api.UserError, match="harness eval"):
        run.predictions()
