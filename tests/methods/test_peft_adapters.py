"""Every adapter type of the installed PEFT equals PEFT's own, or is rejected with the reason."""

import json
import shutil

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from harness import api
from harness.engines.update_tensors import EngineTensors
from harness.methods.parameter_budget import find_nearest
from harness.models.adapters.peft_types import REFUSED_TYPES, SUPPORTED_TYPES
from harness.models.packing.collate import PackedCollator
from harness.training.saving.final_model import write_final_model
from tests.support.distributed import train_on_ranks
from tests.support.reference import assert_equal, compute_gradients, sft_loss
from tests.support.runs import RunOutputs, assert_same_run, compute_loss_and_gradients, tiny
from tests.support.tiny.language_models import load_plain
from tests.support.tiny.rows import stage_rows

# The defaults are for models that are wider than ours.
OPTIONS = {
    "adamss": "r:8,num_subspaces:2",
    "c3a": "block_size:8",
    "deft": "r:4",
    "delora": "init_weights:false",  # it divides by the norm of B, which magnifies rounding while B is near zero
    "fourierft": "n_frequency:50,scaling:1.0",
    "gralora": "r:8",
    "hira": "r:4",
    "oft": "oft_block_size:8",
    "peanut": "r:4",
    "psoft": "r:8",
    "randlora": "r:8,randlora_alpha:8",
    "road": "group_size:8",
    "shira": "r:2",
    "vblora": "vector_length:8,num_vectors:8",
    "vera": "r:16",
    "waveft": "n_frequency:50,scaling:1.0",
}
PRESETS = ["vera", "ia3", "oft", "lokr", "miss", "adalora"]
# The presets, and one type of each other kind: shared parameters, stored indices, and layers that replace norms.
BY_DEFAULT = {*PRESETS, "vblora", "shira", "ln_tuning"}
TYPES = [kind if kind in BY_DEFAULT else pytest.param(kind, marks=pytest.mark.full) for kind in SUPPORTED_TYPES]
IDS = torch.tensor([[5, 9, 30, 7, 200, 11]])


def job(kind, *overrides):
    options = [f"method.options={{{OPTIONS[kind]}}}"] if kind in OPTIONS else []
    common = ("train.batch_size=3", "train.max_steps=3", "train.micro_batch_tokens=70", "optimizer.lr=3e-3")
    return ("method=peft", f"method.type={kind}", *options, *common, f"data.path={stage_rows('sft', 7)}", *overrides)


def build_plain(folder, loop):
    """Returns PEFT's own model, with our adapter's config and values."""
    adapter = loop.executor.engine.policy.adapter
    config = peft.PeftConfig.from_peft_type(**adapter.active_peft_config.to_dict())
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"), config)
    model.load_state_dict(adapter.state_dict())
    return model


def test_every_type_of_the_installed_peft_is_either_supported_or_rejected(harness):
    assert {kind.value.lower() for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING} <= {
        *SUPPORTED_TYPES,
        *REFUSED_TYPES,
        "lora",
    }
    for kind, reason in REFUSED_TYPES.items():
        assert reason in harness.refusal("method=peft", f"method.type={kind.upper()}")


@pytest.mark.slow
@pytest.mark.parametrize("kind", SUPPORTED_TYPES)
def test_packed_loss_and_gradients_equal_those_of_peft(harness, models, kind):
    loop = harness.loop(*job(kind))
    assert isinstance(loop.executor.collator, PackedCollator)
    torch.manual_seed(1)
    for _, parameter in loop.executor.engine.policy.trainable_parameters():  # or most gradients would be zero
        parameter.data += 0.02 * torch.randn_like(parameter)
    plain = build_plain(models(), loop)
    metrics, gradients = compute_loss_and_gradients(loop)
    if kind == "osf":  # PEFT projects the gradients during the backward pass, and we do so before the update
        loop.method.before_update(1, EngineTensors(loop.executor.engine))
        gradients = {name: loop.executor.engine.policy.lm.get_parameter(name).grad for name in gradients}
    loss = sft_loss(plain, loop.batches.at(1))
    expected = compute_gradients(plain.get_base_model(), loss)
    assert all(gradient.any() for gradient in expected.values())
    assert_equal((metrics["loss"], gradients), (loss.item(), expected))


