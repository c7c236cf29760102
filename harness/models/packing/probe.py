"""The start-up probe, which compares a way of running micro-batches with the model's own forward pass."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from harness.core.errors import UserError, first_line
from harness.core.types import Example, Outputs, Tokens, common_prefix_length
from harness.models.packing.collate import Collator, PackedCollator, PaddedCollator
from harness.models.packing.unsupported import collect_unsupported
from harness.models.policy import Policy

# The largest mean difference in a token's log-probability. On real models, rounding stays ten times below these.
FP32_TOLERANCE = 1e-3
HALF_TOLERANCE = 0.3
LEAK_FRACTION = 0.02
"""The part of that tolerance by which a row may move when another changes. The kernels and the shapes stay the same."""

RunMicroBatch = Callable[[Collator, Sequence[Example]], Outputs]
"""Runs examples as one micro-batch through the engine, without gradients."""
GatherReasons = Callable[[str | None], Iterable[str | None]]
"""Returns every rank's value."""


class ForwardProbe:
    """Tries collators on a few short examples. All ranks must make the same calls, and they get the same answers."""

    def __init__(self, policy: Policy, run: RunMicroBatch, gather: GatherReasons, *, in_fp32: bool) -> None:
        self._policy = policy
        self._run = run
        self._gather = gather
        self._tolerance = FP32_TOLERANCE if in_fp32 else HALF_TOLERANCE
        length = int(min(policy.hard_length_limit(), 2**16))
        self._examples = [_truncate(example, length) for example in policy.probe_examples()]
        try:
            self._expected = self._compute(policy.get_collator(PaddedCollator(uses_own_logits=True)), self._examples)
        except (TypeError, AttributeError, ValueError, IndexError) as error:
            raise self._refuse(f"its forward pass does not run on text alone ({first_line(error)[:100]})") from error
        if any(gather("yes" if self._reads_later_tokens() else None)):
            raise self._refuse("its outputs depend on later tokens, so it is not a causal language model")

    def _refuse(self, reason: str) -> UserError:
        source = self._policy.source
        return UserError(f"{source.key}: {source.base.name} cannot be trained: {reason}. Name another model.")

    def _compute(self, collator: Collator, examples: Sequence[Example]) -> Tensor:
        return self._policy.get_probe_output(self._run(collator, examples))

    def _reads_later_tokens(self) -> bool:
        """Compares the two completions of the first example on the tokens that they have in common."""
        if len(self._examples[0].sequences) < 2:  # an embedding model, which may read in both directions
            return False
        first, second = self._examples[0].sequences
        shared = int(first.supervised[: common_prefix_length([first.ids, second.ids])].sum())
        start = int(first.supervised.sum())
        return _distance(self._expected[:shared], self._expected[start : start + shared]) > self._tolerance

    def find_fault(self, collator: Collator) -> str | None:
        """Returns how the collator's pass differs from the model's own on any rank, or None if it does not."""
        checks = (self._compare, self._find_leak) if isinstance(collator, PackedCollator) else (self._compare,)
        faults = (fault for check in checks for fault in self._gather(_run_check(check, collator)))
        return next(filter(None, faults), None)

    def _compare(self, collator: Collator) -> str | None:
        difference = _distance(self._compute(collator, self._examples), self._expected)
        cause = "packing" if isinstance(collator, PackedCollator) else "running its head apart"
        return None if difference <= self._tolerance else f"{cause} changes its outputs by {difference:.2g}"

    def _find_leak(self, collator: Collator) -> str | None:
        """Changes the middle one of three rows. No recurrence reaches the first, so that shows the rounding."""
        row = self._examples[-1]
        before, after = (self._compute(collator, [row, _rotate(row, shift), row]).chunk(3) for shift in (1, 5))
        noise = _distance(before[0], after[0])
        leak = _distance(before[2], after[2])
        if leak <= LEAK_FRACTION * self._tolerance + 2 * noise:
            return None
        return f"changing one packed row moves the outputs of the next by {leak:.2g}"


def _run_check(check: Callable[[Collator], str | None], collator: Collator) -> str | None:
    try:
        if not isinstance(collator, PackedCollator):
            return check(collator)
        with collect_unsupported() as unsupported:
            fault = check(collator)
        return next(iter(unsupported), fault)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, AttributeError, ValueError) as error:
        return f"it does not run {collator.name.lower()} ({first_line(error)[:100]})"


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().mean())


def _truncate(example: Example, length: int) -> Example:
    return replace(example, sequences=tuple(Tokens(ids[:length], mask[:length]) for ids, mask in example.sequences))


def _rotate(example: Example, shift: int) -> Example:
    """Returns an example of the same shape, whose text tokens are in another order."""
    ids, supervised = example.sequences[0]
    rotated = ids.copy()
    rotated[ids >= 0] = np.roll(ids[ids >= 0], shift)
    return replace(example, sequences=(Tokens(rotated, supervised),))
