"""Estimates the bytes that one layer saves for its backward pass, for each token, from the shapes of its modules.

The rules are those of the usual decoder: norms, attention or a mixer, and a gated MLP, a plain MLP or experts.
"""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from harness.engines.precision import FP32_BYTES
from harness.models.families import LayerNorms, get_family
from harness.models.fused.layer_weights import MAX_JOINED_RANK
from harness.models.fused.mlp import is_fusable_mlp
from harness.models.fused.norms import is_fusable_norm
from harness.models.introspection import LINEAR_TYPES, get_input_embeddings
from harness.models.io.expansion import OUTPUT_PROJECTIONS
from harness.models.moe.experts import is_expert_adapter, is_experts_module
from harness.models.packing.sequence_layers import find_missing_kernels, is_mixer
from harness.models.policy import Policy

MIXER_TRIAL_TOKENS = 256
FUSED_MIXER_COPIES = 3
"""With their kernels, mixers are taken to save their projections' outputs this many times. This was not counted."""
BACKWARD_COPIES = 4
"""The number of tensors as wide as its widest that a layer's backward pass holds, besides the saved ones."""
COMPILED_BACKWARD_COPIES = 3
"""The same, where one kernel computes the gradients of a gated MLP's activation."""
DORA_BACKWARD_COPIES = 10
"""The same under DoRA, which PEFT computes in many small operations, some of them in fp32."""


class LayerBytes(NamedTuple):
    """The activation memory of one layer, for each token."""

    saved: int
    """What lasts from its forward pass to its backward pass, without its mixer's."""
    mixer: int
    """What its mixer saves. Context parallelism does not divide that."""
    temporary: int
    """What its backward pass needs besides."""


