"""Trains on the completions of a real vLLM, which each run starts from the Python that `VLLM_PYTHON` names."""

import os
from functools import partial
from pathlib import Path

import torch

from gpu_checks.check import Skipped
from gpu_checks.jobs import select_cases, train_case
from tests.support.tiny.language_models import DECODER, save_model

CASES = [
    "method=lora sampler.lag=1",
    "method=full stage.temperature=0.8 stage.top_p=0.9",
    "method=qlora",
    "method=dora",
]
SHAPE = DECODER | {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}
"""vLLM's attention kernels take no narrower heads."""
MAX_MISMATCH = {"fp32": 1e-4, "bf16": 0.05}


def list_checks(device, small):
    for case in select_cases(CASES, small):
        yield case, partial(_check, device, case)


def _check(device, case):
    """The run itself compares the server's log-probabilities with its own after every sync."""
    python = os.environ.get("VLLM_PYTHON")
    if not python:
        raise Skipped("set VLLM_PYTHON to the Python of an environment with vLLM")
    model = Path("vllm-model").absolute()
    if not model.exists():
        save_model(model, "llama", SHAPE)
    precision = "bf16" if device == "cuda" else "fp32"
    tolerance = MAX_MISMATCH[precision]
    server = ["sampler=vllm", f"sampler.python={python}", "sampler.args=[--enforce-eager]"]
    server += [f"sampler.gpus={int(torch.cuda.device_count() > 1)}", f"sampler.tolerance={tolerance}"]
    training = [f"engine.device={device}", f"train.precision={precision}", f"model.name={model}"]
    run = train_case(f"llama grpo {case}", *server, *training)
    mismatches = run.column("train/sampler/mismatch")
    assert mismatches[0] <= tolerance, f"the first step's log-probabilities differ by {mismatches[0]:.2g}"
    return {"mismatch at each step": mismatches, "precision": precision}
