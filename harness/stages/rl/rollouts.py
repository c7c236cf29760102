"""The base class of the stages that sample trajectories and score them."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from harness.core.environment import Trajectory
from harness.core.errors import UserError
from harness.core.sampler import Sampler, ServerSampler
from harness.core.stage import Stage, StageContext
from harness.core.types import Example, Tokens, Update, common_prefix_length
from harness.data.chat.renderer import get_completion_ending
from harness.data.sampling.batching import batched
from harness.stages.preference.reward_model import SCORES, to_scored_tokens
from harness.stages.rl.environments.collector import TrajectoryCollector
from harness.stages.rl.environments.rollout_batch import RolloutBatch
from harness.stages.rl.mismatch import SamplerMismatch
from harness.stages.rl.rewards.evaluator import RewardEvaluator, get_question, report_logged
from harness.stages.rl.rewards.reward_client import RewardClient
from harness.stages.rl.settings import REWARD_MODEL, RolloutSettings

log = logging.getLogger(__name__)

SAMPLES_SHOWN = 8
Group = list[Trajectory]
"""The trajectories of one prompt."""


class RolloutStage(Stage):
    """A stage that trains on its own samples. A subclass implements `updates`, and calls `rollout` there."""

    settings: RolloutSettings

    def __init__(self, settings: RolloutSettings, services: StageContext) -> None:
        super().__init__(settings, services)
        self.reward_weights = np.array(list(settings.reward_weights().values()))
        rewards = RewardEvaluator("stage.rewards", settings.get_reward_functions(), settings.max_new_tokens, services)
        self._collector = TrajectoryCollector(services, settings.sampling_spec(), settings.environment_spec(), rewards)
        self._has_warned = False

    @property
    def mismatch(self) -> SamplerMismatch | None:
        """The comparison with the sampler's probabilities, if those are not the policy's own."""
        sampler = self.services.sampler
        if not isinstance(sampler, ServerSampler):
            return None
        return SamplerMismatch(self.settings.sampling_spec(), sampler.correction)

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
        """Samples a group of trajectories for each row, scores them, and logs their rewards and lengths.

        An episode whose environment has failed is left out of its group, and so is a group without any other.
        """
        sampler = self._get_sampler()
        if self.services.role != "train":
            return self.sample_groups(batch)
        if not isinstance(sampler, ServerSampler) or not sampler.lag:
            return self.select_groups(self.sample_groups(batch), len(batch))
        groups = self.select_groups(self._take_groups_sampled_ahead(batch, sampler), len(batch))
        self._sample_ahead(sampler)
        return groups

    def sample_groups(self, rows: Sequence[Example]) -> list[Group]:
        """Samples and scores a group for each row, with the policy's current weights."""
        return self._to_groups(self._collector.collect(rows, self._get_sampler(), self.services.random))

    def select_groups(self, groups: list[Group], size: int) -> list[Group]:
        """Returns the groups to train on, given those of a training batch of `size` rows."""
        return groups

    def share_prompts(self, group: Sequence[Tokens]) -> list[Example]:
        """Divides a group's sequences, in order, among examples that share their prefix and fit in a micro-batch."""
        return self.pack_completions([(sequence,) for sequence in group])

    def pack_completions(self, completions: Sequence[Sequence[Tokens]]) -> list[Example]:
        """Like `share_prompts`, for completions that may each have several sequences, which stay in one example."""
        shared = common_prefix_length([sequence.ids for completion in completions for sequence in completion])
        longest = max(sum(len(sequence.ids) - shared for sequence in completion) for completion in completions)
        per_example = max(1, (self.services.token_budget - shared) // max(1, longest))
        return list(map(Example.of_groups, batched(completions, per_example)))

    def _get_sampler(self) -> Sampler:
        if self.services.sampler is None:
            raise UserError(f"stage={self.settings.name} samples. Keep `sampling` in the result of its `requirements`.")
        return self.services.sampler

    def _take_groups_sampled_ahead(self, batch: Sequence[Example], sampler: ServerSampler) -> list[Group]:
        services = self.services
        if _list_prompts(batch) != _list_prompts(services.examples_at(services.step)):
            raise UserError(
                f"sampler.lag: stage={self.settings.name} samples for other rows than its batch. Remove it."
            )
        content = sampler.take_ahead()
        if content is None:  # as in the first step
            return self.sample_groups(batch)
        self._collector.reserve_seeds(services.random, len(batch))  # these random numbers have been used
        return self._to_groups(RolloutBatch.from_bytes(content, batch))

    def _sample_ahead(self, sampler: ServerSampler) -> None:
        """Starts to sample the next step's batch, with the weights from before this step's updates."""
        step = self.services.step + 1
        if step <= self.services.total_steps:
            rows = self.services.examples_at(step)
            seeds = self._collector.reserve_seeds(self.services.random_at(step), len(rows))
            sampler.sync_weights()
            sampler.run_ahead(lambda: self._collector.collect_alone(rows, sampler, seeds, "train", step).to_bytes())

    def _to_groups(self, batch: RolloutBatch) -> list[Group]:
        trajectories = self._add_totals(batch.trajectories) if batch.trajectories else []
        report_logged(self.services, batch.logged)
        if self.settings.environment_spec().is_interactive:
            self.services.report({"failed": batch.has_failed})
        self._log_metrics(trajectories)
        self._log_samples(trajectories)
        return _group_by_prompt(trajectories)

    def _add_totals(self, trajectories: list[Trajectory]) -> list[Trajectory]:
        """Adds the reward model's scores to those of the functions, and sums them by `reward_weights`."""
        settings = self.settings
        rewards = np.array([list(trajectory.rewards.values()) for trajectory in trajectories])
        if settings.reward_url:
            rewards = np.column_stack([rewards, self._score_with_service(settings.reward_url, trajectories)])
        elif settings.reward_model:
            rewards = np.column_stack([rewards, self._score_with_model(trajectories)])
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

        def to_sequence(trajectory: Trajectory) -> Tokens:
            ids = trajectory.sequences[-1].ids
            return to_scored_tokens(np.append(ids, tail) if trajectory.turns[-1].finish_reason == "stop" else ids)

        groups = [list(map(to_sequence, group)) for group in _group_by_prompt(trajectories)]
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
        if self.settings.environment_spec().is_interactive:
            report({"turns": [len(trajectory.turns) for trajectory in trajectories]})
            for trajectory in trajectories:
                report({f"environment/{name}": [value] for name, value in trajectory.metrics.items()})

    def _log_samples(self, trajectories: list[Trajectory]) -> None:
        services = self.services
        if services.role != "train" or services.step == 1 or services.step % self.settings.sample_every == 0:
            stride = max(1, len(trajectories) // SAMPLES_SHOWN)
            services.show([_to_record(trajectory) for trajectory in trajectories[::stride][:SAMPLES_SHOWN]])


def _group_by_prompt(trajectories: Sequence[Trajectory]) -> list[Group]:
    return [list(group) for _, group in groupby(trajectories, key=lambda trajectory: trajectory.group)]


def _list_prompts(rows: Sequence[Example]) -> list[bytes]:
    return [row.sequences[0].ids.tobytes() for row in rows]


def describe_sample(trajectory: Trajectory) -> dict[str, object]:
    """Returns the texts of a trajectory's line in `samples.jsonl`: its last turn, and any transcript."""
    turn = trajectory.turns[-1]
    texts = {"prompt": get_question(trajectory.row.fields), "reply": turn.text, "content": turn.message["content"]}
    return {**texts, **describe_transcript(trajectory)}


def describe_transcript(trajectory: Trajectory) -> dict[str, object]:
    """Returns the whole conversation under `messages`, if the trajectory comes from an environment."""
    return {"messages": [*trajectory.opening, *trajectory.messages]} if trajectory.opening else {}


def _to_record(trajectory: Trajectory) -> dict[str, object]:
    scores = {"reward": trajectory.reward} | {f"rewards/{name}": value for name, value in trajectory.rewards.items()}
    return describe_sample(trajectory) | {name: None if np.isnan(value) else value for name, value in scores.items()}


def _drop_nan(values: Sequence[float] | np.ndarray) -> np.ndarray:
    array = np.asarray(values)
    return array[~np.isnan(array)]
