"""Held-out figures, generated text, early stopping and the best weights."""

import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from harness.settings.evaluation import EvalSettings
from harness.storage.run_folder import read_jsonl
from harness.training.callbacks.early_stopping import EarlyStopping
from harness.training.state import TrainState
from harness.training.trainer import Trainer
from tests.support import reference
from tests.support.distributed import train_on_ranks
from tests.support.reference import assert_equal
from tests.support.runs import RunOutputs, assert_same_run, tiny
from tests.support.tiny.language_models import load_plain
from tests.support.tiny.lm_eval_tasks import write_tasks
from tests.support.tiny.rows import chats, labelled, pairs, stage_rows, write_jsonl

SCORER = """
def letters(completions, answer):
    return [len(reply) - len(right) for reply, right in zip(completions, answer)]
"""
OTHER_ROWS = [{"prompt": "Where is the kettle?", "completion": "On the left of the sink, what a day."}]


def overfitting(*overrides):
    """Its validation loss falls, and then rises."""
    files = {"path": chats(6), "eval_path": OTHER_ROWS, "test_path": chats(3, seed=2)}
    data = [f"data.{key}={write_jsonl(f'{key}.jsonl', rows)}" for key, rows in files.items()]
    training = ("train.batch_size=3", "train.max_steps=10", "train.eval_every=1", "schedule=constant")
    return (*data, *training, "method=full", "optimizer.lr=0.05", "optimizer.eps=1e-3", *overrides)


def test_each_source_has_its_own_figures_and_the_whole_is_over_all_tokens(harness):
    sources = [
        f"data.sources.{name}.path={write_jsonl(f'{name}.jsonl', chats(8, seed))}" for seed, name in enumerate("ab")
    ]
    job = (*sources, "data.eval_fraction=0.4", "train.max_steps=1", "train.batch_size=2")
    final = harness.train(*job).record["metrics"]
    parts = harness.inputs(*job).dataset.parts["eval"]
    model = load_plain(Path("run0/model"))
    expected = {f"eval/{part.origin.source}/loss": reference.sft_loss(model, list(part)).item() for part in parts}
    expected["eval/loss"] = reference.sft_loss(model, [row for part in parts for row in part]).item()
    assert_equal({name: value for name, value in final.items() if name.startswith("eval/")}, expected)
    assert len(expected) == 3


