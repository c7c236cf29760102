"""Times the harness on a random model of Llama 3.2 1B's shape, beside TRL and Unsloth where those are installed."""

from functools import partial
from importlib.util import find_spec

import torch

from benchmarks.trl_comparison import comparison
from benchmarks.trl_comparison.measurement import HARNESS, TRL_TUNED, UNSLOTH
from benchmarks.trl_comparison.workload import BATCH_SIZE, Workload
from gpu_checks.large_model import save_large_model, write_long_pairs
from harness.engines.precision import has_fast_bf16


def list_checks(device, small):
    stages = ["sft"] if small else ["sft", "dpo"]
    for stage in stages:
        yield stage, partial(_compare, stage, device, small)


def make_workload(stage, device, small):
    steps = 2 if small else 40
    rows = write_long_pairs(BATCH_SIZE * steps, words=10 if small else 300)
    precision = "bf16" if device == "cuda" and has_fast_bf16(torch.device(device)) else "fp32"
    return Workload(str(save_large_model(device, small)), str(rows), stage, precision, device, steps)


def _compare(stage, device, small):
    workload = make_workload(stage, device, small)
    torch.cuda.empty_cache()
    peers = {TRL_TUNED: find_spec("trl"), UNSLOTH: device == "cuda" and find_spec("unsloth")}
    measurements = comparison.measure_rounds(workload, {HARNESS: 1} | {name: 1 for name in peers if peers[name]}, {})
    first_losses = {trainer: results[0]["first_loss"] for trainer, results in measurements.items()}
    assert comparison.did_the_same_job(measurements, workload.precision), f"the first losses differ: {first_losses}"
    return {
        "against others": list(comparison.build_table_rows(stage, measurements)) or "skipped: needs trl",
        "fraction of the matmul rate": comparison.format_flops_utilization(measurements),
        "measurements": measurements,
    }
