"""The matmuls of linear layers that read one input, with their LoRA adapters, as one layer with all their outputs."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

CPU_TRANSPOSED_ROWS = 16
"""For so few rows, as in sampling, a CPU's matmul is a third faster if it writes its output column by column."""


class Adapter(NamedTuple):
    """The two matrices of a LoRA adapter."""

    a: Tensor
    b: Tensor
    scaling: float


class LinearWeights(NamedTuple):
    """The parameters of one linear layer."""

    weight: Tensor
    """It has a row for each output."""
    bias: Tensor | None
    adapter: Adapter | None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.weight, self.bias, *(self.adapter[:2] if self.adapter else (None, None))


class Projection(NamedTuple):
    """The tensors that the matmuls read, in their dtype."""

    weights: Sequence[Tensor]
    """One matrix for all the outputs, or one for each layer where joining them would take a copy."""
    bias: Tensor | None
    a: Tensor | None
    """All the adapters' A matrices, one below the other."""
    b: Tensor | None
    """Their transposed B matrices, along the diagonal."""
    scaling: float

    @classmethod
    @torch.no_grad()
    def join(cls, layers: Sequence[LinearWeights], dtype: torch.dtype) -> "Projection":
        """Joins layers that all have a bias or none, and whose adapters have one scaling."""
        weights = _join_weights([layer.weight for layer in layers], dtype)
        biases = [layer.bias for layer in layers if layer.bias is not None]
        bias = _concatenate(biases, dtype) if biases else None
        adapters = [layer.adapter for layer in layers if layer.adapter]
        if not adapters:
            return cls(weights, bias, None, None, 0)
        a = _concatenate([adapter.a for adapter in adapters], dtype)
        allocate = a.new_zeros if len(layers) > 1 else a.new_empty
        b = allocate(len(a), sum(map(len, weights)))
        for layer, (ranks, outputs) in zip(layers, list_blocks(layers), strict=True):
            if layer.adapter:
                b[ranks, outputs].copy_(layer.adapter.b.T)
        return cls(weights, bias, a, b, adapters[0].scaling)

    def merge(self) -> "Projection":
        """Returns it with a copy of the weights, to which the adapters are added."""
        if self.a is None or self.b is None:
            return self
        merged = torch.cat(list(self.weights)).addmm_(self.b.T, self.a, alpha=self.scaling)
        return Projection([merged], self.bias, None, None, 0)

    def reduce_rank(self, x: Tensor) -> Tensor | None:
        """Returns the scaled output of the A matrices."""
        return None if self.a is None else self.scale_product(x, self.a.T)

    def scale_product(self, first: Tensor, second: Tensor) -> Tensor:
        return first.new_empty(len(first), second.shape[1]).addmm_(first, second, beta=0, alpha=self.scaling)

    def allocate_output(self, x: Tensor) -> Tensor:
        return x.new_empty(len(x), sum(map(len, self.weights)))

    def apply(self, x: Tensor) -> Tensor:
        """Returns the output for sampling."""
        output = self.allocate_output(x)
        if x.device.type == "cpu" and len(x) <= CPU_TRANSPOSED_ROWS:
            output = output.view(output.shape[::-1]).T
        return self.fill_output(output, x, self.reduce_rank(x)).contiguous()

    def fill_output(self, output: Tensor, x: Tensor, reduced: Tensor | None) -> Tensor:
        """Adds the base's product last, so that the sum is rounded once. Added to it, a small update would be lost."""
        if self.bias is not None:
            output.copy_(self.bias)
        if reduced is not None and self.b is not None:
            output.addmm_(reduced, self.b, beta=int(self.bias is not None))
        beta = int(self.bias is not None or reduced is not None)
        for part, weight in zip(self.split_outputs(output), self.weights, strict=True):
            part.addmm_(x, weight.T, beta=beta)
        return output

    def split_outputs(self, output: Tensor) -> Sequence[Tensor]:
        """Returns the columns that belong to each of `weights`."""
        return [output] if len(self.weights) == 1 else output.split(list(map(len, self.weights)), dim=1)


def list_blocks(layers: Sequence[LinearWeights]) -> list[tuple[slice, slice]]:
    """Returns where each layer's ranks and outputs lie among those of all."""
    ranks = accumulate((len(layer.adapter.a) if layer.adapter else 0 for layer in layers), initial=0)
    outputs = accumulate((len(layer.weight) for layer in layers), initial=0)
    return [(slice(*rank), slice(*output)) for rank, output in zip(pairwise(ranks), pairwise(outputs), strict=True)]


def _concatenate(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return (torch.cat(list(tensors)) if len(tensors) > 1 else tensors[0].detach()).to(dtype)


def _join_weights(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    first = weights[0].detach()
    shape = (sum(map(len, weights)), first.shape[1])
    if len(weights) == 1:
        return [first.to(dtype)]
    if any(weight.dtype != dtype for weight in weights):  # casting them copies them anyway
        joined = first.new_empty(shape, dtype=dtype)
        for part, weight in zip(joined.split(list(map(len, weights))), weights, strict=True):
            part.copy_(weight)
        return [joined]
    if are_side_by_side(weights):
        return [first.as_strided(shape, first.stride())]
    return [weight.detach() for weight in weights]


def are_side_by_side(weights: Sequence[Tensor]) -> bool:
    return all(_follows(*pair) for pair in pairwise(weights))


def _follows(first: Tensor, second: Tensor) -> bool:
    """Returns whether the second tensor starts in memory where the first ends."""
    are_alike = first.untyped_storage() is second.untyped_storage() and first.is_contiguous() and second.is_contiguous()
    return are_alike and first.storage_offset() + first.numel() == second.storage_offset()
