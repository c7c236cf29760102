"""Rewriting a LoRA adapter so that one rank and one alpha describe all of its layers.

llama.cpp and vLLM ignore some of PEFT's `use_rslora`, `rank_pattern` and `alpha_pattern`, and would scale such an
adapter wrongly. Here each layer is padded with zeros to the highest rank, and its own scale is folded into B.
"""

import math

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from harness.models.policy import Policy

ADAPTER = "default"


@torch.no_grad()
def make_rank_uniform(policy: Policy) -> None:
    """Changes the attached adapter and its config in place. The model's outputs stay the same."""
    config = policy.adapter.active_peft_config
    if config.peft_type != "LORA" or getattr(config, "use_bdlora", None):
        return
    if not (config.use_rslora or config.rank_pattern or config.alpha_pattern):
        return
    layers = [layer for layer in policy.lm.modules() if isinstance(layer, LoraLayer) and ADAPTER in layer.r]
    rank = max(layer.r[ADAPTER] for layer in layers)
    scale = config.lora_alpha / (math.sqrt(config.r) if config.use_rslora else config.r)
    for layer in layers:
        _rewrite_layer(layer, rank, scale)
    alpha = scale * rank
    config.r = rank
    config.lora_alpha = int(alpha) if alpha.is_integer() else alpha
    config.use_rslora = False
    config.rank_pattern = {}
    config.alpha_pattern = {}


def _rewrite_layer(layer: LoraLayer, rank: int, scale: float) -> None:
    factor = layer.scaling[ADAPTER] / scale
    if ADAPTER in layer.lora_embedding_A:
        a = layer.lora_embedding_A[ADAPTER]
        b = layer.lora_embedding_B[ADAPTER]
        bias = None
    else:
        a = layer.lora_A[ADAPTER].weight
        b = layer.lora_B[ADAPTER].weight
        bias = layer.lora_B[ADAPTER].bias
    # For fused experts, A's rows are ordered by expert and then by rank, and B's columns the other way round.
    experts = len(a) // layer.r[ADAPTER]
    a.data = _pad_to_rank(a.unflatten(0, (experts, -1)), rank).flatten(0, 1)
    b.data = _pad_to_rank(b.unflatten(1, (-1, experts)), rank).flatten(1, 2) * factor
    if bias is not None:
        bias.data = bias * factor
    layer.r[ADAPTER] = rank
    layer.scaling[ADAPTER] = scale


def _pad_to_rank(tensor: Tensor, rank: int) -> Tensor:
    """Returns the tensor with zeros appended along its second dimension, up to the size `rank`."""
    return nn.functional.pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, rank - tensor.shape[1]))
