"""Counts the floating-point operations that a gradient needs. Padding and recomputation do not count."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from harness.core.types import Example
from harness.models.adapters.quantized_layers import QuantizedLinear, QuantizedStack
from harness.models.families import get_family
from harness.models.introspection import (
    get_expert_tensors,
    get_input_embeddings,
    get_layer_configs,
    get_lm_heads,
    get_transformers,
)
from harness.models.moe.experts import is_expert_adapter
from harness.models.moe.routers import get_routers
from harness.models.packing.collate import Collator, PackedCollator
from harness.models.policy import Policy

KEYS_OR_VALUES = re.compile(r"\.[kv]_proj\.")


class FlopCounter:
    """Counts a policy's FLOPs. It must be made before an engine shards the weights, while they have their shapes."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        names: dict[Tensor, str] = {parameter: name for name, parameter in policy.named_parameters()}
        weights = _count_active_weights(policy)
        blocks = policy.decoder_blocks()
        heads = nn.ModuleList([] if policy.is_reward_model else get_lm_heads(policy.lm))
        self._blocks = [{names[tensor]: weights[tensor] for tensor in block.parameters()} for block in blocks]
        is_fused = isinstance(policy.lm, PreTrainedModel) and get_family(policy.config).layer_norms
        self._skips_tokens = bool(is_fused) and not policy.source.embedding and not get_routers(policy.lm)
        self._attention_width = _get_mean_attention_width(policy.config)
        self._head = {names[tensor]: weights[tensor] for tensor in heads.parameters()}
        self._below_blocks = {names[tensor] for tensor in nn.ModuleList(get_input_embeddings(policy.lm)).parameters()}
        self._below_blocks |= {name for name in names.values() if policy.get_component(name) in ("tower", "connector")}

    def count(self, examples: Sequence[Example], collator: Collator, cached_layers: int = 0) -> int:
        """Returns the FLOPs of a training step on the examples, without those of the lowest `cached_layers` layers.

        Attention is counted as if it were causal and had no window. A vision encoder and its projector are left out.
        Where each route of an embedding model has a transformer, the tokens are assumed to be divided evenly.
        """
        trainable = {name for name, _ in self._policy.trainable_parameters()}
        tokens, pairs = _count_tokens_and_pairs(examples, collator)
        total = 0
        has_backward = bool(trainable & self._below_blocks)
        targets = sum(example.target_count for example in examples)
        for block in self._blocks[cached_layers:]:
            has_backward = has_backward or not trainable.isdisjoint(block)
            total += tokens * _count_matmul_flops(block, trainable, has_backward)
            total += pairs * 4 * self._attention_width * (3 if has_backward else 1)
        total //= max(1, len(get_transformers(self._policy.lm)))
        if self._skips_tokens and examples and isinstance(collator, PackedCollator):
            total -= self._count_skipped(examples, collator, trainable, has_backward)
        return total + targets * _count_matmul_flops(self._head, trainable, has_backward)

    def _count_skipped(
        self, examples: Sequence[Example], collator: PackedCollator, trainable: set[str], has_backward: bool
    ) -> int:
        """Returns the FLOPs that the last layer saves on the tokens whose outputs nothing reads."""
        cpu = torch.device("cpu")
        batch = collator.collate(examples, cpu)
        if not (rows := batch.segments.get_output_rows(cpu)):
            return 0
        visible_keys = batch.position_ids[0] + 1
        skipped_pairs = int(visible_keys.sum() - visible_keys[rows.queries].sum())
        total = skipped_pairs * 4 * self._attention_width * (3 if has_backward else 1)
        for name, size in self._blocks[-1].items():
            if not KEYS_OR_VALUES.search(name):
                skipped = batch.input_ids.numel() - len(rows.queries if ".q_proj." in name else rows.outputs)
                total += skipped * _count_matmul_flops({name: size}, trainable, has_backward)
        return total


def _get_mean_attention_width(config: PreTrainedConfig) -> int:
    layers = get_layer_configs(config)
    return sum(map(_get_attention_width, layers)) // max(1, len(layers))


def _get_attention_width(config: PreTrainedConfig) -> int:
    """Returns the number of attention heads times their width."""
    heads = getattr(config, "num_attention_heads", 0)
    return heads and heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)


def _count_active_weights(policy: Policy) -> dict[Tensor, int]:
    """Returns how many entries of each parameter one token is multiplied by."""
    counts: dict[Tensor, int] = {tensor: tensor.numel() if tensor.ndim > 1 else 0 for tensor in policy.parameters()}
    for layer in policy.modules():
        if isinstance(layer, QuantizedLinear):
            counts[layer.packed] = layer.in_features * layer.out_features
    top_k = getattr(policy.config, "num_experts_per_tok", None) or getattr(policy.config, "top_k_experts", None) or 1
    for experts in get_expert_tensors(policy.lm).values():
        counts[experts] = experts[0].numel() * top_k
    for module in policy.modules():
        if isinstance(module, QuantizedStack):
            counts |= {tensor: counts[tensor] // module.shape[0] * top_k for tensor in module.parameters()}
        elif is_expert_adapter(module):
            factors = nn.ModuleList([module.lora_A, module.lora_B]).parameters()
            counts |= {tensor: counts[tensor] // module.num_experts * top_k for tensor in factors}
    return counts


def _count_matmul_flops(weights: Mapping[str, int], trainable: set[str], has_backward: bool) -> int:
    """Counts one token's matmuls for the output, for the input's gradient and for the weight's gradient."""
    return sum(2 * size * (1 + has_backward + (name in trainable)) for name, size in weights.items())


def _count_tokens_and_pairs(examples: Sequence[Example], collator: Collator) -> tuple[int, int]:
    """Returns the number of tokens, and of pairs of a query and a key. A shared prefix counts once."""
    is_one_tree = isinstance(collator, PackedCollator) and collator.shares_across_examples
    tree = PackedCollator(separates_examples=not is_one_tree).build_tree(examples)
    nodes = [(len(node.ids), node.start) for node in tree.nodes]
    pairs = sum(length * start + length * (length + 1) // 2 for length, start in nodes)
    return sum(length for length, _ in nodes), pairs
