"""Runs the linear layers that read one input, such as those of the queries, keys and values, as one matmul."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.models.fused.layer_weights import find_joinable_weights
from harness.models.fused.projection import Projection, list_blocks


class Input(NamedTuple):
    """The input of linear layers, with a row for each token."""

    tensor: Tensor
    sources: tuple[Tensor, ...] = ()
    """Tensors that are saved for the backward pass anyway."""
    recompute: Callable[..., Tensor] | None = None
    """Computes the input from the sources, so that it need not be saved too."""


class _Reused(NamedTuple):
    """The projections that were joined within `constant_weights`."""

    projections: dict[tuple[nn.Module, ...], Projection]
    merges: bool


_reused: ContextVar[_Reused | None] = ContextVar("reused_projections", default=None)


@contextmanager
def constant_weights(*, merges: bool) -> Iterator[None]:
    """A context without gradients in which no weight changes, so that each group of layers is cast and joined once.

    With `merges`, the adapters are added to a copy of the base's weights.
    """
    token = _reused.set(_Reused({}, merges))
    try:
        with torch.no_grad():
            yield
    finally:
        _reused.reset(token)


def project(layers: Sequence[nn.Module], x: Input) -> Sequence[Tensor]:
    """Returns one tensor with the outputs of all the layers side by side, or else a tensor for each layer."""
    joined = project_jointly(layers, x)
    if joined is not None:
        return [joined]
    return [layer(x.tensor) for layer in layers]


def project_jointly(layers: Sequence[nn.Module], x: Input) -> Tensor | None:
    """Returns the layers' outputs side by side, or None if a layer must run its own forward pass."""
    reused = _reused.get()
    projection = reused.projections.get(tuple(layers)) if reused else None
    if projection is None:
        if not (weights := find_joinable_weights(layers)):
            return None
        projection = Projection.join(weights, get_matmul_dtype(weights[0].weight))
        if reused:
            projection = reused.projections[tuple(layers)] = projection.merge() if reused.merges else projection
    rows = x.tensor.to(projection.weights[0].dtype)
    if reused:
        return projection.apply(rows)
    if not torch.is_grad_enabled():
        return projection.fill_output(projection.allocate_output(rows), rows, projection.reduce_rank(rows))
    reduced = projection.reduce_rank(rows.detach())
    parameters = [tensor for layer in weights for tensor in layer.tensors]
    output: Tensor = _JoinedLinear.apply(_Call(projection, list_blocks(weights), x, reduced), rows, *parameters)
    # Gradient checkpointing stops recomputing a layer once all is saved, and so skips the layer's last matmul.
    projection.fill_output(output.detach(), rows.detach(), reduced)
    return output


def get_matmul_dtype(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


class _Call(NamedTuple):
    """What `_JoinedLinear` needs besides the tensors that get gradients."""

    projection: Projection
    blocks: Sequence[tuple[slice, slice]]
    x: Input
    reduced: Tensor | None


class _JoinedLinear(torch.autograd.Function):
    """The backward pass of a projection. Its forward pass only saves tensors, and allocates the output."""

    @staticmethod
    def forward(ctx: Any, call: _Call, x: Tensor, *parameters: Tensor | None) -> Tensor:
        """`parameters` are each layer's weight, bias, A and B."""
        projection = call.projection
        needs = ctx.needs_input_grad[2:]
        ctx.weights_train, ctx.biases_train, ctx.a_trains, ctx.b_trains = (any(needs[kind::4]) for kind in range(4))
        sources = (call.x.sources if call.x.recompute else (x,)) if ctx.weights_train or ctx.a_trains else ()
        ctx.save_for_backward(call.reduced, projection.a, projection.b, *projection.weights, *sources)
        ctx.recompute = call.x.recompute
        ctx.weight_count = len(projection.weights)
        ctx.scaling = projection.scaling
        ctx.blocks = call.blocks
        return projection.allocate_output(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        reduced, a, b, *others = ctx.saved_tensors
        projection = Projection(others[: ctx.weight_count], None, a, b, ctx.scaling)
        reduced_grad = None if b is None else projection.scale_product(gradient, b.T)
        weight_grad = a_grad = None
        if sources := others[ctx.weight_count :]:
            x = ctx.recompute(*sources).to(gradient.dtype) if ctx.recompute else sources[0]
            weight_grad = gradient.T @ x if ctx.weights_train else None
            a_grad = reduced_grad.T @ x if reduced_grad is not None and ctx.a_trains else None
            del x  # before the input's gradient takes as much memory
        bias_grad = gradient.sum(dim=0) if ctx.biases_train else None
        b_grad = (reduced.T @ gradient).T if ctx.b_trains else None
        parts: list[tuple[Any, object]] = []
        for ranks, outputs in ctx.blocks:
            parts += [(weight_grad, outputs), (bias_grad, outputs), (a_grad, ranks), (b_grad, (outputs, ranks))]
        needs = ctx.needs_input_grad[2:]
        own = [whole[part] if is_needed else None for (whole, part), is_needed in zip(parts, needs, strict=True)]
        x_grad = _compute_input_gradient(projection, gradient, reduced_grad) if ctx.needs_input_grad[1] else None
        return None, x_grad, *own


def _compute_input_gradient(projection: Projection, gradient: Tensor, reduced_grad: Tensor | None) -> Tensor:
    """Accumulates the terms in place, inside their matmuls."""
    terms = list(zip(projection.split_outputs(gradient), projection.weights, strict=True))
    if reduced_grad is not None and projection.a is not None:
        terms.insert(0, (reduced_grad, projection.a))
    total = gradient.new_empty(len(gradient), projection.weights[0].shape[1])
    for index, (first, second) in enumerate(terms):
        total.addmm_(first, second, beta=int(index > 0))
    return total
