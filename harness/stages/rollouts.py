"""What PPO and GRPO share: sampling replies, and finding what each is worth."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.config.rollouts import BUILT_IN_KEYS, Reward, RolloutSettings
from harness.contracts import Example, Outputs, Services, Stage, Tokens, Update, common_prefix_length
from harness.data.order import in_batches
from harness.data.rendering import reply_ending
from harness.stages import reward_functions
from harness.stages.reward_service import request_scores
from harness.stages.rm import SCORES, for_scoring

log = logging.getLogger(__name__)

SAMPLES_SHOWN = 8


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


class RolloutStage(Stage):
    settings: RolloutSettings
    replies_to_each = 1

    def __init__(self, settings: RolloutSettings, services: Services) -> None:
        super().__init__(settings, services)
        self.weights = np.array(list(settings.reward_weights().values()))
        self._function = functools.cache(reward_functions.load_function)
        self._has_warned = False

    def objective(self, batch: Sequence[Example]) -> Update:
        """Held-out prompts are judged by their reward. Its negative stands as the loss, so that lower is better."""
        _, rewards = self.roll_out(batch)
        self.services.report({"loss": -self.totals(rewards)})
        return Update([], lambda examples, outputs: {}, count=0)

    def roll_out(self, batch: Sequence[Example]) -> tuple[list[Rollout], np.ndarray]:
        """Each prompt's replies in turn; and their rewards, a column for each kind, NaN where one does not apply."""
        services, prompts = self.services, [row.sequences[0].ids for row in batch]
        groups = services.generate(prompts, self.replies_to_each, self.settings.max_new_tokens)
        rollouts = [self._rollout(row, reply) for row, group in zip(batch, groups, strict=True) for reply in group]
        columns = services.once(lambda: [self._of_function(reward, rollouts) for reward in self.settings.rewards])
        rewards = np.array([*columns, *([self._of_model(rollouts)] if self.settings.reward_model else [])]).T
        self._report(rollouts, rewards)
        return rollouts, rewards

    def totals(self, rewards: np.ndarray) -> np.ndarray:
        return np.nan_to_num(rewards) @ self.weights

    def _rollout(self, row: Example, reply: np.ndarray) -> Rollout:
        has_ended = reply[-1] in self.services.end_tokens
        text = self.services.tokenizer.decode(reply[: len(reply) - has_ended].tolist(), skip_special_tokens=True)
        return Rollout(row, reply, text, has_ended)

    def _of_function(self, reward: Reward, rollouts: list[Rollout]) -> list[float]:
        if reward.name not in BUILT_IN_KEYS:
            name = reward.name.rpartition(":")[2]
            return reward_functions.call(name, self._function(reward), self._arguments(rollouts), self.services.step)
        limit = self.settings.max_new_tokens
        values = (
            reward_functions.built_in(reward, one.text, len(one.reply), limit, one.row.fields) for one in rollouts
        )
        return [np.nan if value is None else value for value in values]

    def _arguments(self, rollouts: list[Rollout]) -> dict[str, Any]:
        """As in TRL, a completion is text where its prompt is, and otherwise a list of messages."""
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
                global_step=self.services.step - (self.services.role == "train"), max_steps=self.services.total_steps
            ),
            "log_metric": lambda name, value: self.services.report(
                {f"rewards/{name}": [value] if np.isfinite(value) else []}
            ),
            "log_extra": lambda name, values: None,
        }

    def _of_model(self, rollouts: list[Rollout]) -> list[float]:
        services = self.services
        if self.settings.reward_url:
            texts = [services.tokenizer.decode(one.tokens.ids.tolist(), skip_special_tokens=True) for one in rollouts]
            batches = list(in_batches(texts, services.batch_size))
            return services.once(
                lambda: [score for batch in batches for score in request_scores(self.settings, batch, services.step)]
            )
        # A reward model was trained to score at the end of the rendered turn, which may go on past its end token.
        tail = reply_ending(services.tokenizer).tail
        sequences = [for_scoring(np.append(one.tokens.ids, tail[: len(tail) * one.has_ended])) for one in rollouts]
        return services.outputs(self.sharing_prompts(sequences), SCORES, "reward")["values"].tolist()

    def sharing_prompts(self, sequences: Sequence[Tokens]) -> list[Example]:
        """In order, with as many of a prompt's replies in each example as one pass holds."""
        examples = []
        for group in in_batches(sequences, self.replies_to_each):
            shared, longest = common_prefix_length([ids for ids, _ in group]), max(len(ids) for ids, _ in group)
            together = max(1, (self.services.token_budget - shared) // max(1, longest - shared))
            examples += [Example(tuple(some)) for some in in_batches(group, together)]
        return examples

    def _report(self, rollouts: list[Rollout], rewards: np.ndarray) -> None:
        services, names, totals = self.services, list(self.settings.reward_weights()), self.totals(rewards)
        if np.isnan(rewards).all(axis=1).any() and not self._has_warned:
            log.warning("No reward applies to some replies. They count as 0.")
            self._has_warned = True
        for name, column in zip(names, rewards.T, strict=True):
            services.report({f"rewards/{name}": column[~np.isnan(column)]})
        lengths, cut_off = [len(one.reply) for one in rollouts], [not one.has_ended for one in rollouts]
        services.report({"reward": totals, "reply_length": lengths, "cut_off": cut_off})
        if services.role != "train" or services.step == 1 or services.step % self.settings.sample_every == 0:
            shown = range(0, len(rollouts), max(1, len(rollouts) // SAMPLES_SHOWN))[:SAMPLES_SHOWN]
            services.show([_sample(rollouts[n], totals[n], dict(zip(names, rewards[n], strict=True))) for n in shown])


def _sample(rollout: Rollout, total: float, rewards: dict[str, float]) -> dict[str, Any]:
    prompt = rollout.row.fields["prompt"]
    own = {f"rewards/{name}": None if np.isnan(value) else float(value) for name, value in rewards.items()}
    return {
        "prompt": prompt if isinstance(prompt, str) else prompt[-1]["content"],
        "reply": rollout.text,
        "reward": float(total),
        **own,
    }


def by_example(values: Tensor, examples: Sequence[Example]) -> list[np.ndarray]:
    """From one value for each target."""
    return np.split(values.double().cpu().numpy(), np.cumsum([example.target_count for example in examples])[:-1])


def by_token(name: str, examples: Sequence[Example], outputs: Outputs) -> Tensor:
    """A field that has a value for each target, beside the outputs."""
    joined = np.concatenate([example.fields[name] for example in examples])
    return torch.from_numpy(joined).to(outputs["token_log_probs"].device, non_blocking=True)


def clipped_surrogate(ratio: Tensor, advantages: Tensor, below: float, above: float) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether clipping decided it."""
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - below, 1 + above)
    return torch.where(clipped > plain, clipped, plain), clipped > plain
