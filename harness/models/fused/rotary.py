"""The rotary position embedding (RoPE), which turns each pair of a head's features by an angle."""

from typing import Any

import torch
from torch import Tensor

from harness.models.fused.gpu_kernels import GpuKernel, with_contiguous_tokens


def apply_rotary(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns heads of the shape (tokens, heads, width). `cos` and `sin` have a row for each token, as Llama's do."""
    half = cos.shape[-1] // 2  # their halves are equal
    turned: Tensor = _Rotation.apply(heads, cos[:, :half], sin[:, :half])
    return turned


class _Rotation(torch.autograd.Function):
    """A rotation, whose gradient is the rotation in the other direction."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return rotate(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return rotate(with_contiguous_tokens(gradient), cos, sin, -1), None, None


@GpuKernel
def rotate(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """Pairs each feature with the one half a rotary width further on. Features beyond that width stay as they are."""
    half = cos.shape[-1]
    first, second, rest = heads.split([half, half, heads.shape[-1] - 2 * half], dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    turned = (
        (first * cos).addcmul_(second, sin, value=-direction),
        (second * cos).addcmul_(first, sin, value=direction),
    )
    return torch.cat([*(part.to(heads.dtype) for part in turned), rest], dim=-1)
