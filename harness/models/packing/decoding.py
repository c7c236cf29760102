"""The forward passes that sample completions, and their batches."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from harness.models.heads.own_head import compute_logits
from harness.models.introspection import get_base_model
from harness.models.packing.attention import make_packed_inputs
from harness.models.packing.collate import NO_IMAGES, ImageTokens, find_image_tokens
from harness.models.packing.kv_cache import DecodingStep, PromptWriter
from harness.models.packing.segments import Segments, to_device

CACHE_ARGUMENTS = ("past_key_values", "cache")  # the KV cache's name in older and newer transformers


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


def decode_packed(lm: PreTrainedModel, batch: PackedDecodingBatch, inputs: Mapping[str, Tensor]) -> Tensor:
    """Returns the logits of the next tokens. `inputs` has the batch's ids or their embeddings."""
    packed = make_packed_inputs(lm, batch.position_ids, batch.segments)
    hidden = get_base_model(lm)(**inputs, **packed, kv_cache=batch.kv_cache)[0][0]
    return compute_logits(lm, hidden if batch.last_tokens is None else hidden.index_select(0, batch.last_tokens))


def decode_padded(lm: PreTrainedModel, batch: PaddedDecodingBatch, inputs: Mapping[str, Tensor]) -> Tensor:
    """Returns the logits of each row's next token. The model must have its own attention."""
    accepted = inspect.signature(lm.forward).parameters
    optional = dict.fromkeys(CACHE_ARGUMENTS, batch.cache) | {"position_ids": batch.position_ids, "logits_to_keep": 1}
    options = {name: value for name, value in optional.items() if name in accepted}
    logits: Tensor = lm(**inputs, attention_mask=batch.attention_mask, use_cache=True, **options).logits[:, -1]
    return logits
