"""The example environment of two turns, under `grpo`."""

from pathlib import Path

import numpy as np
import pytest
import torch

from harness.core.types import Tokens, Wants
from tests.support import reference
from tests.support.exports import export_run
from tests.support.mocks.rollouts import RecordingSampler, ScriptedSampler, wave_reward
from tests.support.reference import assert_equal, token_log_probs
from tests.support.runs import REPOSITORY, assert_same_run, compute_loss_and_gradients, tiny
from tests.support.sweeps import parse_table
from tests.support.tiny.language_models import CHATML, DECODER, VOCABULARY, load_plain, make_tokenizer, save_model
from tests.support.tiny.rows import write_jsonl

ENVIRONMENT = f"stage.environment={REPOSITORY / 'examples/plugins/second_try.py'}:SecondTry"
JOB = ("stage=grpo", ENVIRONMENT, "stage.group_size=3", "stage.max_new_tokens=5", "train.batch_size=2")
# Like a template that drops earlier reasoning, this one writes a turn in another way once it is history.
REWRITING = CHATML.replace(
    "{{ m.content }}", "{% if m.role == 'assistant' and not loop.last %}Before: {% endif %}{{ m.content }}"
)


@pytest.mark.parametrize(("template", "sequences"), [(CHATML, 6), (REWRITING, 12)], ids=["joined", "rewritten"])
def test_only_sampled_tokens_are_trained_each_in_the_context_in_which_it_was_sampled(
    harness, tmp_path, template, sequences
):
    # The sampler leaves out the rows that pad an embedding table, so its log-probabilities would differ a little.
    folder = save_model(tmp_path / "model", "llama", DECODER | {"vocab_size": VOCABULARY})
    Path("template.jinja").write_text(template)
    loop = harness.loop(
        *JOB, wave_reward(), f"model.name={folder}", "method=full", "model.chat_template=template.jinja"
    )
    sampler = loop.services.sampler = RecordingSampler(loop.services.sampler)
    loop.services.begin("train", 1)
    (update,) = loop.stage.updates(loop.batches.at(1))
    # The sampler saw the first turns of the six trajectories, and then their second turns.
    turns = [turn for pair in zip(sampler.turns[:6], sampler.turns[6:], strict=True) for turn in pair]

    trained = [sequence for example in update.examples for sequence in example.sequences]
    assert len(trained) == sequences
    assert [ids[: index + 1].tolist() for ids, mask in trained for index in np.flatnonzero(mask)] == [
        [*prompt, *sample.ids[: index + 1]] for prompt, sample in turns for index in range(len(sample.ids))
    ]
    assert all("What is your final answer?" in make_tokenizer().decode(prompt) for prompt, _ in sampler.turns[6:])
    log_probs = loop.services.outputs(update.examples, Wants())["token_log_probs"]
    assert log_probs.numpy() == pytest.approx(np.concatenate([sample.log_probs for _, sample in turns]), abs=1e-4)

    # The gradient is that of a plain model that reads each turn alone, after the prompt that the sampler was given.
    model = load_plain(folder)
    alone = []
    for prompt, sample in turns:
        whole = np.append(prompt, sample.ids)
        alone.append(Tokens(whole, np.arange(len(whole)) >= len(prompt)))
    ids = [[*first.ids, *second.ids] for (_, first), (_, second) in zip(turns[::2], turns[1::2], strict=True)]
    rewards = torch.tensor([sum(each) % 7 / 2 - 1 for each in ids]).view(2, 3)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    advantages = advantages.flatten().repeat_interleave(torch.tensor(list(map(len, ids))))
    loss = -(advantages * torch.cat([token_log_probs(model, turn) for turn in alone])).mean()
    means, gradients = compute_loss_and_gradients(loop)
    assert means["rewards/environment"] == 0 and advantages.any()
    assert_equal(gradients, reference.compute_gradients(model, loss))


@pytest.mark.parametrize(
    ("first", "second", "verdict", "reward", "corrected"),
    [("It is 8.", "It is 7.", "wrong", 1, 1), ("7", "7", "right", 1.5, 0), ("7", "17", "right", 0.5, 0)],
)
def test_the_feedback_and_the_rewards(harness, first, second, verdict, reward, corrected):
    rows = write_jsonl("rows.jsonl", [{"prompt": "What is 3 + 4?", "answer": 7}])
    loop = harness.loop(*JOB, f"data.path={rows}", "data.eval_fraction=0", "stage.max_new_tokens=12")
    tokenizer = make_tokenizer()
    loop.services.sampler = ScriptedSampler(*([*tokenizer.encode(text), 0] for text in (first, second)))
    trajectory = loop.stage.rollout(loop.batches.at(1))[0][0]
    assert f"That is {verdict}." in tokenizer.decode(trajectory.turns[1].prompt_ids)
    assert (trajectory.reward, trajectory.metrics) == (reward, {"corrected": corrected})


@pytest.mark.slow
def test_it_resumes_evaluates_and_exports(harness):
    job = (
        *JOB,
        wave_reward(),
        "optimizer.lr=0.01",
        "train.max_steps=3",
        "train.save_every=1",
        "data.eval_fraction=0.05",
    )
    job += ("train.keep_checkpoints=null",)
    run = harness.train(*job)
    assert run.column("train/turns") == [2, 2, 2] and all(run.column("train/grad_norm"))
    assert_same_run(harness.train(*job, f"run.resume={run.checkpoint(1)}"), run)

    logged = {name: value for name, value in run.record["metrics"].items() if name.startswith("eval/")}
    assert harness.command("eval", run.path).status == 0, harness.last.err
    (evaluation,) = run.record["evaluations"]
    assert_equal(evaluation["metrics"], logged)
    assert logged["eval/turns"] == 2

    exported = export_run(harness, run.path)
    tokens = torch.arange(3, 30)[None]
    assert_equal(load_plain(exported)(tokens).logits, load_plain(run.model)(tokens).logits)


@pytest.mark.slow
@pytest.mark.full
def test_it_passes_verify(harness, models):
    result = harness.command("verify", *tiny(models(), *JOB, "engine=fsdp"))
    assert result.status == 0, result.out + result.err
    assert [row[-1] for row in parse_table(result.out, "against one plain run")] == ["ok"] * 5
