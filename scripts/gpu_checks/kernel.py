"""Checks the flash attention kernel directly, because a run would fall back from a wrong kernel and so hide it."""

from functools import partial

import torch

from gpu_checks.check import Skipped

HEAD_WIDTHS = (128, 64, 256, 192, 8)  # 192 is that of latent attention


def list_checks(device, small):
    for head_dim in HEAD_WIDTHS[-1:] if small else HEAD_WIDTHS:
        for dtype in (torch.bfloat16, torch.float16):
            yield f"{dtype}, head_dim {head_dim}", partial(_compare, torch.device(device), dtype, head_dim, small)


def _compare(device, dtype, head_dim, small):
    """The segments span several of the kernel's tiles, and end inside one. Both sides run with and without sinks."""
    from harness.models.packing.flash_attention import KERNEL_TOLERANCE, PROBE_SEGMENTS, measure_flash_error
    from harness.models.packing.segments import MaskSpec

    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise Skipped("needs Ampere or later")
    scale = 1 if small else 211
    segments = [segment._replace(length=scale * segment.length) for segment in PROBE_SEGMENTS]
    masks = [MaskSpec(window, is_causal) for window in (None, 4, 4 * scale) for is_causal in (True, False)]
    try:
        error = max(measure_flash_error(device, dtype, head_dim, mask, segments) for mask in masks)
    except NotImplementedError:
        if device.type == "cuda":
            raise
        raise Skipped("needs a GPU") from None
    assert error <= KERNEL_TOLERANCE, f"it differs from SDPA by {error:.2g}"
    return {"error": error}
