"""What makes a GPU's step cheap, and what a run says that it costs."""

import json
import re
from functools import partial

import pytest
import torch
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from harness.distributed import context
from harness.distributed.context import DistContext
from harness.distributed.mesh import RankGroup
from harness.optim import optimizers
from harness.training.callbacks.throughput import get_peak_tflops
from harness.training.flops import FlopCounter
from harness.training.setup.summary import describe_idle_gpus
from tests.support.reference import assert_equal
from tests.support.runs import assert_same_run, compute_loss_and_gradients
from tests.support.tiny.rows import stage_rows

IN_PLACE = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}  # given shapes


@pytest.mark.parametrize(
    ("stage", "method", "unneeded"),
    [("sft", "method=full", 0), ("dpo", "method=full", 0), ("sft", "method.rank=2", 0.1), ("rm", "method=freeze", 0.1)],
)
def test_flops_are_those_that_torch_counts(harness, models, monkeypatch, stage, method, unneeded):
    """Attention aside, which torch counts without its mask. Our count has the lowest layer's input gradient too."""
    loop = harness.loop(
        f"stage={stage}", f"data.path={stage_rows(stage, 8)}", method, f"model.name={models('llama_deep')}"
    )
    cached = loop.executor.layer_cache.count if loop.executor.layer_cache else 0
    assert cached == (2 if "freeze" in method else 0)
    batch = loop.stage.objective(loop.batches.at(1)).examples
    flops = FlopCounter(loop.executor.engine.policy)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=IN_PLACE) as counter:
        compute_loss_and_gradients(loop)
    counts = {str(operator): count for operator, count in counter.get_flop_counts()["Global"].items()}
    count = partial(flops.count, batch, loop.executor.collator, cached)
    whole = count()
    monkeypatch.setattr(flops, "_attention_width", 0)
    assert count() == pytest.approx(counts["aten.mm"] + counts.get("aten.addmm_", 0), rel=unneeded, abs=0)
    assert 0.45 < (whole - count()) / counts["aten.bmm"] < 0.9


def test_a_known_gpu_has_a_peak_rate_in_half_precision():
    names = ("NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA RTX A1000", "AMD EPYC")
    assert [get_peak_tflops(name, "bf16") for name in names] == [989, 756, 312, None, None]
    assert get_peak_tflops(names[0], "fp32") is None


@pytest.mark.slow
def test_a_trace_changes_nothing(harness):
    run = harness.train("train.max_steps=5", "train.profile_steps=2")
    assert sorted(file.name for file in run.traces.iterdir()) == ["step-3.json", "step-4.json"]
    assert any(
        event["name"] == "aten::mm" for event in json.loads((run.traces / "step-3.json").read_text())["traceEvents"]
    )
    assert_same_run(run, harness.train("train.max_steps=5"))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_fused_adamw_equals_the_plain_one_and_resumes_from_it(harness, monkeypatch, engine):
    job = ("method=full", "optimizer.eps=1e-3", "optimizer.weight_decay=0.1", "schedule=constant", f"engine={engine}")
    plain = harness.train(*job, "train.max_steps=4")
    half = harness.train(*job, "train.max_steps=2")
    monkeypatch.setattr(optimizers, "has_gpu", lambda: True)  # so that the weights count as offloaded
    assert harness.loop().executor.engine.optimizer.defaults["fused"]
    for run in (harness.train(*job, "train.max_steps=4"), harness.train(*job, "train.max_steps=4", into=half)):
        assert_equal((run.results(), run.weights()), (plain.results(), plain.weights()))


@pytest.mark.slow
def test_fsdp_reduces_an_adapters_gradients_once_a_step(harness, monkeypatch):
    calls = []
    reduce = _fsdp_param_group.foreach_reduce
    monkeypatch.setattr(_fsdp_param_group, "foreach_reduce", lambda *given: calls.append(1) or reduce(*given))
    job = ("train.max_steps=2", "train.batch_size=4", "train.micro_batch_tokens=1", "optimizer=sgd", "optimizer.lr=0.1")
    sharded = harness.train(*job, "engine=fsdp")
    plain = harness.train(*job)
    assert len(calls) == 2 * 2  # steps and layers
    assert_equal((sharded.results(), sharded.weights()), (plain.results(), plain.weights()))


@pytest.mark.slow
def test_a_gpus_default_pass_is_the_largest_that_leaves_a_margin(harness, models):
    def planned(*arguments):
        job = (f"model.name={models()}", f"data.path={stage_rows('sft', 400)}", "train.batch_size=400")
        output = harness.command("plan", *job, *arguments).out
        return int(re.search(r"([\d,]+) tokens", output.partition("activations")[2])[1].replace(",", ""))

    sizes = [planned("--memory", memory) for memory in (80, 0.05, 0.02)]
    assert 16384 >= sizes[0] > 8192 >= sizes[1] > sizes[2] > 256
    assert "It fits" in harness.last.out and planned("--memory", 80, "train.micro_batch_tokens=300") <= 300


@pytest.mark.parametrize(("batch_size", "world_size", "warns"), [(4, 1, True), (64, 1, False), (64, 8, True)])
def test_a_step_that_is_too_small_for_its_gpus_gets_a_warning(harness, batch_size, world_size, warns):
    spec = harness.inputs(f"data.path={stage_rows('sft', 64)}", f"train.batch_size={batch_size}")
    world = RankGroup(0, world_size)
    warning = describe_idle_gpus(spec, DistContext(torch.device("cuda"), world))
    assert ("raise train.batch_size to" in (warning or "")) == warns
    assert describe_idle_gpus(spec, DistContext(torch.device("cpu"), world)) is None


def test_runs_that_share_a_gpu_plan_for_their_part_of_it(monkeypatch):
    fractions = []
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda part, _: fractions.append(part))
    monkeypatch.setattr(context, "get_device_memory", lambda *_: 80)
    assert DistContext(torch.device("cuda")).sharing_gpu(4).describe_devices().memory == 20
    assert DistContext(torch.device("cpu")).sharing_gpu(4).describe_devices().memory == 80
    assert fractions == [0.25]
