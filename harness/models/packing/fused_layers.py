"""Forward passes of LoRA, MLP and RMSNorm layers that need less memory. Weights and their names stay as they are."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from harness.models.families import UNKNOWN_FAMILY, get_family
from harness.models.moe.experts import use_grouped_matmuls

MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
PROBE_WIDTH = 61
Forward = Callable[..., Tensor]


def fuse_layers(model: nn.Module, *, has_unsharded_layers: bool) -> None:
    """Replaces the forward pass of each layer that the model's family allows, and that passes its probe.

    Without `has_unsharded_layers`, a weight can be read only while its own module runs.
    """
    family = get_family(model.config) if isinstance(model, PreTrainedModel) else UNKNOWN_FAMILY
    use_grouped_matmuls(model)
    for module in model.modules():
        if module.__class__ is lora.Linear:
            _replace_forward(module, _lora_forward_unsharded if has_unsharded_layers else _lora_forward)
        elif _get_fused_kind(module):
            continue
        elif family.fused_mlp and has_unsharded_layers and is_fusable_mlp(module):
            _replace_forward(module, _mlp_forward)
        elif family.fused_norm and is_fusable_norm(module):
            _replace_forward(module, _rms_norm_forward)


def get_fused_kinds(model: nn.Module) -> list[str]:
    """Returns which of `lora`, `mlp` and `norm` have been fused in a model."""
    return sorted({kind for module in model.modules() if (kind := _get_fused_kind(module))})


def _get_fused_kind(module: nn.Module) -> str | None:
    return FUSED_KINDS.get(type(module).forward)


def _replace_forward(module: nn.Module, forward: Forward) -> None:
    base: type = type(module)
    module.__class__ = _subclass_with_forward(base, forward)


@functools.cache
def _subclass_with_forward(base: type, forward: Forward) -> type:
    """With a `forward` set on each instance, torch would compile every layer separately, and give up after eight."""
    return type(base.__name__, (base,), {"forward": forward})


def is_fusable_mlp(module: nn.Module) -> bool:
    """Returns whether a module is a gated MLP that computes exactly what Llama's does. It needs no weights."""
    if module._modules.keys() - {"act_fn"} != set(MLP_PROJECTIONS) or module._parameters:
        return False
    probe = copy.copy(module)
    # Distinct functions take the place of the real layers, which may be sharded, quantized or hooked by an engine.
    replacements = (nn.Identity(), nn.Softsign(), nn.Tanhshrink(), nn.SiLU())
    vars(probe).update(zip((*MLP_PROJECTIONS, "act_fn"), replacements, strict=True))
    return hasattr(module, "act_fn") and _computes_the_same(probe, LlamaMLP.forward)


def is_fusable_norm(module: nn.Module) -> bool:
    """Returns whether a module is an RMSNorm that computes exactly what Llama's does. It needs no weights."""
    if "variance_epsilon" not in vars(module) or list(module._parameters) != ["weight"] or module._modules:
        return False
    probe = copy.copy(module)
    vars(probe)["weight"] = torch.linspace(0.5, 2, PROBE_WIDTH, device="cpu")
    return _computes_the_same(probe, LlamaRMSNorm.forward)


@torch.no_grad()
def _computes_the_same(probe: nn.Module, reference: Forward) -> bool:
    """Compares bit for bit, since many families differ from Llama only by a clamp, a dropout or the place of a cast."""
    forward = type(probe).forward
    if len(inspect.signature(forward).parameters) != len(inspect.signature(reference).parameters):
        return False
    probe.training = True
    magnitudes = torch.logspace(-4, 3, 8, device="cpu")[None, :, None]
    x = magnitudes * torch.arange(PROBE_WIDTH, device="cpu").sin()
    with torch.random.fork_rng([]):
        try:
            return all(torch.equal(forward(probe, each), reference(probe, each)) for each in (x, x.bfloat16()))
        except Exception:  # it needs more than Llama's layer does, and a model's own code may raise anything
            return False


def _lora_forward_unsharded(layer: lora.Linear, x: Tensor) -> Tensor:
    return _lora_forward(layer, x, has_unsharded_layers=True)


def _lora_forward(layer: lora.Linear, x: Tensor, has_unsharded_layers: bool = False) -> Tensor:
    """Avoids PEFT's fp32 copy of the input, and its three tensors of the output's size."""
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    is_plain = len(names) == 1 and names[0] not in layer.lora_variant and not layer.lora_bias[names[0]]
    if not is_plain or layer.merged or layer.disable_adapters:
        return lora.Linear.forward(layer, x)
    name = names[0]
    base = layer.base_layer
    rows = x.flatten(0, -2)
    result = layer.lora_B[name](layer.lora_A[name](layer.lora_dropout[name](rows)) * layer.scaling[name])
    if has_unsharded_layers and type(base) in (nn.Linear, Conv1D) and base.weight.dtype == result.dtype:
        # In this order, the sum is rounded once. Added to a rounded product, a small update would be lost.
        if base.bias is not None:
            result.add_(base.bias)
        result.addmm_(rows.to(result.dtype), base.weight if type(base) is Conv1D else base.weight.T)
    else:
        result = base(rows) + result
    return result.unflatten(0, x.shape[:-1])


def _mlp_forward(layer: LlamaMLP, x: Tensor) -> Tensor:
    """Keeps two of the four wide activations. The backward pass recomputes the others, but not the last matmul."""

    def finish(gate: Tensor, up: Tensor) -> Tensor:
        return layer.down_proj(layer.act_fn(gate) * up)

    return checkpoint(finish, layer.gate_proj(x), layer.up_proj(x), use_reentrant=False)


def _rms_norm_forward(layer: LlamaRMSNorm, x: Tensor) -> Tensor:
    return layer.weight * RmsNormFn.apply(x, layer.variance_epsilon)


class RmsNormFn(torch.autograd.Function):
    """RMS normalization without the weight. It keeps no fp32 copy of its input, and reads it half as often."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = (length.square() / x.shape[-1] + epsilon).rsqrt()
        ctx.save_for_backward(x, scale)
        normalised = x * scale
        # If a compiled function returns a cast that changes nothing, torch 2.11 gives it a gradient of zero.
        return normalised if normalised.dtype == x.dtype else normalised.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        x, scale = ctx.saved_tensors
        scaled = gradient * scale
        along = (scaled * x).mean(dim=-1, keepdim=True) * scale.square()
        return scaled.addcmul_(x, along, value=-1).to(x.dtype), None


FUSED_KINDS: dict[Forward, str] = {
    _lora_forward: "lora",
    _lora_forward_unsharded: "lora",
    _mlp_forward: "mlp",
    _rms_norm_forward: "norm",
}
