"""Log-probabilities of target tokens, without a tokens-by-vocabulary tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from harness.contracts import Wants

CHUNK_LOGITS = 2**25  # 128 MiB in fp32


def chunked_log_probs(
    head: nn.Module, config: Any, hidden: Tensor, targets: Tensor, wants: Wants, agree_on_count: Callable[[int], int]
) -> Tensor:
    """As `log_probs_of`."""

    def score(hidden: Tensor, targets: Tensor) -> Tensor:
        return log_probs_of(_finish_logits(head(hidden).float(), config), targets, wants)

    rows = max(1, CHUNK_LOGITS // config.vocab_size)
    chunks = list(zip(hidden.split(rows), targets.split(rows), strict=True))
    chunks += [(hidden[:1], targets[:1])] * (agree_on_count(len(chunks)) - len(chunks))
    *earlier, last = chunks
    # The backward pass starts with the last chunk, so keeping its logits costs nothing more.
    scores = [checkpoint(score, *chunk, use_reentrant=False) for chunk in earlier]
    return torch.cat([*scores, score(*last)])[: len(targets)]


def log_probs_of(logits: Tensor, targets: Tensor, wants: Wants) -> Tensor:
    """A row for each target: its log-probability, and then whichever are wanted of `entropy` and `likeliest`."""
    logits = logits.float() if wants.temperature == 1 else logits.float() / wants.temperature
    every = logits.log_softmax(dim=-1)
    columns = [-nn.functional.nll_loss(every, targets, reduction="none")]
    if wants.entropy:
        chances = every.detach().exp()
        columns.append(torch.special.entr(chances, out=chances).sum(dim=-1))
    if wants.likeliest:
        columns.append((every.argmax(dim=-1) == targets).float())
    return torch.stack(columns, dim=1)


def _finish_logits(logits: Tensor, config: Any) -> Tensor:
    """What models do after their head. The start-up comparison catches any that do more."""
    if scale := getattr(config, "logit_scale", None):  # Cohere
        logits = logits * scale
    if divisor := getattr(config, "logits_scaling", None):  # Granite
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):  # Gemma
        logits = cap * torch.tanh(logits / cap)
    return logits
