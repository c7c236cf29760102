"""A LoRA layer's forward pass, without PEFT's fp32 copy of the input and its three tensors of the output's size."""

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from harness.models.fused.layer_weights import is_plain_lora, list_active_adapters
from harness.models.fused.linear import Input, project_jointly


def unsharded_lora_forward(layer: lora.Linear, x: Tensor) -> Tensor:
    """The forward pass for a layer whose base's weights can be read without calling the base."""
    output = None if torch.compiler.is_compiling() else project_jointly([layer], Input(x.flatten(0, -2)))
    return lora_forward(layer, x, reads_base=True) if output is None else output.unflatten(0, x.shape[:-1])


def lora_forward(layer: lora.Linear, x: Tensor, reads_base: bool = False) -> Tensor:
    """The forward pass for any base, which may be quantized or sharded, and for an adapter with dropout."""
    names = list_active_adapters(layer)
    if not is_plain_lora(layer, names):
        return lora.Linear.forward(layer, x)
    name = names[0]
    base = layer.base_layer
    rows = x.flatten(0, -2)
    result = layer.lora_B[name](layer.lora_A[name](layer.lora_dropout[name](rows)) * layer.scaling[name])
    if reads_base and type(base) in (nn.Linear, Conv1D) and base.weight.dtype == result.dtype:
        # In this order, the sum is rounded once. Added to a rounded product, a small update would be lost.
        if base.bias is not None:
            result.add_(base.bias)
        result.addmm_(rows.to(result.dtype), base.weight if type(base) is Conv1D else base.weight.T)
    else:
        result = base(rows) + result
    return result.unflatten(0, x.shape[:-1])
