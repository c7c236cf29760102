"""Whether a model can take packed rows: its config decides, and a comparison with the plain path confirms."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from harness.contracts import Example, Tokens
from harness.errors import first_line
from harness.models.batches import Layout, Packed, Padded
from harness.models.policy import Policy
from harness.storage.pictures import PROBE

PACKABLE_LAYERS = {"full_attention", "sliding_attention"}
PROBE_TEXT = "The river rose in the night, and by morning the low field had become a lake with a fence in it."
# Mean gaps in a token's log-probability. Rounding stays ten times below them on real models.
TOLERANCE = {"fp32": 1e-3, "half": 0.3}


def obstacle_in_config(policy: Policy, longest_row: int) -> str | None:
    """What a short probe might not show."""
    if not all(getattr(model, "_supports_attention_backend", True) for model in (policy.lm, policy.lm.get_decoder())):
        return "its attention cannot be replaced"
    layer_types = set(getattr(policy.config, "layer_types", None) or ())
    convolves = any(isinstance(module, nn.Conv1d) for module in policy.lm.get_decoder().modules())
    is_stateful = any(getattr(model, "_is_stateful", False) for model in (policy.lm, policy.lm.get_decoder()))
    if convolves or layer_types - PACKABLE_LAYERS or is_stateful:
        return "it has recurrent, convolutional or chunked layers"
    if depends_on_length(policy.config, longest_row):
        return "its rotary embedding changes with the length of the row"
    return None


def depends_on_length(config: Any, longest_row: int) -> bool:
    settings = getattr(config, "rope_parameters", None) or {}
    for rope in (settings, *(value for value in settings.values() if isinstance(value, dict))):
        if rope.get("rope_type") in ("dynamic", "longrope"):
            return bool(longest_row > rope.get("original_max_position_embeddings", config.max_position_embeddings))
    return False


def probe_examples(policy: Policy) -> list[Example]:
    """Two replies to one prompt, then another row. For a model that sees, each opens with an image."""
    ids = np.resize(policy.tokenizer.encode(PROBE_TEXT, add_special_tokens=False), 16)
    sequences = [ids, np.concatenate([ids[:6], ids[9:]]), ids[4:]]
    if policy.sight:
        sequences = [np.concatenate([[PROBE, PROBE], ids]) for ids in sequences]
    first, second, other = (Tokens(ids, (np.arange(len(ids)) > 0) & (ids >= 0)) for ids in sequences)
    return [Example((first, second)), Example((other,))]


def obstacle_in_practice(token_log_probs: Callable[[Layout], Tensor], in_fp32: bool) -> str | None:
    """`token_log_probs` runs the probe examples in a layout."""
    plain = token_log_probs(Padded())
    try:
        packed = token_log_probs(Packed())
    except (NotImplementedError, TypeError, AttributeError, ValueError) as error:
        return f"it does not run packed ({first_line(error)[:100]})"
    gap = float((packed - plain).abs().mean())
    if gap <= TOLERANCE["fp32" if in_fp32 else "half"]:
        return None
    if math.isnan(gap):
        return "its attention does more than ours, as with sinks or a bias"
    return f"packing changes its log-probabilities by {gap:.2g}"
