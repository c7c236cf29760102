"""Routers and the other fp32 weights of a model in half precision, against what transformers loads and computes."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from harness.models.adapters.quantization import find_quantizable_layers
from harness.models.io.fp32_weights import stays_in_fp32
from harness.models.settings import QuantizationSettings
from harness.storage.checkpoint import Checkpoint
from harness.training.run import train_on_rank
from tests.support import distributed
from tests.support.exports import export_run
from tests.support.runs import RunOutputs, compute_loss_and_gradients, tiny
from tests.support.tiny.language_models import make_tokenizer
from tests.support.tiny.rows import stage_rows

ROUTER = "model.layers.0.mlp.gate"
DTYPES = {"bf16": torch.bfloat16, "pure_bf16": torch.bfloat16, "fp16": torch.float16}


def load_with_transformers(folder, dtype):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@pytest.mark.parametrize("family", ["glm_moe", "deepseek"])
@pytest.mark.parametrize("precision", DTYPES)
def test_frozen_tensors_are_those_that_transformers_loads(harness, models, family, precision):
    loop = harness.loop(f"model.name={models(family)}", f"train.precision={precision}", "method=lora")
    lm = loop.executor.engine.policy.lm
    actual = {name: tensor for name, tensor in lm.state_dict().items() if "lora_" not in name}
    expected = load_with_transformers(models(family), DTYPES[precision]).state_dict()
    torch.testing.assert_close(
        {name.replace(".base_layer", ""): actual[name] for name in actual}, expected, rtol=0, atol=0
    )
    in_fp32 = {name for name, tensor in actual.items() if tensor.dtype == torch.float32}
    assert f"{ROUTER}.e_score_correction_bias" in in_fp32
    assert {name for name in actual if stays_in_fp32(lm, name, DTYPES[precision])} == in_fp32


@pytest.mark.parametrize(
    ("family", "precision", "overrides"),
    [
        ("glm_moe", "bf16", "method=lora"),
        ("glm_moe", "fp16", "method=lora train.gradient_checkpointing=true"),
        ("glm_moe", "pure_bf16", "method=full"),
        ("deepseek", "bf16", "method=full train.gradient_checkpointing=true"),
        ("deepseek", "bf16", "method=qlora"),
        ("mixtral", "bf16", "method=lora model.router_loss=0.1"),
    ],
)
def test_a_router_computes_what_it_does_in_transformers(harness, models, family, precision, overrides):
    loop = harness.loop(f"model.name={models(family)}", f"train.precision={precision}", *overrides.split())
    calls = []
    router = loop.executor.engine.policy.lm.get_submodule(ROUTER)
    router.register_forward_hook(lambda _, inputs, outputs: calls.append((inputs[0].detach(), outputs)))
    compute_loss_and_gradients(loop)
    expected = load_with_transformers(models(family), DTYPES[precision]).get_submodule(ROUTER)
    assert calls
    for hidden, outputs in calls:
        torch.testing.assert_close(outputs, expected(hidden.to(expected.weight.dtype)), rtol=0, atol=0)


def test_layers_that_a_model_names_by_a_pattern_are_not_quantized(harness):
    policy = harness.loop("method=lora").executor.engine.policy
    policy.lm._keep_in_fp32_modules_strict = {"up_proj.weight"}
    policy.lm._keep_in_fp32_modules = {"layers.*.self_attn"}
    layers = [name for name, _ in find_quantizable_layers(policy, QuantizationSettings(bits=4))]
    assert layers == [f"model.layers.{n}.mlp.{name}.base_layer" for n in (0, 1) for name in ("gate_proj", "down_proj")]


@pytest.mark.slow
def test_a_checkpoint_with_the_routers_in_bf16_resumes(harness, models, monkeypatch):
    job = (f"model.name={models('glm_moe')}", "method=full", "train.precision=pure_bf16", "schedule=constant")
    with monkeypatch.context() as patch:
        patch.setattr("harness.engines.precision.stays_in_fp32", lambda *_: False)
        run = harness.train(*job, "train.max_steps=1")
    moment = f"lm.{ROUTER}.weight/exp_avg"
    assert Checkpoint.open(run.checkpoint(1)).parts["optimizer"][moment].dtype == torch.bfloat16
    harness.train(*job, "train.max_steps=2", into=run)
    assert Checkpoint.open(run.checkpoint(2)).parts["optimizer"][moment].dtype == torch.float32


SHARDED = ["fsdp", "zero2", "zero3 engine.offload=true", "fsdp train.precision=pure_bf16"]


@pytest.mark.slow
@pytest.mark.full
def test_sharded_engines_route_with_the_unrounded_weights(harness, models, tmp_path):
    rows = f"data.path={stage_rows('sft', 2)}"
    common = (rows, "train.precision=bf16", "train.batch_size=2", "train.max_steps=2", "train.save_every=1")
    common += ("optimizer=sgd", "optimizer.lr=1", "optimizer.momentum=0.5", "schedule=constant")
    common += ("train.max_grad_norm=null", "train.gradient_checkpointing=true", "train.keep_checkpoints=2")
    cases = []
    for index, engine in enumerate(SHARDED):
        job = tiny(models("glm_moe"), *common, *f"engine={engine}".split())
        cases.append([*job, "method=lora", "train.max_steps=1", f"run.dir={tmp_path}/frozen{index}"])
        cases.append([*job, "method=full", f"run.dir={tmp_path}/full{index}"])
        resume = f"run.resume={tmp_path}/full{index}/checkpoints/step-1"
        cases.append([*job, "method=full", resume, f"run.dir={tmp_path}/resumed{index}"])
    distributed.train_on_ranks(cases, module="tests.engines.test_fp32_weights")

    # The weights that the router must use: those that transformers loads, and then those of the checkpoint.
    loaded = load_with_transformers(models("glm_moe"), torch.bfloat16).get_submodule(ROUTER).weight.detach().float()
    alone = read_router_weight(harness.train(f"model.name={models('glm_moe')}", *common, "method=full"), 1)
    for index, engine in enumerate(SHARDED):
        frozen, full, resumed = (RunOutputs(tmp_path / f"{name}{index}") for name in ("frozen", "full", "resumed"))
        trained = read_router_weight(full, 1)
        assert read_used_weights(frozen) == [loaded.tolist()], engine
        assert read_used_weights(full)[:2] == [loaded.tolist(), trained.tolist()], engine
        assert torch.equal(read_router_weight(resumed, 2), read_router_weight(full, 2)), engine
        # In half precision, the engines agree on an update only roughly.
        assert (trained - alone).norm() < 0.25 * (alone - loaded).norm(), engine


def read_router_weight(run, step):
    return Checkpoint.open(run.checkpoint(step)).parts["weights"][f"lm.{ROUTER}.weight"]


def read_used_weights(run):
    return json.loads((run.path / "router.json").read_text())


def train_and_note_the_router(ranks, settings):
    """Runs on each rank. It checks every matmul of the first router, and records the distinct weights that it used."""
    weights = []
    routers = []

    def note(module, inputs, outputs):
        if "Router" in type(module).__name__ and module.weight.any():  # and not the zeroed copy that set-up probes
            routers.append(module)
        if routers and module is routers[0]:
            weight = module.weight.detach().float()
            hidden = inputs[0].detach().float()
            with torch.autocast("cpu", enabled=False):
                assert torch.equal(outputs[0], torch.nn.functional.linear(hidden.flatten(0, -2), weight))
            if weight.tolist() not in weights:
                weights.append(weight.tolist())

    with torch.nn.modules.module.register_module_forward_hook(note):
        train_on_rank(ranks, settings)
    if ranks.is_main:
        Path(settings.run.dir, "router.json").write_text(json.dumps(weights))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_saved_model_in_bf16_keeps_them_in_fp32(harness, models, method):
    base = Path("base").absolute()
    load_with_transformers(models("deepseek"), torch.bfloat16).save_pretrained(base)
    make_tokenizer().save_pretrained(base)
    job = ("train.max_steps=1", "train.batch_size=2", "data.eval_fraction=0", "train.precision=pure_bf16")
    run = harness.train(f"model.name={base}", f"method={method}", *job)
    folders = [export_run(harness, run.path, "--merge", "--dtype", "bf16")]
    if method == "full":
        folders += [run.model, export_run(harness, run.path, into="as_stored")]
    expected = {name: tensor.dtype for name, tensor in load_file(base / "model.safetensors").items()}
    assert set(expected.values()) == {torch.bfloat16, torch.float32}
    for folder in folders:
        assert {name: tensor.dtype for name, tensor in load_file(folder / "model.safetensors").items()} == expected
        assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"


if __name__ == "__main__":
    distributed.main(train_and_note_the_router)
