"""Measures the peak memory and the speed of every method, and compares the memory with `harness plan`'s estimate.

Each method trains in a new process. Its peak leaves out that process's size once the libraries are imported.
"""

import argparse
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING
from unittest.mock import patch

from benchmarks.measuring import (
    MIB,
    compose_settings,
    print_table_header,
    print_table_row,
    read_process_bytes,
    run_in_new_process,
)
from harness.tracking.console import setup_logging

if TYPE_CHECKING:
    from harness.engines.base import Engine

CASES = [
    "method=full",
    "method=full optimizer=adamw_8bit",
    "method=full optimizer=muon",
    "method=freeze",
    "method=llama_pro",
    "method=galore",
    "method=galore method.layerwise=true",
    "method=badam",
    "method=badam method.mode=ratio",
    "method=lora",
    "method=rslora",
    "method=loraplus",
    "method=pissa",
    "method=dora",
    "method=qlora",
    "method=qlora model.quantization.bits=8",
]
COMMON = ["logger=none", "train.max_steps=6", "data.eval_fraction=0", "engine.processes=1"]
PARTS = ("weights", "gradients", "optimizer")


@dataclass(frozen=True)
class MethodResult:
    """The speed of one method, and its bytes for each of `PARTS` and for the `peak`."""

    measured: dict[str, int]
    planned: dict[str, float]
    tokens_per_second: float


def count_bytes(engine: "Engine") -> dict[str, int]:
    import torch

    policy = engine.policy
    quantization_state = (buffer for buffer in policy.buffers() if buffer.dtype == torch.uint8)
    optimizer_state = (value for state in engine.optimizer.state.values() for value in state.values())
    tensors = {
        "weights": [*policy.parameters(), *quantization_state],
        "gradients": [parameter.grad for parameter in policy.parameters()],
        "optimizer": list({id(value): value for value in optimizer_state}.values()),
    }
    return {part: sum(tensor.nbytes for tensor in tensors[part] if torch.is_tensor(tensor)) for part in PARTS}


def measure(overrides: list[str]) -> MethodResult:
    setup_logging(muted=True)
    import bitsandbytes  # noqa: F401 (part of the idle size)
    import torch

    from harness.distributed.devices import DeviceSpec
    from harness.engines.base import Engine
    from harness.training.memory.plan import MemoryPlanner
    from harness.training.run import train
    from harness.training.setup.run_spec import load_run_spec

    settings = compose_settings(*overrides)
    on_gpu = torch.cuda.is_available() and settings.engine.device != "cpu"
    spec = load_run_spec(settings)
    planned = MemoryPlanner(spec).plan(spec.settings, DeviceSpec(1, 0, on_gpu)).memory

    measured: dict[str, int] = {}
    original_step = Engine.step

    def count_and_step(engine: Engine, *hooks: Callable[[], None]) -> object:
        measured.update(count_bytes(engine))
        return original_step(engine, *hooks)

    idle = read_process_bytes("VmRSS")
    with patch.object(Engine, "step", count_and_step):
        train(settings)
    measured["peak"] = torch.cuda.max_memory_allocated() if on_gpu else read_process_bytes("VmHWM") - idle
    lines = settings.run.folder.read_metrics()[1:]  # the first step warms up
    tokens = sum(line["perf/tokens_per_second"] * line["perf/step_seconds"] for line in lines)
    seconds = sum(line["perf/step_seconds"] for line in lines)
    return MethodResult(measured, {part: getattr(planned, part) for part in measured}, tokens / seconds)


def print_result(case: str, result: MethodResult) -> None:
    # Layerwise GaLore has freed its gradients by the time that they are counted.
    errors = {part: result.planned[part] / size - 1 for part, size in result.measured.items() if size}
    peak_error = errors.pop("peak")
    worst_part_error = max(map(abs, errors.values()))
    sizes = [f"{result.measured[part] / MIB:,.0f}" for part in (*PARTS, "peak")]
    speed = f"{result.tokens_per_second:,.0f}"
    print_table_row(f"`{case}`", *sizes, speed, f"{worst_part_error:.1%}", f"{peak_error:+.0%}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", default="", help="a pattern for the cases to measure")
    parser.add_argument("overrides", nargs="*", help="overrides for every run")


def run(options: argparse.Namespace) -> None:
    print_table_header("", "Weights", "Gradients", "State", "Peak", "Tokens/s", "Plan: parts", "Plan: peak")
    for case in CASES:
        if re.search(options.only, case):
            with tempfile.TemporaryDirectory() as folder:
                overrides = [*COMMON, *case.split(), *options.overrides, f"run.dir={folder}"]
                print_result(case, run_in_new_process(measure, overrides))
