"""The NVIDIA GPUs that this process may use. This module does not import torch."""

import os
import subprocess

from harness.core.errors import UserError


def list_visible_gpus() -> list[str]:
    """Returns the GPUs' ids. It avoids torch, which takes seconds to import and would hold memory on every GPU."""
    try:
        listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return []
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None:
        return [gpu for gpu in map(str.strip, chosen.split(",")) if gpu and not gpu.startswith("-")]
    return [str(index) for index in range(sum(line.startswith("GPU") for line in listing.splitlines()))]


def check_gpus_suffice(for_sampler: int, for_ranks: int, present: int) -> None:
    """Raises `UserError` if a node's GPUs are too few for both the sampler's server and the ranks."""
    if for_sampler + for_ranks > present:
        raise UserError(
            f"sampler.gpus={for_sampler} and {for_ranks} for training are more than the {present} GPUs of a node. "
            "Lower sampler.gpus or engine.processes. With sampler.gpus=0, the server shares the GPU of rank 0."
        )
