"""Gives a model's layers their fused forward passes, where its family allows them and their probes agree."""

import functools
from collections.abc import Callable, Collection

from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedModel

from harness.models.families import UNKNOWN_FAMILY, get_family
from harness.models.fused.decoder_layer import LayerPlan, decoder_layer_forward
from harness.models.fused.layer_weights import place_side_by_side
from harness.models.fused.lora import lora_forward, unsharded_lora_forward
from harness.models.fused.mlp import is_fusable_mlp, mlp_forward
from harness.models.fused.norms import find_weight_offset, rms_norm_forward
from harness.models.introspection import get_blocks, get_decoder
from harness.models.moe.experts import use_grouped_matmuls
from harness.models.subclassing import wrap_forward

Forward = Callable[..., Tensor]
FUSED_KINDS: dict[Forward, str] = {
    lora_forward: "lora",
    unsharded_lora_forward: "lora",
    mlp_forward: "mlp",
    rms_norm_forward: "norm",
}


def fuse_layers(model: nn.Module, *, has_unsharded_layers: bool) -> None:
    """Replaces the forward pass of each LoRA layer, MLP and norm that can be fused.

    Without `has_unsharded_layers`, a weight can be read only while its own module runs.
    """
    family = get_family(model.config) if isinstance(model, PreTrainedModel) else UNKNOWN_FAMILY
    use_grouped_matmuls(model)
    for module in model.modules():
        if module.__class__ is lora.Linear:
            _replace_forward(module, unsharded_lora_forward if has_unsharded_layers else lora_forward)
        elif type(module).forward in FUSED_KINDS:
            continue
        elif family.fused_mlp and has_unsharded_layers and is_fusable_mlp(module):
            _replace_forward(module, mlp_forward)
        elif family.fused_norm and (offset := find_weight_offset(module)) is not None:
            vars(module)["weight_offset"] = offset
            _replace_forward(module, rms_norm_forward)


def has_fusable_decoder_layers(model: PreTrainedModel) -> bool:
    return get_family(model.config).layer_norms is not None


def fuse_decoder_layers(model: PreTrainedModel, *, is_enabled: bool) -> None:
    """Has each decoder layer's packed pass run as one fused function, or as the model's own again."""
    if not (norms := get_family(model.config).layer_norms):
        return
    blocks = get_blocks(get_decoder(model))
    for block in blocks:
        if is_enabled and "fused_plan" not in vars(block):
            wrap_forward(block, decoder_layer_forward)
        if is_enabled or "fused_plan" in vars(block):
            vars(block)["fused_plan"] = LayerPlan(norms, is_last=block is blocks[-1]) if is_enabled else None


def join_frozen_weights(model: nn.Module, ever_trainable: Collection[nn.Parameter]) -> None:
    """Lays the weights of fused layers that read one input side by side, so that they take one matmul.

    A weight that trains in some phase stays apart. It would come apart then, and a resumed run would round differently.
    """
    for module in model.modules():
        if type(module).forward is mlp_forward:
            place_side_by_side(module, ("gate_proj", "up_proj"), ever_trainable)
        elif vars(module).get("fused_plan"):
            place_side_by_side(module.get_submodule("self_attn"), ("q_proj", "k_proj", "v_proj"), ever_trainable)


def get_fused_kinds(model: nn.Module) -> list[str]:
    """Returns which of `decoder_layer`, `lora`, `mlp` and `norm` have been fused in a model."""
    kinds = {FUSED_KINDS[type(module).forward] for module in model.modules() if type(module).forward in FUSED_KINDS}
    if any(vars(module).get("fused_plan") for module in model.modules()):
        kinds.add("decoder_layer")
    return sorted(kinds)


def _replace_forward(module: nn.Module, forward: Forward) -> None:
    base: type = type(module)
    module.__class__ = _subclass_with_forward(base, forward)


@functools.cache
def _subclass_with_forward(base: type, forward: Forward) -> type:
    """With a `forward` set on each instance, torch would compile every layer separately, and give up after eight."""
    return type(base.__name__, (base,), {"forward": forward, "is_fused": True})
