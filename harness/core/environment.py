"""Environments, and the trajectories that the policy produces in them. Importing this needs no torch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.core.sampler import FinishReason
from harness.core.types import Example, Tokens

if TYPE_CHECKING:
    import numpy as np

ChatMessage = dict[str, Any]
"""A message as chat templates take it, with `role`, `content` and perhaps further keys."""
ToolSchemas = Sequence[dict[str, Any]]
"""The JSON schemas of the tools that the model may call."""


class StepResult(NamedTuple):
    """An environment's response to one assistant turn."""

    messages: Sequence[ChatMessage] = ()
    """The user or tool messages that the model sees next. There must be at least one, unless `done` is true."""
    reward: float | None = None
    """The reward for this turn, which is added to those of the earlier turns. None means that it has no reward."""
    done: bool = False
    """Whether the episode ends after this turn."""
    metrics: Mapping[str, float] = MappingProxyType({})
    """Numbers whose means are logged as `environment/NAME`."""


class Environment:
    """The other side of a conversation with the policy. Each trajectory has its own instance, on rank 0.

    It works on messages, and never sees tokens. Any method may be `async`. This base class is the default
    environment: it shows the row's prompt, and ends after one turn.
    """

    def reset(self, row: Mapping[str, object], seed: int) -> tuple[Sequence[ChatMessage], ToolSchemas | None]:
        """Returns the opening messages and the tools' schemas. None stands for the row's own `tools`.

        `row` holds the columns of the data. The trajectories of a group get the same `seed`. An environment must take
        all its randomness from it, or a resumed run will differ from an uninterrupted one.
        """
        prompt = row["prompt"]
        return (prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]), None

    def step(self, message: ChatMessage) -> StepResult:
        """Responds to an assistant turn, which has the keys `content`, `reasoning_content` and `tool_calls`.

        If the model began a tool call that cannot be parsed, the turn also has the key `malformed_call`.
        """
        return StepResult(done=True)

    def close(self) -> None:
        """Releases what the environment holds. It is also called after a failure."""


@dataclass(frozen=True)
class Turn:
    """One assistant turn: the exact tokens that the sampler was given, and those that it sampled."""

    prompt_ids: np.ndarray
    """The tokens that the sampler was given."""
    ids: np.ndarray
    """The sampled tokens."""
    log_probs: np.ndarray
    finish_reason: FinishReason
    """Why the turn ended: `stop` for a stop token, or `length` for the token limit."""
    text: str
    """The whole completion, without special tokens."""
    message: ChatMessage
    """The completion, parsed into `reasoning_content`, `content` and `tool_calls`."""


@dataclass(frozen=True)
class Trajectory:
    """One episode of the policy in an environment, with its rewards."""

    row: Example
    """The `Example` that the episode started from."""
    group: int
    """The index of its row in the batch. Advantages compare the trajectories of one group."""
    turns: tuple[Turn, ...]
    """The assistant's turns, each as a `Turn`."""
    reached_limit: bool = False
    """Whether the limit on turns or tokens ended it before the environment did."""
    environment_reward: float = math.nan
    """The sum of the rewards that the environment gave, or NaN if it gave none."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The last value of each metric that the environment gave."""
    rewards: Mapping[str, float] = field(default_factory=dict)
    """Each of the stage's rewards by name, with NaN where one does not apply."""
    reward: float = math.nan
    """The weighted sum of `rewards`, or NaN if none applies."""
    opening: Sequence[ChatMessage] = ()
    """The messages before the first turn."""
    messages: Sequence[ChatMessage] = ()
    """The messages from the first turn on, of both the assistant and the environment."""

    @property
    def sequences(self) -> tuple[Tokens, ...]:
        """The ids and the loss mask to train on. The mask is true for the sampled tokens and for no others.

        Turns share a sequence while each prompt extends the turn before it. Where the chat template has rewritten the
        history, a new sequence starts, so that every turn is trained in the context in which it was sampled.
        """
        import numpy as np

        sequences: list[Tokens] = []
        for turn in self.turns:
            ids = np.concatenate([turn.prompt_ids, turn.ids])
            mask = np.arange(len(ids)) >= len(turn.prompt_ids)
            if sequences and np.array_equal(turn.prompt_ids[: len(sequences[-1].ids)], sequences[-1].ids):
                earlier = sequences.pop()
                mask[: len(earlier.ids)] = earlier.supervised
            sequences.append(Tokens(ids, mask))
        return tuple(sequences)

    @property
    def completion_ids(self) -> list[int]:
        """The sampled tokens of all turns, in the order in which the loss mask selects them."""
        return [token for turn in self.turns for token in turn.ids.tolist()]

    @property
    def sampler_log_probs(self) -> list[float]:
        """The sampler's log-probability of each of `completion_ids`."""
        return [value for turn in self.turns for value in turn.log_probs.tolist()]

    @property
    def length(self) -> int:
        """The number of sampled tokens. The environment's tokens do not count."""
        return sum(len(turn.ids) for turn in self.turns)

    @property
    def is_scored(self) -> bool:
        """Whether any reward applies to it."""
        return not math.isnan(self.reward)

    @property
    def is_truncated(self) -> bool:
        """Whether a limit cut off one of its turns, or the episode."""
        return self.reached_limit or any(turn.finish_reason == "length" for turn in self.turns)

    def to_example(self) -> Example:
        """Returns an example whose sequences count as one completion."""
        return Example.of_groups([self.sequences])
