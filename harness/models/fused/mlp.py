"""The gated MLP. It saves two of its four wide activations, and the backward pass recomputes the others."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.activations import GELUTanh, SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP

from harness.models.fused.gpu_kernels import GpuKernel
from harness.models.fused.layer_weights import find_joinable_weights, has_hooks
from harness.models.fused.linear import Input, project
from harness.models.fused.probing import computes_the_same

MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
FUSED_ACTIVATIONS = {nn.SiLU: "silu", SiLUActivation: "silu", GELUTanh: "gelu"}


def is_fusable_mlp(module: nn.Module) -> bool:
    """Returns whether a module is a gated MLP that computes what Llama's does. It needs no weights."""
    if module._modules.keys() - {"act_fn"} != set(MLP_PROJECTIONS) or module._parameters:
        return False
    probe = copy.copy(module)
    # Distinct functions take the place of the real layers, which may be sharded, quantized or hooked by an engine.
    replacements = (nn.Identity(), nn.Softsign(), nn.Tanhshrink(), nn.SiLU())
    vars(probe).update(zip((*MLP_PROJECTIONS, "act_fn"), replacements, strict=True))
    return hasattr(module, "act_fn") and computes_the_same(probe, partial(LlamaMLP.forward, probe))


def mlp_forward(mlp: LlamaMLP, x: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return checkpoint(partial(_finish, mlp), mlp.gate_proj(x), mlp.up_proj(x), use_reentrant=False)
    return run_mlp(mlp, Input(x.flatten(0, -2))).unflatten(0, x.shape[:-1])


def run_mlp(mlp: LlamaMLP, x: Input) -> Tensor:
    """Runs a fusable MLP on rows of tokens."""
    parts = tuple(project([mlp.gate_proj, mlp.up_proj], x))
    activation = FUSED_ACTIVATIONS.get(type(mlp.act_fn))
    if not activation or has_hooks(mlp.act_fn):
        return checkpoint(partial(_finish, mlp), *_split(parts), use_reentrant=False)
    compute = partial(_GatedActivation.apply, activation)
    if find_joinable_weights([mlp.down_proj]):
        return project([mlp.down_proj], Input(compute(*parts), parts, compute))[0]
    return checkpoint(lambda *saved: mlp.down_proj(compute(*saved)), *parts, use_reentrant=False)


def _finish(mlp: LlamaMLP, gate: Tensor, up: Tensor) -> Tensor:
    return mlp.down_proj(mlp.act_fn(gate) * up)


def _split(parts: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns the gate and the up projection, which may have come from one matmul."""
    return parts if len(parts) == 2 else parts[0].chunk(2, dim=1)


class _GatedActivation(torch.autograd.Function):
    """SwiGLU or GeGLU. The two gradients lie side by side, as the backward pass of one matmul needs them."""

    @staticmethod
    def forward(ctx: Any, activation: str, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(*parts)
        ctx.activation = activation
        gate, up = _split(parts)
        return gated_activation(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        parts = ctx.saved_tensors
        gate, up = _split(parts)
        joined = gated_activation_gradient(gradient.contiguous(), gate, up, ctx.activation)
        return None, *joined.chunk(len(parts), dim=1)


def _activate(gate: Tensor, activation: str) -> Tensor:
    return functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")


@GpuKernel
def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return _activate(gate, activation).mul_(up)


@GpuKernel
def gated_activation_gradient(gradient: Tensor, gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """Returns the gradients of the gate and of the up projection, side by side."""
    if activation == "silu":
        gate_grad = torch.ops.aten.silu_backward(gradient * up, gate)
    else:
        gate_grad = torch.ops.aten.gelu_backward(gradient * up, gate, approximate="tanh")
    return torch.cat([gate_grad, _activate(gate, activation).mul_(gradient)], dim=1)
