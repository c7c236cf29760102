"""A run makes itself fit its device, or says why it cannot, and its memory is linear in the length of a row."""

import shutil

import pytest
import torch

from benchmarks import counted_memory
from harness.distributed import context
from harness.distributed.devices import DeviceSpec
from harness.models.gradient_checkpointing import enable_gradient_checkpointing
from harness.models.policy import Policy
from harness.training.memory import fit
from harness.training.memory.plan import MemoryPlanner
from tests.support.counting import GIB, MemoryCounter, make_group, make_rows
from tests.support.large_models import save_large_config
from tests.support.reference import assert_equal
from tests.support.runs import compose_settings, compute_loss_and_gradients
from tests.support.tiny.language_models import DECODER, save_model
from tests.support.tiny.rows import stage_rows, write_jsonl


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        case if index in (1, 3, 6, 7, 11, 12) else pytest.param(case, marks=pytest.mark.full)
        for index, case in enumerate(counted_memory.CASES)
    ],
    ids=str,
)
def test_the_plan_is_within_15_percent_of_the_count_at_real_widths(tmp_path, case):
    result = counted_memory.compare(tmp_path, *case, layers=2)
    assert result.planned == pytest.approx(result.counted, rel=0.15)
    assert result.planned_weights == pytest.approx(result.counted_weights, rel=0.01)


@pytest.mark.slow
def test_longer_rows_turn_on_checkpointing_then_offloading_and_then_are_refused(harness, tmp_path):
    folder = save_large_config(tmp_path / "large", "Llama 8B", layers=8)
    rows = write_jsonl("long.jsonl", [{"text": "water " * 33_000}])
    job = (f"model.name={folder}", "stage=pt", f"data.path={rows}", "data.max_length=32000", "train.precision=bf16")
    spec = harness.inputs(*job)
    planner = MemoryPlanner(spec)

    def plan(gibibytes, *overrides, count=1):
        return planner.plan(compose_settings(*job, *overrides), DeviceSpec(count, gibibytes * GIB, are_gpus=True))

    assert plan(80).turned_on == {}
    assert plan(20).describe_turned_on() == ["train.gradient_checkpointing=true"]
    assert plan(20).settings.train.micro_batch_tokens == 16384  # a long row is no reason to run the others alone
    assert list(plan(14).turned_on) == ["train.gradient_checkpointing", "train.offload_activations"]
    assert plan(14).fits and plan(14).memory.offloaded == 8 * 31999 * 4096 * 2
    assert "engine.shard_size" in plan(12, count=8).turned_on
    assert not plan(20, "train.gradient_checkpointing=false").fits
    message = fit._explain_misfit(planner, plan(10))
    assert "set engine.context_parallel=2 on 2 devices, or set data.max_length=" in message
    assert "use method=qlora" in fit._explain_misfit(planner, plan(4))


