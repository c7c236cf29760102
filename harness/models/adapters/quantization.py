"""Replaces a policy's frozen linear layers and experts by quantized ones, and back."""

from collections.abc import Iterator

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from harness.models.adapters.quantized_layers import Linear, QuantizedLinear, QuantizedStack, quantize_layer
from harness.models.introspection import LINEAR_TYPES, get_linear_layers
from harness.models.io.fp32_weights import stays_in_fp32
from harness.models.moe.experts import get_expert_stacks, use_grouped_matmuls
from harness.models.policy import Policy
from harness.models.settings import QuantizationSettings
from harness.storage.mmap_offload import Offloader

PEFT_PARTS = {"lora_A", "lora_B", "modules_to_save", "original_module"}


def find_quantizable_layers(policy: Policy, settings: QuantizationSettings) -> Iterator[tuple[str, Linear]]:
    """Yields the frozen linear layers of the chosen parts, except those that either half precision leaves in fp32."""
    decoder_layers = get_linear_layers(policy.lm)
    for name, layer in policy.lm.named_modules():
        part = policy.get_component(f"lm.{name}")
        is_chosen = part in settings.parts and (
            name in decoder_layers if part == "language_model" else isinstance(layer, LINEAR_TYPES)
        )
        # Some of PEFT's layers are an `nn.Linear` themselves, around the one to quantize.
        if not is_chosen or isinstance(layer, BaseTunerLayer):
            continue
        if _can_be_quantized(policy, f"{name}.weight", layer.weight):
            yield name, layer


def find_quantizable_stacks(policy: Policy, settings: QuantizationSettings) -> dict[str, Tensor]:
    """Returns the frozen stacks of experts' weights, by name."""
    if not settings.experts or "language_model" not in settings.parts:
        return {}
    return {
        name: stack
        for name, stack in get_expert_stacks(policy.lm).items()
        if isinstance(stack, Tensor) and _can_be_quantized(policy, name, stack)
    }


def _can_be_quantized(policy: Policy, name: str, weight: Tensor) -> bool:
    custom_adapter = policy.save_info.custom_adapter
    is_saved = custom_adapter is not None and f"lm.{name}" in custom_adapter.tensor_names
    if weight.requires_grad or is_saved or PEFT_PARTS.intersection(name.split(".")):
        return False
    return not stays_in_fp32(policy.lm, name, torch.float16)


def quantize(
    policy: Policy, settings: QuantizationSettings, dtype: torch.dtype, device: torch.device, offload: Offloader
) -> None:
    """Quantizes each layer on the device, and then moves it back to CPU memory until the engine places it."""
    if not settings.bits:
        return
    policy.save_info.quantized_as = {"quantization": settings.model_dump(), "dtype": str(dtype).removeprefix("torch.")}

    def replace(name: str, weight_name: str, weight: Tensor, quantized: nn.Module) -> None:
        if policy.save_info.needs_own_base:
            policy.save_info.unquantized[weight_name] = weight.data
        for layer in quantized.modules():
            if isinstance(layer, QuantizedLinear):
                layer.packed.data = offload(layer.packed.data.cpu())
        _replace_attribute(policy.lm, name, quantized)

    for name, layer in list(find_quantizable_layers(policy, settings)):
        replace(name, f"{name}.weight", layer.weight, quantize_layer(layer, dtype, device, settings))
    stacks = find_quantizable_stacks(policy, settings)
    if stacks:
        use_grouped_matmuls(policy.lm)
    for name in list(stacks):
        stack = stacks.pop(name)  # so that each one is freed in turn
        replace(name, name, stack, QuantizedStack(stack, dtype, device, settings))


def _replace_attribute(root: nn.Module, name: str, value: nn.Module | nn.Parameter) -> None:
    """Replaces a module or a parameter by either. A module that replaces a module keeps its place in the order."""
    owner_name, _, attribute = name.rpartition(".")
    owner = root.get_submodule(owner_name)
    if isinstance(getattr(owner, attribute), nn.Parameter):
        delattr(owner, attribute)
    setattr(owner, attribute, value)


def dequantize(policy: Policy, offload: Offloader) -> None:
    """Replaces the quantized layers with ordinary ones that hold the dequantized weights."""
    policy.save_info.unquantized.clear()
    for name, stack in get_expert_stacks(policy.lm).items():
        if isinstance(stack, QuantizedStack):
            _replace_attribute(policy.lm, name, nn.Parameter(offload(stack.unpack()), requires_grad=False))
    for name, layer in list(policy.lm.named_modules()):
        if isinstance(layer, QuantizedLinear):
            with torch.device("meta"):
                sides = (layer.in_features, layer.out_features)
                plain = Conv1D(*reversed(sides)) if layer.is_transposed else nn.Linear(*sides)
            plain.weight = nn.Parameter(offload(layer.weight.contiguous()), requires_grad=False)
            plain.bias = layer.bias
            policy.lm.set_submodule(name, plain)


def count_weights(policy: Policy) -> int:
    """Returns the number of weights, counting two for each byte of a 4-bit layer."""
    packed = {layer.packed: layer for layer in policy.modules() if isinstance(layer, QuantizedLinear)}
    return sum(
        packed[parameter].in_features * packed[parameter].out_features if parameter in packed else parameter.numel()
        for parameter in policy.parameters()
    )
