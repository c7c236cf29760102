"""Scoring trajectories with built-in scores and with users' reward functions."""

import copy
import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from harness.core.environment import Trajectory
from harness.core.stage import StageContext
from harness.core.user_code import load_named
from harness.data.completions.parser import CompletionParser
from harness.stages.rl.environments.prompts import to_completion
from harness.stages.rl.environments.tools import ToolEnvironment
from harness.stages.rl.rewards.built_in import ScoreInput, compute_built_in_score
from harness.stages.rl.rewards.reference_answers import Row, parse_reference_answer
from harness.stages.rl.rewards.reward_functions import call_reward_function
from harness.stages.rl.rewards.settings import BUILT_IN_KEYS, ENVIRONMENT_REWARD, RewardSettings, make_unique_names
from harness.stages.rl.rewards.text_overlap import CORPUS_SCORES, compute_corpus_score

log = logging.getLogger(__name__)


def get_question(row: Row) -> str:
    """Returns the last message of the row's prompt."""
    prompt = row["prompt"]
    return str(prompt[-1]["content"] if isinstance(prompt, list) else prompt)


@dataclass(frozen=True)
class RewardCall:
    """The trajectories to score, and what reward functions are told besides."""

    trajectories: Sequence[Trajectory]
    environments: Sequence[object]
    """The environment of each trajectory, which is None for a single turn."""
    role: str
    step: int
    logged: list[tuple[str, float]] = field(default_factory=list)
    """It receives what the functions pass to `log_metric`."""


class RewardEvaluator:
    """Computes a list of rewards or metrics, on rank 0. A built-in one reads the text of a trajectory's last turn."""

    def __init__(self, key: str, rewards: Sequence[RewardSettings], max_new_tokens: int, context: StageContext) -> None:
        """`key` is the setting that names the rewards, for messages."""
        self._key = key
        self._rewards = dict(zip(make_unique_names(reward.short_name for reward in rewards), rewards, strict=True))
        self._max_new_tokens = max_new_tokens
        self._total_steps = context.total_steps
        self._load_function = functools.cache(lambda name: load_named(key, name))
        self._parser = CompletionParser(context.tokenizer)
        self._has_warned = False

    def score(self, call: RewardCall) -> list[dict[str, float]]:
        """Returns each trajectory's scores by name, with NaN where one does not apply."""
        if not call.trajectories:
            return []
        self._warn_about_unfinished_reasoning(call.trajectories)
        columns = {name: self._compute(reward, call) for name, reward in self._rewards.items()}
        return [{name: column[index] for name, column in columns.items()} for index in range(len(call.trajectories))]

    def score_corpus(self, trajectories: Sequence[Trajectory]) -> dict[str, float]:
        """Returns BLEU and chrF over all the trajectories that they apply to, if they are among the rewards."""
        scores = {}
        for name, reward in self._rewards.items():
            scored = [each for each in trajectories if not np.isnan(each.rewards[name])]
            if reward.name in CORPUS_SCORES and scored:
                texts = [_to_score_input(each).get_part(reward.part_read) for each in scored]
                references = [parse_reference_answer(each.row.fields, reward.column, self._parser) for each in scored]
                scores[name] = compute_corpus_score(reward.name, texts, [each.content for each in references if each])
        return scores

    def _warn_about_unfinished_reasoning(self, trajectories: Sequence[Trajectory]) -> None:
        truncated = [each.turns[-1].message for each in trajectories if each.turns[-1].finish_reason == "length"]
        count = sum(bool(message["reasoning_content"]) and not message["content"] for message in truncated)
        if count and not self._has_warned:
            limit_key = f"{self._key.partition('.')[0]}.max_new_tokens"
            message = "%d of %d completions reached %s=%d while reasoning, so they have no content to score. Raise it."
            log.warning(message, count, len(trajectories), limit_key, self._max_new_tokens)
            self._has_warned = True

    def _compute(self, reward: RewardSettings, call: RewardCall) -> list[float]:
        if reward.name == ENVIRONMENT_REWARD:
            return [trajectory.environment_reward for trajectory in call.trajectories]
        if reward.name in BUILT_IN_KEYS:
            return [self._compute_built_in(reward, trajectory) for trajectory in call.trajectories]
        function = self._load_function(reward.name)
        arguments = self._build_arguments(call)
        return call_reward_function(reward.short_name, function, arguments, len(call.trajectories), call.step)

    def _compute_built_in(self, reward: RewardSettings, trajectory: Trajectory) -> float:
        reference = None
        if reward.needs_answer:
            reference = parse_reference_answer(trajectory.row.fields, reward.column, self._parser)
        score = compute_built_in_score(reward, _to_score_input(trajectory), reference, self._max_new_tokens)
        return np.nan if score is None else score

    def _build_arguments(self, call: RewardCall) -> dict[str, object]:
        """Returns a reward function's keywords, which are those of TRL and a few more."""
        trajectories = call.trajectories
        rows = [trajectory.row.fields for trajectory in trajectories]
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        prompts = columns.pop("prompt")
        environments = [each.owner if isinstance(each, ToolEnvironment) else each for each in call.environments]
        completed_steps = call.step - 1 if call.role == "train" else call.step
        return {
            "environments": environments,
            "transcripts": [copy.deepcopy([*each.opening, *each.messages]) for each in trajectories],
            **columns,
            "prompts": prompts,
            "completions": list(map(_describe_completion, trajectories, call.environments)),
            "parsed_completions": [copy.deepcopy(trajectory.turns[-1].message) for trajectory in trajectories],
            "completion_ids": [trajectory.completion_ids for trajectory in trajectories],
            "trainer_state": SimpleNamespace(global_step=completed_steps, max_steps=self._total_steps),
            "log_metric": lambda name, value: call.logged.append((name, float(value))),
            "log_extra": lambda name, values: None,
        }


def _to_score_input(trajectory: Trajectory) -> ScoreInput:
    turn = trajectory.turns[-1]
    return ScoreInput(turn.text, to_completion(turn), trajectory.length)


def _describe_completion(trajectory: Trajectory, environment: object) -> object:
    """As in TRL, a completion is text if its prompt is, or else messages, which include any calls of tools."""
    text = trajectory.turns[-1].text
    if isinstance(trajectory.row.fields["prompt"], str):
        return text
    if isinstance(environment, ToolEnvironment):
        return copy.deepcopy(list(trajectory.messages))
    return [{"role": "assistant", "content": text}]


def report_logged(context: StageContext, logged: Sequence[tuple[str, float]]) -> None:
    """Adds what reward functions have passed to `log_metric` to the metrics."""
    for name, value in logged:
        context.report({f"rewards/{name}": [value] if np.isfinite(value) else []})
