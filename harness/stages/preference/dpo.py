"""Direct preference optimization and its variants: the mean loss over a step's pairs."""

import math
from collections.abc import Mapping, Sequence

import torch

from harness.core.settings.base import import_implementation
from harness.core.stage import Stage
from harness.core.types import Example, Outputs, Terms, Update
from harness.stages.preference.loss_registry import LOSSES
from harness.stages.preference.settings import DpoSettings

ROUNDING = 1e-6  # the relative rounding error of a log-probability in fp32


class DpoStage(Stage):
    """Minimises a preference loss over pairs of chosen and rejected completions."""

    settings: DpoSettings

    def objective(self, batch: Sequence[Example]) -> Update:
        return Update(batch, self._terms, count=len(batch), coupled=LOSSES[self.settings.loss].coupled)

    def _terms(self, examples: Sequence[Example], outputs: Outputs) -> Terms:
        loss = LOSSES[self.settings.loss]
        # A row for each pair: chosen, then rejected.
        sums = outputs["log_probs"].view(-1, 2)
        lengths = outputs["target_counts"].view(-1, 2)
        reference = torch.zeros_like(sums)
        if self.settings.uses_reference:
            reference = self.services.reference_log_probs(examples).view(-1, 2)
        divisor = lengths if loss.per_token else 1
        log_probs = sums / divisor
        log_ratios = (sums - reference) / divisor
        returned = import_implementation(loss.implementation)(log_ratios[:, 0], log_ratios[:, 1], self.settings)
        terms = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        terms["loss"] = terms["loss"] - self.settings.sft_weight * sums[:, 0] / lengths[:, 0]
        chosen, rejected = (self.settings.beta * log_ratios).unbind(dim=1)
        # The reference ran in other micro-batches, so even the same model gets margins, of either sign, by rounding.
        tie = math.inf if self._equals_reference() else ROUNDING * self.settings.beta * log_probs.abs().sum(dim=1)
        return terms | {
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/margin": chosen - rejected,
            "rewards/accuracy": chosen - rejected > tie,
            "logps/chosen": log_probs[:, 0],
            "logps/rejected": log_probs[:, 1],
        }

    def _equals_reference(self) -> bool:
        """In half precision, a margin that covered rounding would also hide what later steps have learnt."""
        updates = self.services.step - (self.services.role == "train")
        return self.settings.uses_reference and not self.settings.ref_model and not updates
