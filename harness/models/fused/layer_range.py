"""Runs only the lower or only the upper layers of a decoder, by its own `forward` on a shallow copy."""

import copy
from collections.abc import Mapping

from torch import Tensor, nn
from transformers import PreTrainedModel

from harness.models.heads.own_head import Substitute
from harness.models.packing.collate import LowerLayers


def run_layer_range(decoder: PreTrainedModel, lower: LowerLayers, inputs: Mapping[str, object]) -> Tensor:
    """Returns the output of the lower layers, or else the last hidden states that follow from it."""
    layers = list(decoder.get_submodule("layers").children())
    shell = copy.copy(decoder)
    if lower.output is None:
        vars(shell).update(layers=layers[: lower.size], norm=nn.Identity())
    else:
        skipped = [Substitute(layer, lambda *_, **__: lower.output) for layer in layers[: lower.size]]
        vars(shell).update(layers=[*skipped, *layers[lower.size :]])
    hidden: Tensor = type(decoder).forward(shell, **inputs)[0]
    return hidden
