"""What a run's steps cost in time and memory, over all its starts."""

import re
import resource
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from harness.contracts import Stateful
from harness.engines.ranks import Ranks

TOTALS = ("tokens", "seconds", "device_seconds", "peak_bytes")


@dataclass
class Meter(Stateful):
    ranks: Ranks
    tokens: int = 0
    seconds: float = 0.0
    device_seconds: float = 0.0
    peak_bytes: int = 0

    def count_step(self, tokens: int, seconds: float) -> dict[str, float]:
        """Collective. Returns the step's metrics."""
        self.tokens += tokens
        self.seconds += seconds
        self.device_seconds += seconds * self.ranks.size
        self.peak_bytes = max(self.peak_bytes, *self.ranks.gather(peak_bytes(self.ranks.device)))
        return {
            "perf/step_seconds": seconds,
            "perf/tokens_per_second": tokens / seconds,
            "perf/mean_tokens_per_second": self.tokens / self.seconds,
            "perf/device_hours": self.device_seconds / 3600,
            "perf/peak_memory_gib": self.peak_bytes / 2**30,
        }

    def state(self) -> Iterable[tuple[str, Any]]:
        return ((name, getattr(self, name)) for name in TOTALS)

    def restore(self, state: Mapping[str, Any]) -> None:
        for name in TOTALS:
            setattr(self, name, state[name])


def peak_bytes(device: torch.device) -> int:
    """What tensors took on a GPU; anywhere else, the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's own ru_maxrss starts at that of the parent, which may be a large notebook.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
