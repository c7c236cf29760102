"""Collecting trajectories without a model."""

from types import SimpleNamespace

import numpy as np

from harness.core.sampler import SamplingSpec
from harness.core.types import Example, Tokens
from harness.data.chat.renderer import get_completion_ending
from harness.stages.rl.environments.collector import TrajectoryCollector
from harness.stages.rl.environments.prompts import TurnRenderer
from harness.stages.rl.environments.settings import EnvironmentSpec
from harness.stages.rl.rewards.evaluator import RewardEvaluator
from harness.stages.rl.rewards.settings import RewardSettings
from tests.support.tiny.rows import user


def collect_episodes(tokenizer, sampler, name=None, *, rows=1, n=1, max_new_tokens=200, rewards=(), **limits):
    """Returns the `RolloutBatch` of rows that all ask the same. `limits` are fields of an `EnvironmentSpec`."""
    stop_tokens = get_completion_ending(tokenizer).tokens
    context = SimpleNamespace(
        tokenizer=tokenizer, end_tokens=stop_tokens, role="train", step=1, total_steps=1, once=lambda work: work()
    )
    prompt = [user("Double 21.")]
    ids = TurnRenderer(tokenizer).render(Example(()), prompt, [])
    row = Example((Tokens(ids, np.zeros(len(ids), dtype=bool)),), {"prompt": prompt})
    environment = EnvironmentSpec(name, **{"max_turns": 2, "max_tokens": 4000, **limits})
    sampling = SamplingSpec(max_new_tokens, n, max_trajectory_tokens=environment.max_tokens)
    evaluator = RewardEvaluator("stage.rewards", [RewardSettings(name=each) for each in rewards], 1, context)
    collector = TrajectoryCollector(context, sampling, environment, evaluator)
    return collector.collect([row] * rows, sampler, np.random.default_rng(0))
