"""The example callback, examples/plugins/layer_grad_norms.py, with the built-in `lora`."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support import reference
from tests.support.distributed import train_on_ranks
from tests.support.runs import REPOSITORY, RunOutputs, assert_same_run, tiny
from tests.support.sweeps import parse_table
from tests.support.tiny.language_models import load_plain
from tests.support.tiny.rows import stage_rows

CALLBACK = f"callbacks=[{REPOSITORY / 'examples/plugins/layer_grad_norms.py'}:LayerGradNorms]"
STEPS = 3
LEARNING_RATE = 0.5
MAX_GRAD_NORM = 0.01
"""Every step is clipped, so norms that were read after clipping would differ from the reference."""


def job(*overrides):
    return (
        CALLBACK, "method=lora", f"data.path={stage_rows('sft', 10)}", "train.batch_size=5", f"train.max_steps={STEPS}",
        "train.micro_batch_tokens=60", f"train.max_grad_norm={MAX_GRAD_NORM}", "optimizer=sgd", "schedule=constant",
        f"optimizer.lr={LEARNING_RATE}", *overrides,
    )  # fmt: skip


def read_norms(run):
    """Returns a tensor of steps by layers."""
    lines = run.read_metrics()
    return torch.tensor([[value for name, value in line.items() if name.startswith("grad_norm/")] for line in lines])


def compute_reference_norms(harness):
    """Returns the same from PEFT and a plain PyTorch loop, with the same initial adapter and batches."""
    loop = harness.loop(*job())
    model = load_plain(harness.models())
    get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    model.load_state_dict(loop.executor.engine.policy.lm.state_dict())
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trainable, lr=LEARNING_RATE)
    norms = []
    for step in range(1, STEPS + 1):
        reference.compute_gradients(model, reference.sft_loss(model, loop.batches.at(step)))
        layers = [[each.grad for each in layer.parameters() if each.requires_grad] for layer in model.model.layers]
        norms.append([float(torch.nn.utils.get_total_norm(gradients)) for gradients in layers])
        assert torch.nn.utils.clip_grad_norm_(trainable, MAX_GRAD_NORM) > MAX_GRAD_NORM
        optimizer.step()
    return torch.tensor(norms)


@pytest.mark.slow
def test_the_norms_are_those_of_peft_in_a_plain_loop(harness):
    reference.assert_equal(read_norms(harness.train(*job())), compute_reference_norms(harness))


@pytest.mark.slow
@pytest.mark.full
def test_every_engine_gives_those_norms_on_two_ranks(harness, models, tmp_path):
    engines = ["ddp", "fsdp", "zero1", "zero2", "zero3", "zero2 engine.offload=true", "zero3 engine.offload=true"]
    engines += ["ddp train.precision=fp16", "zero2 train.precision=fp16"]  # whose loss is scaled
    runs = [RunOutputs(tmp_path / f"run-{number}") for number in range(len(engines))]
    train_on_ranks(
        tiny(models(), *job(*f"engine={engine}".split(), f"run.dir={run.path}"))
        for engine, run in zip(engines, runs, strict=True)
    )
    expected = compute_reference_norms(harness)
    for engine, run in zip(engines, runs, strict=True):
        tolerance = 2e-2 if "fp16" in engine else 1e-5
        torch.testing.assert_close(read_norms(run), expected, rtol=tolerance, atol=0, msg=f"{engine}: {{}}".format)


@pytest.mark.slow
def test_a_resumed_run_equals_the_uninterrupted_one(harness):
    overrides = job("method.dropout=0.2", "train.save_every=1", "train.keep_checkpoints=null")
    uninterrupted = harness.train(*overrides)
    resumed = harness.train(*overrides, f"run.resume={uninterrupted.checkpoint(1)}")
    assert_same_run(resumed, uninterrupted)
    assert read_norms(resumed).shape == (STEPS, 2)


@pytest.mark.slow
@pytest.mark.full
def test_it_passes_verify(harness, models):
    result = harness.command("verify", *tiny(models(), CALLBACK, "engine=fsdp"))
    verdicts = [row[-1] for row in parse_table(result.out, "against one plain run")]
    assert (result.status, verdicts) == (0, ["ok"] * 5), result
