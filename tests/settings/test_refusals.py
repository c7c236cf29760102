"""The combinations that LLaMA-Factory rejects. Each is refused here, cannot be written, or is made to work."""

import math
import shutil

import pytest
import torch

from harness.core.errors import UserError
from harness.engines.precision import choose_precision
from tests.support.reference import assert_equal


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method=galore method.projection=lft", "Did you mean left? Choices: full, left, reverse_std, right, std."),
        ("method=badam method.order=up", "Choices: ascending, descending, fixed, random."),
        ("method=badam method.mode=block", "Choices: layer, ratio."),
        ("method=qlora model.quantization.type=int4", "Choices: fp4, nf4."),
        ("model.quantization.bits=3", "model.quantization.bits=3: should be 4 or 8"),
        ("model.quantization.bit=4", "Did you mean model.quantization.bits?"),
        ("model.quantization={bits:8,double:false}", "double works only with model.quantization.bits=4"),
        ("stage=dpo stage.ref_model=a/b stage.ref_bits=2", "stage.ref_bits=2: should be 4 or 8"),
        ("stage=dpo stage.loss=hinge stage.label_smoothing=0.1", "works only with stage.loss=sigmoid"),
        ("method=full method.llama_pro=true", "method.llama_pro does not apply to method=full"),
        ("method=lora method.update_interval=5", "does not apply to method=lora. Remove it, or use method=galore."),
        ("method=lora method.switch_interval=5", "does not apply to method=lora. Remove it, or use method=badam."),
        ("method=galore method.switch_interval=5", "does not apply to method=galore"),
        ("method=full method.lr_ratio=16", "does not apply to method=full. Remove it, or use method=lora."),
        ("method=freeze method.pissa=true", "does not apply to method=freeze. Remove it, or use method=lora."),
        ("train.precision=[pure_bf16,fp16]", "train.precision: there is no"),
        ("method=galore engine=zero2", "it takes the SVD of each whole gradient. Use engine=fsdp or engine=ddp."),
        ("method=badam engine=zero1", "it changes which layer trains. Use engine=ddp or engine=fsdp."),
        ("method=galore method.layerwise=true engine=fsdp", "Use engine=ddp with one process."),
        ("method=galore method.layerwise=true cluster=slurm cluster.nodes=2", "Use engine=ddp with one process."),
        ("method=full model.quantization.bits=4", "makes weights that cannot train. Use method=lora or"),
        ("method=galore model.quantization.bits=8", "makes weights that cannot train. Use method=lora or"),
        ("method=pissa model.quantization.bits=4", "Remove model.quantization.bits."),
        ("method=qlora engine=zero3", "Use engine=fsdp or engine=zero2"),
        ("method=qlora model.expand_layers=1", "does not work with model.expand_layers"),
        ("model.router_loss=0.01", "a llama model has no routers"),
    ],
)
def test_it_is_refused_with_no_weights_at_hand(harness, models, tmp_path, overrides, message):
    weightless = shutil.copytree(models(), tmp_path / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    assert message in harness.refusal(f"model.name={weightless}", *overrides.split())


def test_pure_bf16_needs_a_gpu_that_has_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    with pytest.raises(UserError, match=r"pure_bf16: this GPU has no bfloat16\. Use fp16 or fp32"):
        choose_precision("pure_bf16", torch.device("cuda"))


@pytest.mark.slow
def test_a_quantized_base_takes_one_adapter_and_continues_it(harness):
    first = harness.train("method=qlora", "train.max_steps=1")
    for overrides in (
        f"model.adapters=[{first.path},{first.path}]",
        f"model.name={first.path} method.new_adapter=true",
    ):
        assert "a quantized model takes one adapter" in harness.refusal("method=qlora", *overrides.split())
    further = harness.train("method=qlora", f"model.name={first.path}", "train.max_steps=1", "optimizer.lr=0")
    assert_equal(further.weights(), first.weights())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["pissa", "qlora", "badam", "llama_pro"])
def test_the_reference_is_the_policy_at_step_0_whatever_the_method_did(harness, method):
    run = harness.train("stage=dpo", f"method={method}", "train.max_steps=1")
    assert_equal(run.column("train/loss"), [math.log(2)])


@pytest.mark.slow
def test_adapters_are_merged_under_any_other_method(harness):
    first = harness.train("train.max_steps=2", "optimizer.lr=0.01")
    for method in ("freeze", "galore", "badam"):
        run = harness.train(f"method={method}", f"model.adapters={first.path}", "train.max_steps=1")
        assert_equal(run.column("eval/loss")[0], first.column("eval/loss")[-1])
