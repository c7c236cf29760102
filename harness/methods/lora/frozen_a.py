"""LoRA-FA (Zhang et al., 2023), which freezes A and trains only B."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from harness.core.errors import UserError
from harness.core.method import Subspace, SubspaceState
from harness.methods.lora.factors import get_linear_lora_layers

RIDGE = 1e-8


@dataclass(frozen=True, eq=False)
class FrozenACorrection(Subspace):
    """Multiplies B's gradient by (AAᵀ)⁻¹ / s², so that the update of sBA best fits the full weight's gradient."""

    a: Tensor
    scaling: float

    def project(self, gradient: Tensor, memory: SubspaceState, count: int) -> Tensor:
        if gradient.is_meta:
            return gradient
        if "correction" not in memory:
            a = self.a.float()
            inverse = torch.linalg.pinv(a @ a.T + RIDGE * torch.eye(len(a)))
            memory["correction"] = (inverse / self.scaling**2).to(gradient).contiguous()
        return gradient @ memory["correction"]

    def apply(self, change: Tensor, weight: Tensor, memory: SubspaceState) -> None:
        weight.add_(change)


def freeze_a(lm: nn.Module) -> dict[str, FrozenACorrection]:
    """Freezes every A, and returns the correction for each B by its name in the policy."""
    if any("default" in getattr(layer, "lora_embedding_A", ()) for layer in lm.modules()):
        raise UserError("method.freeze_a works on linear layers. Remove the embedding from method.target.")
    corrections = {}
    for name, layer in get_linear_lora_layers(lm).items():
        a = layer.lora_A["default"].weight.requires_grad_(False)
        # `a.data` stays on the CPU, unsharded and unrounded, when an engine replaces the parameter's own data.
        corrections[f"lm.{name}.lora_B.default.weight"] = FrozenACorrection(a.data, layer.scaling["default"])
    return corrections