@pytest.mark.slow
def test_metrics_score_the_completions_that_transformers_would_give(harness, models):
    rows = [{"question": f"what is {n} and {n * 7}", "answer": f"it is {n}"} for n in range(5)]
    Path("mine.py").write_text(SCORER)
    job = (f"model.name={models('llama_terse')}", f"data.path={stage_rows('sft', 4)}", "train.max_steps=2")
    job += (f"data.eval_path={write_jsonl('val.jsonl', rows)}", f"data.test_path={write_jsonl('test.jsonl', rows[:2])}")
    scored = ("eval.metrics=[mine.py:letters,{name:regex,pattern:e}]", "eval.max_new_tokens=6", "eval.max_examples=4")
    run = harness.train(*job, *scored, "eval.generation_batch=3")
    model = load_plain(run.model)
    tokenizer = AutoTokenizer.from_pretrained(run.model)

    def reply_to(row):
        turns = [{"role": "user", "content": row["question"]}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        reply = model.generate(input_ids=ids, do_sample=False, max_new_tokens=6)[0, ids.shape[1] :].tolist()
        return tokenizer.decode(reply[:-1] if reply[-1] % 5 == 0 else reply, skip_special_tokens=True)

    completions = list(map(reply_to, rows[:4]))
    kept = read_jsonl(run.predictions_file("eval", 2))
    assert [(line["prompt"], line["answer"], line["reply"]) for line in kept] == [
        (*row.values(), reply) for row, reply in zip(rows, completions, strict=False)
    ]
    final = run.record["metrics"]
    assert final["eval/letters"] == sum(map(len, completions)) / 4 - 7 and any(completions)
    assert final["eval/regex"] == sum("e" in reply for reply in completions) / 4
    assert final["test/letters"] == sum(map(len, completions[:2])) / 2 - 7
    assert len(run.column("eval/letters")) == 2 and "letters" in harness.last.out
    torch.testing.assert_close(run.weights(), harness.train(*job).weights(), rtol=0, atol=0)


@pytest.mark.parametrize(("stage", "rows"), [("sft", chats), ("dpo", pairs), ("kto", labelled), ("kto", pairs)])
def test_the_prompts_of_a_held_out_fraction_are_its_own(harness, stage, rows):
    job = (f"stage={stage}", f"data.path={write_jsonl('rows.jsonl', rows(12))}", "data.eval_fraction=0.3")
    dataset = harness.inputs(*job, "eval.metrics=length").dataset
    prompts = [row.sequences[0].ids.tolist() for part in dataset.prompts["eval"] for row in part]

    def has_one(row):
        return any(row.sequences[0].ids[: len(prompt)].tolist() == prompt for prompt in prompts)

    assert prompts and all(map(has_one, dataset.examples("eval"))) and not any(map(has_one, dataset.examples("train")))


def test_the_right_answer_is_never_a_reply_that_was_judged_bad(harness):
    for stage, rows, expected in [
        ("kto", labelled(2), [labelled(2)[0]["completion"], None]),
        ("dpo", pairs(2), [row["chosen"] for row in pairs(2)]),
    ]:
        data = (f"data.path={stage_rows(stage, 4)}", f"data.eval_path={write_jsonl('held.jsonl', rows)}")
        (part,) = harness.inputs(f"stage={stage}", *data, "eval.metrics=exact_match").dataset.prompts["eval"]
        assert [row.fields.get("answer") for row in part] == expected


@pytest.mark.slow
def test_a_run_that_fails_in_a_metric_can_end_without_it(harness):
    Path("mine.py").write_text(
        "def late(completions, trainer_state):\n    return [1 / (trainer_state.global_step - 10)]"
    )
    run = harness.train(
        *overfitting("eval.metrics=mine.py:late", "eval.max_new_tokens=1", "eval.max_examples=1"), status=1
    )
    harness.train(*overfitting(), into=run)
    torch.testing.assert_close(run.weights(), harness.train(*overfitting()).weights(), rtol=0, atol=0)
    assert "`harness eval`" in harness.refusal(*overfitting("eval.metrics=length", f"run.dir={run.path}"))


@pytest.mark.slow
def test_an_extension_forgets_a_best_step_that_was_off_the_schedule(harness):
    job = overfitting("eval.keep=best", "train.keep_checkpoints=1", "train.eval_every=4")
    run = harness.train(*job, "train.max_steps=5")
    assert run.record["model_step"] == 5
    assert_same_run(harness.train(*job, into=run), harness.train(*job))
    assert run.record["model_step"] == 4


@pytest.mark.slow
def test_a_run_stops_early_and_keeps_and_tests_its_best_weights(harness):
    whole = harness.train(*overfitting("train.save_every=1", "train.keep_checkpoints=null"))
    losses = whole.column("eval/loss")
    best = losses.index(min(losses))
    assert 0 < best < 8
    job = overfitting("eval.patience=2", "eval.keep=best", "train.keep_checkpoints=1")
    run = harness.train(*job)
    assert run.column("eval/loss") == losses[: best + 3] and run.checkpoint_steps() == [best, best + 2]
    assert (run.record["status"], run.record["model_step"]) == ("finished", best)
    shorter = harness.train(*overfitting(f"train.max_steps={best}"))
    torch.testing.assert_close(run.weights(), shorter.weights(), rtol=0, atol=0)
    for metric in ("eval/loss", "test/loss"):
        assert run.record["metrics"][metric] == shorter.record["metrics"][metric]
    assert "it stopped early at step" in harness.attempt(*job, "train.max_steps=20", f"run.dir={run.path}").out
    last = harness.train(*overfitting("eval.patience=2"))
    assert (last.record["model_step"], last.record["metrics"]["eval/loss"]) == (best + 2, losses[best + 2])


@pytest.mark.slow
@pytest.mark.parametrize("method", [["method=full"], ["method=badam", "method.switch_interval=2", "optimizer.lr=0.1"]])
def test_that_holds_across_a_stop_a_branch_and_an_extension(harness, monkeypatch, method):
    job = overfitting(
        *method, "eval.keep=best", "train.keep_checkpoints=1", "eval.metrics=length", "eval.max_new_tokens=2"
    )
    uninterrupted = harness.train(*job)
    best = uninterrupted.record["model_step"]
    assert best < 9

    def stop_after_the_best(loop, step, original=Trainer.step):
        if step == best + 1:
            signal.raise_signal(signal.SIGTERM)
        return original(loop, step)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", stop_after_the_best)
        stopped = harness.train(*job, status=128 + signal.SIGTERM)
    assert_same_run(harness.train(*job, f"run.resume={stopped.checkpoint(best + 1)}"), uninterrupted)
    assert_same_run(harness.train(*job, into=stopped), uninterrupted)
    extended = harness.train(*job, into=harness.train(*job, "train.max_steps=9"))
    assert_same_run(extended, uninterrupted)
    assert {file.name for file in extended.predictions.iterdir()} == {
        file.name for file in uninterrupted.predictions.iterdir()
    }


@given(st.lists(st.integers(0, 6), min_size=1, max_size=12), st.integers(1, 3), st.sampled_from([0, 1.5]))
def test_patience_counts_validations_since_a_real_improvement(scores, patience, min_delta):
    settings = EvalSettings(monitor="accuracy", patience=patience, min_delta=min_delta, keep="best")
    watch = EarlyStopping(settings, TrainState())
    record = None
    since = 0
    watch.on_evaluate(0, {"eval/accuracy": 99})
    for step, score in enumerate(scores, start=1):
        watch.on_evaluate(step, {"eval/accuracy": score})
        record, since = (score, step) if record is None or score > record + min_delta else (record, since)
        assert watch.should_stop() == (step - since >= patience)
        assert watch.best_step() == 1 + scores.index(max(scores[:step]))


@pytest.mark.slow
def test_what_cannot_work_is_refused(harness, models):
    alone = f"data.path={stage_rows('sft', 4)}"
    for overrides, message in [
        (["eval.patience=2"], "Set train.eval_every"),
        ([alone, "eval.keep=best", "train.eval_every=1"], "need validation rows"),
        (["eval.monitor=test/loss"], "must be a metric of the validation rows"),
        (["eval.monitor=los", "eval.patience=1", "train.eval_every=1"], "Did you mean eval/loss?"),
        ([alone, "eval.metrics=exact_match"], "needs held-out prompts"),
        (["eval.metrics=[{name:exact_match,column:gold}]"], "eval.metrics: exact_match finds no answer"),
        (["eval.metrics=[{name:length,weight:2}]"], "take no weight"),
        (["eval.metrics=length", "stage=rm"], "writes no text"),
        (["eval.metrics=length", "stage=pt"], "reads documents"),
        (
            ["eval.metrics=length", "eval.max_new_tokens=500", f"model.name={models('gpt2')}"],
            "Lower eval.max_new_tokens",
        ),
    ]:
        assert message in harness.refusal(*overrides)
    run = harness.train("train.max_steps=2", "train.eval_every=1", "eval.patience=3", "eval.lm_eval_shots=2")
    assert "eval.lm_eval_shots does nothing without eval.lm_eval" in harness.last.err
    changed = (
        "train.max_steps=2",
        "train.eval_every=2",
        "eval.patience=3",
        "eval.lm_eval_shots=2",
        f"run.dir={run.path}",
    )
    assert "train.eval_every: 1 -> 2" in harness.refusal(*changed)


def test_costs_add_up_and_no_checkpoint_need_stay(harness):
    run = harness.train("train.max_steps=3", "train.save_every=1", "train.keep_checkpoints=0")
    seconds = run.column("perf/step_seconds")
    final = run.record["metrics"]
    tokens = sum(time * rate for time, rate in zip(seconds, run.column("perf/tokens_per_second"), strict=True))
    assert final["perf/device_hours"] * 3600 == pytest.approx(sum(seconds))
    assert final["perf/mean_tokens_per_second"] == pytest.approx(tokens / sum(seconds))
    assert 0.1 < final["perf/peak_memory_gib"] < 50 and run.weights() and not run.checkpoint_steps()


@pytest.mark.slow
@pytest.mark.full
def test_sharded_ranks_generate_benchmark_and_keep_the_best_like_one_process(harness, models, tmp_path):
    scored = ("eval.metrics=length", "eval.max_new_tokens=4", f"eval.lm_eval=[{','.join(write_tasks())}]")
    job = overfitting("eval.keep=best", "eval.patience=1", *scored, "optimizer.eps=0.01", "optimizer.lr=0.1")
    engines = ("fsdp", "zero3")
    train_on_ranks([tiny(models(), *job, f"engine={name}", f"run.dir={tmp_path / name}") for name in engines])
    alone = harness.train(*job)
    assert alone.record["model_step"] < alone.record["metrics"]["step"] < 10
    for run in (RunOutputs(tmp_path / name) for name in engines):
        torch.testing.assert_close(run.results(), alone.results(), rtol=1e-4, atol=1e-5)  # a perplexity is an exp
        assert_equal(run.weights(), alone.weights())
        assert read_jsonl(run.predictions_file("eval", 1)) == read_jsonl(alone.predictions_file("eval", 1))