@pytest.mark.slow
@pytest.mark.parametrize("kind", TYPES)
def test_a_run_resumes_exactly_and_every_reader_gets_what_was_trained(harness, tmp_path, kind):
    live = {}

    def record_and_write(engine, *arguments):
        live["logits"] = engine.policy.unpacked_lm().eval()(input_ids=IDS).logits.detach()
        write_final_model(engine, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("harness.training.run.write_final_model", record_and_write)
        run = harness.train(*job(kind, "train.save_every=1", "train.keep_checkpoints=null"))
    assert_same_run(harness.train(*job(kind, f"run.resume={run.checkpoint(1)}")), run)
    readers = [load_plain(run.model), api.load(run.path)[0], api.load(run.checkpoint(3))[0]]
    assert harness.command("export", run.path, tmp_path / "adapter").status == 0, harness.last.err
    readers.append(load_plain(tmp_path / "adapter"))
    if harness.command("export", run.path, tmp_path / "merged", "--merge").status == 0:
        readers.append(load_plain(tmp_path / "merged"))
    else:
        assert kind == "beft" and "PEFT cannot" in harness.last.err
    for model in readers:
        torch.testing.assert_close(model(input_ids=IDS).logits, live["logits"], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [kind if kind == "vblora" else pytest.param(kind, marks=pytest.mark.full) for kind in SUPPORTED_TYPES]
)
def test_two_ranks_equal_one_process_and_resume_exactly(harness, models, tmp_path, kind):
    """The support table's tests have the presets. VB-LoRA has tensors that several layers use."""
    engines = ("ddp", "fsdp")
    ways = (("whole",), ("resumed", "@stop=2"), ("resumed",), ("half", "train.precision=bf16"))
    train_on_ranks(
        tiny(
            models(),
            *job(
                kind, "optimizer.eps=1e-3", f"engine={engine}", f"run.dir={tmp_path / f'{name}-{kind}-{engine}'}", *more
            ),
        )
        for engine in engines
        for name, *more in ways
    )
    alone = harness.train(*job(kind, "optimizer.eps=1e-3"))
    for engine in engines:
        whole, resumed, half = (
            RunOutputs(tmp_path / f"{name}-{kind}-{engine}") for name in ("whole", "resumed", "half")
        )
        try:
            assert_same_run(resumed, whole)
            assert_equal((whole.results(), whole.weights()), (alone.results(), alone.weights()))
            assert half.column("train/loss") == pytest.approx(alone.column("train/loss"), rel=0.03)
        except AssertionError as error:
            raise AssertionError(f"{kind} on {engine}") from error


@pytest.mark.slow
@pytest.mark.parametrize("kind", TYPES)
def test_a_base_in_half_precision_or_in_4_bits_gives_a_result_that_loads(harness, models, kind):
    run = harness.train(
        *job(kind, f"model.name={models(dtype=torch.bfloat16)}", "model.quantization.bits=4", "data.eval_fraction=0.3")
    )
    assert harness.command("eval", run.path, "engine.device=cpu").status == 0, harness.last.err
    assert run.record["evaluations"][0]["metrics"]["eval/loss"] == pytest.approx(run.record["metrics"]["eval/loss"])


@pytest.mark.slow
def test_adalora_trains_and_prunes_as_it_does_in_peft(harness, models):
    options = "method.options={init_r:6,target_r:3,tinit:1,tfinal:2}"
    loop = harness.loop(*job("adalora", options, "train.max_steps=7", "schedule=constant", "train.max_grad_norm=0.5"))
    plain = build_plain(models(), loop)
    trainable = [parameter for parameter in plain.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=3e-3, weight_decay=0)
    for step in range(1, 8):
        metrics = loop.step(step)
        # PEFT adds its penalty to the model's own loss, so the difference of the two is that penalty.
        penalty = plain(input_ids=IDS, labels=IDS).loss - plain.get_base_model()(input_ids=IDS, labels=IDS).loss
        (sft_loss(plain, loop.batches.at(step)) + penalty).backward()
        torch.nn.utils.clip_grad_norm_(trainable, 0.5)
        optimizer.step()
        plain.base_model.update_and_allocate(step)
        optimizer.zero_grad()
        assert 0.5 * metrics["train/orthogonality_penalty"] == pytest.approx(penalty.item(), rel=1e-4)
    ours = dict(loop.executor.engine.policy.lm.named_parameters())
    theirs = dict(plain.get_base_model().named_parameters())
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    kept = sum(int(value.count_nonzero()) for name, value in ours.items() if ".lora_E." in name)
    assert (kept, metrics["train/mean_rank"]) == (3 * 14, 3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method=peft", "needs method.type"),
        ("method=peft method.type=verra", "Did you mean vera?"),
        ("method=peft method.type=lora", "method=lora"),
        ("method=vera method.options.d_inital=1", "VeraConfig has no such option. Did you mean d_initial?"),
        ("method=vera method.options.r=many", "method.options.r=many: should be a valid integer"),
        ("method=vera method.options.target_modules=[q_proj]", "Use method.target"),
        ("method=oft method.options.r=4", "OFTConfig rejects it"),
        ("method=miss method.options.r=64", "PEFT rejects"),
        ("method=adalora method.options.target_r=12", "Make init_r the larger"),
        ("method=adalora method.options.tfinal=9 train.max_steps=5", "budgeting phase"),
        ("method=ia3 method.trainable=1000", "no rank"),
        ("method=vera method.trainable=1000 method.options.r=4", "Keep one"),
        ("method=lora method.trainable=1000 method.rank=4", "Keep one"),
        ("method=vera engine=zero2", "Use engine=fsdp"),
    ],
)
def test_mistakes_are_rejected_before_the_weights_load(harness, models, tmp_path, overrides, message):
    weightless = shutil.copytree(models(), tmp_path / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    assert message in harness.refusal(f"model.name={weightless}", *overrides.split())


@pytest.mark.slow
def test_ia3_scales_the_keys_the_values_and_the_mlp_of_each_family(harness, models):
    for family, expected in (("llama", {"k_proj", "v_proj", "down_proj"}), ("gpt2", {"c_attn", "c_proj"})):
        run = harness.train("method=ia3", f"model.name={models(family)}", "train.max_steps=1")
        config = json.loads((run.model / "adapter_config.json").read_text())
        assert {name.rpartition(".")[2] for name in config["target_modules"]} == expected
        assert (
            all(".mlp." in name for name in config["feedforward_modules"]) and len(config["feedforward_modules"]) == 2
        )


@pytest.mark.slow
def test_a_later_run_merges_the_adapter_and_starts_from_its_outputs(harness):
    first = harness.train(*job("vera", "data.eval_fraction=0.3"))
    for method in ("lora", "lokr"):
        data = (f"data.path={stage_rows('sft', 7)}", "data.eval_fraction=0.3")
        second = harness.train(f"model.name={first.path}", f"method={method}", "train.max_steps=1", *data)
        assert second.column("eval/loss")[0] == pytest.approx(first.column("eval/loss")[-1], abs=1e-5)
        assert_equal(load_plain(second.model)(input_ids=IDS).logits, api.load(second.path)[0](input_ids=IDS).logits)


def test_a_stage_without_dropout_turns_off_that_of_the_adapter(harness):
    options = "method.options={rank_dropout:0.5,module_dropout:0.5,init_weights:false}"
    policy = harness.loop("method=lokr", options).executor.engine.policy.train()
    with policy.without_dropout():
        assert torch.equal(policy.unpacked_lm()(IDS).logits, policy.lm(IDS).logits)
    assert not torch.equal(policy.lm(IDS).logits, policy.lm(IDS).logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "key"),
    [("lora", "rank"), ("dora", "rank"), ("lora_fa", "rank"), ("vera", "options.r"), ("adalora", "options.init_r")],
)
def test_a_budget_picks_the_nearest_rank(harness, method, key):
    def count(*overrides):
        policy = harness.loop(f"method={method}", *overrides).executor.engine.policy
        return sum(parameter.numel() for _, parameter in policy.trainable_parameters())

    counts = {rank: count(f"method.{key}={rank}") for rank in (3, 4)}
    for share, rank in ((0.4, 3), (0.6, 4)):
        assert count(f"method.trainable={counts[3] + share * (counts[4] - counts[3])}") == counts[rank]


@pytest.mark.slow
def test_a_run_with_a_budget_equals_one_with_that_rank_and_resumes(harness):
    common = ("train.max_steps=2", "train.save_every=1", "train.keep_checkpoints=null")
    run = harness.train("method.trainable=3e3", *common)
    assert "method.rank=3, with 2,784 parameters" in harness.last.out
    assert run.record["parameters"]["trainable"] == 2784
    assert_same_run(run, harness.train("method.rank=3", *common))
    assert_same_run(run, harness.train("method.trainable=3e3", f"run.resume={run.checkpoint(1)}", *common))


@given(st.integers(0, 5000), st.integers(1, 900), st.sampled_from([1, 2]), st.integers(1, 400), st.floats(1, 1e6))
def test_the_search_finds_the_nearest_count(fixed, factor, power, widest, budget):
    def count(size):
        return fixed + factor * min(size, widest) ** power

    nearest = min(abs(count(size) - budget) for size in range(1, 401))
    assert abs(count(find_nearest(count, budget)) - budget) == nearest
