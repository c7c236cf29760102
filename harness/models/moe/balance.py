"""The load-balancing loss of a mixture of experts, and its experts' load. Neither depends on the micro-batches."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from harness.models.moe.routers import PROBABILITIES, Routing
from harness.models.packing.context_parallel import TokenShare
from harness.models.packing.segments import to_device


def compute_balancing_losses(
    layers: Sequence[Routing], score_function: str, places: Sequence[np.ndarray], share: TokenShare
) -> Tensor:
    """Returns Switch Transformer's loss over all layers, for each sequence.

    `places` holds the indices of each sequence's tokens in the flattened input.
    """
    device = layers[0].logits.device
    experts = layers[0].logits.shape[1]
    weights = np.zeros((len(places), share.tokens), dtype=np.float32)
    for row, indices in zip(weights, places, strict=True):
        row[indices] = 1 / len(indices)
    averaging = share.cut(to_device(weights, device, np.float32)) / len(layers)
    with torch.autocast(device.type, enabled=False):
        probabilities = sum(PROBABILITIES[score_function](layer.logits.float()) for layer in layers)
        chosen = torch.cat([layer.chosen for layer in layers], dim=1).long()
        choices = averaging.new_zeros(len(chosen), experts).scatter_add_(1, chosen, averaging.new_ones(chosen.shape))
        return experts * (share.sum(averaging @ choices) * share.sum(averaging @ probabilities)).sum(dim=-1)


def count_expert_tokens(layers: Sequence[Routing], places: Sequence[np.ndarray], share: TokenShare) -> Tensor:
    """Returns how many tokens went to each expert of each layer. A shared prefix counts for each of its sequences."""
    device = layers[0].logits.device
    uses = share.cut(to_device(np.bincount(np.concatenate(places), minlength=share.tokens)[None], device))
    chosen = torch.stack([layer.chosen for layer in layers]).long()
    counts = uses.new_zeros(len(layers), layers[0].logits.shape[1])
    return share.sum(counts.scatter_add_(1, chosen.flatten(1), uses[:, :, None].expand_as(chosen).flatten(1)))


def summarise_load(counts: Tensor) -> dict[str, float]:
    """Returns the metrics for a step's counts, which have a row for each layer."""
    relative = counts.double() / counts.double().mean(dim=1, keepdim=True)
    return {"expert_load_max": float(relative.amax(dim=1).mean()), "idle_experts": float((counts == 0).double().mean())}
