"""Against transformers, PEFT and bitsandbytes' own layers."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from harness.models.adapters.quantized_layers import QuantizedLinear
from tests.support import reference
from tests.support.reference import assert_equal
from tests.support.runs import compute_loss_and_gradients
from tests.support.tiny.language_models import FAMILIES, load_plain, save_model

KINDS = {
    "model.quantization.bits=4": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
    },
    "model.quantization={bits:4,type:fp4,double:false}": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    "model.quantization.bits=8": {"load_in_8bit": True},
}
# With AVX-512, bitsandbytes' own layers are right only if their input width is a multiple of 64.
WHOLE_BLOCKS = {"llama": {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}, "gpt2": {"n_embd": 64}}


def quantized(folder, kind):
    config = BitsAndBytesConfig(**KINDS[kind], bnb_4bit_compute_dtype=torch.float32)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )


@pytest.mark.slow
@pytest.mark.default_cases(2)
@pytest.mark.parametrize(
    ("kind", "family", "dora"),
    [(kind, "llama_tied", False) for kind in KINDS]
    + [(next(iter(KINDS)), "gpt2", False), (next(iter(KINDS)), "llama", True)],
)
def test_loss_and_gradients_equal_the_libraries(harness, tmp_path, kind, family, dora):
    architecture, sizes = FAMILIES[family]
    base = save_model(tmp_path / "base", architecture, sizes | WHOLE_BLOCKS[architecture])
    run = harness.train(kind, f"model.name={base}", f"method.dora={dora}", "optimizer.lr=0.01", "train.max_steps=2")
    loop = harness.loop(kind, f"model.name={run.path}")
    means, gradients = compute_loss_and_gradients(loop)
    model = PeftModel.from_pretrained(quantized(base, kind), run.model, is_trainable=True).train()
    loss = reference.sft_loss(model, loop.batches.at(1))
    assert_equal((means["loss"], gradients), (loss.item(), reference.compute_gradients(model.base_model.model, loss)))
    plain = load_plain(run.model)
    unquantized = reference.token_log_probs(plain, loop.batches.at(1)[0].sequences[0])
    assert (unquantized - reference.token_log_probs(model, loop.batches.at(1)[0].sequences[0])).abs().max() > 1e-3


def test_dora_starts_at_the_quantized_base(harness):
    losses = [
        compute_loss_and_gradients(harness.loop("method=qlora", f"method.dora={dora}"))[0] for dora in (True, False)
    ]
    assert_equal(*losses)


@pytest.mark.slow
def test_evaluation_leaves_the_weights_as_they_are_and_what_trains_whole_is_not_quantized(harness):
    job = ("method=qlora", "method.extra_modules=layers.0.mlp", "train.precision=bf16", "train.max_steps=3")
    plain = harness.train(*job, "data.eval_fraction=0.1")
    evaluated = harness.train(*job, "data.eval_fraction=0.1", "train.eval_every=1")
    assert plain.column("train/loss") == evaluated.column("train/loss")
    assert plain.record["parameters"] == harness.train(*job, "model.quantization.bits=null").record["parameters"]
    names = {
        name
        for name, module in harness.loop(*job).executor.engine.policy.named_modules()
        if isinstance(module, QuantizedLinear)
    }
    assert len(names) == 11 and not any("layers.0.mlp" in name or "lm_head" in name for name in names)
