"""The environment variables with which the harness configures its libraries. A user's own values take precedence."""

import os

QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# oneDNN keeps a kernel for every shape that it has seen, and packed micro-batches rarely repeat a shape.
KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}
# Blocks of ever-changing sizes would fragment a GPU's memory.
GPU_ALLOCATOR = "expandable_segments:True"
UNREQUESTED_KERNELS = (
    "kernels-community/quantization-bitsandbytes",
    "kernels-community/bitsandbytes-mps",
    "kernels-community/rwkv",
    "kernels-community/mra",
    "kernels-community/yoso",
)
"""Compiled code that bitsandbytes and transformers download and run by themselves, and can do without."""


def set_library_variables() -> None:
    """Sets the variables. Call it before importing the libraries, which read most of them only once."""
    for name, value in (QUIET_LIBRARIES | KERNEL_CACHES).items():
        os.environ.setdefault(name, value)
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:  # the former name of the same variable
        os.environ.setdefault("PYTORCH_ALLOC_CONF", GPU_ALLOCATOR)
    prevent_kernel_downloads()


def prevent_kernel_downloads() -> None:
    """Keeps the libraries from fetching those kernels from the Hub.

    The `kernels` package has no switch for that. It does look first for a local copy that `LOCAL_KERNELS` names, and
    gives up if there is no kernel at that path.
    """
    entries = list(filter(None, os.environ.get("LOCAL_KERNELS", "").split(":")))
    named = {entry.partition("=")[0] for entry in entries}
    entries += [f"{repository}={os.devnull}" for repository in UNREQUESTED_KERNELS if repository not in named]
    os.environ["LOCAL_KERNELS"] = ":".join(entries)
