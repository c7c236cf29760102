"""The code, libraries and hardware that a run was made with."""

import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import harness
from harness.engines.ranks import Ranks

LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "bitsandbytes", "deepspeed")


def describe_environment(ranks: Ranks) -> dict[str, Any]:
    installed = {name: found.version for name in LIBRARIES for found in metadata.distributions(name=name)}
    return {
        "versions": {"tuneharness": harness.__version__, "python": platform.python_version(), **installed},
        "git": _git_state(Path(harness.__file__).parents[1]),
        "hardware": {"device": device_name(ranks.device), "ranks": ranks.size, "threads": torch.get_num_threads()},
    }


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    cpu_info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    return match[1] if match else platform.machine()


def _git_state(checkout: Path) -> dict[str, Any] | None:
    """None for an installed copy: a repository around its environment is not ours."""

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=checkout, capture_output=True, text=True, check=True).stdout

    if not (checkout / ".git").exists():
        return None
    try:
        return {"commit": git("rev-parse", "HEAD").strip(), "dirty": bool(git("status", "--porcelain", "-uno"))}
    except (OSError, subprocess.CalledProcessError):
        return None
