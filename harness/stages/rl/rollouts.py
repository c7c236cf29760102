"""The base class of the stages that sample trajectories and score them."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.core.environment import Trajectory
from harness.core.errors import UserError
from harness.core.stage import Stage, StageContext
from harness.core.types import Example, Tokens, Update, common_prefix_length
from harness.data.chat.renderer import get_completion_ending
from harness.data.sampling.batching import batched
from harness.stages.preference.reward_model import SCORES, to_scored_tokens
from harness.stages.rl.rewards.evaluator import RewardEvaluator, get_question
from harness.stages.rl.rewards.reward_client import RewardClient
from harness.stages.rl.settings import REWARD_MODEL, RolloutSettings
from harness.stages.rl.trajectories import TrajectoryCollector

log = logging.getLogger(__name__)

SAMPLES_SHOWN = 8


class RolloutStage(Stage):
    """A stage that trains on its own samples. A subclass implements `updates`, and calls `rollout` there."""

    settings: RolloutSettings

    def __init__(self, settings: RolloutSettings, services: StageContext) -> None:
        super().__init__(settings, services)
        self.reward_weights = np.array(list(settings.reward_weights().values()))
        self._collector = TrajectoryCollector(services, settings.sampling_spec(), settings.environment_spec())
        self._reward_evaluator = RewardEvaluator("stage.rewards", settings.rewards, settings.max_new_tokens, services)
        self._has_warned = False

    def objective(self, batch: Sequence[Example]) -> Update:
        """Evaluates prompts by their reward. The loss is the negative reward, so that lower is better."""
        trajectories = [trajectory for group in self.rollout(batch) for trajectory in group]
        rewards = np.array([trajectory.reward for trajectory in trajectories])
        self.services.report({"loss": -_drop_nan(rewards)})
        values = {"loss": -rewards, "reward": rewards}
        for name in self.settings.reward_weights():
            values[f"rewards/{name}"] = np.array([trajectory.rewards[name] for trajectory in trajectories])
        self.services.record([trajectory.row for trajectory in trajectories], values)
        return Update([], lambda examples, outputs: {}, count=0)

    def rollout(self, batch: Sequence[Example]) -> list[list[Trajectory]]:
        """Samples a group of trajectories for each row, scores them, and logs their rewards and lengths."""
        sampler = self.services.sampler
        if sampler is None:
            raise UserError(f"stage={self.settings.name} samples. Keep `sampling` in the result of its `requirements`.")
        trajectories = self._score(self._collector.collect(batch, sampler, self.services.random))
        self._log_metrics(trajectories)
        self._log_samples(trajectories)
        return list(batched(trajectories, self.settings.completions_per_prompt))

    def share_prompts(self, group: Sequence[Tokens]) -> list[Example]:
        """Divides a group's sequences, in order, among examples that share their prefix and fit in a micro-batch."""
        shared = common_prefix_length([sequence.ids for sequence in group])
        longest = max(len(sequence.ids) for sequence in group)
        per_example = max(1, (self.services.token_budget - shared) // max(1, longest - shared))
        return [Example(tuple(sequences)) for sequences in batched(group, per_example)]

    def _score(self, trajectories: list[Trajectory]) -> list[Trajectory]:
        """Returns the trajectories with their rewards, which are in the order of `reward_weights`."""
        settings = self.settings
        columns = self._reward_evaluator.score(trajectories)
        if settings.environment_spec().name:
            columns = [*columns, [trajectory.environment_reward for trajectory in trajectories]]
        if settings.reward_url:
            columns = [*columns, self._score_with_service(settings.reward_url, trajectories)]
        elif settings.reward_model:
            columns = [*columns, self._score_with_model(trajectories)]
        rewards = np.array(columns).T
        totals = np.where(np.isnan(rewards).all(axis=1), np.nan, np.nan_to_num(rewards) @ self.reward_weights)
        names = list(settings.reward_weights())
        return [
            replace(trajectory, rewards=dict(zip(names, row, strict=True)), reward=total)
            for trajectory, row, total in zip(trajectories, rewards.tolist(), totals.tolist(), strict=True)
        ]

    def _score_with_service(self, url: str, trajectories: list[Trajectory]) -> list[float]:
        services = self.services
        client = RewardClient(url, self.settings.reward_timeout, self.settings.reward_retries)
        texts = []
        for trajectory in trajectories:
            ids = trajectory.sequences[-1].ids
            texts.append(services.tokenizer.decode(ids[ids >= 0].tolist(), skip_special_tokens=True))  # no images
        batches = list(batched(texts, services.batch_size))
        return services.once(lambda: [score for batch in batches for score in client.score(batch, services.step)])

    def _score_with_model(self, trajectories: list[Trajectory]) -> list[float]:
        # A reward model was trained to score the end of the rendered turn, which may go on after the stop token.
        tail = get_completion_ending(self.services.tokenizer).tail
        sequences = []
        for trajectory in trajectories:
            ids = trajectory.sequences[-1].ids
            sequences.append(
                to_scored_tokens(np.append(ids, tail) if trajectory.turns[-1].finish_reason == "stop" else ids)
            )
        groups = batched(sequences, self.settings.completions_per_prompt)
        examples = [example for group in groups for example in self.share_prompts(group)]
        return self.services.outputs(examples, SCORES, REWARD_MODEL)["values"].tolist()

    def _log_metrics(self, trajectories: list[Trajectory]) -> None:
        report = self.services.report
        totals = np.array([trajectory.reward for trajectory in trajectories])
        if np.isnan(totals).any() and not self._has_warned:
            log.warning("No reward applies to some completions. They get no advantage, and count in no mean reward.")
            self._has_warned = True
        for name in self.settings.reward_weights():
            report({f"rewards/{name}": _drop_nan([trajectory.rewards[name] for trajectory in trajectories])})
        report(
            {
                "reward": _drop_nan(totals),
                "reply_length": [trajectory.length for trajectory in trajectories],
                "cut_off": [trajectory.is_truncated for trajectory in trajectories],
                "unscored": np.isnan(totals),
            }
        )
        if self.settings.environment_spec().name:
            report({"turns": [len(trajectory.turns) for trajectory in trajectories]})
            for trajectory in trajectories:
                report({f"environment/{name}": [value] for name, value in trajectory.metrics.items()})

    def _log_samples(self, trajectories: list[Trajectory]) -> None:
        services = self.services
        if services.role != "train" or services.step == 1 or services.step % self.settings.sample_every == 0:
            stride = max(1, len(trajectories) // SAMPLES_SHOWN)
            services.show([_to_record(trajectory) for trajectory in trajectories[::stride][:SAMPLES_SHOWN]])


def _to_record(trajectory: Trajectory) -> dict[str, str | float | None]:
    """Returns a trajectory's line in `samples.jsonl`, which shows its last turn."""
    turn = trajectory.turns[-1]
    texts = {"prompt": get_question(trajectory.row.fields), "reply": turn.text, "content": turn.message["content"]}
    scores = {"reward": trajectory.reward} | {f"rewards/{name}": value for name, value in trajectory.rewards.items()}
    return texts | {name: None if np.isnan(value) else value for name, value in scores.items()}


def _drop_nan(values: Sequence[float] | np.ndarray) -> np.ndarray:
    array = np.asarray(values)
    return array[~np.isnan(array)]
