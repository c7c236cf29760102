"""Advantages from the rewards of groups. docs/guides/objectives.md has the formulas. A missing reward is NaN."""

from dataclasses import dataclass

import numpy as np

from harness.stages.rl.grpo.settings import GdpoSettings

GROUP_EPSILON = 1e-4


def compute_group_advantages(totals: np.ndarray, *, scaled: bool) -> np.ndarray:
    """Returns each reward minus its group's mean, divided by the group's standard deviation if `scaled` is set.

    `totals` has a row for each group. A NaN is left out of its group's statistics, and gets an advantage of 0.
    """
    is_scored = ~np.isnan(totals)
    counts = is_scored.sum(axis=1, keepdims=True)
    means = np.nansum(totals, axis=1, keepdims=True) / np.maximum(counts, 1)
    centred = np.where(is_scored, totals - means, 0)
    stds = np.sqrt((centred**2).sum(axis=1, keepdims=True) / np.maximum(counts - 1, 1))
    return centred / (stds + GROUP_EPSILON) if scaled else centred


def compute_leave_one_out_advantages(totals: np.ndarray) -> np.ndarray:
    """Returns each reward minus the mean of the others in its group."""
    counts = (~np.isnan(totals)).sum(axis=1, keepdims=True)
    advantages: np.ndarray = compute_group_advantages(totals, scaled=False) * counts / np.maximum(counts - 1, 1)
    return advantages


def compute_overlong_penalty(lengths: np.ndarray, limit: int, buffer: float) -> np.ndarray:
    """Returns DAPO's penalty, which grows from 0 to 1 over the fraction `buffer` at the end of the length limit."""
    return np.clip((lengths - limit * (1 - buffer)) / (limit * buffer), 0, 1)


@dataclass
class GdpoAdvantage:
    """GDPO's advantage estimator, which standardizes each reward separately within a group."""

    settings: GdpoSettings
    running: tuple[float, float] = (0.0, 1.0)
    """The moving averages of the advantages' mean and variance."""

    def advantages(self, rewards: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """`rewards` has the shape (groups, completions, rewards). The first reward gates the others."""
        masked = np.ma.masked_invalid(self._apply_gate(rewards))
        stds = np.sqrt(masked.var(axis=1, keepdims=True) + self.settings.epsilon)
        standardized = (masked - masked.mean(axis=1, keepdims=True)) / stds
        is_scored = ~np.isnan(rewards).all(axis=-1)
        advantages = np.zeros(is_scored.shape)
        if is_scored.any():
            advantages[is_scored] = self._standardize_over_step((standardized.filled(0) @ weights)[is_scored])
        return advantages

    def _standardize_over_step(self, sums: np.ndarray) -> np.ndarray:
        """`sums` holds the weighted sums of those completions to which some reward applies."""
        settings = self.settings
        advantages = (sums - sums.mean()) / np.sqrt(sums.var() + settings.epsilon)
        if decay := settings.ema_decay:
            current = np.array([advantages.mean(), advantages.var()])
            mean, variance = decay * np.array(self.running) + (1 - decay) * current
            self.running = (float(mean), float(variance))
            advantages = (advantages - mean) / np.sqrt(variance + settings.epsilon)
        return advantages.clip(-settings.clip, settings.clip) if settings.clip else advantages

    def _apply_gate(self, rewards: np.ndarray) -> np.ndarray:
        """Where the first reward is below the gate, sets the others to 0, or to the group's lowest if that is less."""
        settings = self.settings
        first = rewards[..., 0]
        others = rewards[..., 1:]
        gate: np.ndarray | float = settings.threshold if settings.gate == "fixed" else -np.inf
        if settings.gate == "percentile":
            known = np.where(np.isnan(first).all(axis=1, keepdims=True), 0, first)
            gate = np.nanquantile(known, settings.quantile, axis=1, keepdims=True)
        floor = np.nan_to_num(others).min(axis=1, keepdims=True, initial=0)
        is_gated = (first < gate)[..., None] & ~np.isnan(others)
        return np.concatenate([first[..., None], np.where(is_gated, floor, others)], axis=-1)
