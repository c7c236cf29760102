"""`train.compile`, against the plain path."""

from functools import partial

import torch

from tests.gpu.jobs import LIMITS, gap_within, plain, trained

CASE = "llama sft method=lora"


def checks(device, small):
    yield CASE, partial(_compare, device, small)


def _compare(device, small):
    """The small check traces the layers, and generates no code for them."""
    precision = "bf16" if device == "cuda" else "fp32"
    with torch.compiler.set_stance(force_backend="eager" if small else None):
        run = trained(CASE, f"engine.device={device}", f"train.precision={precision}", "train.compile=true")
    return {"plain": gap_within(LIMITS[precision], run, plain(CASE)), "seconds": run.column("perf/step_seconds")}
