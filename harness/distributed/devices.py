"""Selects a process's device, and describes it."""

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from harness.core.errors import UserError
from harness.distributed.env import has_own_launcher
from harness.distributed.settings import ClusterSettings
from harness.distributed.visible_gpus import list_visible_gpus

SLURM_GPU_VARIABLES = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")


@dataclass(frozen=True)
class DeviceSpec:
    """The devices of a run, which need not be present."""

    count: int
    memory: int
    """The bytes of each device."""
    are_gpus: bool
    per_node: int = 8


def select_device(device_type: str | None, local_rank: int) -> torch.device:
    """Returns the device of the process with this local rank, and makes a GPU the current device."""
    device_type = device_type or ("cuda" if torch.cuda.is_available() else "cpu")
    if device_type == "cpu":
        return torch.device("cpu")
    count = _count_devices(device_type)
    if local_rank >= count and (count > 1 or has_own_launcher()):
        raise UserError(f"More processes were started here than the {count} devices. Lower engine.processes.")
    # Where SLURM binds a GPU to each task, every process sees only its own.
    device = torch.device(device_type, local_rank if count > 1 else 0)
    if device_type == "cuda":
        torch.cuda.set_device(device)
        # cuDNN plans its attention anew for every shape, and the shapes of micro-batches rarely repeat.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def _count_devices(device_type: str) -> int:
    """Returns the number of devices of this type. Raises `UserError` if there is none."""
    if ":" in device_type:
        raise UserError(f"engine.device={device_type}: give only the type. CUDA_VISIBLE_DEVICES chooses among GPUs.")
    try:
        count: int = torch.get_device_module(device_type).device_count()
    except RuntimeError:
        raise UserError(f"engine.device={device_type} is not a device type. Use cuda or cpu.") from None
    if not count:
        message = f"engine.device={device_type}: there is none here. Use cpu."
        if device_type == "cuda":
            message += " If nvidia-smi shows one, its driver may be too old: PyPI's torch needs CUDA 13."
        raise UserError(message)
    return count


def check_gpus_are_usable(device: torch.device, requested_type: str | None, cluster: ClusterSettings) -> None:
    """Raises `UserError` if a job that has GPUs fell back to the CPU. `requested_type` is `engine.device`."""
    if device.type != "cpu" or requested_type:
        return
    if cluster.has_gpus or any(map(os.environ.get, SLURM_GPU_VARIABLES)) or list_visible_gpus():
        raise UserError(
            f"This job has GPUs, but torch cannot use them. {_describe_likely_cause()} Install another build of "
            "torch, as docs/guides/troubleshooting.md says. To use the CPU, set engine.device=cpu."
        )


def _describe_likely_cause() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is a build without CUDA, and PyPI's build needs a driver for CUDA 13."
    major = torch.version.cuda.partition(".")[0]
    return (
        f"The driver is probably too old: torch {torch.__version__} needs one for CUDA {major}, and nvidia-smi shows "
        "the CUDA version of yours."
    )


def get_device_name(device: torch.device) -> str:
    """Returns the model name of a GPU or CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    cpu_info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    return match[1] if match else platform.machine()


def get_device_memory(device: torch.device, local_world_size: int = 1) -> int:
    """Returns the bytes that one process can use. On a CPU, the processes of a node divide its memory equally."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // local_world_size
