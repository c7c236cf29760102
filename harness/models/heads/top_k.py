"""A distribution over a model's k likeliest tokens, and one more entry for all its other tokens together."""

from typing import NamedTuple

import torch
from torch import Tensor

from harness.core.errors import UserError
from harness.core.types import Logits


class TopK(NamedTuple):
    """The likeliest tokens at each position, from the first."""

    ids: Tensor
    log_probs: Tensor
    """It has a last column for all the other tokens."""


class StoredLogits(Logits):
    """What the cache holds of a model's distribution. `select_top_k` gives it."""

    def __init__(self, top: TopK, vocab_size: int) -> None:
        self.top = top
        self.vocab_size = vocab_size

    @property
    def logits(self) -> Tensor:
        raise UserError("Of an auxiliary model with reads='top_k', only the likeliest tokens are known.")


def select_top_k(logits: Logits, k: int) -> TopK:
    """If `k` covers the vocabulary, the last column is the least likely token."""
    if isinstance(logits, StoredLogits):
        return logits.top
    ids = logits.log_probs.topk(min(k, logits.vocab_size - 1)).indices
    return TopK(ids, merge_other_tokens(logits.log_probs, ids))


def merge_other_tokens(log_probs: Tensor, ids: Tensor) -> Tensor:
    """Returns the log-probabilities of these tokens, and then that of all the others.

    The others are summed, since one minus the rest would be lost to rounding wherever a model is sure.
    """
    others = log_probs.scatter(1, ids, -torch.inf).logsumexp(dim=1, keepdim=True)
    return torch.cat([log_probs.gather(1, ids), others], dim=1)
