"""Checks the compiled functions of fused layers, and `train.compile`, against the padded, uncompiled baseline."""

from functools import partial

import torch

from gpu_checks.jobs import TOLERANCES, assert_close_runs, select_cases, train_baseline, train_case
from harness.models.fused import mlp, norms, rotary
from harness.models.fused.gpu_kernels import GpuKernel

# Under autocast, the residual stream is in fp32 in full fine-tuning, and in bf16 with an adapter.
CASES = ["llama sft method=lora", "llama sft method=full"]


def list_checks(device, small):
    yield "small functions", partial(_check_small_functions, device)
    for case in select_cases(CASES, small):
        yield case, partial(_compare, case, device, small)


def _check_small_functions(device):
    """A run would fall back from a function that does not compile or is wrong, and so hide it."""
    precision = "bf16" if device == "cuda" else "fp32"
    run = train_case(CASES[1], f"engine.device={device}", f"train.precision={precision}")
    kernels = [each for module in (mlp, norms, rotary) for each in vars(module).values() if isinstance(each, GpuKernel)]
    failures = {kernel.plain.__name__: kernel.failure for kernel in kernels if kernel.failure}
    assert not failures, f"they run uncompiled: {failures}"
    return {"baseline": assert_close_runs(TOLERANCES[precision], run, train_baseline(CASES[1]))}


def _compare(case, device, small):
    """The small check traces the layers, and generates no code for them."""
    precision = "bf16" if device == "cuda" else "fp32"
    with torch.compiler.set_stance(force_backend="eager" if small else None):
        run = train_case(case, f"engine.device={device}", f"train.precision={precision}", "train.compile=true")
    difference = assert_close_runs(TOLERANCES[precision], run, train_baseline(case))
    return {"baseline": difference, "seconds": run.column("perf/step_seconds")}
