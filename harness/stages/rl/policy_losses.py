"""The per-token losses of PPO and GRPO, and the per-token values that those read from examples."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from harness.core.types import Example, Outputs


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> tuple[Tensor, Tensor]:
    """Returns PPO's policy loss for each token, and whether that token was clipped."""
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    is_clipped = clipped > unclipped
    return torch.where(is_clipped, clipped, unclipped), is_clipped


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Returns PPO's value loss for each token."""
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2


def estimate_kl(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """Returns the k3 estimate of the KL divergence from the reference at each token. It is never negative."""
    log_ratio = reference_log_probs - log_probs
    return log_ratio.expm1() - log_ratio


def split_by_example(values: Tensor | np.ndarray, examples: Sequence[Example]) -> list[np.ndarray]:
    """Splits one value for each supervised token into an array for each example."""
    array = values.double().cpu().numpy() if isinstance(values, Tensor) else values
    return np.split(array, np.cumsum([example.target_count for example in examples])[:-1])


def concat_field(name: str, examples: Sequence[Example], outputs: Outputs) -> Tensor:
    """Returns a per-token field of the examples as one tensor, on the device of the outputs."""
    joined = np.concatenate([example.fields[name] for example in examples])
    return torch.from_numpy(joined).to(outputs["token_log_probs"].device, non_blocking=True)


def list_completion_lengths(examples: Sequence[Example]) -> list[int]:
    """Returns the number of supervised tokens of each completion in the examples."""
    return [Example(group).target_count for example in examples for group in example.groups]
