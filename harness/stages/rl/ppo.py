"""Proximal policy optimization (PPO). A step is one iteration: rollouts, and then several updates on them."""

import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

import numpy as np

from harness.core.environment import Trajectory
from harness.core.stage import StageContext
from harness.core.types import Example, Outputs, State, Terms, Update, Wants
from harness.data.sampling.batching import batched
from harness.stages.rl.advantages import RunningMoments, adaptive_kl_update, gae, whiten
from harness.stages.rl.mismatch import SamplerMismatch
from harness.stages.rl.policy_losses import clipped_surrogate, clipped_value_loss, concat_field, split_by_example
from harness.stages.rl.rollouts import RolloutStage
from harness.stages.rl.settings import PpoSettings

log = logging.getLogger(__name__)

WITH_VALUES = Wants(values=True)


class PpoStage(RolloutStage):
    """The `ppo` stage, with a value head and an adaptive KL penalty."""

    settings: PpoSettings

    def __init__(self, settings: PpoSettings, services: StageContext) -> None:
        super().__init__(settings, services)
        self._kl_weight = settings.beta
        self._score_moments = RunningMoments()

    def updates(self, batch: Sequence[Example]) -> Iterator[Update]:
        settings = self.settings
        # A completion without a score has no return, so it can train neither the policy nor the value head.
        scored = [trajectory for group in self.rollout(batch) for trajectory in group if trajectory.is_scored]
        if not scored:
            return
        scores = np.array([trajectory.reward for trajectory in scored])
        examples = [trajectory.to_example() for trajectory in scored]
        outputs = self.services.outputs(examples, self.mismatch.extend(WITH_VALUES) if self.mismatch else WITH_VALUES)
        examples, kl = self._add_advantages(examples, outputs, scores)
        if self.mismatch:
            examples = self._correct_mismatch(self.mismatch, scored, examples, outputs)
        if settings.uses_reference:
            self.services.report({"kl": kl, "kl_weight": self._kl_weight})
        for number, mini_batch in enumerate(self._draw_mini_batches(examples)):
            # `max_ratio` couples a mini-batch's rows through their mean ratio. In the first, that is always 1.
            terms = functools.partial(self._compute_terms, is_first=number == 0)
            count = sum(example.target_count for example in mini_batch)
            yield Update(mini_batch, terms, count, coupled=number > 0, wants=WITH_VALUES)
        if settings.kl_target:
            share_of_horizon = len(examples) / settings.kl_horizon
            self._kl_weight = adaptive_kl_update(self._kl_weight, kl, settings.kl_target, share_of_horizon)

    def _draw_mini_batches(self, examples: list[Example]) -> Iterator[list[Example]]:
        for _ in range(self.settings.epochs):
            for indices in batched(self.services.random.permutation(len(examples)), self.services.batch_size):
                yield [examples[index] for index in indices]

    def _add_advantages(
        self, examples: list[Example], outputs: Outputs, scores: np.ndarray
    ) -> tuple[list[Example], float]:
        """Returns the examples with the fields that the loss reads, and the mean KL divergence of a completion."""
        settings = self.settings
        reference = self.services.outputs(examples, Wants(), "reference") if settings.uses_reference else outputs
        old_log_probs = split_by_example(outputs["token_log_probs"], examples)
        values = split_by_example(outputs["values"], examples)
        log_ratios = split_by_example(outputs["token_log_probs"] - reference["token_log_probs"], examples)
        rewards = self._compute_token_rewards(log_ratios, scores)
        estimates = [gae(*pair, settings.discount, settings.gae_lambda) for pair in zip(rewards, values, strict=True)]
        advantages = whiten(estimates, keep_mean=False)
        completed = []
        for index, example in enumerate(examples):
            fields = {
                "old": old_log_probs[index],
                "values": values[index],
                "returns": estimates[index] + values[index],
                "advantages": advantages[index],
            }
            completed.append(replace(example, fields=fields))
        return completed, float(np.mean([log_ratio.sum() for log_ratio in log_ratios]))

    def _correct_mismatch(
        self, mismatch: SamplerMismatch, trajectories: list[Trajectory], examples: list[Example], outputs: Outputs
    ) -> list[Example]:
        """A weight is never negative, so multiplying an advantage by it multiplies that token's policy loss."""
        ours = mismatch.get_log_probs(outputs)
        theirs = ours.new_tensor([value for trajectory in trajectories for value in trajectory.sampler_log_probs])
        weights, metrics = mismatch.compute_weights(ours - theirs, [trajectory.length for trajectory in trajectories])
        self.services.report(metrics)
        return [
            replace(example, fields={**example.fields, "advantages": own * example.fields["advantages"]})
            for example, own in zip(examples, split_by_example(weights, examples), strict=True)
        ]

    def _compute_token_rewards(self, log_ratios: list[np.ndarray], scores: np.ndarray) -> list[np.ndarray]:
        """Every token pays the KL penalty, and the last token of a completion also gets its score."""
        if self.settings.score_norm:
            self._score_moments.update(scores)
            scores = self._score_moments.standardize(scores)
        rewards = [-self._kl_weight * log_ratio for log_ratio in log_ratios]
        for row, score in zip(rewards, scores, strict=True):
            row[-1] += score
        return whiten(rewards, keep_mean=True) if self.settings.whiten_rewards else rewards

    def _compute_terms(self, examples: Sequence[Example], outputs: Outputs, is_first: bool) -> Terms:
        settings = self.settings
        log_probs = outputs["token_log_probs"]
        values = outputs["values"]
        old_values = concat_field("values", examples, outputs)
        returns = concat_field("returns", examples, outputs)
        advantages = concat_field("advantages", examples, outputs)
        ratio = (log_probs - concat_field("old", examples, outputs)).exp()
        policy_loss, is_clipped = clipped_surrogate(ratio, advantages, settings.clip, settings.clip)
        value_loss = clipped_value_loss(values, old_values, returns, settings.value_clip)
        loss = policy_loss + settings.value_weight * value_loss
        if not is_first and (mean := float(ratio.detach().mean())) > settings.max_ratio:
            log.warning(
                "A mini-batch of step %d has a mean ratio of %.3g, and contributes nothing.", self.services.step, mean
            )
            loss = 0 * (log_probs + values)
        return {
            "loss": loss,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "ratio": ratio,
            "clipped": is_clipped,
        }

    def state(self) -> State:
        return {"kl_weight": self._kl_weight, "scores": asdict(self._score_moments)}

    def restore(self, state: State) -> None:
        self._kl_weight = state["kl_weight"]
        self._score_moments = RunningMoments(**state["scores"])
