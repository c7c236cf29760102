"""LoRA's initialisations and LoRA-FA, against PEFT's own, which trains on a base that it has changed."""

import dataclasses
import json
import shutil

import peft
import pytest
import torch
from peft.optimizers import create_lorafa_optimizer
from peft.tuners.lora import config as lora_config
from peft.tuners.lora.astra import preprocess_astra
from peft.tuners.lora.corda import preprocess_corda
from transformers import AutoModelForCausalLM

from harness.methods.lora.settings import KEYS_BY_PEFT_FIELD, REFUSED_FIELDS, PeftOptions
from harness.training.seeding import seed_everything
from tests.support.distributed import train_on_ranks
from tests.support.reference import assert_equal, sft_loss
from tests.support.runs import RunOutputs, assert_same_run, tiny
from tests.support.tiny.language_models import load_plain
from tests.support.tiny.rows import stage_rows

LR = 1e-3
IDS = torch.tensor([[5, 9, 30, 7, 200, 11]])
OWN_CONFIGS = {
    "eva": peft.EvaConfig,
    "corda": lora_config.CordaConfig,
    "astra": lora_config.AstraConfig,
    "lora_ga": peft.LoraGAConfig,
}


def job(*overrides):
    common = ("method.rank=2", "train.batch_size=4", "train.max_steps=3", "schedule=constant", f"optimizer.lr={LR}")
    return (*common, "train.max_grad_norm=null", f"data.path={stage_rows('sft', 8)}", *overrides)


def to_inputs(sequences):
    rows = [torch.tensor(sequence.ids.tolist()) for sequence in sequences]
    labels = [row.where(torch.tensor(each.supervised), -100) for row, each in zip(rows, sequences, strict=True)]
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        "input_ids": pad(rows, True),
        "attention_mask": pad([row * 0 + 1 for row in rows], True),
        "labels": pad(labels, True, -100),
    }