@dataclass(frozen=True)
class LayerActivations:
    """Estimates the activations of one policy's layers."""

    policy: Policy
    itemsize: int
    """The element size of the dtype that matmuls run in."""
    autocasts_weights: bool
    """Trainable weights are in fp32 when their layer runs, so each matmul keeps half-precision copies."""
    on_cpu: bool
    has_fused_layers: bool
    has_unsharded_layers: bool
    is_quantized: bool = False
    _counted: dict[object, LayerBytes] = field(default_factory=dict)

    @property
    def residual_itemsize(self) -> int:
        """Under autocast, a trainable embedding leaves the residual stream in fp32."""
        trains_embedding = any(map(is_trainable, get_input_embeddings(self.policy.lm)))
        return FP32_BYTES if self.autocasts_weights and trains_embedding else self.itemsize

    @property
    def fused_norms(self) -> LayerNorms | None:
        """Where the decoder layers have their norms, if they are fused as a whole."""
        is_fused = self.has_fused_layers and self.has_unsharded_layers
        return get_family(self.policy.config).layer_norms if is_fused else None

    def count_per_token(self, block: nn.Module, width: int) -> LayerBytes:
        """Returns the bytes of a layer whose hidden states have this width. Equal layers are counted once."""
        key = tuple((name, tensor.shape, tensor.requires_grad) for name, tensor in block.named_parameters())
        if key not in self._counted:
            self._counted[key] = self._count_layer(block, width)
        return self._counted[key]

    def _count_layer(self, block: nn.Module, width: int) -> LayerBytes:
        norms = [module for module in block.children() if "Norm" in type(module).__name__]
        saved = width * sum(map(self._count_norm_per_element, norms))
        casts_inputs = self.autocasts_weights and any(map(is_trainable, norms)) and not self.fused_norms
        mixers = [module for module in block.modules() if is_mixer(module)]
        adapters = [module for module in block.modules() if isinstance(module, LoraLayer)]
        counted_apart = {module for parent in (*mixers, *adapters) for module in parent.modules()}
        widest = width
        for module in block.modules():
            if is_experts_module(module):
                elements, inner = self._count_experts(module, [each for each in adapters if is_expert_adapter(each)])
                saved += elements * self.itemsize
                widest = max(widest, inner)
            elif module not in counted_apart:
                saved += self._count_linear_children(module, casts_inputs) + self._count_head_norms(module)
                widest = max(widest, *(_get_shape(layer)[1] for layer in _get_linear_children(module).values()), 0)
        mixer = sum(self._count_mixer(module, width) for module in mixers)
        return LayerBytes(saved, mixer, self._count_backward_copies(block) * widest * self.itemsize)

    def _count_backward_copies(self, block: nn.Module) -> int:
        if any(isinstance(module, LoraLayer) and _has_dora(module) for module in block.modules()):
            return DORA_BACKWARD_COPIES
        is_compiled = self.has_fused_layers and self.has_unsharded_layers and not self.on_cpu
        is_one_kernel = is_compiled and any(map(is_fusable_mlp, block.children()))
        return COMPILED_BACKWARD_COPIES if is_one_kernel else BACKWARD_COPIES

    def _count_norm_per_element(self, norm: nn.Module) -> int:
        """A fused norm saves its input. Any other saves it in fp32, and the normalized values too if it trains."""
        if self.has_fused_layers and is_fusable_norm(norm):
            return self.residual_itemsize
        return FP32_BYTES + (self.residual_itemsize if is_trainable(norm) else 0)

    def _count_head_norms(self, attention: nn.Module) -> int:
        """Returns the bytes that the norms of the queries and the keys save, in the families that have those."""
        layers = _get_linear_children(attention)
        widths = {"q_norm": _get_shape(layers["o_proj"])[1]} if "o_proj" in layers else {}
        widths |= {"k_norm": _get_shape(layers["k_proj"])[0]} if "k_proj" in layers else {}
        return sum(
            widths.get(name, 0) * self._count_norm_per_element(norm)
            for name, norm in attention.named_children()
            if name in widths
        )

    def _count_linear_children(self, parent: nn.Module, casts_inputs: bool) -> int:
        """Returns the bytes that a module's own linear layers save for each token.

        Layers that read the same input save it once, unless each casts its own copy.
        """
        elements = 0
        shared_input = 0
        for name, layer in _get_linear_children(parent).items():
            out_features, in_features = _get_shape(layer)
            is_output = name in OUTPUT_PROJECTIONS or name == "output_linear"
            if is_output and self.has_fused_layers and self.has_unsharded_layers and is_fusable_mlp(parent):
                elements += 2 * in_features  # the gate and up projections; the rest is recomputed
                continue
            if is_output:
                elements += int(self._count_tensors_before_output(parent, is_trainable(layer)) * in_features)
            elif is_trainable(layer) and (casts_inputs or self._copies_input(layer)):
                elements += in_features
            elif is_trainable(layer):
                shared_input = max(shared_input, in_features)
            if isinstance(layer, LoraLayer):
                elements += _count_adapter_elements(layer, out_features, in_features)
        return (elements + (0 if self._recomputes_input(parent) else shared_input)) * self.itemsize

    def _recomputes_input(self, parent: nn.Module) -> bool:
        """Returns whether a module's first matmul is a joined one, which computes its input again from the norm's."""
        if not (self.fused_norms and self.fused_norms.before_attention) or self.is_quantized:
            return False
        layers = [layer for name, layer in _get_linear_children(parent).items() if name not in OUTPUT_PROJECTIONS]
        adapters = [layer for layer in layers if isinstance(layer, LoraLayer)]
        is_thin = sum(layer.r["default"] for layer in adapters) <= MAX_JOINED_RANK
        return is_thin and not any(_has_dora(layer) or _has_dropout(layer) for layer in adapters)

    def _copies_input(self, layer: nn.Module) -> bool:
        """Returns whether this is a LoRA layer that runs PEFT's own forward, which casts a copy of its input."""
        if not isinstance(layer, LoraLayer) or not self.autocasts_weights:
            return False
        return not self.has_fused_layers or _has_dora(layer)

    def _count_tensors_before_output(self, parent: nn.Module, output_trains: bool) -> float:
        """Returns how many tensors as wide as its output projection's input an MLP or an attention module saves.

        An MLP saves the gate, its activation and the up projection. Attention saves the queries, keys and values.
        """
        if not is_attention(parent):
            return 3 + output_trains
        layers = _get_linear_children(parent)
        is_gated = (
            "q_proj" in layers
            and "o_proj" in layers
            and _get_shape(layers["q_proj"])[0] == 2 * _get_shape(layers["o_proj"])[1]
        )
        is_latent = {"qk_head_dim", "v_head_dim"} <= vars(parent).keys()
        has_flash_kernel = not self.on_cpu and self.itemsize < FP32_BYTES and self.has_fused_layers
        groups = getattr(parent, "num_key_value_groups", 1) if self.on_cpu or has_flash_kernel else 1
        result = 0 if getattr(parent, "attn_logit_softcapping", None) else 1  # blocks of queries are recomputed
        # The flash kernel's result is itself the input of the output projection.
        is_copied = not has_flash_kernel or is_gated or is_latent or not result
        padding = vars(parent)["qk_head_dim"] / vars(parent)["v_head_dim"] if is_latent else 1
        return float((1 + 2 / groups + result) * padding + is_gated + (output_trains and is_copied))

    def _count_experts(self, experts: nn.Module, adapters: list[nn.Module]) -> tuple[int, int]:
        """Returns the elements that a layer's experts save for each token, and the width of their widest tensor."""
        config = self.policy.config
        top_k = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1
        down = experts.get_parameter("down_proj")
        inner, width = down.shape[1:] if getattr(experts, "is_transposed", True) else reversed(down.shape[1:])
        # The result is saved for the router's gradient. gpt-oss clamps its gate, and so saves more of it.
        elements = width + inner * (6 if hasattr(experts, "limit") else 3 if hasattr(experts, "gate_up_proj") else 1)
        if adapters or is_trainable(experts):
            elements += width + inner
        return top_k * elements, top_k * max(width, inner) * 3 // BACKWARD_COPIES

    def _count_mixer(self, mixer: nn.Module, width: int) -> int:
        """Without their kernels, mixers differ too much for a rule. So one is run on the meta device, and counted."""
        outputs = sum(_get_shape(layer)[0] for layer in _get_linear_children(mixer).values())
        if self.on_cpu or find_missing_kernels([mixer]):
            dtype = torch.float32 if self.itemsize == FP32_BYTES else torch.bfloat16
            trial = copy.deepcopy(mixer).to("meta", dtype).train()
            hidden = torch.empty(1, MIXER_TRIAL_TOKENS, width, dtype=dtype, device="meta", requires_grad=True)
            try:
                return _count_saved_bytes(trial, lambda: trial(hidden)) // MIXER_TRIAL_TOKENS
            except (TypeError, RuntimeError, NotImplementedError, AttributeError):
                pass  # It needs more than the hidden states, or their values.
        return FUSED_MIXER_COPIES * outputs * self.itemsize

    def count_cast_weights(self, module: nn.Module) -> int:
        """Returns the bytes of the half-precision copies that autocast makes of a module's trainable matrices."""
        if not self.autocasts_weights:
            return 0
        matrices = [parameter for parameter in module.parameters() if parameter.requires_grad and parameter.ndim > 1]
        return sum(matrix.numel() for matrix in matrices) * self.itemsize


