"""Reward modelling: the chosen completion should score above the rejected one."""

from collections.abc import Sequence

import numpy as np
from torch.nn.functional import logsigmoid

from harness.core.stage import Stage
from harness.core.types import Example, Outputs, Terms, Tokens, Update, Wants

SCORES = Wants(log_probs=False, values=True)


def to_scored_tokens(ids: np.ndarray) -> Tokens:
    """Appends one supervised token, whose value is then the head's output at the last real token."""
    return Tokens(np.append(ids, ids[-1]), np.arange(len(ids) + 1) == len(ids))


class RewardModelStage(Stage):
    """Minimises the Bradley-Terry loss of the scores of each pair."""

    def objective(self, batch: Sequence[Example]) -> Update:
        pairs = [
            Example(tuple(to_scored_tokens(group[-1].ids) for group in example.groups), id=example.id)
            for example in batch
        ]
        return Update(pairs, _terms, count=len(pairs), wants=SCORES)


def _terms(examples: Sequence[Example], outputs: Outputs) -> Terms:
    chosen, rejected = outputs["values"].view(-1, 2).unbind(dim=1)
    return {
        "loss": -logsigmoid(chosen - rejected),
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margin": chosen - rejected,
        "rewards/accuracy": chosen > rejected,
    }
