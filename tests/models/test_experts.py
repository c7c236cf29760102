"""Adapters and quantization on the experts of a mixture, and the metrics of its routers."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from harness import api
from harness.models.adapters import quantized_layers
from harness.models.adapters.quantized_layers import QuantizedStack
from harness.models.moe.experts import get_expert_stacks
from harness.models.moe.routers import get_routers
from tests.support import reference
from tests.support.counting import MemoryCounter
from tests.support.distributed import train_on_ranks
from tests.support.reference import assert_equal
from tests.support.runs import RunOutputs, assert_same_run, compute_loss_and_gradients, tiny
from tests.support.tiny.language_models import DECODER, ROUTED, load_plain, save_model
from tests.support.tiny.rows import stage_rows

# Each has another layout: gated, transposed with biases, weighted before the experts, and without a gate.
LAYOUTS = ["qwen3_moe", "gpt_oss", "llama4", "nemotron_h"]
IDS = torch.tensor([[5, 9, 30, 7, 200, 11]])


def job(model, *overrides):
    return (f"model.name={model}", f"data.path={stage_rows('sft', 5)}", "method.rank=3", *overrides)


def build_plain(folder, policy):
    """Returns PEFT's own model with our adapter, and with the weights that our quantized layers stand for."""
    base = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")
    model = peft.get_peft_model(base, peft.PeftConfig.from_peft_type(**policy.adapter.active_peft_config.to_dict()))
    for name, parameter in base.named_parameters():
        owner, _, attribute = name.rpartition(".")
        own = getattr(policy.lm.get_submodule(owner), attribute)
        parameter.data = (own.unpack() if isinstance(own, QuantizedStack) else own).detach().clone()
    return model


def randomise_adapter(policy):
    torch.manual_seed(1)
    for _, parameter in policy.trainable_parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)


@pytest.mark.parametrize(("family", "bits"), [*((family, "null") for family in LAYOUTS), ("gpt_oss", 4), ("llama4", 4)])
def test_lora_on_the_experts_has_the_loss_and_the_gradient_of_peft(harness, models, monkeypatch, family, bits):
    monkeypatch.setattr(quantized_layers, "MAX_PIECE_WEIGHTS", 7000)
    loop = harness.loop(*job(models(family), f"model.quantization.bits={bits}"))
    policy = loop.executor.engine.policy
    randomise_adapter(policy)
    stacks = get_expert_stacks(policy.lm)
    assert len(policy.adapter.active_peft_config.target_parameters) == len(stacks) > 0
    assert all(isinstance(stack, QuantizedStack) == (bits == 4) for stack in stacks.values())
    plain = build_plain(models(family), policy)
    metrics, gradients = compute_loss_and_gradients(loop)
    loss = reference.sft_loss(plain, loop.batches.at(1))
    assert_equal((metrics["loss"], gradients), (loss.item(), reference.compute_gradients(plain.get_base_model(), loss)))


@pytest.mark.parametrize(("bits", "error"), [(4, 0.12), (8, 0.01)])
def test_quantized_experts_are_near_the_original_ones(harness, models, bits, error):
    policy = harness.loop(*job(models("qwen3_moe"), f"model.quantization.bits={bits}")).executor.engine.policy
    originals = get_expert_stacks(load_plain(models("qwen3_moe"))).values()
    for stack, original in zip(get_expert_stacks(policy.lm).values(), originals, strict=True):
        assert 0 < (stack.unpack() - original).norm() / original.norm() < error
        assert sum(tensor.nbytes for tensor in stack.parameters()) == original.numel() * bits // 8


def test_no_pass_copies_a_stack_of_experts(harness, tmp_path):
    folder = save_model(tmp_path / "many", "qwen3_moe", DECODER | ROUTED | {"num_experts": 512})
    loop = harness.loop(*job(folder, "train.batch_size=1"))
    policy = loop.executor.engine.policy
    with MemoryCounter(policy.parameters()) as counter:
        compute_loss_and_gradients(loop)
    assert counter.largest < min(stack.nbytes for stack in get_expert_stacks(policy.lm).values())


