"""Measures one trainer on one workload, in a new process."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TypedDict

from benchmarks.measuring import read_process_bytes
from benchmarks.trl_comparison.workload import TrainingResult, Workload

HARNESS = "harness"
TRL_TUNED = "TRL tuned"
TRL_DEFAULTS = "TRL defaults"
LLAMA_FACTORY = "LLaMA-Factory tuned"
UNSLOTH = "Unsloth"
PEER_MODULES = {LLAMA_FACTORY: "run_llama_factory", UNSLOTH: "run_unsloth"}
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
# What each trainer would otherwise import while it is being timed.
HARNESS_LATE_IMPORTS = ("matplotlib.figure", "pandas", "peft.tuners.lora.bnb")
TRL_LATE_IMPORTS = ("deepspeed",)
MATMUL_SIZES = {"cpu": (1024, 2048), "cuda": (4096, 8192)}


class Measurement(TypedDict):
    """The time and memory of one run."""

    seconds: float
    """From after the imports until the adapter is saved."""
    step_seconds: list[float]
    peak_bytes: int
    first_loss: float | None
    flops: float
    """The FLOPs that the steps needed. This and `matmul_rate` are 0 for the other trainers."""
    matmul_rate: float


def measure_in_new_process(workload: Workload, trainer: str, changes: list[str], python: str) -> Measurement:
    environment = dict(os.environ)
    repository = str(Path(__file__).parents[2])
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [repository, os.environ.get("PYTHONPATH")]))
    environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if trainer not in (HARNESS, TRL_DEFAULTS):
        environment |= KEEP_FREED_MEMORY
    command = [python, "-m", __name__, json.dumps([asdict(workload), trainer, changes])]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{trainer} failed:\n{process.stderr[-3000:]}")
    return json.loads(process.stdout.splitlines()[-1])


def _import_trainer(trainer: str) -> Callable[[Workload, Path, list[str]], TrainingResult]:
    if trainer == HARNESS:
        from harness.tracking.console import setup_logging

        setup_logging(muted=True)
        from benchmarks.trl_comparison import run_harness

        _import_if_installed(HARNESS_LATE_IMPORTS)
        return run_harness.run

    if trainer in PEER_MODULES:
        return importlib.import_module(f"benchmarks.trl_comparison.{PEER_MODULES[trainer]}").run

    from benchmarks.trl_comparison import run_trl

    _import_if_installed(TRL_LATE_IMPORTS)
    return partial(run_trl.run, tuned=trainer == TRL_TUNED)


def _import_if_installed(names: tuple[str, ...]) -> None:
    for name in names:
        with suppress(ImportError):
            importlib.import_module(name)


def _measure(workload: Workload, trainer: str, changes: list[str]) -> Measurement:
    run = _import_trainer(trainer)
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        result = run(workload, Path(folder), changes)
        seconds = time.perf_counter() - started
    if result.epochs != 1:
        raise RuntimeError(f"{trainer} trained for {result.epochs} epochs, and not for one.")
    import torch

    return Measurement(
        seconds=seconds,
        step_seconds=result.step_seconds,
        peak_bytes=torch.cuda.max_memory_allocated() if workload.device == "cuda" else read_process_bytes("VmHWM"),
        first_loss=result.first_loss,
        flops=result.flops or 0,
        matmul_rate=_measure_matmul_rate(workload) if trainer == HARNESS else 0,
    )


def _measure_matmul_rate(workload: Workload) -> float:
    """Returns the device's best rate on large square matrices, in FLOP/s."""
    import torch

    dtype = torch.bfloat16 if workload.precision == "bf16" else torch.float32
    rates = []
    for size in MATMUL_SIZES[workload.device]:
        square = torch.randn(size, size, device=workload.device).to(dtype)
        for other in (square, square.T) * 3:
            started = time.perf_counter()
            (square @ other)[0, 0].item()  # which waits for the device
            rates.append(2 * size**3 / (time.perf_counter() - started))
    return max(rates)


if __name__ == "__main__":
    fields, *arguments = json.loads(sys.argv[1])
    print("\n" + json.dumps(_measure(Workload(**fields), *arguments)))