def initialise_in_peft(folder, init, sequences):
    """Follows the recipes in PEFT's documentation."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    own = {f"{init}_config": OWN_CONFIGS[init]()} if init in OWN_CONFIGS else {}
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", init_lora_weights=init, **own)
    config.target_modules = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}

    def forward():
        return [model(**to_inputs([sequence])).loss for sequence in sequences]

    if init == "corda":
        preprocess_corda(model, config, forward)
    elif init == "astra":
        preprocess_astra(model, config, forward)
    elif init == "lora_ga":
        peft.preprocess_loraga(model, config, lambda: [loss.backward() for loss in forward()])
    adapted = peft.get_peft_model(model, config)
    if init == "eva":
        peft.initialize_lora_eva_weights(adapted, [to_inputs(sequences)], show_progress_bar=False)
    return adapted


@pytest.mark.slow
@pytest.mark.parametrize("init", ["eva", "corda", "astra", "lora_ga", "olora", "mica"])
def test_training_equals_that_of_peft_and_the_result_fits_the_unchanged_base(harness, models, init):
    overrides = job(f"method.peft.init_lora_weights={init}", "optimizer=sgd", "optimizer.lr=0.02")
    run = harness.train(*overrides)
    batches = harness.inputs(*overrides).batches
    sequences = [example.sequences[0] for step in (1, 2) for example in batches.at(step)]
    seed_everything(0, step=0, rank=0)  # LoRA-GA's SVD is randomised
    plain = initialise_in_peft(models(), init, sequences)
    optimizer = torch.optim.SGD([each for each in plain.parameters() if each.requires_grad], lr=0.02)
    losses = []
    for step in (1, 2, 3):
        loss = sft_loss(plain, batches.at(step))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert run.column("train/loss") == pytest.approx(losses, abs=1e-4)
    base = AutoModelForCausalLM.from_pretrained(models())(IDS).logits
    ours, theirs = (model(input_ids=IDS).logits - base for model in (load_plain(run.model), plain))
    assert (ours - theirs).norm() < 0.01 * theirs.norm()
    if init == "eva":
        assert len(set(json.loads((run.model / "adapter_config.json").read_text())["rank_pattern"].values())) > 1


@pytest.mark.slow
def test_data_initialisations_are_the_same_on_two_ranks_and_resume_without_the_cache(harness, models, tmp_path):
    cases = [("eva", "fsdp"), ("corda", "ddp"), ("lora_ga", "fsdp")]
    jobs = {
        init: job(
            f"method.peft.init_lora_weights={init}",
            "optimizer.eps=1e-3",
            "train.save_every=1",
            "train.keep_checkpoints=null",
        )
        for init, _ in cases
    }
    train_on_ranks(
        tiny(models(), *jobs[init], f"engine={engine}", f"run.dir={tmp_path / init}") for init, engine in cases
    )
    for init, _ in cases:
        shutil.rmtree(tmp_path / "cache" / "calibration", ignore_errors=True)
        alone = harness.train(*jobs[init])
        on_ranks = RunOutputs(tmp_path / init)
        assert_equal((on_ranks.results(), on_ranks.weights()), (alone.results(), alone.weights()))
        assert_same_run(harness.train(*jobs[init]), alone)
        assert "Computing" not in harness.last.out
        shutil.rmtree(tmp_path / "cache" / "calibration")
        assert_same_run(harness.train(*jobs[init], f"run.resume={alone.checkpoint(1)}"), alone)


@pytest.mark.slow
def test_loftq_starts_at_the_best_approximation_of_the_quantization_error(harness, models):
    policy = harness.loop(*job("method=qlora", "method.peft.init_lora_weights=loftq")).executor.engine.policy
    name = "model.layers.1.mlp.down_proj"
    layer = policy.lm.get_submodule(name)
    error = AutoModelForCausalLM.from_pretrained(models()).get_submodule(name).weight - layer.base_layer.weight
    best = torch.linalg.svdvals(error)[2:].norm()
    assert (error - layer.get_delta_weight("default")).norm().item() == pytest.approx(best.item(), rel=1e-3)


@pytest.mark.slow
def test_lora_fa_equals_the_optimizer_that_peft_has_for_it(harness, models, monkeypatch):
    monkeypatch.setattr("peft.optimizers.lorafa.is_bf16_available", lambda: False)
    loop = harness.loop(*job("method=lora_fa", "optimizer.eps=1e-6", "train.max_grad_norm=0.1"))
    adapter = loop.executor.engine.policy.adapter
    plain = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(models()), adapter.active_peft_config)
    plain.load_state_dict(adapter.state_dict())
    optimizer = create_lorafa_optimizer(plain, lr=LR)
    for step in (1, 2, 3):
        loop.step(step)
        sft_loss(plain, loop.batches.at(step)).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    assert_equal(adapter.state_dict(), plain.state_dict())
    assert all(value.any() for name, value in adapter.state_dict().items() if "lora_B" in name)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["init_lora_weights=nora", "use_bdlora={target_modules_bd_b:[proj],nblocks:2}"])
def test_other_variants_load_in_plain_peft(harness, option):
    run = harness.train(*job(f"method.peft.{option}", "data.eval_fraction=0.25"))
    held_out = list(harness.inputs(*job("data.eval_fraction=0.25")).dataset.examples("eval"))
    assert_equal(sft_loss(load_plain(run.model), held_out).item(), run.record["metrics"]["eval/loss"])


def test_every_field_of_lora_config_is_taken_or_rejected_with_the_reason(harness):
    fields = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    fields -= {field.name for field in dataclasses.fields(peft.PeftConfig)}
    assert fields <= {*PeftOptions.model_fields, *KEYS_BY_PEFT_FIELD, *REFUSED_FIELDS}
    for field, reason in REFUSED_FIELDS.items():
        assert reason in harness.refusal(f"method.peft.{field}=1")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method.peft.eva_config.rho=1", "needs method.peft.init_lora_weights=eva"),
        ("method.peft.init_lora_weights=eva method.peft.eva_config.roh=1", "Did you mean rho?"),
        ("method.peft.init_lora_weights=corda method.peft.corda_config.cache_file=a.pt", "pickle"),
        ("method.peft.init_lora_weights=pissa_niter_4", "method.pissa=true"),
        ("method.peft.init_lora_weights=loftq", "model.quantization.bits=4"),
        ("method=qlora method.peft.init_lora_weights=corda", "quantizing would change"),
        ("method.peft.init_lora_weights=lora_ga method.rank=9", "Lower method.rank"),
        (
            "method.peft.init_lora_weights=eva method.calibration_examples=1 method.rank=16 data.max_length=30",
            "Raise method.calibration_examples",
        ),
        ("method.calibration_examples=4", "uses data"),
        ("method=lora_fa method.pissa=true", "plain matrices"),
    ],
)
def test_mistakes_are_named(harness, overrides, message):
    assert message in harness.refusal(*overrides.split())
