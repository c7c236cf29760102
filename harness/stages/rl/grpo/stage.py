"""Group relative policy optimization (GRPO): each completion is compared with the others of its prompt."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
from torch import Tensor

from harness.core.environment import Trajectory
from harness.core.stage import StageContext
from harness.core.types import Example, Outputs, State, Terms, Update, Wants
from harness.stages.rl.grpo.advantages import GdpoAdvantage, compute_overlong_penalty
from harness.stages.rl.grpo.objective import Objective
from harness.stages.rl.grpo.settings import GrpoSettings
from harness.stages.rl.policy_losses import concat_field, estimate_kl, list_completion_lengths, split_by_example
from harness.stages.rl.rollouts import Group, RolloutStage


@dataclass
class _TrainedCompletion:
    """A trajectory, with the values for each of its tokens that the loss reads."""

    trajectory: Trajectory
    group: int
    fields: dict[str, np.ndarray] = field(default_factory=dict)


class GrpoStage(RolloutStage):
    """The `grpo` stage. Every sampled token of a trajectory gets that trajectory's advantage."""

    settings: GrpoSettings

    def __init__(self, settings: GrpoSettings, services: StageContext) -> None:
        super().__init__(settings, services)
        self._gdpo = GdpoAdvantage(settings.gdpo)
        self._objective = Objective(settings)
        self._wants = Wants(temperature=settings.temperature)

    def updates(self, batch: Sequence[Example]) -> Iterator[Update]:
        settings = self.settings
        groups = self.rollout(batch)
        completions = [_TrainedCompletion(each, index) for index, group in enumerate(groups) for each in group]
        trained = [each for each in completions if not (settings.mask_truncated and each.trajectory.is_truncated)]
        if not trained:
            return
        mini_batches = _divide(trained, settings.mini_batches)
        # Until the first update, the old policy is the one that is being trained, so that update needs no extra pass.
        later = trained if settings.epochs > 1 else trained[len(mini_batches[0]) :]
        self._add_old_log_probs(completions if self._has_kl_in_reward else later)
        if settings.beta:
            self._add_reference_log_probs(completions if self._has_kl_in_reward else trained)
        for completion, advantage in zip(completions, self._compute_advantages(completions), strict=True):
            completion.fields["advantages"] = np.full(completion.trajectory.length, advantage)
        updates = list(map(self._build_update, mini_batches))
        for _ in range(settings.epochs):
            yield from updates

    def select_groups(self, groups: list[Group], size: int) -> list[Group]:
        """Under dynamic sampling, further prompts take the place of the groups that would teach nothing."""
        kept = self._keep_varied(groups)
        if not self.settings.dynamic_sampling:
            return groups
        sampled = size
        for _ in range(self.settings.max_refills):
            if len(kept) >= size:
                break
            expected_need = math.ceil((size - len(kept)) * sampled / len(kept)) if kept else size
            rows = self.services.draw_examples(min(size, expected_need))
            kept += self._keep_varied(self.sample_groups(rows))
            sampled += len(rows)
        self.services.report({"sampled_groups": [sampled], "trained_groups": [min(size, len(kept))]})
        return kept[:size]

    def _keep_varied(self, groups: list[Group]) -> list[Group]:
        is_varied = [len({each.reward for each in group if each.is_scored}) > 1 for group in groups]
        self.services.report({"no_variance": np.logical_not(is_varied)})
        return [group for group, is_kept in zip(groups, is_varied, strict=True) if is_kept]

    @property
    def _has_kl_in_reward(self) -> bool:
        return self.settings.kl_in_reward and self.settings.beta > 0

    def _add_old_log_probs(self, completions: Sequence[_TrainedCompletion]) -> None:
        if completions:
            wants = self.mismatch.extend(self._wants) if self.mismatch else self._wants
            outputs = self.services.outputs(self._to_examples(completions), wants)
            _store("old", outputs["token_log_probs"], completions)
            if self.mismatch:
                _store("old_as_sampled", self.mismatch.get_log_probs(outputs), completions)

    def _add_reference_log_probs(self, completions: Sequence[_TrainedCompletion]) -> None:
        outputs = self.services.outputs(self._to_examples(completions), self._wants, "reference")
        _store("reference", outputs["token_log_probs"], completions)

    def _compute_advantages(self, completions: Sequence[_TrainedCompletion]) -> np.ndarray:
        """The rewards are laid out with a row for each group. A failed episode leaves a NaN at the end of its row."""
        sizes = np.bincount([completion.group for completion in completions])
        is_present = np.arange(self.settings.group_size) < sizes[:, None]
        totals = np.full(is_present.shape, np.nan)
        totals[is_present] = [completion.trajectory.reward for completion in completions]
        penalties = np.zeros(is_present.shape)
        penalties[is_present] = self._compute_penalties(completions)
        if self.settings.advantage != "gdpo":
            return self._objective.compute_advantages(totals - penalties)[is_present]
        rewards = np.full((*is_present.shape, len(self.reward_weights) + 1), np.nan)
        rewards[is_present, :-1] = [list(completion.trajectory.rewards.values()) for completion in completions]
        rewards[..., -1] = np.where(np.isnan(totals), np.nan, -penalties)
        return self._gdpo.advantages(rewards, np.append(self.reward_weights, 1))[is_present]

    def _compute_penalties(self, completions: Sequence[_TrainedCompletion]) -> np.ndarray:
        """These change the advantages, but not the logged reward, which thus compares between objectives."""
        settings = self.settings
        penalties = np.zeros(len(completions))
        if settings.overlong_buffer:
            lengths = np.array([completion.trajectory.length for completion in completions])
            overlong = compute_overlong_penalty(
                lengths, settings.sampling_spec().added_tokens, settings.overlong_buffer
            )
            self.services.report({"overlong_penalty": overlong})
            penalties += overlong
        if self._has_kl_in_reward:
            penalties += [settings.beta * (each.fields["old"] - each.fields["reference"]).sum() for each in completions]
        return penalties

    def _build_update(self, completions: Sequence[_TrainedCompletion]) -> Update:
        lengths = np.array([completion.trajectory.length for completion in completions])
        fields = {name: np.concatenate([each.fields[name] for each in completions]) for name in completions[0].fields}
        fields["weights"] = np.repeat(self._objective.compute_token_weights(lengths), lengths)
        wants = self._wants._replace(entropy=True)
        if self.mismatch:
            fields["sampler"] = np.concatenate([each.trajectory.sampler_log_probs for each in completions])
            wants = wants if "old" in fields else self.mismatch.extend(wants)
        examples = self._to_examples(completions)
        parts = {name: split_by_example(values, examples) for name, values in fields.items()}
        with_fields = [
            replace(example, fields={name: values[index] for name, values in parts.items()})
            for index, example in enumerate(examples)
        ]
        return Update(with_fields, self._compute_terms, int(lengths.sum()), wants=wants)

    def _to_examples(self, completions: Sequence[_TrainedCompletion]) -> list[Example]:
        """A trajectory with several sequences stays in one micro-batch only if the loss sums over its tokens."""
        stays_whole = self.settings.ratio_level != "token" or (self.mismatch and self.mismatch.needs_whole_completions)
        examples = []
        for _, group in groupby(completions, key=lambda completion: completion.group):
            sequences = [completion.trajectory.sequences for completion in group]
            parts = sequences if stays_whole else [(sequence,) for own in sequences for sequence in own]
            examples += self.pack_completions(parts)
        return examples

    def _compute_terms(self, examples: Sequence[Example], outputs: Outputs) -> Terms:
        settings = self.settings
        log_probs = outputs["token_log_probs"]
        fields = {name: concat_field(name, examples, outputs) for name in examples[0].fields}
        lengths = list_completion_lengths(examples)
        ratio = self._objective.compute_ratios(log_probs - fields.get("old", log_probs.detach()), lengths)
        terms = {"ratio": ratio, "entropy": outputs["entropy"]}
        terms |= self._objective.compute_surrogate(ratio, log_probs, fields["advantages"])
        loss = settings.policy_weight * terms.pop("loss")
        if self.mismatch:
            ours = fields.get("old_as_sampled", self.mismatch.get_log_probs(outputs))
            weights, metrics = self.mismatch.compute_weights(ours - fields["sampler"], lengths)
            loss = weights * loss
            terms |= metrics
        if settings.beta:
            terms["kl"] = estimate_kl(log_probs, fields["reference"])
            loss = loss if settings.kl_in_reward else loss + settings.beta * terms["kl"]
        return {"loss": fields["weights"] * loss, **terms}

    def state(self) -> State:
        return {"running": self._gdpo.running}

    def restore(self, state: State) -> None:
        self._gdpo.running = tuple(state["running"])


def _divide(completions: list[_TrainedCompletion], count: int) -> list[list[_TrainedCompletion]]:
    """Returns up to `count` equal parts in order, so that a group stays together and shares its prompt."""
    parts = np.array_split(np.arange(len(completions)), min(count, len(completions)))
    return [[completions[index] for index in part] for part in parts]


def _store(name: str, values: Tensor, completions: Sequence[_TrainedCompletion]) -> None:
    parts = values.double().cpu().split([completion.trajectory.length for completion in completions])
    for completion, own in zip(completions, parts, strict=True):
        completion.fields[name] = own.numpy()