@pytest.mark.slow
@pytest.mark.default_cases(3)
@pytest.mark.parametrize("overrides", ["method.dropout=0.1", "method=qlora"])
@pytest.mark.parametrize("family", LAYOUTS)
def test_a_run_resumes_and_every_reader_gets_what_was_trained(harness, models, tmp_path, family, overrides):
    common = job(models(family), overrides, "train.max_steps=2", "train.save_every=1", "optimizer.lr=0.02")
    run = harness.train(*common)
    assert_same_run(harness.train(*common, f"run.resume={run.checkpoint(1)}"), run)
    assert any("experts" in name and "lora_B" in name and value.any() for name, value in run.weights().items())
    assert harness.command("export", run.path, tmp_path / "merged", "--merge").status == 0, harness.last.err
    readers = [load_plain(tmp_path / "merged"), api.load(run.checkpoint(2))[0]]
    readers += [load_plain(run.model)] * ("qlora" not in overrides)
    expected = api.load(run.path)[0](input_ids=IDS).logits  # which compares itself with the model that was trained
    for model in readers:
        torch.testing.assert_close(model(input_ids=IDS).logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_continued_adapter_on_experts_is_its_own_reference(harness, models):
    first = harness.train(*job(models("qwen3_moe"), "train.max_steps=1", "optimizer.lr=0.05"))
    sampling = ("stage.rewards={name:regex,pattern:'[a-e]'}", "stage.max_new_tokens=3", "stage.beta=0.1")
    overrides = (f"model.name={first.path}", "stage=grpo", *sampling, "train.max_steps=2", "optimizer.lr=0.05")
    assert "reference" in harness.inputs(*overrides).aux_models.find_shared()
    kl = harness.train(*overrides).column("train/kl")
    assert kl[0] == pytest.approx(0, abs=1e-9) and kl[1] > 1e-6


@pytest.mark.parametrize("override", ["method.experts=false", "method=dora", "method.target=q_proj"])
def test_other_settings_leave_the_experts_alone(harness, models, capsys, override):
    policy = harness.loop(*job(models("qwen3_moe"), override)).executor.engine.policy
    assert not any("experts" in name for name, _ in policy.trainable_parameters())
    assert ("skips this model's experts, which method.dora" in capsys.readouterr().out) == ("dora" in override)


@pytest.mark.slow
def test_a_run_from_before_the_experts_were_included_resumes_and_loads_as_it_was(harness, models):
    common = job(models("qwen3_moe"), "method=qlora", "train.max_steps=2", "train.save_every=1")
    run = harness.train(*common, "method.experts=false", "model.quantization.experts=false")
    manifest = json.loads((run.checkpoint(1) / "checkpoint.json").read_text())
    del manifest["run"]["config"]["method"]["experts"], manifest["run"]["config"]["model"]["quantization"]["experts"]
    del manifest["parts"]["weights"]["values"]["origin"]["quantization"]["quantization"]["experts"]
    (run.checkpoint(1) / "checkpoint.json").write_text(json.dumps(manifest))
    assert_same_run(harness.train(*common, f"run.resume={run.checkpoint(1)}"), run)
    assert not any(isinstance(module, QuantizedStack) for module in api.load(run.checkpoint(1))[0].modules())


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("family", ["gpt_oss", "llama4", "qwen3_next"])
def test_compiled_and_recomputed_layers_give_the_same_run(harness, models, family):
    common = job(models(family), "train.max_steps=2", "model.router_loss=0.1", "optimizer.eps=1e-3")
    with torch.compiler.set_stance(force_backend="aot_eager"):
        run = harness.train(*common, "train.compile=true", "train.gradient_checkpointing=true")
    expected = harness.train(*common)
    assert_equal((run.results(), run.weights()), (expected.results(), expected.weights()))


def record_routers(model, sequence):
    """Returns the logits and the chosen experts of each router, as the model's own code computes them."""
    outputs = []
    hooks = [router.register_forward_hook(lambda *call: outputs.append(call[2])) for router in get_routers(model)]
    model(torch.tensor(sequence.ids[:-1].tolist())[None])
    for hook in hooks:
        hook.remove()
    return torch.stack([each[0] for each in outputs]), torch.stack([each[2] for each in outputs])


@pytest.mark.parametrize("way", ["train.micro_batch_tokens=4000", "model.fast_path=false train.micro_batch_tokens=150"])
def test_the_router_loss_and_the_load_follow_a_biased_sigmoid_router(harness, models, tmp_path, way):
    model = load_plain(models("deepseek"))
    for router in get_routers(model):
        router.e_score_correction_bias.copy_(torch.linspace(-0.6, 0.6, 8))
    model.save_pretrained(tmp_path / "biased")
    overrides = (f"model.name={tmp_path / 'biased'}", f"model.tokenizer={models()}", "model.router_loss=0.5")
    loop = harness.loop(*overrides, "method=full", f"data.path={stage_rows('sft', 5)}", *way.split())
    metrics, gradients = compute_loss_and_gradients(loop)
    losses = []
    counts = 0
    for example in loop.batches.at(1):
        ids, supervised = example.sequences[0]
        logits, chosen = record_routers(
            model, example.sequences[0]._replace(ids=ids[: supervised.nonzero()[0][-1] + 1])
        )
        assert not torch.equal(chosen.sort().values, logits.topk(2).indices.sort().values)
        is_chosen = torch.nn.functional.one_hot(chosen, 8).sum(dim=2).float()
        shares = logits.sigmoid() / logits.sigmoid().sum(dim=-1, keepdim=True)
        losses.append(8 * is_chosen.mean(dim=(0, 1)) @ shares.mean(dim=(0, 1)))
        counts += is_chosen.sum(dim=1)
    router_loss = torch.stack(losses).mean()
    assert_equal(metrics["router_loss"], router_loss.item())
    assert_equal(metrics["expert_load_max"], (counts.amax(dim=1) / counts.mean(dim=1)).mean().item())
    assert metrics["idle_experts"] == (counts == 0).float().mean() > 0
    total = reference.sft_loss(model, loop.batches.at(1)) + 0.5 * router_loss
    assert_equal(gradients, reference.compute_gradients(model, total))


@pytest.mark.slow
def test_every_engine_equals_one_process(harness, models, tmp_path):
    common = ("train.max_steps=2", "train.batch_size=3", "train.micro_batch_tokens=70", "optimizer.eps=1e-3")
    cases = [
        ("qwen3_moe", "ddp", "lora"),
        ("gpt_oss", "fsdp", "qlora"),
        ("llama4", "zero2", "lora"),
        ("qwen3_next", "zero3", "lora"),
    ]
    jobs = [job(models(family), f"method={method}", *common) for family, _, method in cases]
    train_on_ranks(
        tiny(models(), *own, f"engine={engine}", f"run.dir={tmp_path / engine}")
        for own, (_, engine, _) in zip(jobs, cases, strict=True)
    )
    for own, (_, engine, _) in zip(jobs, cases, strict=True):
        actual, expected = RunOutputs(tmp_path / engine), harness.train(*own)
        assert expected.column("train/expert_load_max")
        assert_equal((actual.results(), actual.weights()), (expected.results(), expected.weights()))
