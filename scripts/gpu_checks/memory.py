"""Checks the peak memory that `harness plan` predicts against that of a real run."""

import gc
from functools import partial

import torch

from gpu_checks.check import Skipped
from gpu_checks.jobs import STEPS, TOLERANCES, assert_close_runs, build_overrides, select_cases, train_case
from gpu_checks.large_model import save_large_model, write_long_pairs
from harness.distributed.devices import DeviceSpec, get_device_memory, select_device
from harness.training.memory.plan import PLAN_ERROR, MemoryPlanner
from harness.training.setup.run_spec import load_run_spec
from tests.support.runs import compose_settings

CASES = [
    "llama sft method=lora",
    "qwen3_moe sft method=lora",
    "llama sft method=lora train.offload_activations=true",
    "llama dpo method=lora",
    "llama sft method=lora train.gradient_checkpointing=true",
    "llama sft method=qlora",
    "qwen3_moe sft method=qlora",
    "qwen3_5 sft method=lora train.gradient_checkpointing=true",
    "llama sft method=full",
]


def list_checks(device, small):
    for index, case in enumerate(select_cases(CASES, small)):
        yield case, partial(_compare, case, device, small)
        if index == 2:
            yield "a step that runs out of memory", partial(_run_out_of_memory, device)


def _run_out_of_memory(device):
    """Allows the process less memory than its micro-batches need, without telling the planner."""
    if device != "cuda":
        raise Skipped("needs a GPU")
    case = "llama sft method=lora"
    overrides = _list_overrides(case, device, small=False)
    expected = train_case(case, *overrides)
    _free_memory()
    allowed = 0.6 * expected.column("perf/peak_memory_gib")[-1] * 2**30
    torch.cuda.set_per_process_memory_fraction(allowed / get_device_memory(select_device(device, 0)))
    try:
        run = train_case(case, *overrides)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "ran out of memory" in run.log_file.read_text(encoding="utf-8"), "the limit was not reached"
    return {"difference": assert_close_runs(TOLERANCES["bf16"], run, expected)}


def _free_memory():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def _list_overrides(case, device, small):
    rows = write_long_pairs(16 * STEPS, words=10 if small else 600)
    model = save_large_model(device, small, family=case.split()[0])
    overrides = [f"engine.device={device}", f"model.name={model}", f"data.path={rows}", "data.max_length=8192"]
    overrides += ["train.batch_size=16", "train.micro_batch_tokens=16384"]
    return [*overrides, "train.save_every=null", "train.keep_checkpoints=0"]


def _compare(case, device, small):
    overrides = _list_overrides(case, device, small)
    spec = load_run_spec(compose_settings(*build_overrides(case, *overrides)))
    devices = DeviceSpec(1, get_device_memory(select_device(device, 0)), are_gpus=device == "cuda")
    planned = MemoryPlanner(spec).plan(spec.settings, devices).memory
    if device == "cuda":
        _free_memory()
    run = train_case(case, *overrides)
    measured = run.column("perf/peak_memory_gib")[-1]
    # On a CPU the peak is that of the whole process.
    error = planned.peak / 2**30 / measured - 1
    assert device == "cpu" or abs(error) <= PLAN_ERROR, f"it took {measured:.1f} GiB, and the plan is {error:+.0%} off"
    speed = {name: run.column(f"perf/{name}")[-1] for name in ("tokens_per_second", "tflops_per_device")}
    return {"planned GiB": planned.peak / 2**30, "measured GiB": measured, **speed}
