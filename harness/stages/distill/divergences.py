"""The divergences between a teacher's and a student's next-token distributions, as token functions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from harness.core.types import Logits
from harness.models.heads.top_k import merge_other_tokens, select_top_k


def compute_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Returns KL(p‖q) for each row of log-probabilities."""
    return (log_p.exp() * (log_p - log_q)).sum(dim=-1)


def compute_divergence(name: str, teacher: Tensor, student: Tensor, beta: float) -> Tensor:
    """Returns the divergence for each row of log-probabilities. `beta` is the teacher's weight under `jsd`."""
    if name == "forward_kl":
        return compute_kl(teacher, student)
    if name == "reverse_kl":
        return compute_kl(student, teacher)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * compute_kl(teacher, mixture) + (1 - beta) * compute_kl(student, mixture)


@dataclass(frozen=True)
class Divergence:
    """A token function for the `divergence` from the example's teacher, and their `agreement` on the likeliest token.

    Both are zero for an example that has no teacher.
    """

    name: str
    beta: float
    top_k: int | None

    def __call__(self, student: Logits, aux: Mapping[str, Logits], targets: Tensor) -> dict[str, Tensor]:
        log_probs = student.log_probs
        if not aux:
            return {"divergence": 0 * log_probs[:, 0], "agreement": torch.zeros_like(targets, dtype=torch.bool)}
        (teacher,) = aux.values()
        if self.top_k:
            ids, teacher_log_probs = select_top_k(teacher, self.top_k)
            divergence = compute_divergence(self.name, teacher_log_probs, merge_other_tokens(log_probs, ids), self.beta)
            likeliest = ids[:, :1]
        else:
            divergence = compute_divergence(self.name, teacher.log_probs, log_probs, self.beta)
            likeliest = teacher.log_probs.max(dim=-1, keepdim=True).indices
        agrees = log_probs.detach().gather(1, likeliest)[:, 0] >= log_probs.detach().amax(dim=-1)
        return {"divergence": divergence, "agreement": agrees}


@dataclass(frozen=True)
class CrossEntropy:
    """A token function for the student's `cross_entropy` without the temperature."""

    temperature: float

    def __call__(self, student: Logits, aux: Mapping[str, Logits], targets: Tensor) -> dict[str, Tensor]:
        return {"cross_entropy": functional.cross_entropy(student.logits * self.temperature, targets, reduction="none")}