@torch.enable_grad()
def _count_saved_bytes(module: nn.Module, run: Callable[[], object]) -> int:
    saved: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        run()
    storages = {tensor.untyped_storage() for tensor in saved} - {each.untyped_storage() for each in module.parameters()}
    return sum(storage.nbytes() for storage in storages)


def is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def is_attention(module: nn.Module) -> bool:
    return bool(re.search("attn|attention", type(module).__name__, re.IGNORECASE))


def _count_adapter_elements(layer: LoraLayer, out_features: int, in_features: int) -> int:
    """Returns the elements that an adapter saves for each token, besides its input."""
    # With dropout, DoRA also runs the base layer again, on the dropped input.
    dropout = (2 + _has_dora(layer)) * in_features if _has_dropout(layer) else 0
    dora = 2 * out_features if _has_dora(layer) else 0
    return int(layer.r["default"]) + dropout + dora


def _has_dropout(layer: LoraLayer) -> bool:
    return bool(getattr(layer.lora_dropout["default"], "p", 0))


def _has_dora(layer: LoraLayer) -> bool:
    return bool(layer.use_dora.get("default"))


def _get_linear_children(parent: nn.Module) -> dict[str, nn.Module]:
    """Returns a module's own linear layers by name, each with its adapter if it has one."""
    return {name: layer for name, layer in parent.named_children() if isinstance(_get_base(layer), LINEAR_TYPES)}


def _get_base(layer: nn.Module) -> nn.Module:
    base: nn.Module = layer.get_base_layer() if isinstance(layer, LoraLayer) else layer
    return base


def _get_shape(layer: nn.Module) -> tuple[int, int]:
    """Returns a linear layer's numbers of outputs and inputs."""
    base: nn.Linear | Conv1D = _get_base(layer)
    return (base.nf, base.nx) if isinstance(base, Conv1D) else (base.out_features, base.in_features)
