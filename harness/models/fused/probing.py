"""Compares a layer's own forward pass with the formula that a fused form computes. This needs no weights."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn

PROBE_WIDTH = 61


@torch.no_grad()
def computes_the_same(probe: nn.Module, formula: Callable[[Tensor], Tensor]) -> bool:
    """Compares in fp32, on inputs of all sizes, since many families differ from Llama only by a clamp or a dropout."""
    forward = type(probe).forward
    if len(inspect.signature(forward).parameters) != 2:
        return False
    probe.training = True
    magnitudes = torch.logspace(-4, 3, 8, device="cpu")[None, :, None]
    x = magnitudes * torch.arange(PROBE_WIDTH, device="cpu").sin()
    with torch.random.fork_rng([]):
        try:
            actual, expected = forward(probe, x), formula(x)
            return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=2e-6, atol=0)
        except Exception:  # it needs more than Llama's layer does, and a model's own code may raise anything
            return False
