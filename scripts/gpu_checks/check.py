"""Runs equality checks and a benchmark on this machine's GPU. It needs no network, and makes its own models."""

import argparse
import json
import math
import os
import re
import sys
import tempfile
import time
import traceback
from contextlib import chdir
from importlib import import_module, metadata
from pathlib import Path

# The parts in order of importance, each with the number of its checks that run before the others of any part.
FIRST_CHECKS = {
    "kernel": 8, "families": 9, "memory": 4, "engines": 1, "equalities": 12, "sampling": 1, "commands": 1,
    "determinism": 1, "compiling": 2, "vllm": 1, "benchmark": 0,
}  # fmt: skip
PARTS = tuple(FIRST_CHECKS)
LAST_CHECK_SECONDS = 60
"""No check starts with less time left than this."""
FAILED_STATUS = 1
SKIPPED_STATUS = 3
PACKAGES = (
    "torch",
    "transformers",
    "peft",
    "bitsandbytes",
    "deepspeed",
    "trl",
    "flash-linear-attention",
    "causal-conv1d",
    "mamba-ssm",
)
OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "WANDB_MODE": "offline", "NCCL_SOCKET_IFNAME": "lo"}


class Skipped(Exception):
    """Raised by a check that cannot run on this machine."""


def run_check(check):
    """Returns the outcome of a check, which is a function that returns its metrics or raises if they are wrong."""
    started = time.perf_counter()
    try:
        outcome = {"status": "ok", "metrics": check()}
    except ModuleNotFoundError as error:
        outcome = {"status": "skipped", "why": f"needs {error.name}"}
    except Skipped as error:
        outcome = {"status": "skipped", "why": str(error)}
    except Exception as error:
        outcome = {"status": "FAILED", "why": str(error)[:300], "traceback": traceback.format_exc()}
    return outcome | {"seconds": round(time.perf_counter() - started, 1)}


def load_checks(part, device, small):
    try:
        return list(import_module(f"gpu_checks.{part}").list_checks(device, small))
    except ModuleNotFoundError as error:
        return [("all", lambda name=error.name: import_module(name))]


def order_checks(parts, device, small, pattern):
    """Returns the checks by name. The most important of every part come before the rest of any."""
    first = {}
    later = {}
    for part in parts:
        checks = [(name, check) for name, check in load_checks(part, device, small) if re.search(pattern, name)]
        for index, (name, check) in enumerate(checks):
            (first if index < FIRST_CHECKS[part] else later)[f"{part}: {name}"] = check
    return first | later


def choose_exit_status(statuses):
    if "FAILED" in statuses:
        return FAILED_STATUS
    return SKIPPED_STATUS if "skipped" in statuses or not statuses else 0


def run(results_file, parts, device, small, pattern="", deadline=math.inf):
    """Runs the checks in the working folder. The results are written after each, so an interruption loses none."""
    import torch

    versions = {dist.name: dist.version for dist in metadata.distributions() if dist.name in PACKAGES}
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    results = {"device": device, "gpus": gpus, "versions": versions, "finished": False, "checks": {}}
    for name, check in order_checks(parts, device, small, pattern).items():
        is_in_time = time.monotonic() < deadline
        outcome = run_check(check) if is_in_time else {"status": "skipped", "why": "the time ran out; raise --minutes"}
        results["checks"][name] = outcome
        print(f"{outcome['status']:8}{name}  {outcome.get('why', '')}", flush=True)
        results_file.write_text(json.dumps(results, indent=2), "utf-8")
    results_file.write_text(json.dumps(results | {"finished": True}, indent=2), "utf-8")
    return [outcome["status"] for outcome in results["checks"].values()]


def main():
    parser = argparse.ArgumentParser(prog="scripts/gpu_check", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=Path("gpu_check.json"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--match", default="", metavar="REGEX", help="only the checks whose names contain this")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--small", action="store_true", help="a few cases of each part, and a tiny benchmark")
    parser.add_argument("--minutes", type=float, default=10, help="skip what has not started in time (default: 10)")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes - LAST_CHECK_SECONDS
    results_file = options.results.absolute()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ.update(OFFLINE, HARNESS_CACHE=f"{folder}/cache", GLOO_SOCKET_IFNAME="lo")
        from harness.tracking.console import setup_logging

        setup_logging(muted=True)
        import torch

        if options.device == "cuda" and not torch.cuda.is_available():
            parser.error("torch finds no GPU. To try the check itself, add --device cpu --small.")
        statuses = run(results_file, options.only, options.device, options.small, options.match, deadline)
    print(*(f"{statuses.count(kind)} {kind}" for kind in ("ok", "skipped", "FAILED")), f"see {results_file}", sep=", ")
    sys.exit(choose_exit_status(statuses))


if __name__ == "__main__":
    import_module("gpu_checks.check").main()  # so that the parts raise the same class `Skipped` that is caught
