"""Measures the time and memory that a run's steps take."""

import re
import resource
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from harness.core.callback import Callback
from harness.core.types import Example, State, Update
from harness.distributed.context import DistContext

# The manufacturers' TFLOP/s for dense matmuls in half precision. The first key that a device's name contains applies.
PEAK_TFLOPS = {
    "B200": 2250, "H200 NVL": 835, "H200": 989, "H100 NVL": 835, "H100 PCIe": 756, "H100": 989, "NVIDIA A100": 312,
    "L40S": 362, "RTX 4090": 165, "V100-SXM": 125,
}  # fmt: skip


@dataclass
class ThroughputTotals:
    """The totals over all of a run's steps, including those before a resume."""

    tokens: int = 0
    seconds: float = 0.0
    device_seconds: float = 0.0
    peak_bytes: int = 0


class ThroughputMonitor(Callback):
    """Adds the `perf/` metrics to each step."""

    def __init__(
        self, ranks: DistContext, count_flops: Callable[[Sequence[Example]], int], peak_tflops: float | None
    ) -> None:
        """`peak_tflops` is that of one device, if it is known."""
        self._ranks = ranks
        self._count_flops = count_flops
        self._peak_tflops = peak_tflops
        self._totals = ThroughputTotals()
        self._examples: list[Example] = []
        self._started = 0.0

    def on_step_begin(self, step: int) -> None:
        self._examples = []
        self._started = time.perf_counter()

    def on_pre_optimizer_step(self, step: int, update: Update) -> None:
        self._examples += update.examples

    def on_step_end(self, step: int, metrics: Mapping[str, float]) -> dict[str, float]:
        seconds = time.perf_counter() - self._started
        tokens = sum(len(sequence.ids) for example in self._examples for sequence in example.sequences)
        tflops = self._count_flops(self._examples) / seconds / self._ranks.world_size / 1e12
        totals = self._totals
        totals.tokens += tokens
        totals.seconds += seconds
        totals.device_seconds += seconds * self._ranks.world_size
        totals.peak_bytes = max(totals.peak_bytes, *self._ranks.gather(measure_peak_memory(self._ranks.device)))
        return {
            "perf/step_seconds": seconds,
            "perf/tokens_per_second": tokens / seconds,
            "perf/mean_tokens_per_second": totals.tokens / totals.seconds,
            "perf/tflops_per_device": tflops,
            **({"perf/mfu": tflops / self._peak_tflops} if self._peak_tflops else {}),
            "perf/device_hours": totals.device_seconds / 3600,
            "perf/peak_memory_gib": totals.peak_bytes / 2**30,
        }

    def state(self) -> Iterable[tuple[str, float]]:
        return asdict(self._totals).items()

    def restore(self, state: State) -> None:
        self._totals = ThroughputTotals(**state)


def get_peak_tflops(device_name: str, precision: str) -> float | None:
    """Returns None for fp32, for a slice of a GPU, and for an unknown device."""
    if precision == "fp32" or "MIG" in device_name:
        return None
    return next((tflops for name, tflops in PEAK_TFLOPS.items() if name in device_name), None)


def measure_peak_memory(device: torch.device) -> int:
    """Returns the peak bytes of tensors on a GPU, and of the whole process on any other device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, ru_maxrss starts at the value of the parent process, which may be a large notebook.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
