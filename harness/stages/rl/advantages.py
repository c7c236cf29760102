"""The advantages and the KL controller of PPO. docs/guides/reinforcement.md has the formulas."""

from dataclasses import dataclass

import numpy as np

WHITENING_EPSILON = 1e-8
MAX_KL_ERROR = 0.2
"""The adaptive KL controller clips its relative error to this size."""


def whiten(rows: list[np.ndarray], *, keep_mean: bool) -> list[np.ndarray]:
    """Scales the values of all rows together to a variance of 1, and to a mean of 0 unless `keep_mean` is set."""
    values = np.concatenate(rows)
    mean = values.mean()
    variance = values.var(ddof=1) if len(values) > 1 else 1.0
    return [(row - mean) / np.sqrt(variance + WHITENING_EPSILON) + (mean if keep_mean else 0) for row in rows]


def gae(rewards: np.ndarray, values: np.ndarray, discount: float, gae_lambda: float) -> np.ndarray:
    """Returns the generalized advantage estimates of one completion. The value after its last token is 0."""
    advantages = rewards + discount * np.append(values[1:], 0) - values
    for position in reversed(range(len(advantages) - 1)):
        advantages[position] += discount * gae_lambda * advantages[position + 1]
    return advantages


def adaptive_kl_update(weight: float, kl: float, target: float, share_of_horizon: float) -> float:
    """Returns the next weight of the KL penalty. It rises while the KL is above the target, and falls below it."""
    error = float(np.clip(kl / target - 1, -MAX_KL_ERROR, MAX_KL_ERROR))
    return weight * (1 + error * min(share_of_horizon, 1.0))


@dataclass
class RunningMoments:
    """The mean and variance of all the scores so far."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """The sum of the squared deviations from the mean."""

    def update(self, scores: np.ndarray) -> None:
        shift = float(scores.mean()) - self.mean
        total = self.count + len(scores)
        self.squares += float(scores.var()) * len(scores) + shift**2 * self.count * len(scores) / total
        self.mean += shift * len(scores) / total
        self.count = total

    def standardize(self, scores: np.ndarray) -> np.ndarray:
        std = np.sqrt(self.squares / (self.count - 1)) if self.count > 1 else 1.0
        return (scores - self.mean) / (std + np.finfo(np.float32).eps)
