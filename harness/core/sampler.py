"""The contract between a stage and the sampler that generates its completions. Importing it needs no torch."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np

FinishReason = Literal["stop", "length"]


class SamplingParams(NamedTuple):
    """The distribution that tokens are sampled from, and what ends a completion. `top_k=1` is greedy decoding."""

    temperature: float = 1.0
    top_k: int = 0
    """Sample from the k most likely tokens. 0 means all."""
    top_p: float = 1.0
    stop_token_ids: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    """A completion ends with the token that completes one of these."""


class SamplingSpec(NamedTuple):
    """How a stage samples. The run uses it to build a sampler, to check lengths and to estimate memory."""

    max_new_tokens: int
    """The maximum length of a completion, in tokens."""
    completions_per_prompt: int = 1
    """The number of completions that are sampled for each prompt."""
    temperature: float = 1.0
    """The sampling temperature, by which the logits are divided."""
    top_k: int = 0
    """The number of most likely tokens to sample from. 0 means all."""
    top_p: float = 1.0
    """The probability mass of nucleus sampling."""
    batch_size: int = 64
    """The number of completions that a rank samples at once."""
    max_trajectory_tokens: int | None = None
    """The number of tokens that all the turns of a trajectory may add to a prompt. None if there is one turn."""

    @property
    def added_tokens(self) -> int:
        """The largest number of tokens that sampling adds to a prompt."""
        return self.max_trajectory_tokens or self.max_new_tokens

    def to_params(self, stop_token_ids: Sequence[int]) -> SamplingParams:
        return SamplingParams(self.temperature, self.top_k, self.top_p, tuple(stop_token_ids))


class Seed(NamedTuple):
    """The seed of a request: a position in the stream of a PCG64 generator.

    Each request has its own stretch of the stream, so its completions do not depend on the batch or the ranks.
    """

    state: int
    increment: int
    offset: int = 0

    @classmethod
    def reserve(cls, random: np.random.Generator, count: int) -> Seed:
        """Returns the generator's position, and moves the generator past the next `count` numbers."""
        position = random.bit_generator.state["state"]
        random.random(count)
        return cls(position["state"], position["inc"])

    def advance(self, count: int) -> Seed:
        """Returns the position that is `count` numbers further on."""
        return self._replace(offset=self.offset + count)

    def to_int(self) -> int:
        """Returns a 32-bit hash, for code that takes an ordinary seed."""
        return int.from_bytes(hashlib.sha256(repr(tuple(self)).encode()).digest()[:4], "little")


@dataclass(frozen=True)
class SampleRequest:
    """A request for `n` completions of one prompt. It may use `n * max_new_tokens` numbers from its seed on."""

    prompt_ids: np.ndarray
    max_new_tokens: int
    params: SamplingParams
    seed: Seed
    n: int = 1


class Sample(NamedTuple):
    """One sampled completion."""

    ids: np.ndarray
    """The sampled tokens, including the stop token if there is one."""
    log_probs: np.ndarray
    """Each token's log-probability in the distribution that it was drawn from.

    That is after temperature, top-k and top-p, and without the rows that only pad the embedding table.
    """
    finish_reason: FinishReason
    """Why the completion ended: `stop` for a stop token, or `length` for the token limit."""


class Sampler(Protocol):
    """Generates completions from the policy. Every rank makes the same calls and gets the same results."""

    def sample(self, requests: Sequence[SampleRequest]) -> list[list[Sample]]:
        """Returns the `n` completions of each request."""

    def sync_weights(self) -> None:
        """Makes later completions come from the policy's current weights. It is called before each batch of prompts."""


class MismatchCorrection(NamedTuple):
    """How the loss is weighted by the ratio of the policy's probability to the sampler's."""

    level: Literal["token", "sequence"]
    beyond_bound: Literal["cap", "mask"]
    """Whether a weight above the bound is lowered to it, or set to 0."""
    bound: float


class ServerSampler(ABC):
    """A `Sampler` with its own copy of the weights, so that rank 0 can sample without the other ranks.

    Its probabilities differ slightly from the policy's.
    """

    lag: int
    """The number of steps by which the weights that sample a training batch are behind."""
    correction: MismatchCorrection | None

    @abstractmethod
    def sample(self, requests: Sequence[SampleRequest]) -> list[list[Sample]]:
        """Returns the `n` completions of each request, on every rank."""

    @abstractmethod
    def sync_weights(self) -> None:
        """Sends the policy's current weights, once the work of `run_ahead` has ended. Every rank calls it."""

    @abstractmethod
    def submit(self, request: SampleRequest) -> Future[Sample]:
        """Starts to sample one completion. Only rank 0 calls it, from any thread."""

    @abstractmethod
    def run_ahead(self, work: Callable[[], bytes]) -> None:
        """Starts work that samples for the next step, on a thread of rank 0. A checkpoint holds its result."""

    @abstractmethod
    def take_ahead(self) -> bytes | None:
        """Waits for the result of `run_ahead`, and returns it on every rank. It is None if nothing was started."""

    @abstractmethod
    def close(self) -> None:
        """Releases the server, and ends it if it was started for this run."""


def generate(
    sampler: Sampler,
    spec: SamplingSpec,
    prompts: Sequence[np.ndarray],
    stop_token_ids: Sequence[int],
    random: np.random.Generator,
) -> list[list[Sample]]:
    """Returns the completions of each prompt under the policy's current weights, with seeds taken from `random`."""
    params = spec.to_params(stop_token_ids)
    n = spec.completions_per_prompt
    requests = [
        SampleRequest(prompt, spec.max_new_tokens, params, Seed.reserve(random, n * spec.max_new_tokens), n)
        for prompt in prompts
    ]
    sampler.sync_weights()
    return sampler.sample(requests)
