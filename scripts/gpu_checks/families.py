"""Checks mixtures of experts, hybrid models and the other kinds of attention, packed, against the baseline."""

from functools import partial

from gpu_checks.check import Skipped
from gpu_checks.jobs import TOLERANCES, assert_close_runs, select_cases, train_baseline, train_case
from harness.models.packing.sequence_layers import find_missing_kernels, get_mixers
from tests.support.tiny.language_models import load_plain

CASES = [
    "qwen3_moe sft method=lora",
    "qwen3_5 sft method=lora",
    "gpt_oss dpo method=full",
    "qwen3_moe sft method=qlora",
    "deepseek sft method=full model.router_loss=0.1",
    "gemma2 dpo method=lora",
    "llama4 dpo method=lora",
    "nemotron_h sft method=lora",
    "llama sft method=lora train.offload_activations=true",
    "qwen3_next sft method=full train.gradient_checkpointing=true",
    "granite_hybrid sft method=full",
    "lfm2 sft method=lora",
    "gpt_oss sft method=qlora model.quantization.bits=8",
]
HYBRIDS = ("qwen3_5", "nemotron_h", "lfm2")


def list_checks(device, small):
    for precision in ("bf16", "fp32"):
        for case in select_cases(CASES, small):
            yield f"{case}, {precision}", partial(_compare, case, device, precision)
    for family in () if small else HYBRIDS:
        yield f"the kernels of {family}", partial(_check_kernels, family, device)


def _compare(case, device, precision):
    run = train_case(case, f"engine.device={device}", f"train.precision={precision}")
    assert run.record["forward_path"]["packing"], f"it ran padded: {run.record['forward_path']['padding_reason']}"
    return {"baseline": assert_close_runs(TOLERANCES[precision], run, train_baseline(case), steps=1)}


def _check_kernels(family, device):
    """The runs above pass without the kernels too, so this says whether they were used."""
    case = f"{family} sft method=full"
    if missing := find_missing_kernels(get_mixers(load_plain(train_baseline(case).model))):
        raise Skipped(f"needs {' and '.join(missing)}")
    run = train_case(case, f"engine.device={device}", "train.precision=bf16")
    assert "row by row, because" not in run.log_file.read_text(encoding="utf-8"), "they failed the start-up probe"
    return {"baseline": assert_close_runs(TOLERANCES["bf16"], run, train_baseline(case), steps=1)}
