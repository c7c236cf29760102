"""LoRA with a frozen A, as a subclass of the built-in LoRA."""

import peft
import pytest
import torch

from tests.support import reference
from tests.support.example_methods import SHORT_JOB, WITH_EXAMPLES, run_verify
from tests.support.exports import export_run
from tests.support.reference import assert_equal
from tests.support.runs import assert_same_run, compute_loss_and_gradients
from tests.support.tiny.language_models import load_plain

METHOD = (*WITH_EXAMPLES, "method=frozen_a")
TOKENS = torch.arange(5, 30)[None]


def select(weights, part):
    selected = {name: tensor for name, tensor in weights.items() if part in name}
    assert selected
    return selected


def test_on_the_packed_path_its_gradients_are_those_of_peft(harness, models):
    harness.command("train", *WITH_EXAMPLES, "--help")  # which registers the method
    trainer = harness.loop("method.name=frozen_a")
    policy = trainer.executor.engine.policy
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in select(dict(policy.named_parameters()), "lora_B").values():
            parameter.normal_(std=0.1)
    layer = policy.blocks()[0].mlp.down_proj
    assert trainer.executor.collator.name == "Packed"
    assert type(layer).forward is not peft.tuners.lora.Linear.forward  # it is fused

    plain = peft.get_peft_model(load_plain(models()), peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    plain = plain.get_base_model()
    plain.load_state_dict(policy.lm.state_dict())
    loss = reference.sft_loss(plain, trainer.batches.at(1))
    means, gradients = compute_loss_and_gradients(trainer)
    assert_equal(means["loss"], loss.item())
    assert_equal(gradients, select(reference.compute_gradients(plain, loss), "lora_B"))


@pytest.mark.slow
def test_it_resumes_evaluates_and_exports_as_a_peft_adapter(harness, models):
    run = harness.train(*METHOD, *SHORT_JOB)
    assert_same_run(harness.train(*METHOD, *SHORT_JOB, f"run.resume={run.checkpoint(1)}"), run)

    assert harness.command("eval", run.path, *WITH_EXAMPLES).status == 0, harness.last
    assert_equal(run.record["evaluations"][0]["metrics"]["eval/loss"], run.column("eval/loss")[-1])

    adapter = export_run(harness, run.path, into="adapter")
    logits = peft.PeftModel.from_pretrained(load_plain(models()), adapter)(TOKENS).logits
    assert not torch.allclose(logits, load_plain(models())(TOKENS).logits, atol=1e-2)
    assert_equal(load_plain(export_run(harness, run.path, "--merge"))(TOKENS).logits, logits)


@pytest.mark.slow
def test_a_continued_adapter_keeps_its_a_and_trains_its_b(harness):
    first = harness.train(*SHORT_JOB)
    second = harness.train(*METHOD, *SHORT_JOB, f"model.name={first.path}")
    torch.testing.assert_close(select(second.weights(), "lora_A"), select(first.weights(), "lora_A"), rtol=0, atol=0)
    for name, tensor in select(second.weights(), "lora_B").items():
        assert not torch.equal(tensor, first.weights()[name])


@pytest.mark.slow
@pytest.mark.full
def test_verify_passes(harness):
    assert run_verify(harness, *METHOD, "engine=fsdp") == (0, ["ok"] * 5)
