"""Checks every engine against the baseline, and resumes each run: on up to four ranks, as there are devices."""

from functools import partial
from importlib import import_module

import torch

from gpu_checks.check import Skipped
from gpu_checks.jobs import STEPS, TOLERANCES, assert_close_runs, build_overrides, get_outputs, train_baseline
from tests.support.distributed import train_on_ranks

CASES = {
    "llama sft method=full": "fp32",
    "mistral dpo method=lora": "bf16",
    "qwen3_moe sft method=lora": "fp16",
    "llama grpo method=lora": "fp32",
}
QLORA_CASES = {"llama_wide sft method=qlora": "bf16", "qwen3_moe sft method=qlora": "bf16"}
SPLIT_CASES = {"mistral dpo method=lora": "bf16", "gpt_oss sft method=full": "bf16", "qwen3_5 sft method=lora": "fp32"}
# The runs of one check share their processes, because starting those takes longer than the runs.
CHECKS = [
    (("fsdp", "ddp"), CASES, 1),
    (("fsdp engine.context_parallel=2", "ddp engine.context_parallel=2"), SPLIT_CASES, 2),
    (("fsdp",), QLORA_CASES, 1),
    (("fsdp engine.shard_size=2",), CASES, 4),
    (("fsdp engine.offload=true",), {case: kind for case, kind in CASES.items() if kind != "fp16"}, 1),
    (("zero1", "zero2", "zero3"), CASES, 1),
]
"""The engines, the cases with their precision, and the fewest ranks that they need."""
RESUME_TOLERANCE = 0.01  # a GPU sums in no fixed order


def list_checks(device, small):
    devices = 4 if device == "cpu" else torch.cuda.device_count()
    for engines, cases, fewest in [(("fsdp",), {"llama sft method=full": "fp32"}, 1)] if small else CHECKS:
        size = max(fewest, min(2, devices))
        name = f"{', '.join(engines)}{', with QLoRA' * (cases is QLORA_CASES)}; ranks: {size}"
        yield name, partial(_compare, engines, cases, device, size, devices)


def _compare(engines, cases, device, size, devices):
    if size > devices:
        raise Skipped(f"needs {size} GPUs")
    if "zero1" in engines:
        import_module("deepspeed")
    jobs = {}
    for case, precision in cases.items():
        for engine in engines:
            common = (f"engine.device={device}", f"train.precision={precision}", *f"engine={engine}".split())
            whole = build_overrides(case, *common)
            jobs[case, engine] = whole, build_overrides(case, *common, f"run.resume={get_outputs(whole).checkpoint(2)}")
    train_on_ranks([overrides for pair in jobs.values() for overrides in pair], size)
    differences = {}
    for (case, engine), pair in jobs.items():
        whole, resumed = map(get_outputs, pair)
        steps = STEPS if cases[case] == "fp32" else 1
        differences[f"{case}, {engine}"] = {
            "baseline": assert_close_runs(TOLERANCES[cases[case]], whole, train_baseline(case), steps),
            "resumed": assert_close_runs(0 if device == "cpu" else RESUME_TOLERANCE, resumed, whole),
        }
    return differences
