"""Attention over all the segments of a micro-batch, in one call of torch's variable-length flash kernel.

It calls the two operators under `torch.nn.attention.varlen.varlen_attn`. That function cannot give sinks their
gradient, and would keep a copy of a shared prompt's keys for each completion until the backward pass.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import attention

from harness.core.errors import first_line
from harness.models.packing.segment_attention import AttentionOptions, attend_by_segment
from harness.models.packing.segments import CuSeqlens, MaskSpec, Segment, Segments

log = logging.getLogger(__name__)

KERNEL_TOLERANCE = 0.03  # rounding in bf16 is a tenth of this, and one wrong key is ten times as much
PROBE_MASKS = [MaskSpec(window, is_causal) for window in (None, 4) for is_causal in (True, False)]
PROBE_SEGMENTS = (Segment(5, None), Segment(3, 0), Segment(6, 0), Segment(7, None))
"""A prompt with two completions, and another sequence."""


def attend_in_one_call(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """Takes tensors of the shape (1, heads, tokens, head width), and returns (1, tokens, heads, head width)."""
    by_token = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    lengths = segments.get_cu_seqlens(query.device)
    output: Tensor = _FlashAttention.apply(*by_token, options.sinks, lengths, options.mask, options.scale)
    return output[None]


class _FlashAttention(torch.autograd.Function):
    """The flash kernel, on tensors of the shape (tokens, heads, head width).

    A sink is one more key, whose value is zero. Given the output and the log-sum-exp that include it, the kernel's own
    backward pass is therefore right for the queries, the keys and the values.
    """

    @staticmethod
    def forward(
        ctx: Any,  # torch has no type with `saved_tensors`
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        lengths: CuSeqlens,
        mask: MaskSpec,
        scale: float,
    ) -> Tensor:
        left = mask.window - 1 if mask.window and mask.window < lengths.max_keys else -1
        ctx.options = {"scale": scale, "window_size_left": left, "window_size_right": 0 if mask.is_causal else left}
        is_plain_causal = mask.is_causal and left < 0
        ctx.bounds = (lengths.queries, lengths.keys, lengths.max_queries, lengths.max_keys, 0.0, is_plain_causal)
        ctx.key_indices = lengths.key_indices
        visible = (_gather_visible(tensor, ctx.key_indices) for tensor in (key, value))
        output, log_sum_exp, *ctx.random_state, _ = torch.ops.aten._flash_attention_forward(
            query, *visible, *ctx.bounds, False, **ctx.options
        )
        if sinks is not None:
            with_sinks = torch.logaddexp(log_sum_exp, sinks.to(log_sum_exp.dtype)[:, None])
            output.mul_((log_sum_exp - with_sinks).exp().T[:, :, None])
            log_sum_exp = with_sinks
        ctx.save_for_backward(query, key, value, output, log_sum_exp, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sum_exp, sinks = ctx.saved_tensors
        visible = (_gather_visible(tensor, ctx.key_indices) for tensor in (key, value))
        query_grad, key_grad, value_grad = torch.ops.aten._flash_attention_backward(
            gradient.contiguous(), query, *visible, output, log_sum_exp, *ctx.bounds, *ctx.random_state, **ctx.options
        )
        if ctx.key_indices is not None:
            key_grad = _sum_copies(key_grad, ctx.key_indices, key)
            value_grad = _sum_copies(value_grad, ctx.key_indices, value)
        sinks_grad = None
        if ctx.needs_input_grad[3]:
            sink_weights = (sinks[:, None] - log_sum_exp).exp()
            sinks_grad = -(sink_weights * (gradient.float() * output).sum(dim=-1).T).sum(dim=1)
        return query_grad, key_grad, value_grad, sinks_grad, None, None, None


def _gather_visible(tensor: Tensor, indices: Tensor | None) -> Tensor:
    return tensor if indices is None else tensor.index_select(0, indices)


def _sum_copies(gradient: Tensor, indices: Tensor, original: Tensor) -> Tensor:
    """Adds in fp32, since a system prompt may have hundreds of copies, and half precision would round each addition."""
    total = torch.zeros_like(original, dtype=torch.promote_types(original.dtype, torch.float32))
    return total.index_add_(0, indices, gradient.to(total.dtype)).to(original.dtype)


@functools.cache
def is_flash_available(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Returns whether the kernel runs and is correct. It needs a recent GPU, half precision and certain head widths.

    It is tried apart from the model, since an error would leave a sharded engine half way through a forward pass.
    """
    _prefer_fa3(device)
    reason = _find_fault(device, dtype, width)
    if reason and attention.current_flash_attention_impl() == "FA3":
        log.info("Attention runs on torch's own flash kernel, as FlashAttention-3 cannot be used: %s", reason)
        attention.restore_flash_attention_impl()
        reason = _find_fault(device, dtype, width)
    if reason and device.type == "cuda":
        log.info("Attention runs row by row, as the flash kernel cannot be used: %s", reason)
    return not reason


def _find_fault(device: torch.device, dtype: torch.dtype, width: int) -> str | None:
    try:
        error = max(measure_flash_error(device, dtype, width, mask) for mask in PROBE_MASKS)
    except (RuntimeError, TypeError, ValueError) as failure:
        return first_line(failure)[:100]
    return None if error <= KERNEL_TOLERANCE else f"its results are {error:.2g} off"


@functools.cache
def _prefer_fa3(device: torch.device) -> None:
    """Has FlashAttention-3 take over torch's two operators, where the user has installed it."""
    if is_hopper(device) and find_spec("flash_attn_interface"):
        try:
            attention.activate_flash_attention_impl("FA3")
        except (ImportError, OSError, RuntimeError) as failure:
            log.info("FlashAttention-3 does not load: %s", first_line(failure)[:100])


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@torch.enable_grad()
def measure_flash_error(
    device: torch.device, dtype: torch.dtype, width: int, mask: MaskSpec, segments: Sequence[Segment] = PROBE_SEGMENTS
) -> float:
    """Returns the relative error of the outputs and the gradients, with grouped keys, with and without sinks."""
    tokens = sum(segment.length for segment in segments)
    random = np.random.default_rng(0)  # torch's generator belongs to the run
    shapes = [(1, 4, tokens, width), (1, 2, tokens, width), (1, 2, tokens, width), (4,), (1, tokens, 4, width)]
    *inputs, direction = (torch.from_numpy(random.standard_normal(shape)).to(device, dtype) for shape in shapes)
    query, key, value, sinks = (tensor.requires_grad_() for tensor in inputs)
    plain = AttentionOptions(mask, width**-0.5)

    def run_all(attend: Callable[[Tensor, Tensor, Tensor, Segments, AttentionOptions], Tensor]) -> Tensor:
        outputs = [attend(query, key, value, Segments(segments), each) for each in (plain, replace(plain, sinks=sinks))]
        gradients = torch.autograd.grad(outputs, inputs, [direction, direction])
        return torch.cat([tensor.detach().float().flatten() for tensor in (*outputs, *gradients)])

    actual = run_all(attend_in_one_call)
    expected = run_all(attend_by_segment)
    return float(((actual - expected).norm() / expected.norm()).nan_to_num(torch.inf))
