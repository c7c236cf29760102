"""The mismatch between a server's probabilities and the policy's, and the importance weights that correct for it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.core.sampler import MismatchCorrection, SamplingSpec
from harness.core.types import Logits, Outputs, Terms, Wants

SAMPLING_LOG_PROBS = "sampling_log_probs"


@dataclass(frozen=True)
class SamplingLogProbs:
    """A token function that gives the policy's log-probabilities after temperature, top-k and top-p.

    A server normalises over its candidates, so a ratio of the two is biased unless the policy does so too.
    """

    sampling: SamplingSpec
    applied_temperature: float
    """The temperature by which the logits have already been divided."""

    def __call__(self, policy: Logits, aux_models: Mapping[str, Logits], targets: Tensor) -> dict[str, Tensor]:
        logits = policy.logits * (self.applied_temperature / self.sampling.temperature)
        chosen = logits.gather(1, targets[:, None])
        top_k, top_p = self.sampling.top_k, self.sampling.top_p
        if top_k or top_p < 1:
            best = logits.topk(min(top_k or policy.vocab_size, policy.vocab_size)).values
            probs = best.softmax(dim=-1)
            lowest = best.masked_fill(probs.cumsum(dim=-1) - probs >= top_p, math.inf).amin(dim=-1, keepdim=True)
            # Rounding can put the sampled token just outside our candidates, and it was one of the server's.
            logits = logits.masked_fill(logits < torch.minimum(lowest, chosen), -math.inf)
        return {SAMPLING_LOG_PROBS: chosen[:, 0] - logits.logsumexp(dim=-1)}


@dataclass(frozen=True)
class SamplerMismatch:
    """Compares the policy with the server that sampled for it."""

    sampling: SamplingSpec
    correction: MismatchCorrection | None

    @property
    def needs_whole_completions(self) -> bool:
        return self.correction is not None and self.correction.level == "sequence"

    def extend(self, wants: Wants) -> Wants:
        """Returns the `Wants` of a pass whose outputs `get_log_probs` can read."""
        sampling = self.sampling
        if (sampling.temperature, sampling.top_k, sampling.top_p) == (wants.temperature, 0, 1):
            return wants
        return wants._replace(token_metrics=[*wants.token_metrics, SamplingLogProbs(sampling, wants.temperature)])

    @staticmethod
    def get_log_probs(outputs: Outputs) -> Tensor:
        """Returns what the policy has in place of the server's log-probabilities."""
        return outputs.get(SAMPLING_LOG_PROBS, outputs["token_log_probs"]).detach()

    def compute_weights(self, log_ratios: Tensor, lengths: Sequence[int]) -> tuple[Tensor, Terms]:
        """Returns each token's weight, and metrics. The ratios are ours over the server's, of completions so long."""
        metrics = {"sampler/mismatch": log_ratios.abs()}
        correction = self.correction
        if correction is None:
            return torch.ones_like(log_ratios), metrics
        if correction.level == "sequence":
            log_ratios = torch.cat([own.sum().expand_as(own) for own in log_ratios.split(list(lengths))])
        is_beyond = log_ratios > math.log(correction.bound)
        weights = log_ratios.exp().masked_fill(is_beyond, correction.bound if correction.beyond_bound == "cap" else 0)
        return weights, metrics | {"sampler/beyond_bound": is_beyond}
