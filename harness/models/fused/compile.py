"""Implements `train.compile`. All layers share their compiled code, which takes micro-batches of any length."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import nn


def compile_blocks(blocks: Iterable[nn.Module]) -> None:
    """Compiles each block's `forward`, which runs inside the engine's hooks and inside gradient checkpointing."""
    for block in blocks:
        # With torch's own random numbers, a recomputed forward pass gets the same dropout masks.
        compiled = torch.compile(block.forward, dynamic=True, options={"fallback_random": True})
        block.forward = partial(_dispatch, block.forward, compiled)


def _dispatch(
    eager: Callable[..., object], compiled: Callable[..., object], *arguments: object, **options: object
) -> object:
    """Compiles only packed training passes. Sampling would compile each layer separately, because of its KV cache."""
    forward = compiled if "segments" in options and torch.is_grad_enabled() else eager
    return forward(*arguments, **options)
