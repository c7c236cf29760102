"""The four parts of a policy-gradient objective: advantage, ratio level, surrogate and averaging."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from harness.core.errors import RunError
from harness.core.types import Terms
from harness.core.user_code import load_named
from harness.stages.rl.grpo.advantages import compute_group_advantages, compute_leave_one_out_advantages
from harness.stages.rl.grpo.settings import GrpoSettings
from harness.stages.rl.policy_losses import clipped_surrogate


def ppo(ratio: Tensor, log_probs: Tensor, advantages: Tensor, settings: GrpoSettings) -> Terms:
    if not settings.clip:
        return {"loss": -advantages * log_probs}
    loss, is_clipped = clipped_surrogate(ratio, advantages, settings.clip, settings.clip_high or settings.clip)
    return {"loss": loss, "clipped": is_clipped}


def cispo(ratio: Tensor, log_probs: Tensor, advantages: Tensor, settings: GrpoSettings) -> Terms:
    weights = ratio.detach().clamp(max=settings.ratio_cap)
    return {"loss": -weights * advantages * log_probs, "clipped": ratio > settings.ratio_cap}


def sapo(ratio: Tensor, log_probs: Tensor, advantages: Tensor, settings: GrpoSettings) -> Terms:
    temperatures = torch.where(advantages > 0, settings.sapo_temperature, settings.sapo_negative_temperature)
    return {"loss": -advantages * 4 / temperatures * torch.sigmoid(temperatures * (ratio - 1))}


ADVANTAGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "grpo": partial(compute_group_advantages, scaled=True),
    "unscaled": partial(compute_group_advantages, scaled=False),
    "rloo": compute_leave_one_out_advantages,
}
"""Each maps the total rewards, with a row for each group, to advantages. GDPO needs each single reward."""
RATIO_LEVELS: dict[str, Callable[[Tensor], Tensor]] = {"sequence_mean": torch.mean, "sequence_sum": torch.sum}
"""Each maps the log-ratios of one completion's tokens to one log-ratio, or to one for each token."""
SURROGATES = {"ppo": ppo, "cispo": cispo, "sapo": sapo}
AVERAGINGS: dict[str, Callable[[np.ndarray, int], object]] = {
    "token": lambda lengths, limit: lengths.sum(),
    "sequence": lambda lengths, limit: len(lengths) * lengths,
    "constant": lambda lengths, limit: len(lengths) * limit,
}
"""Each maps the lengths of an update's completions, and the length limit, to the divisor of each one's summed loss."""


class Objective:
    """Applies the parts that the settings name, and checks what those return, since they may be the user's."""

    def __init__(self, settings: GrpoSettings) -> None:
        self._settings = settings
        self._own = {key: load_named(f"stage.{key}", name) for key, name in settings.get_own_functions().items()}

    def compute_advantages(self, totals: np.ndarray) -> np.ndarray:
        function = self._own.get("advantage") or ADVANTAGES[self._settings.advantage]
        advantages = np.asarray(function(totals.copy()), dtype=np.float64)
        if advantages.shape != totals.shape or not np.isfinite(advantages[~np.isnan(totals)]).all():
            raise RunError(f"stage.advantage must return a finite number for each reward, in the shape {totals.shape}.")
        return np.where(np.isnan(totals), 0, advantages)

    def compute_ratios(self, log_ratios: Tensor, lengths: Sequence[int]) -> Tensor:
        """Returns the ratio at each token of some completions, which have these lengths."""
        if self._settings.ratio_level == "token":
            return log_ratios.exp()
        function = self._own.get("ratio_level") or RATIO_LEVELS[self._settings.ratio_level]
        # In float64, since GSPO clips within 1e-4 of 1, and the product of many ratios would overflow.
        return torch.cat([function(own).expand_as(own) for own in log_ratios.double().split(list(lengths))]).exp()

    def compute_surrogate(self, ratio: Tensor, log_probs: Tensor, advantages: Tensor) -> Terms:
        function = self._own.get("surrogate") or SURROGATES[self._settings.surrogate]
        terms = function(ratio, log_probs, advantages, self._settings)
        if not isinstance(terms, Mapping) or getattr(terms.get("loss"), "shape", None) != log_probs.shape:
            raise RunError('stage.surrogate must return {"loss": ...}, with a value for each token.')
        return terms

    def compute_token_weights(self, lengths: np.ndarray) -> np.ndarray:
        """Returns each completion's weight for its tokens, under which a plain mean over all tokens is the average."""
        function = self._own.get("averaging") or AVERAGINGS[self._settings.averaging]
        divisors = np.asarray(function(lengths.copy(), self._settings.sampling_spec().added_tokens), dtype=np.float64)
        if divisors.shape not in ((), lengths.shape) or not (divisors > 0).all():
            raise RunError("stage.averaging must return a positive divisor, or one for each completion.")
        return np.broadcast_to(lengths.sum() / divisors, lengths.shape)
