"""Estimates the activations at the peak of a micro-batch's forward and backward pass."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from harness.engines.precision import FP32_BYTES
from harness.models.families import get_logit_transforms
from harness.models.fused.mlp import is_fusable_mlp
from harness.models.heads.lm_head import get_chunk_logit_count
from harness.models.introspection import get_input_embeddings, get_lm_heads
from harness.models.packing.segment_attention import count_block_queries
from harness.models.packing.segments import MAX_OUTPUT_FRACTION
from harness.models.policy import Policy
from harness.models.vlm.vision_encoders import get_vision_layers
from harness.training.memory.layer_activations import LayerActivations, is_attention, is_trainable

SCORE_BYTES_IN_BACKWARD = 16
"""The bytes for each attention score of a recomputed block: the scores, the weights and their gradients."""
UNREAD_TOKEN_COPIES = 2
"""Of a token whose output is not read, the last layer saves its input, and at most about as much in keys and values."""


@dataclass(frozen=True)
class MicroBatchShape:
    """The sizes of a micro-batch that decide its memory."""

    tokens: int
    targets: int
    """The number of supervised tokens, at which the LM head runs."""
    is_packed: bool
    is_divisible: bool
    """Whether a lower token budget would make it smaller."""
    longest: int
    """The number of tokens in its longest sequence."""
    patches: int = 0
    """The number of image patches that the vision encoder gets."""


class _LayerMemory(NamedTuple):
    """The bytes of one layer for a whole micro-batch."""

    inputs: int
    saved: int
    temporary: int


@dataclass(frozen=True)
class ActivationEstimator:
    """Estimates one device's activation memory for a micro-batch."""

    layers: LayerActivations
    gradient_checkpointing: bool
    offloads: bool = False
    """Whether the layers' inputs wait in CPU memory."""
    cp_size: int = 1
    aux_widths: tuple[int, ...] = ()
    """The hidden size of each auxiliary model whose logits token functions read."""

    @property
    def _policy(self) -> Policy:
        return self.layers.policy

    def estimate(self, shape: MicroBatchShape, dequantized: int = 0) -> int:
        """Returns the bytes at the peak. `dequantized` are those of the largest weight that a layer unpacks."""
        layers = [layer._replace(temporary=layer.temporary + dequantized) for layer in self._measure_layers(shape)]
        head = self._count_head(shape)
        if not self.gradient_checkpointing:
            return sum(layer.saved for layer in layers) + max([head, *(layer.temporary for layer in layers[-2:])])
        inputs = sum(layer.inputs for layer in (layers[-1:] if self.offloads else layers))
        # One layer at a time is recomputed, while the gradient of its output waits.
        return inputs + max([head, *(layer.inputs + layer.saved + layer.temporary for layer in layers)])

    def count_offloaded(self, shape: MicroBatchShape) -> int:
        """Returns the bytes that the activations take in CPU memory."""
        return sum(layer.inputs for layer in self._measure_layers(shape)) if self.offloads else 0

    def _measure_layers(self, shape: MicroBatchShape) -> list[_LayerMemory]:
        """Returns the memory of each layer that the backward pass reaches, in the order of the forward pass."""
        vision_layers = get_vision_layers(self._policy.lm) if self._policy.is_vlm else []
        measured = [
            self._measure_layer(layer, shape.patches, _get_vision_width(layer))
            for layer in filter(is_trainable, vision_layers)
        ]
        for block in self._find_blocks_with_gradients():
            own = self._measure_layer(block, shape.tokens, self._policy.config.hidden_size, self.cp_size)
            if block is self._policy.decoder_blocks()[-1] and self._skips_unread_tokens(block, shape):
                read = self._measure_layer(block, shape.targets, self._policy.config.hidden_size)
                own = own._replace(saved=read.saved + UNREAD_TOKEN_COPIES * (own.inputs - read.inputs))
            saved_scores, temporary_scores = self._count_scores(block, shape)
            measured.append(_LayerMemory(own.inputs, own.saved + saved_scores, max(own.temporary, temporary_scores)))
        return measured

    def _skips_unread_tokens(self, last_block: nn.Module, shape: MicroBatchShape) -> bool:
        is_fused = bool(self.layers.fused_norms) and shape.is_packed and is_fusable_mlp(last_block.get_submodule("mlp"))
        return is_fused and self.cp_size == 1 and shape.targets <= MAX_OUTPUT_FRACTION * shape.tokens

    def _measure_layer(self, layer: nn.Module, tokens: int, width: int, shares: int = 1) -> _LayerMemory:
        own_tokens = math.ceil(tokens / shares)
        per_token = self.layers.count_per_token(layer, width)
        saved = own_tokens * per_token.saved + tokens * per_token.mixer + self.layers.count_cast_weights(layer)
        return _LayerMemory(own_tokens * width * self.layers.residual_itemsize, saved, own_tokens * per_token.temporary)

    def _find_blocks_with_gradients(self) -> list[nn.Module]:
        """Returns the decoder layers from the lowest one on that the backward pass reaches in any phase."""
        policy = self._policy
        blocks = policy.decoder_blocks()
        names = policy.ever_trainable_names()
        trainable = set(map(policy.get_parameter, names))
        trains_vision = {"tower", "connector"} & set(map(policy.get_component, names))
        if trains_vision or trainable & set(nn.ModuleList(get_input_embeddings(policy.lm)).parameters()):
            return blocks
        for index, block in enumerate(blocks):
            if trainable & set(block.parameters()):
                return blocks[index:]
        return []

    def _count_scores(self, block: nn.Module, shape: MicroBatchShape) -> tuple[int, int]:
        """Returns the saved and the temporary bytes of attention scores, which a fused kernel never holds."""
        config = self._policy.config
        attention = next(filter(is_attention, block.modules()), None)
        heads = getattr(config, "num_attention_heads", 0) // self.cp_size
        is_capped = bool(getattr(attention, "attn_logit_softcapping", None))
        if attention is None or not heads:
            return 0, 0
        if not shape.is_packed and config._attn_implementation == "eager":
            scores = heads * shape.tokens * shape.longest
            return scores * (FP32_BYTES + (1 + is_capped) * self.layers.itemsize), 2 * scores * FP32_BYTES
        has_flash_kernel = not self.layers.on_cpu and self.layers.itemsize < FP32_BYTES
        if is_capped or (hasattr(attention, "sinks") and not has_flash_kernel):
            queries = min(shape.longest, count_block_queries(heads, shape.longest, on_cpu=self.layers.on_cpu))
            return 0, SCORE_BYTES_IN_BACKWARD * heads * queries * shape.longest
        return 0, 0

    def _count_head(self, shape: MicroBatchShape) -> int:
        """The LM head holds fp32 log-probabilities beside the logits, or beside two gradients in the backward pass."""
        policy = self._policy
        if not get_lm_heads(policy.lm):
            return 0
        itemsize = self.layers.itemsize
        own_tokens = math.ceil(shape.tokens / self.cp_size)
        targets = min(shape.targets, own_tokens) if self.cp_size > 1 else shape.targets
        recomputes = bool(self.aux_widths) or not (self.layers.has_unsharded_layers and policy.has_plain_frozen_head)
        chunk = get_chunk_logit_count(on_cpu=self.layers.on_cpu, recomputes=recomputes)
        copies = 2 + recomputes + bool(get_logit_transforms(policy.config).softcap)
        logits = min(targets * policy.config.vocab_size, chunk) * copies * FP32_BYTES
        # The last norm's input and output, and the targets' hidden states with their gradient.
        states = 2 * (own_tokens + targets) * policy.config.hidden_size * itemsize
        aux_states = shape.targets * sum(self.aux_widths) * itemsize
        return logits + states + aux_states + self.layers.count_cast_weights(policy.lm.get_output_embeddings())


def _get_vision_width(layer: nn.Module) -> int:
    return next(norm.normalized_shape[0] for norm in layer.modules() if isinstance(norm, nn.LayerNorm))
