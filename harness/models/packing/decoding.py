"""The batches of the forward passes that sample completions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from harness.models.packing.collate import NO_IMAGES, ImageTokens, find_image_tokens
from harness.models.packing.kv_cache import DecodingStep, PromptWriter
from harness.models.packing.segments import Segments, to_device


@dataclass(frozen=True)
class PackedDecodingBatch:
    """Prompts whose keys and values go into the sampler's own cache, or the next token of each slot in that."""

    input_ids: Tensor
    position_ids: Tensor
    segments: Segments
    kv_cache: PromptWriter | DecodingStep | None
    last_tokens: Tensor | None = None
    """The indices of the tokens whose logits are needed, if those are not all."""
    images: ImageTokens = NO_IMAGES


@dataclass(frozen=True)
class PaddedDecodingBatch:
    """The tokens that are not yet in the model's own KV cache. The mask covers the cached ones too."""

    input_ids: Tensor
    attention_mask: Tensor
    position_ids: Tensor
    cache: Cache
    images: ImageTokens = NO_IMAGES


DecodingBatch = PackedDecodingBatch | PaddedDecodingBatch


def collate_left_padded(
    prompts: Sequence[np.ndarray], cache: Cache | None, device: torch.device
) -> PaddedDecodingBatch:
    """Returns a batch in which all the prompts end at the last position."""
    width = max(map(len, prompts))
    padded = np.stack([np.pad(prompt, (width - len(prompt), 0)) for prompt in prompts])
    mask = to_device(np.stack([np.arange(width) >= width - len(prompt) for prompt in prompts]), device)
    images = find_image_tokens(list(padded), list(np.arange(padded.size).reshape(padded.shape)))
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
    return PaddedDecodingBatch(to_device(padded.clip(min=0), device), mask, positions, cache, images)
