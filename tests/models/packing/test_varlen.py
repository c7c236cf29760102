"""The attention that GPUs run, on stand-ins for its kernels."""

import json
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

from harness.models.packing import flash_attention as own_flash_attention
from tests.support.mocks import flash_attention
from tests.support.reference import assert_equal
from tests.support.runs import REPOSITORY, compute_loss_and_gradients, tiny
from tests.support.tiny.rows import stage_rows

COUNTING = """
import json, sys
from tests.support.mocks import flash_attention as flash
from tests.support.mocks import sim_device
device = sim_device.install()
from harness.distributed.context import DistContext
from harness.training.setup.build import build_trainer
from harness.training.setup.prepare_model import prepare_model
from harness.training.setup.run_spec import load_run_spec
from harness.training.signals import SignalHandler
from tests.support.runs import compose_settings

counts = []
ranks = DistContext(device)
with flash.mock_flash_kernels():
    for overrides in json.loads(sys.argv[1]):
        prepared = prepare_model(load_run_spec(compose_settings(*overrides)), ranks)
        trainer = build_trainer(prepared, SignalHandler(ranks))
        trainer.step(1)
        with sim_device.Count() as count:
            trainer.step(2)
        counts.append([count.launches.total(), count.syncs.total(), count.launches["_flash_attention_forward"]])
print(json.dumps(counts))
"""


def job(stage, model, *overrides):
    return (f"stage={stage}", f"data.path={stage_rows(stage, 16)}", f"model.name={model}", "method=full", *overrides)


@pytest.mark.slow
@pytest.mark.default_cases(7)
@pytest.mark.parametrize("stage", ["sft", "dpo"])
@pytest.mark.parametrize("family", ["llama", "qwen", "gpt_oss", "mistral", "deepseek", "gpt2", "llama4"])
def test_one_call_a_layer_gives_the_plain_paths_loss_and_gradient(harness, models, stage, family):
    overrides = job(stage, models(family), "train.batch_size=5", f"train.gradient_checkpointing={family == 'qwen'}")
    overrides += (f"stage.ref_model={models(family, seed=1)}",) * (stage == "dpo")  # or every margin is rounding noise
    expected = compute_loss_and_gradients(harness.loop(*overrides, "model.fast_path=false"))
    with flash_attention.mock_flash_kernels() as calls:
        loop = harness.loop(*overrides)
        calls.clear()
        assert_equal(compute_loss_and_gradients(loop), expected)
    assert len(calls) == (4 if family == "qwen" else 2)
    assert calls[0] == loop.executor.collator.cost(loop.batches.at(1))  # the last layer may have fewer queries


@pytest.mark.parametrize(("family", "kernel"), [("mistral", [flash_attention.forward_ignoring_window]), ("gemma2", [])])
def test_a_wrong_kernel_or_capped_scores_fall_back_to_a_call_for_each_row(harness, models, family, kernel):
    expected = compute_loss_and_gradients(harness.loop(*job("sft", models(family), "model.fast_path=false")))
    with flash_attention.mock_flash_kernels(*kernel) as calls:
        loop = harness.loop(*job("sft", models(family)))
        calls.clear()
        assert_equal(compute_loss_and_gradients(loop), expected)
    assert not calls and loop.executor.collator.name == "Packed"


@pytest.mark.parametrize("is_right", [True, False])
def test_flash_attention_3_takes_over_only_if_it_is_right(monkeypatch, is_right):
    registry = torch.nn.attention._registry
    monkeypatch.setattr(registry, "_FLASH_ATTENTION_ACTIVE", None)
    monkeypatch.setitem(registry._FLASH_ATTENTION_IMPLS, "FA3", lambda: Mock())
    monkeypatch.setattr(own_flash_attention, "is_hopper", lambda device: True)
    monkeypatch.setattr(own_flash_attention, "find_spec", lambda name: True)
    monkeypatch.setattr(own_flash_attention, "_prefer_fa3", own_flash_attention._prefer_fa3.__wrapped__)

    def forward(*arguments, **options):
        is_wrong = registry.current_flash_attention_impl() and not is_right
        return (flash_attention.forward_ignoring_window if is_wrong else flash_attention._forward)(
            *arguments, **options
        )

    with flash_attention.mock_flash_kernels(forward):
        assert own_flash_attention.is_flash_available(torch.device("cpu"), torch.float32, 8)
    assert registry.current_flash_attention_impl() == ("FA3" if is_right else None)


@pytest.mark.slow
def test_launches_do_not_grow_with_the_rows_and_the_host_waits_twice_a_step(models, tmp_path):
    common = ("method=lora", "train.precision=bf16", "train.micro_batch_tokens=9999", f"run.dir={tmp_path / 'unused'}")
    cases = [
        tiny(models(), *job(stage, models("mistral"), *common, f"train.batch_size={rows}"), "engine.device=sim")
        for stage in ("sft", "dpo")
        for rows in (2, 16)
    ]
    command = [sys.executable, "-c", COUNTING, json.dumps(cases)]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    sft_2, sft_16, dpo_2, dpo_16 = counts = json.loads(result.stdout.splitlines()[-1])
    assert (sft_2, dpo_2) == (sft_16, dpo_16)
    assert all(waits <= 2 and calls == 2 for _, waits, calls in counts), counts
