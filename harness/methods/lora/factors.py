"""Setting the initial values of an attached LoRA adapter."""

from collections.abc import Mapping

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from harness.core.errors import UserError
from harness.models.adapters.pissa import PissaFactor

LOFTQ_OVERSAMPLING = 8
"""LoftQ's randomised SVD computes this many times the rank of vectors, since the error's spectrum is flat."""


def get_linear_lora_layers(lm: nn.Module) -> dict[str, LoraLayer]:
    """Returns the layers that have matrices A and B, by name."""
    return {name: layer for name, layer in lm.named_modules() if "default" in getattr(layer, "lora_A", ())}


def check_no_layer_is_zero(lm: nn.Module, key: str) -> None:
    for name, layer in get_linear_lora_layers(lm).items():
        if not layer.get_base_layer().weight.any():
            raise UserError(f"{key} needs a direction, and {name} is zero, as in a new layer. Use plain LoRA.")


@torch.no_grad()
def assign_factors(lm: nn.Module, factors: Mapping[str, Tensor]) -> None:
    """Sets A and B from `LAYER.A` and `LAYER.B`. Where they have fixed halves, those are set to cancel them."""
    for key, value in factors.items():
        name, _, side = key.rpartition(".")
        factor = getattr(lm.get_submodule(name), f"lora_{side}")["default"]
        if isinstance(factor, PissaFactor):
            factor.trained_half.copy_(value)
            factor.fixed_half.copy_(value if side == "A" else -value)
        else:
            factor.weight.copy_(value)


@torch.no_grad()
def init_from_quantization_error(lm: nn.Module, unquantized: Mapping[str, Tensor]) -> None:
    """Applies one iteration of LoftQ: the adapter starts as the best approximation of what quantizing took away."""
    for name, layer in get_linear_lora_layers(lm).items():
        error = unquantized[name].float() - layer.get_base_layer().weight.float()
        if not error.any():  # the layer is not quantized, and two zero matrices could never train
            continue
        rank = layer.r["default"]
        error = error.T if layer.fan_in_fan_out else error
        left, values, right = torch.svd_lowrank(error, min(LOFTQ_OVERSAMPLING * rank, *error.shape), niter=4)
        roots = (values[:rank] / layer.scaling["default"]).sqrt()
        layer.lora_A["default"].weight.copy_((right[:, :rank] * roots).T)
        layer.lora_B["default"].weight.copy_(left[:, :rank] * roots)


@torch.no_grad()
def init_dora_magnitudes(lm: nn.Module) -> None:
    """Recomputes DoRA's magnitudes, which PEFT computed in the checkpoint's dtype and before quantization."""
    layers: list[LoraLayer] = [layer for layer in lm.modules() if isinstance(layer, LoraLayer)]
    for layer in layers:
        if "default" in layer.lora_magnitude_vector:
            weight = layer.get_base_layer().weight.float() + layer.get_delta_weight("default")
            is_transposed = layer.fan_in_fan_out or isinstance(layer.get_base_layer(), nn.Embedding)
            layer.lora_magnitude_vector["default"].weight.copy_(weight.norm(dim=0 if is_transposed else 1))
