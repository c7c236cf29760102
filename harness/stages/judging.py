"""Sampled replies, as text, and what reward functions make of them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from harness.config.rewards import BUILT_IN_KEYS, Reward
from harness.config.user_code import load_named
from harness.contracts import Example, Services, Tokens
from harness.stages import reward_functions


@dataclass(frozen=True)
class Rollout:
    row: Example
    reply: np.ndarray
    text: str
    has_ended: bool

    @property
    def tokens(self) -> Tokens:
        prompt = self.row.sequences[0].ids
        return Tokens(np.concatenate([prompt, self.reply]), np.arange(len(prompt) + len(self.reply)) >= len(prompt))

    @property
    def question(self) -> Any:
        """The turn that it replies to."""
        prompt = self.row.fields["prompt"]
        return prompt if isinstance(prompt, str) else prompt[-1]["content"]


class Judge:
    def __init__(self, key: str, rewards: Sequence[Reward], max_new_tokens: int, services: Services) -> None:
        """`key` is the setting that named the rewards."""
        self._rewards, self._limit, self._services = rewards, max_new_tokens, services
        self._function = functools.cache(lambda reward: load_named(key, reward.name))

    def read(self, row: Example, reply: np.ndarray) -> Rollout:
        has_ended = reply[-1] in self._services.end_tokens
        text = self._services.tokenizer.decode(reply[: len(reply) - has_ended].tolist(), skip_special_tokens=True)
        return Rollout(row, reply, text, has_ended)

    def scores(self, rollouts: Sequence[Rollout]) -> list[list[float]]:
        """Collective. A list for each reward, with NaN where it does not apply."""
        return self._services.once(lambda: [self._of(reward, rollouts) for reward in self._rewards])

    def _of(self, reward: Reward, rollouts: Sequence[Rollout]) -> list[float]:
        if reward.name not in BUILT_IN_KEYS:
            arguments = self._arguments(rollouts)
            return reward_functions.call(reward.short_name, self._function(reward), arguments, self._services.step)
        values = (
            reward_functions.built_in(reward, one.text, len(one.reply), self._limit, one.row.fields) for one in rollouts
        )
        return [np.nan if value is None else value for value in values]

    def _arguments(self, rollouts: Sequence[Rollout]) -> dict[str, Any]:
        """As in TRL, a completion is text where its prompt is, and otherwise a list of messages."""
        services = self._services
        names = dict.fromkeys(name for one in rollouts for name in one.row.fields)
        columns = {name: [one.row.fields.get(name) for one in rollouts] for name in names}
        prompts = columns.pop("prompt")
        return columns | {
            "prompts": prompts,
            "completions": [
                one.text if isinstance(prompt, str) else [{"role": "assistant", "content": one.text}]
                for prompt, one in zip(prompts, rollouts, strict=True)
            ],
            "completion_ids": [one.reply.tolist() for one in rollouts],
            "trainer_state": SimpleNamespace(
                global_step=services.step - (services.role == "train"), max_steps=services.total_steps
            ),
            "log_metric": lambda name, value: services.report(
                {f"rewards/{name}": [value] if np.isfinite(value) else []}
            ),
            "log_extra": lambda name, values: None,
        }
