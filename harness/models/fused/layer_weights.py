"""Finds the parameters of the linear layers that are plain enough to be multiplied without calling them."""

from collections.abc import Collection, Sequence

import torch
from peft.tuners import lora
from torch import nn
from torch.distributed.tensor import DTensor
from transformers.pytorch_utils import Conv1D

from harness.models.adapters.pissa import PissaFactor
from harness.models.fused.projection import Adapter, LinearWeights, are_side_by_side

MAX_JOINED_RANK = 128
"""Up to this sum of ranks, multiplying by the zeros beside the diagonal of the joined B matrices takes no time."""


def find_joinable_weights(layers: Sequence[nn.Module]) -> list[LinearWeights]:
    """Returns the layers' parameters, or none unless the layers are plain, and alike enough to run as one."""
    found = [weights for layer in layers if (weights := _find_weights(layer))]
    adapters = [weights.adapter for weights in found if weights.adapter]
    are_alike = len({each.bias is None for each in found}) == 1 and len({each.scaling for each in adapters}) <= 1
    is_thin = len(layers) == 1 or sum(len(adapter.a) for adapter in adapters) <= MAX_JOINED_RANK
    return found if len(found) == len(layers) and are_alike and is_thin else []


def _find_weights(layer: nn.Module) -> LinearWeights | None:
    if has_hooks(layer):
        return None
    if type(layer) is nn.Linear:
        return LinearWeights(layer.weight, layer.bias, None)
    if type(layer) is Conv1D:
        return LinearWeights(layer.get_parameter("weight").T, layer.get_parameter("bias"), None)
    # Only PEFT's own class is fused, and not one that derives from it. An engine may give it another subclass.
    if not (isinstance(layer, lora.Linear) and "is_fused" in vars(type(layer))):
        return None
    base = _find_weights(layer.base_layer)
    names = list_active_adapters(layer)
    if not (base and names):
        return base if not layer.merged else None
    adapter = _find_adapter(layer, names[0]) if is_plain_lora(layer, names) else None
    return base._replace(adapter=adapter) if adapter else None


def list_active_adapters(layer: lora.Linear) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def is_plain_lora(layer: lora.Linear, names: Sequence[str]) -> bool:
    """Returns whether the layer adds exactly one product of two matrices to its base's output."""
    is_plain = len(names) == 1 and names[0] not in layer.lora_variant and not layer.lora_bias[names[0]]
    return is_plain and not (layer.merged or layer.disable_adapters)


def _find_adapter(layer: lora.Linear, name: str) -> Adapter | None:
    a, b, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    drops = dropout.training and not isinstance(dropout, nn.Identity) and getattr(dropout, "p", 1)
    if drops or not all(type(factor) in (nn.Linear, PissaFactor) and not has_hooks(factor) for factor in (a, b)):
        return None
    return Adapter(a.weight, b.weight, layer.scaling[name])


def has_hooks(module: nn.Module) -> bool:
    """Returns whether something expects the module to be called, as continual backpropagation does."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in vars(module)


def place_side_by_side(parent: nn.Module, names: Sequence[str], excluded: Collection[nn.Parameter] = ()) -> None:
    """Moves the frozen weights of these children into one tensor, of which each is then a part. No value changes."""
    layers = [parent.get_submodule(name) for name in names]
    weights = [getattr(layer, "base_layer", layer)._parameters.get("weight") for layer in layers]
    plain = [each for each in weights if not (each is None or each.requires_grad or isinstance(each, DTensor))]
    are_alike = len(plain) == len(layers) and len({(weight.dtype, weight.shape[1:]) for weight in plain}) == 1
    if are_alike and set(plain).isdisjoint(excluded) and not are_side_by_side(plain):
        for weight, part in zip(plain, torch.cat(list(plain)).split(list(map(len, plain))), strict=True):
            weight.data = part