@pytest.mark.slow
def test_a_run_turns_on_checkpointing_itself_or_stops_before_the_weights(harness, tmp_path, monkeypatch):
    folder = save_model(tmp_path / "deep", "llama", DECODER | {"num_hidden_layers": 8, "intermediate_size": 512})
    job = (f"model.name={folder}", "train.max_steps=1")
    spec = harness.inputs(*job)
    needed = MemoryPlanner(spec).plan(spec.settings, DeviceSpec(1, GIB, are_gpus=False)).memory.peak
    expected = harness.train(*job)
    monkeypatch.setattr(fit, "MIN_PLANNED_CPU_TOKENS", 0)
    monkeypatch.setattr(context, "get_device_memory", lambda *_: needed)
    run = harness.train(*job)
    assert "so this run sets train.gradient_checkpointing=true" in harness.last.out
    assert run.read_config()["train"]["gradient_checkpointing"] and run.results() == expected.results()
    monkeypatch.setattr(context, "get_device_memory", lambda *_: needed // 2)
    weightless = shutil.copytree(folder, tmp_path / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    assert "To make it fit" in harness.refusal(*job, f"model.name={weightless}")
    assert harness.train(*job, "train.check_memory=false").results() == expected.results()


def fail_in_backward(monkeypatch, is_too_large):
    """Makes the backward pass run out of memory, after it has added to some of the gradients."""
    forward = Policy.forward

    def fail(gradient):
        raise torch.OutOfMemoryError

    def run(policy, batch, *arguments):
        if not (torch.is_grad_enabled() and is_too_large(policy, batch)):
            return forward(policy, batch, *arguments)
        with policy.decoder_blocks()[0].register_forward_hook(lambda *call: call[2].register_hook(fail) and None):
            return forward(policy, batch, *arguments)

    monkeypatch.setattr(Policy, "forward", run)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["stage=sft", "stage=dpo stage.loss=ipo"])
def test_after_running_out_of_memory_the_step_is_repeated_with_the_same_result(harness, monkeypatch, stage):
    rows = stage_rows(stage.split()[0].removeprefix("stage="), 16)
    job = (*stage.split(), f"data.path={rows}", "train.max_steps=2", "optimizer=sgd", "train.micro_batch_tokens=4000")
    expected = harness.train(*job)
    fail_in_backward(monkeypatch, lambda _, batch: batch.input_ids.numel() > 250)
    run = harness.train(*job)
    assert "Micro-batches now have up to" in harness.last.out + harness.last.err
    assert_equal((run.results(), run.weights()), (expected.results(), expected.weights()))


@pytest.mark.slow
def test_a_single_example_is_repeated_with_checkpointing_unless_that_is_ruled_out(harness, monkeypatch):
    job = ("train.max_steps=1", "train.batch_size=1")
    expected = harness.train(*job)
    fail_in_backward(monkeypatch, lambda policy, _: not policy.lm.is_gradient_checkpointing)
    assert harness.train(*job).results() == expected.results()
    harness.train(*job, "train.gradient_checkpointing=false", status=1)
    assert "The device ran out of memory. Lower" in harness.last.err


def count_pass(loop, examples):
    """Returns the bytes that last from the forward pass to the backward pass, and the counter of both passes."""
    engine = loop.executor.engine
    batch = loop.executor.collator.collate(examples, torch.device("cpu"))
    with MemoryCounter([*engine.policy.train().parameters(), *engine.policy.buffers()]) as counter:
        loss = engine.forward(batch)["log_probs"].sum()
        saved = counter.live
        engine.backward(loss)
    return saved, counter


def test_an_8_bit_base_keeps_no_more_under_checkpointing_than_an_unquantized_one(harness, models):
    job = (f"model.name={models('llama_deep')}", "train.gradient_checkpointing=true")
    plain, quantized = (
        count_pass(harness.loop(*job, f"model.quantization.bits={bits}"), make_rows(2, 200))[0] for bits in ("null", 8)
    )
    assert quantized <= 1.05 * plain


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "short", "long"),
    [
        ("mistral", 4096, 40960),  # with a window
        pytest.param("llama", 4096, 40960, marks=pytest.mark.full),
        pytest.param("gemma2", 4096, 40960, marks=pytest.mark.full),
        ("gemma2", 3072, 6144),
        pytest.param("gpt_oss", 2048, 8192, marks=pytest.mark.full),
        pytest.param("qwen3_5", 4096, 16384, marks=pytest.mark.full),
    ],
)
def test_memory_grows_no_faster_than_the_length(harness, models, family, short, long):
    """A prompt is shared by two completions, so that attention needs masks."""
    loop = harness.loop(f"model.name={models(family)}")
    groups = [make_group(length // 2, 2, length // 4) for length in (short, long)]
    few, many = (count_pass(loop, group)[1] for group in groups)
    few_tokens, many_tokens = map(loop.executor.collator.cost, groups)
    assert many.peak / many_tokens <= few.peak / few_tokens
    assert many.largest < long**2


def test_offloading_keeps_each_layers_input_and_changes_no_gradient(harness, monkeypatch):
    expected = compute_loss_and_gradients(harness.loop("train.micro_batch_tokens=4000"))
    offloaded = []

    def save_a_copy(**_):
        return torch.autograd.graph.saved_tensors_hooks(
            lambda each: offloaded.append(each) or each.clone(), torch.clone
        )

    monkeypatch.setattr("transformers.modeling_utils.save_on_cpu", save_a_copy)
    loop = harness.loop("train.micro_batch_tokens=4000")
    enable_gradient_checkpointing(loop.executor.engine.policy.lm, offloads=True)
    assert_equal(compute_loss_and_gradients(loop), expected)
    assert [each.shape for each in offloaded if each.numel()] == [
        (1, loop.executor.collator.cost(loop.batches.at(1)), 32)
    ] * 2
