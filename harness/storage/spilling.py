"""Moving a tensor from this process's memory to a mapped file, which a host's ranks share and its kernel can drop."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from harness.storage.cache import digest
from harness.storage.files import publishing
from harness.storage.tensors import save_tensors

Spill = Callable[[Tensor], Tensor]
"""Returns an equal tensor, perhaps one that takes none of this process's memory."""


def in_memory(tensor: Tensor) -> Tensor:
    return tensor


def spilled(tensor: Tensor, cache: Path) -> Tensor:
    content = hashlib.sha256(tensor.contiguous().flatten().view(torch.uint8).numpy().data).hexdigest()
    file = cache / "weights" / f"{digest(content, tensor.dtype, tensor.shape)}.safetensors"
    if not file.exists():
        with publishing(file) as draft:
            save_tensors({"tensor": tensor.contiguous()}, draft)
    mapped: Tensor = safe_open(file, framework="pt").get_tensor("tensor")
    return mapped
