"""The packed forward pass of a whole decoder layer, for the families whose layers differ only in their norms.

Owning the layer lets its linear layers share matmuls, and lets the last layer skip the tokens that nothing reads.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from harness.models.families import LayerNorms
from harness.models.fused.layer_weights import has_hooks
from harness.models.fused.linear import Input, get_matmul_dtype, project
from harness.models.fused.mlp import mlp_forward, run_mlp
from harness.models.fused.norms import normalize, rms_norm_forward
from harness.models.fused.rotary import apply_rotary
from harness.models.packing.attention import packed_attention
from harness.models.packing.segments import OutputRows, Segments

Layer = Any
"""A module of transformers. Its children differ by family, and torch types each as a tensor or a module."""


@dataclass(frozen=True)
class LayerPlan:
    """What the fused pass must know about one layer."""

    norms: LayerNorms
    is_last: bool


def decoder_layer_forward(
    own_forward: Callable[..., object], layer: Layer, hidden: Tensor, *arguments: object, **options: object
) -> object:
    """Runs the fused pass on packed tokens. Under `train.compile`, the compiler fuses the layer's own pass instead."""
    if "segments" not in options or torch.compiler.is_compiling() or arguments or not _can_fuse(layer):
        return own_forward(layer, hidden, *arguments, **options)
    return _run_layer(layer, layer.fused_plan, hidden.squeeze(0), options).unsqueeze(0)


def _can_fuse(layer: Layer) -> bool:
    """A hook expects its module to be called, and on every token."""
    modules = (*layer.children(), *layer.self_attn.children(), *layer.mlp.children())
    return layer.fused_plan is not None and not any(map(has_hooks, modules))


def _run_layer(layer: Layer, plan: LayerPlan, hidden: Tensor, options: Mapping[str, object]) -> Tensor:
    segments = options["segments"]
    assert isinstance(segments, Segments)
    is_dense = type(layer.mlp).forward is mlp_forward
    # A router's loss and its counts need every token.
    rows = segments.get_output_rows(hidden.device) if plan.is_last and is_dense else None
    norms = [getattr(layer, name) if name else None for name in plan.norms]

    attended = _run_attention(layer, _normalize_input(norms[0], hidden), rows, options)
    residual = hidden if rows is None else hidden.index_select(0, rows.outputs)
    residual = _add_branch(layer, residual, attended, norms[1])
    if is_dense:
        update = run_mlp(layer.mlp, _normalize_input(norms[2], residual))
    else:
        update = layer.mlp((norms[2](residual) if norms[2] else residual).unsqueeze(0)).squeeze(0)
    residual = _add_branch(layer, residual, update, norms[3])
    return residual if rows is None else residual.new_zeros(hidden.shape).index_copy(0, rows.outputs, residual)


def _normalize(norm: nn.Module, x: Tensor, dtype: torch.dtype | None = None) -> Input:
    """A norm is not fused if an adapter has wrapped it."""
    return normalize(norm, x, dtype) if type(norm).forward is rms_norm_forward else Input(norm(x))


def _normalize_input(norm: nn.Module | None, x: Tensor) -> Input:
    return _normalize(norm, x, get_matmul_dtype(x)) if norm else Input(x)


def _add_branch(layer: Layer, residual: Tensor, branch: Tensor, norm: nn.Module | None) -> Tensor:
    branch = _normalize(norm, branch).tensor if norm else branch
    return torch.add(residual, branch, alpha=getattr(layer, "residual_multiplier", 1))


def _run_attention(layer: Layer, x: Input, rows: OutputRows | None, options: Mapping[str, Any]) -> Tensor:
    attention = layer.self_attn
    query, key, value = _project_heads(attention, x, rows, layer.fused_plan.is_last)
    if getattr(attention, "use_rope", True):
        cos, sin = (table[0] for table in options["position_embeddings"])
        key = apply_rotary(key, cos, sin)
        query = apply_rotary(query, *((cos, sin) if rows is None else (cos[rows.queries], sin[rows.queries])))
    output, _ = packed_attention(
        attention,
        *(heads.unsqueeze(0).transpose(1, 2) for heads in (query, key, value)),
        **{**options, "segments": options["segments"] if rows is None else rows.segments},
        dropout=attention.attention_dropout if attention.training else 0.0,
        scaling=attention.scaling,
        softcap=attention.attn_logit_softcapping if _caps_scores(attention) else None,
    )
    output = output.squeeze(0).flatten(1)
    output = output if rows is None else output.index_select(0, rows.outputs_among_queries)
    return project([attention.o_proj], Input(output))[0]


def _caps_scores(attention: Layer) -> bool:
    """Gemma 3 stores a cap from its config, and does not apply it."""
    return bool(attention.config.model_type == "gemma2")


def _project_heads(attention: Layer, x: Input, rows: OutputRows | None, is_last: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the queries, keys and values, each of the shape (tokens, heads, head width)."""
    # The last layer keeps its queries apart even if it skips nothing. ZeRO-2 adds up the ranks' gradients in the order
    # in which they are computed, so that order must not depend on a rank's micro-batch.
    if is_last:
        (query,) = project([attention.q_proj], x if rows is None else Input(x.tensor.index_select(0, rows.queries)))
        key, value = _project_apart([attention.k_proj, attention.v_proj], x)
    else:
        query, key, value = _project_apart([attention.q_proj, attention.k_proj, attention.v_proj], x)
    if hasattr(attention, "q_norm"):
        query = _normalize_heads(attention.q_norm, query)
        key = _normalize_heads(attention.k_norm, key)
    elif torch.is_grad_enabled() and getattr(attention, "use_rope", True):
        value = value.contiguous()  # as a view, it would keep the queries and keys from before their rotation
    width = attention.head_dim
    return query.unflatten(1, (-1, width)), key.unflatten(1, (-1, width)), value.unflatten(1, (-1, width))


def _project_apart(layers: Sequence[Layer], x: Input) -> Sequence[Tensor]:
    outputs = project(layers, x)
    return outputs if len(outputs) > 1 else outputs[0].split([layer.out_features for layer in layers], dim=1)


def _normalize_heads(norm: Layer, heads: Tensor) -> Tensor:
    """OLMo normalizes all the heads together, and the others each head apart."""
    width = len(norm.weight)
    return _normalize(norm, heads.unflatten(1, (-1, width))).tensor.flatten(1)
