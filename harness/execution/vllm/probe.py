"""Compares a server's log-probabilities with the policy's, on a few completions that the server samples."""

import logging
from collections.abc import Sequence

import numpy as np
import torch

from harness.core.errors import RunError
from harness.core.sampler import Sample, SampleRequest, SamplingParams, SamplingSpec, Seed
from harness.core.types import Example, Tokens, Wants, common_prefix_length
from harness.execution.executor import Executor

log = logging.getLogger(__name__)

PROMPTS = ("The answer to this question is", "Once upon a time,", "def main():", "12 + 30 =")
PROMPT_TOKENS = 8
NEW_TOKENS = 24
LENGTH = PROMPT_TOKENS + NEW_TOKENS
REVEALING_TEMPERATURE = 2.0
"""Far enough from 1 that log-probabilities which ignore the temperature stand out."""
CLEAR_CHANGE = {True: 1e-3, False: 0.03}
"""A mean change of the log-probabilities that rounding cannot hide, by whether the policy computes in fp32."""


class ServerProbe:
    """Sends the same seeded requests after every sync. Every rank must call `check`."""

    def __init__(self, executor: Executor, sampling: SamplingSpec | None, tolerance: float) -> None:
        self._executor = executor
        self._tolerance = tolerance
        changes_logits = sampling and (sampling.temperature, sampling.top_k, sampling.top_p) != (1, 0, 1)
        self._temperature = REVEALING_TEMPERATURE if changes_logits else 1.0
        random = np.random.default_rng(0)
        prompts = (executor.engine.policy.tokenizer.encode(text)[:PROMPT_TOKENS] or [0] for text in PROMPTS)
        params = SamplingParams(self._temperature)
        self.requests = [
            SampleRequest(np.array(ids, np.int32), NEW_TOKENS, params, Seed.reserve(random, 1)) for ids in prompts
        ]
        self._last_change: tuple[np.ndarray, np.ndarray] | None = None
        """The server's log-probabilities and ours, from when the server's last changed."""

    def check(self, samples: Sequence[Sample]) -> None:
        """Raises `RunError` unless the server has sampled these with the policy's current weights."""
        theirs = np.concatenate([sample.log_probs for sample in samples])
        ours = self._score(samples, self._temperature)
        difference = float(np.abs(ours - theirs).mean())
        if not difference <= self._tolerance:
            raise _on_all_ranks(self._explain(samples, theirs, difference))
        if self._last_change is None:
            log.info("vLLM's log-probabilities differ from the policy's by %.2g on average.", difference)
        if self._last_change is None or not np.array_equal(theirs, self._last_change[0]):
            self._last_change = (theirs, ours)
            return
        # Long before it exceeds the tolerance, an update that the server ignores leaves its answers exactly the same.
        change = float(np.abs(ours - self._last_change[1]).mean())
        if change > CLEAR_CHANGE[self._executor.engine.precision.compute == torch.float32]:
            raise _on_all_ranks(
                f"The vLLM server ignores the weights that it is sent: the policy's log-probabilities have changed by "
                f"{change:.2g} on average, and the server's not at all. It may not adapt these layers of this model. "
                "Change method.target, or use sampler=local."
            )

    def _score(self, samples: Sequence[Sample], temperature: float) -> np.ndarray:
        examples = []
        for request, sample in zip(self.requests, samples, strict=True):
            ids = np.concatenate([request.prompt_ids, sample.ids])
            examples.append(Example((Tokens(ids, np.arange(len(ids)) >= len(request.prompt_ids)),)))
        return self._executor.outputs(examples, Wants(temperature=temperature))["token_log_probs"].float().cpu().numpy()

    def _explain(self, samples: Sequence[Sample], theirs: np.ndarray, difference: float) -> str:
        if np.abs(self._score(samples, 1.0) - theirs).mean() <= self._tolerance:
            return (
                "The vLLM server's log-probabilities ignore the temperature. "
                "Start it with --logprobs-mode processed_logprobs."
            )
        return (
            f"The vLLM server's log-probabilities differ from the policy's by {difference:.2g} on average, which is "
            f"more than sampler.tolerance={self._tolerance:g}. It serves another model, or does not apply the adapter. "
            "If it computes in a lower precision on purpose, raise the tolerance."
        )


def are_alike(first: Sequence[Sample], second: Sequence[Sample], tolerance: float) -> bool:
    """Compares two answers to the probe, up to where rounding has made them choose different tokens."""
    shared = [common_prefix_length([one.ids, other.ids]) for one, other in zip(first, second, strict=True)]
    pairs = zip(first, second, shared, strict=True)
    differences = np.concatenate([one.log_probs[:count] - other.log_probs[:count] for one, other, count in pairs])
    return sum(shared) >= len(first) and bool(np.abs(differences).mean() <= tolerance)


def _on_all_ranks(message: str) -> RunError:
    error = RunError(message)
    error.on_all_ranks = True
    return error
