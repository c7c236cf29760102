"""RMSNorm as one function, which saves only its input. It rounds once, wherever a family's own code would round."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from harness.models.fused.gpu_kernels import GpuKernel, with_contiguous_tokens
from harness.models.fused.linear import Input
from harness.models.fused.probing import PROBE_WIDTH, computes_the_same

EPSILON_NAMES = ("variance_epsilon", "eps")


def find_weight_offset(module: nn.Module) -> int | None:
    """Returns what an RMSNorm adds to its weight: 0 as in Llama, or 1 as in Gemma. It is None for any other module."""
    if vars(module).keys().isdisjoint(EPSILON_NAMES) or list(module._parameters) != ["weight"] or module._modules:
        return None
    own = module._parameters["weight"]
    if own is None or len(getattr(own, "ds_shape", own.shape)) != 1:  # ZeRO-3 keeps a weight's shape apart
        return None
    probe = copy.copy(module)
    weight = vars(probe)["weight"] = torch.linspace(0.5, 2, PROBE_WIDTH, device="cpu")
    for offset in (0, 1):
        if computes_the_same(probe, partial(_apply_formula, weight=weight + offset, epsilon=_get_epsilon(module))):
            return offset
    return None


def is_fusable_norm(module: nn.Module) -> bool:
    return find_weight_offset(module) is not None


def _apply_formula(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * (x.square().mean(dim=-1, keepdim=True) + epsilon).rsqrt() * weight


def _get_epsilon(norm: nn.Module) -> float:
    return next(float(vars(norm)[name]) for name in EPSILON_NAMES if name in vars(norm))


def rms_norm_forward(norm: nn.Module, x: Tensor) -> Tensor:
    """The forward pass of a norm that has a `weight_offset`."""
    rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
    return normalize(norm, rows).tensor.view(x.shape)


def normalize(norm: nn.Module, x: Tensor, dtype: torch.dtype | None = None) -> Input:
    """Runs a fused norm on a tensor whose first dimension counts tokens, and says how to compute the result again."""
    weight = norm.weight
    assert isinstance(weight, Tensor)
    x = with_contiguous_tokens(x)
    options = (vars(norm)["weight_offset"], _get_epsilon(norm), dtype or x.dtype)
    return Input(_RmsNorm.apply(x, weight, *options), (x, weight), lambda x, weight: rms_norm(x, weight, *options))


class _RmsNorm(torch.autograd.Function):
    """RMS normalization with its weight, computed in fp32 and rounded once."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, offset: int, epsilon: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.offset = offset
        ctx.epsilon = epsilon
        return rms_norm(x, weight, offset, epsilon, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        gradient = gradient.contiguous()
        x_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = rms_norm_input_gradient(gradient, x, weight, ctx.offset, ctx.epsilon)
        if ctx.needs_input_grad[1]:
            weight_grad = rms_norm_weight_gradient(gradient, x, ctx.epsilon)
        return x_grad, weight_grad, None, None, None


def _compute_scale(x: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    return (length.square() / x.shape[-1] + epsilon).rsqrt()


def _shift(weight: Tensor, offset: int) -> Tensor:
    return weight.float() + offset if offset else weight


@GpuKernel
def rms_norm(x: Tensor, weight: Tensor, offset: int, epsilon: float, dtype: torch.dtype) -> Tensor:
    normalized = x * _compute_scale(x, epsilon) * _shift(weight, offset)
    # If a compiled function returns a cast that changes nothing, torch 2.11 gives it a gradient of zero.
    return normalized if normalized.dtype == dtype else normalized.to(dtype)


@GpuKernel
def rms_norm_input_gradient(gradient: Tensor, x: Tensor, weight: Tensor, offset: int, epsilon: float) -> Tensor:
    scale = _compute_scale(x, epsilon)
    scaled = (gradient * scale).mul_(_shift(weight, offset))
    along = (scaled * x).mean(dim=-1, keepdim=True) * scale.square()
    return scaled.addcmul_(x, along, value=-1).to(x.dtype)


@GpuKernel
def rms_norm_weight_gradient(gradient: Tensor, x: Tensor, epsilon: float) -> Tensor:
    return (x * _compute_scale(x, epsilon)).mul_(gradient).flatten(0, -2).sum(dim=0)
