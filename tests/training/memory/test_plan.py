import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from harness.distributed.devices import DeviceSpec
from harness.training.memory.plan import MemoryPlanner
from tests.support.large_models import save_large_config
from tests.support.runs import REPOSITORY, compose_settings, tiny
from tests.support.sweeps import parse_table
from tests.support.tiny.language_models import DECODER, save_model
from tests.support.tiny.rows import write_jsonl

GIB = 2**30


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for 8-bit moments, and for tensors to outweigh their bookkeeping."""
    sizes = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "num_hidden_layers": 4}
    return save_model(tmp_path_factory.mktemp("wide"), "llama", DECODER | sizes)


def planned(harness, *overrides):
    inputs = harness.inputs(*overrides)
    return MemoryPlanner(inputs).plan(inputs.settings, DeviceSpec(1, GIB, are_gpus=False))


def size_of(tensors):
    storages = {
        tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes()
        for tensor in tensors
        if torch.is_tensor(tensor)
    }
    return sum(storages.values())


@pytest.mark.slow
@pytest.mark.default_cases(5)
@pytest.mark.parametrize(
    "overrides",
    [
        "method=full",
        "method=full train.precision=bf16 optimizer=adamw_8bit",
        "method=full train.precision=pure_bf16 optimizer=muon",
        "method=freeze train.precision=bf16 optimizer=adafactor",
        "method=llama_pro optimizer=sgd optimizer.momentum=0.9",
        "method=galore method.projection=full",
        "method=badam train.precision=bf16",
        "method=badam method.mode=ratio method.mask=scatter",
        "method=lora train.precision=bf16 stage=dpo",
        "method=dora model.new_tokens=<a>",
        "method=pissa method.rank=2",
        "method=qlora",
        "method=qlora model.quantization.bits=8 train.precision=bf16",
    ],
)
def test_it_gives_the_bytes_that_a_step_really_holds(harness, wide, overrides):
    job = (f"model.name={wide}", "train.max_steps=1", "train.micro_batch_tokens=4000", *overrides.split())
    plan = planned(harness, *job)
    loop = harness.loop(*job)
    kept = []
    engine = loop.executor.engine
    parameters = list(loop.executor.engine.policy.parameters())
    batch = loop.executor.collator.collate(loop.batches.at(1), torch.device("cpu"))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        engine.backward(engine.forward(batch)["log_probs"].sum())
    gradients = size_of(parameter.grad for parameter in parameters)
    held = [*parameters, *engine.policy.buffers()]
    activations = size_of([*kept, *held]) - size_of(held)
    engine.step()
    state = size_of(value for slots in engine.optimizer.state.values() for value in slots.values())
    memory = plan.memory
    assert (memory.weights, memory.gradients, memory.optimizer) == pytest.approx(
        (size_of(held), gradients, state), rel=0.02
    )
    backward = 2 * 4 * 408 * plan.largest_micro_batch.targets  # the head's two gradients, which are not saved tensors
    assert memory.activations - backward == pytest.approx(activations, rel=0.2)
    assert plan.largest_micro_batch.tokens == batch.input_ids.numel()
    run = harness.train(*job)
    assert (plan.trainable, plan.total) == tuple(run.record["parameters"].values())
    for size, folder in ((plan.disk.checkpoint, run.checkpoint(1)), (plan.disk.model, run.model)):
        tensors = [tensor for file in folder.glob("*.safetensors") for tensor in load_file(file).values()]
        assert size == pytest.approx(sum(tensor.nbytes for tensor in tensors), rel=0.03)


@pytest.mark.parametrize(("engine", "shards"), [("ddp", 1), ("fsdp", 4), ("zero2", 1), ("zero3", 4)])
def test_it_counts_the_fp32_copies_in_full_on_every_device(harness, models, engine, shards):
    model = AutoModelForCausalLM.from_pretrained(models("glm_moe"), dtype=torch.bfloat16)
    in_fp32 = sum(parameter.numel() for parameter in model.parameters() if parameter.dtype == torch.float32)
    job = (f"model.name={models('glm_moe')}", "method=full", "train.precision=bf16", f"engine={engine}")
    spec = harness.inputs(*job)
    plan = MemoryPlanner(spec).plan(spec.settings, DeviceSpec(4, GIB, are_gpus=True))
    itemsize = 2 if "zero" in engine else 4
    copies = 0 if engine == "ddp" else 4 * in_fp32
    assert in_fp32 and plan.memory.weights == itemsize * plan.total // shards + copies


def test_it_counts_rows_tokens_and_steps(harness, models):
    inputs = harness.inputs("stage=dpo")
    sequences = [sequence for example in inputs.dataset.examples("train") for sequence in example.sequences]
    tokens = sum(len(ids) for ids, _ in sequences)
    targets = sum(mask.sum() for _, mask in sequences)
    out = harness.command("plan", *tiny(models(), "stage=dpo", "train.epochs=2")).out
    assert f"{tokens:,} in an epoch, of which {targets:,} are trained on; about {2 * tokens:,} in the run" in out
    assert "56 to train on" in out and "14 of dpo" in out and "It fits in" in out


@pytest.mark.slow
@pytest.mark.full
def test_a_70b_config_is_planned_without_weights_and_each_remedy_fits(harness, tmp_path):
    save_large_config(tmp_path / "large", "Llama 70B")

    def plan(*arguments, devices=8):
        result = harness.command(
            "plan", f"model.name={tmp_path / 'large'}", "--memory", "80GB", "--devices", devices, *arguments
        )
        assert result.status == 0, result.err
        return result.out

    out = plan("method=full")
    assert "70,553,706,496 of 70,553,706,496 parameters" in out and "8 x GPU of 80 GiB, bf16, fsdp" in out
    share = 70_553_706_496 / 8 / GIB
    parts = {name: float(size.split()[0]) for name, size, *_ in parse_table(out, "memory")[:3]}
    assert parts == pytest.approx(
        {"weights": 4 * share, "gradients": 4 * share, "optimizer state": 8 * share}, rel=1e-3
    )
    remedies = parse_table(out, "change")
    assert "does not fit" in out and "does not fit" in plan("method=full", devices=int(remedies[-1][1]) // 2)
    assert all(any(word in change for change, *_ in remedies) for word in ("method=lora", "engine.offload=true"))
    assert "not fit in the node's cluster.mem_gb" in plan(
        "method=full", "engine.offload=true", "cluster=slurm", "cluster.gpus_per_node=8", "cluster.mem_gb=900"
    )
    for change, devices, peak, _ in (remedies[0], remedies[-1]):
        again = plan("method=full", *change.strip("-").split(), devices=devices)
        assert "It fits in 80 GiB" in again and re.search(rf"peak +{peak}", again)


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize(("name", "model"), [("8B", "Llama 8B"), ("30B", "Qwen3-30B-A3B"), ("70B", "Llama 70B")])
def test_it_agrees_with_the_figures_worked_out_on_paper(harness, tmp_path, name, model):
    save_large_config(tmp_path / "large", model)
    rows = write_jsonl("long.jsonl", [{"text": "water " * 8000}])
    job = (f"model.name={tmp_path / 'large'}", "stage=pt", f"data.path={rows}", "data.max_length=4096")
    job += ("train.precision=bf16", "train.max_steps=1", "train.micro_batch_tokens=4096")
    planner = MemoryPlanner(harness.inputs(*job))
    page = (REPOSITORY / "docs" / "guides" / "engines.md").read_text(encoding="utf-8").replace("`", "")
    *states, activations = (line.strip("| ").split(" | ")[1:] for line in re.findall(rf"^\| {name} .*", page, re.M))

    def plan(count, *overrides):
        return planner.plan(compose_settings(*job, *overrides), DeviceSpec(count, 80 * GIB, are_gpus=True))

    assert len(states) == 4
    for method, count, engine, shards, state, _ in states:
        own = plan(int(count), f"method={method}")
        chosen = own.settings.engine
        assert (chosen.name, chosen.get_shard_size(int(count)) if chosen.shards_weights else 1) == (engine, int(shards))
        held = own.memory.weights + own.memory.gradients + own.memory.optimizer
        assert held / GIB == pytest.approx(float(state), rel=0.01)
    for checkpointing, size in zip(("false", "true"), activations, strict=True):
        own = plan(8, f"train.gradient_checkpointing={checkpointing}", "train.offload_activations=false")
        assert own.memory.activations / GIB == pytest.approx(float(size), abs=0.051)


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize(("model", "devices"), [("Llama 8B", 1), ("Llama 70B", 8)])
def test_a_row_of_128000_tokens_fits_under_lora(harness, tmp_path, model, devices):
    rows = write_jsonl("long.jsonl", [{"text": "water " * 130_000}])
    job = (f"model.name={save_large_config(tmp_path / 'large', model)}", "stage=pt", f"data.path={rows}")
    job += ("data.max_length=128001", "train.max_steps=1", f"engine.context_parallel={devices}")
    out = harness.command("plan", *job, "--memory", 80, "--devices", devices).out
    assert "for a micro-batch of 128,000 tokens" in out and "It fits in 80 GiB" in out
    assert "would set train.gradient_checkpointing=true" in out
