"""Collecting trajectories: the sampler and the environments take turns until every episode has ended."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from harness.core.errors import RunError
from harness.core.sampler import Sampler, SamplingSpec, Seed, ServerSampler
from harness.core.stage import StageContext
from harness.core.types import Example
from harness.stages.rl.environments.episode import Episode, EpisodeContext
from harness.stages.rl.environments.episode_batch import EpisodeBatch
from harness.stages.rl.environments.loading import EnvironmentFactory
from harness.stages.rl.environments.prompts import TurnRenderer
from harness.stages.rl.environments.rollout_batch import RolloutBatch
from harness.stages.rl.environments.settings import EnvironmentSpec
from harness.stages.rl.rewards.evaluator import RewardCall, RewardEvaluator

log = logging.getLogger(__name__)


class TrajectoryCollector:
    """Samples trajectories from an environment, and scores them with the reward functions."""

    def __init__(
        self, context: StageContext, sampling: SamplingSpec, environment: EnvironmentSpec, rewards: RewardEvaluator
    ) -> None:
        self._context = context
        self._sampling = sampling
        self._environment = environment
        self._rewards = rewards
        self._renderer = TurnRenderer(context.tokenizer)
        self._has_ever_succeeded = False

    def reserve_seeds(self, random: np.random.Generator, count: int) -> list[Seed]:
        """Returns a seed for each of so many rows. Every turn of a group has its own stretch of random numbers."""
        per_turn = self._sampling.completions_per_prompt * self._sampling.max_new_tokens
        return [Seed.reserve(random, self._environment.max_turns * per_turn) for _ in range(count)]

    def collect(self, rows: Sequence[Example], sampler: Sampler, random: np.random.Generator) -> RolloutBatch:
        """Samples with the policy's current weights. Every rank calls it, and gets the same."""
        context = self._context
        seeds = self.reserve_seeds(random, len(rows))
        sampler.sync_weights()
        if isinstance(sampler, ServerSampler):
            return context.once(partial(self.collect_alone, rows, sampler, seeds, context.role, context.step))
        # Only rank 0 starts its episodes. All ranks sample each turn together.
        with closing(self._open(rows, seeds, context.step)) as batch:
            requests = context.once(batch.start)
            while requests:
                requests = context.once(partial(batch.advance, sampler.sample(requests)))
            return context.once(partial(self._score, batch, context.role, context.step))

    def collect_alone(
        self, rows: Sequence[Example], sampler: ServerSampler, seeds: Sequence[Seed], role: str, step: int
    ) -> RolloutBatch:
        """Samples with the weights that the server has. It needs no other rank, and may run on any thread."""
        with closing(self._open(rows, seeds, step)) as batch:
            batch.play(sampler)
            return self._score(batch, role, step)

    def _open(self, rows: Sequence[Example], seeds: Sequence[Seed], step: int) -> EpisodeBatch:
        environment = self._environment
        if environment.is_interactive:
            for row in rows:
                self._renderer.check_columns_give_prompt(row, environment.key)
        params = self._sampling.to_params(self._context.end_tokens)
        slots = asyncio.Semaphore(environment.max_concurrency)
        shared = EpisodeContext(
            EnvironmentFactory.load(environment), self._renderer, self._sampling, params, step, slots
        )
        places = range(self._sampling.completions_per_prompt)
        return EpisodeBatch(
            [Episode(shared, row, group, seeds[group], place) for group, row in enumerate(rows) for place in places]
        )

    def _score(self, batch: EpisodeBatch, role: str, step: int) -> RolloutBatch:
        """It comes before the environments are closed, since a reward function may read them."""
        episodes = [episode for episode in batch.episodes if not episode.failure]
        failures = [episode.failure for episode in batch.episodes if episode.failure]
        self._report_failures(failures, len(episodes), role)
        trajectories = [episode.to_trajectory() for episode in episodes]
        call = RewardCall(trajectories, [episode.environment for episode in episodes], role, step)
        scored = [replace(each, rewards=own) for each, own in zip(trajectories, self._rewards.score(call), strict=True)]
        return RolloutBatch(scored, failures, call.logged)

    def _report_failures(self, failures: Sequence[str], successes: int, role: str) -> None:
        """An evaluation's batch may be a single episode, so its failure ends the run only if none has ever worked."""
        self._has_ever_succeeded |= successes > 0
        if failures and not successes and (role == "train" or not self._has_ever_succeeded):
            raise RunError(f"{failures[0]}. No episode of the batch succeeded.")
        if failures:
            total = len(failures) + successes
            log.warning("%s. %d of %d episodes failed, and are left out.", failures[0], len(failures), total)
