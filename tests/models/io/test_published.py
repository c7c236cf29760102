"""Models load in the forms in which they are published: inside an image-text class, or stored quantized."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from harness import api
from harness.export.loading_snippet import make_loading_snippet
from tests.support.reference import assert_equal
from tests.support.tiny.language_models import DECODER, ROUTED, load_plain, make_tokenizer, save_model
from tests.support.tiny.multimodal import make_multimodal_model

IDS = torch.tensor([[5, 9, 30, 7, 200, 11]])
WIDE = DECODER | {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def run_snippet(folder):
    scope = {}
    exec(make_loading_snippet(folder, str(folder), is_reward_model=False, trust_remote_code=False).script, scope)
    return scope["model"]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "method"), [("mistral3", "full"), ("qwen3_vl", "lora")])
def test_the_text_model_of_an_image_text_class_trains_and_loads_in_that_class(harness, models, family, method):
    folder = make_multimodal_model(models, family)
    sampling = ("eval.samples.prompts=[hello]", "eval.max_new_tokens=2")
    run = harness.train(f"model.name={folder}", f"method={method}", "train.max_steps=2", "optimizer.lr=0.01", *sampling)
    assert run.record["forward_path"]["packing"]
    original = AutoModelForImageTextToText.from_pretrained(folder)
    loaded = run_snippet(run.model)
    assert_equal(loaded(input_ids=IDS).logits, api.load(run.path)[0](input_ids=IDS).logits)
    assert not torch.allclose(loaded(input_ids=IDS).logits, original(input_ids=IDS).logits, atol=1e-3)
    if method == "full":
        assert_equal(loaded.model.vision_tower.state_dict(), original.model.vision_tower.state_dict())
        text = [*original.model.language_model.parameters(), *original.lm_head.parameters()]
        assert run.record["parameters"]["trainable"] == sum(parameter.numel() for parameter in set(text))


def store_as(folder, stored, plain, quantization_config):
    """Writes two folders: one with the stored tensors, and one with the values that those stand for."""
    twin = shutil.copytree(folder, folder.with_name("twin"))
    save_file(plain, twin / "model.safetensors", {"format": "pt"})
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))
    return twin


def store_in_fp8(folder):
    """Each block of 16 by 16 weights has a scale, as in DeepSeek's and Qwen's files."""
    plain = load_file(save_model(folder, "qwen3_moe", WIDE | ROUTED, dtype=torch.bfloat16) / "model.safetensors")
    stored = dict(plain)
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        scales = 2.0 ** torch.randint(-8, -5, [side // 16 for side in plain[name].shape])
        expanded = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        stored |= {name: (plain[name] / expanded).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        plain[name] = (stored[name].float() * expanded).bfloat16()
    options = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [16, 16]}
    return store_as(folder, stored, plain, options)


def store_in_mxfp4(folder):
    """Each 32 weights have a power of two as their scale, and a byte holds two of them, the first in its low bits."""
    options = WIDE | {"num_local_experts": 4, "num_experts_per_tok": 2}
    plain = load_file(save_model(folder, "gpt_oss", options, dtype=torch.bfloat16) / "model.safetensors")
    stored = dict(plain)
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        exponents = torch.randint(120, 124, codes.shape[:3], dtype=torch.uint8)
        stored |= {f"{name}_blocks": codes[..., ::2] + 16 * codes[..., 1::2], f"{name}_scales": exponents}
        values = FP4_VALUES[codes.long()] * 2.0 ** (exponents[..., None] - 127.0)
        plain[name] = values.flatten(2).mT.bfloat16().contiguous()
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return store_as(folder, stored, plain, {"quant_method": "mxfp4", "modules_to_not_convert": skipped})


def store_by_bitsandbytes(folder, **options):
    from bitsandbytes import functional

    twin = save_model(folder.with_name("twin"), "llama", WIDE, dtype=torch.bfloat16)
    model = AutoModelForCausalLM.from_pretrained(
        twin, quantization_config=BitsAndBytesConfig(**options), device_map="cpu"
    )
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    plain = {name: tensor.clone() for name, tensor in load_file(twin / "model.safetensors").items()}
    for name, weight in model.named_parameters():
        if weight.dtype == torch.int8:
            plain[name] = functional.int8_vectorwise_dequant(weight.data, weight.SCB).bfloat16()
        elif weight.dtype == torch.uint8:
            plain[name] = functional.dequantize_4bit(weight.data, weight.quant_state).bfloat16()
    save_file(plain, twin / "model.safetensors", {"format": "pt"})
    return twin


FORMATS = {
    "fp8": store_in_fp8,
    "mxfp4": store_in_mxfp4,
    "nf4": lambda folder: store_by_bitsandbytes(
        folder, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "int8": lambda folder: store_by_bitsandbytes(folder, load_in_8bit=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_stored_quantized_weights_train_as_the_values_that_they_stand_for(harness, tmp_path, name):
    folder = tmp_path / "stored"
    twin = FORMATS[name](folder)
    for method in ("full", "lora"):
        job = (f"method={method}", "train.max_steps=1", "train.batch_size=2", "data.eval_fraction=0")
        expected = harness.train(f"model.name={twin}", *job)
        run = harness.train(f"model.name={folder}", *job)
        assert "is dequantized" in harness.last.out
        assert_equal((run.results(), run.weights()), (expected.results(), expected.weights()))
        assert harness.command("export", run.path, tmp_path / method, "--merge").status == 0, harness.last.err
        assert "quantization_config" not in (tmp_path / method / "config.json").read_text()
        logits = [model(input_ids=IDS).logits for model in (load_plain(tmp_path / method), load_plain(expected.model))]
        torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mistral3", "qwen3_5"])
def test_an_image_text_model_in_fp8_with_one_scale_for_each_matrix_is_dequantized(harness, models, tmp_path, family):
    folder = shutil.copytree(make_multimodal_model(models, family), tmp_path / "stored")
    plain = load_file(folder / "model.safetensors")
    stored = dict(plain)
    for name in [name for name in plain if "language_model" in name and ".mlp." in name]:
        stored[name] = (plain[name] * 64).to(torch.float8_e4m3fn)
        stored |= {
            f"{name}_scale_inv": torch.tensor(1 / 64),
            name.replace("weight", "activation_scale"): torch.tensor(1.0),
        }
        plain[name] = stored[name].float() / 64
    assert len(stored) > len(plain)
    twin = store_as(
        folder, stored, plain, {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    )
    actual, expected = (harness.train(f"model.name={each}", "train.max_steps=1") for each in (folder, twin))
    assert_equal((actual.results(), actual.weights()), (expected.results(), expected.weights()))


def test_another_stored_format_is_refused_by_name(harness, models, tmp_path):
    folder = shutil.copytree(models(), tmp_path / "awq")
    store_as(folder, {}, {}, {"quant_method": "awq", "bits": 4})
    assert "stored quantized by awq" in harness.refusal(f"model.name={folder}")
