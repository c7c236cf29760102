"""SmolLM2-135M-Instruct, from the hub."""

import math
from statistics import mean

import pytest
import torch

from tests.support import reference
from tests.support.runs import RunOutputs, start_training
from tests.support.tiny.language_models import load_plain

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.full
@pytest.mark.cold_start
def test_the_main_job(tmp_path):
    process = start_training("method=lora", "stage=dpo")
    _, error = process.communicate()
    assert (process.returncode, error) == (0, "")
    (run,) = map(RunOutputs, (tmp_path / "runs").iterdir())
    losses = run.column("train/loss")
    accuracies = run.column("train/rewards/accuracy")
    assert mean(losses[-4:]) < min(losses[0], math.log(2)) - 0.02
    assert mean(accuracies[-4:]) > max(0.8, mean(accuracies[:4]))
    assert len(run.record["model"]["revision"]) == 40
    assert any(value.any() for name, value in load_plain(run.model).named_parameters() if "lora_B" in name)


def test_the_first_loss_is_ln_2_in_the_default_precision(harness):
    """The reference scores each pair alone. In bf16, a pair that is packed with others is rounded differently."""
    job = ("stage=dpo", "train.max_steps=1", "train.batch_size=2", "train.micro_batch_tokens=1", "data.eval_fraction=0")
    run = harness.train(f"model.name={MODEL}", "train.precision=auto", "data.max_examples=2", *job)
    reference.assert_equal(run.column("train/loss"), [math.log(2)])


@pytest.mark.full
def test_sft_then_dpo_on_open_assistant(harness, public_data):
    common = ("data.max_length=160", "data.max_examples=2", "train.batch_size=2", "train.max_steps=2")
    chat = (f"model.name={MODEL}", f"data.path={public_data / 'oasst/chat.jsonl'}", *common)
    sft = harness.train(*chat)
    assert "plain, padded" not in harness.last.out
    batch = harness.inputs(*chat).batches.at(1)
    model = load_plain(sft.model)
    with torch.no_grad():
        loss_after = reference.sft_loss(model, batch).item()
        with model.disable_adapter():
            loss_before = reference.sft_loss(model, batch).item()
    reference.assert_equal(sft.column("train/loss")[0], loss_before)
    assert loss_after < loss_before

    pairs = (f"model.name={sft.path}", "stage=dpo", f"data.path={public_data / 'oasst/pairs.jsonl'}", *common)
    dpo = harness.train(*pairs)
    batches = harness.inputs(*pairs).batches
    assert sorted(map(repr, batches.at(1))) == sorted(map(repr, batches.at(2)))  # so the two losses are comparable
    first, second = dpo.column("train/loss")
    reference.assert_equal(first, math.log(2))
    assert second < first
