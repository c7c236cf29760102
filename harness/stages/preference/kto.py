"""KTO: desirable completions should gain more on the reference than mismatched ones, and undesirable ones less."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from harness.core.stage import Stage
from harness.core.types import Example, Outputs, Terms, Update, Wants
from harness.stages.preference.settings import KtoSettings


class KtoStage(Stage):
    """Minimises the Kahneman-Tversky loss of completions that are labelled desirable or undesirable."""

    settings: KtoSettings

    def objective(self, batch: Sequence[Example]) -> Update:
        """Each example holds its own completion, and then the mismatched one, which needs no gradient."""
        reference = self.services.reference_log_probs(batch).view(-1, 2)
        mismatched = self.services.outputs([Example.of_groups(example.groups[1:]) for example in batch], Wants())
        baseline = (mismatched["log_probs"] - reference[:, 1]).mean().clamp(min=0)
        labelled = [
            replace(Example.of_groups(example.groups[:1], {**example.fields, "reference": score}), id=example.id)
            for example, score in zip(batch, reference[:, 0], strict=True)
        ]
        # The supervised term is a mean over the desirable examples, times the batch size divided by their number.
        desirable_count = max(1, sum(example.fields["desirable"] for example in batch))
        sft_weight = self.settings.sft_weight * (len(batch) / desirable_count) ** 2

        def terms(examples: Sequence[Example], outputs: Outputs) -> Terms:
            settings = self.settings
            log_probs = outputs["log_probs"]
            desirable = torch.tensor([example.fields["desirable"] for example in examples]).to(log_probs.device)
            rewards = settings.beta * (log_probs - torch.stack([example.fields["reference"] for example in examples]))
            gain = rewards - settings.beta * baseline
            supervised = -sft_weight * log_probs / outputs["target_counts"]
            if_desirable = settings.desirable_weight * torch.sigmoid(-gain) + supervised
            return {
                "loss": torch.where(desirable, if_desirable, settings.undesirable_weight * torch.sigmoid(gain)),
                "baseline": baseline.expand(len(examples)),
                "rewards/desirable": rewards[desirable],
                "rewards/undesirable": rewards[~desirable],
            }

        return Update(labelled, terms, count=len(batch))

    def summarise(self, means: Mapping[str, float]) -> dict[str, float]:
        if {"rewards/desirable", "rewards/undesirable"} <= means.keys():
            return {"rewards/margin": means["rewards/desirable"] - means["rewards/undesirable"]}
        return {}
