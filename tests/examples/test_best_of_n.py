"""The example stage that samples, keeps the best of n, and trains on it."""

from pathlib import Path

import numpy as np
import pytest
import torch

from harness.core.types import Tokens
from harness.execution.generation.local_sampler import LocalSampler
from tests.support.exports import export_run
from tests.support.gradients import copy_weights
from tests.support.mocks.rollouts import wave, wave_reward
from tests.support.reference import assert_equal, token_log_probs
from tests.support.runs import REPOSITORY, assert_same_run, tiny
from tests.support.sweeps import parse_table
from tests.support.tiny.language_models import load_plain

PLUGINS = REPOSITORY / "examples" / "plugins"
JOB = (
    f"--config-dir={PLUGINS}",
    "stage=best_of_n",
    "stage.group_size=3",
    "stage.max_new_tokens=5",
    "train.batch_size=2",
)
ONE_SGD_STEP = (
    "method=full", "optimizer=sgd", "optimizer.lr=0.1", "schedule=constant", "train.max_grad_norm=null",
    "train.max_steps=1", "data.eval_fraction=0",
)  # fmt: skip


@pytest.mark.slow
def test_a_step_is_supervised_fine_tuning_on_the_best_completion_of_each_prompt(harness, models, monkeypatch):
    groups = []

    def record(self, requests, sample=LocalSampler.sample):
        samples = sample(self, requests)
        groups.extend(zip(requests, samples, strict=True))
        return samples

    monkeypatch.setattr(LocalSampler, "sample", record)
    run = harness.train(*JOB, *ONE_SGD_STEP, wave_reward())
    assert [len(samples) for _, samples in groups] == [3, 3]
    best = []
    for request, samples in groups:
        assert len({wave(sample.ids) for sample in samples}) > 1
        ids = np.append(request.prompt_ids, max((sample.ids for sample in samples), key=wave))
        best.append(Tokens(ids, np.arange(len(ids)) >= len(request.prompt_ids)))
    model = load_plain(models())
    loss = -torch.cat([token_log_probs(model, sequence) for sequence in best]).mean()
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert_equal(run.column("train/loss"), [loss.item()])
    assert_equal(copy_weights(load_plain(run.model)), copy_weights(model))


@pytest.mark.slow
def test_completions_without_a_reward_are_never_kept(harness, models):
    Path("never.py").write_text("def never(completions):\n    return [None] * len(completions)\n")
    run = harness.train(*JOB, *ONE_SGD_STEP, "stage.rewards=never.py:never")
    torch.testing.assert_close(copy_weights(load_plain(run.model)), copy_weights(load_plain(models())), rtol=0, atol=0)


@pytest.mark.slow
def test_it_resumes_evaluates_and_exports_with_an_environment(harness):
    environment = f"stage.environment={PLUGINS / 'second_try.py'}:SecondTry"
    job = (*JOB, environment, wave_reward(), "optimizer.lr=0.01", "train.max_steps=3", "data.eval_fraction=0.05")
    job += ("train.save_every=1", "train.keep_checkpoints=null")
    run = harness.train(*job)
    assert run.column("train/turns") == [2, 2, 2] and all(run.column("train/grad_norm"))
    assert_same_run(harness.train(*job, f"run.resume={run.checkpoint(1)}"), run)

    logged = {name: value for name, value in run.record["metrics"].items() if name.startswith("eval/")}
    assert harness.command("eval", f"--config-dir={PLUGINS}", run.path).status == 0, harness.last.err
    (evaluation,) = run.record["evaluations"]
    assert_equal(evaluation["metrics"], logged)
    assert logged["eval/loss"] == -logged["eval/reward"] != 0

    tokens = torch.arange(3, 30)[None]
    assert_equal(load_plain(export_run(harness, run.path))(tokens).logits, load_plain(run.model)(tokens).logits)


@pytest.mark.slow
@pytest.mark.full
def test_it_passes_verify(harness, models):
    result = harness.command("verify", *tiny(models(), *JOB, "engine=ddp"))
    assert result.status == 0, result.out + result.err
    assert [row[-1] for row in parse_table(result.out, "against one plain run")] == ["ok"] * 5
