"""Divides a batch among the data-parallel ranks, and each rank's share into micro-batches."""

from collections.abc import Mapping, Sequence

import numpy as np

from harness.core.types import Example, Tokens
from harness.models.packing.collate import Collator

MicroBatch = Sequence[Example]
DUMMY_BATCH = [Example((Tokens(np.zeros(2, dtype=np.int32), np.array([False, True])),))]
"""What an empty micro-batch runs, with zero weight. Sharded engines hang unless all ranks run equally many."""


def shard_micro_batches(
    examples: Sequence[Example], collator: Collator, dp_size: int, budget: int
) -> list[list[MicroBatch]]:
    """Returns every rank's micro-batches: equally many, with about as many tokens. All ranks compute the same."""
    sizes = {id(example): collator.size(example) for example in examples}
    largest_first = sorted(examples, key=lambda example: -sizes[id(example)])
    divisions = [_divide_by_size(largest_first, sizes, dp_size)]
    ordered = collator.order(largest_first) if dp_size > 1 else []
    if any(saving for _, saving in ordered):
        divisions.append(_divide_in_order(ordered, sizes, dp_size))
    candidates = [[collator.group(share, budget) for share in shares] for shares in divisions]
    if len(candidates) > 1:  # a step takes as long as its slowest rank
        candidates.sort(key=lambda per_rank: max(sum(map(collator.cost, groups)) for groups in per_rank))
    return pad_with_empty(candidates[0])


def _divide_by_size(examples: Sequence[Example], sizes: Mapping[int, int], dp_size: int) -> list[list[Example]]:
    """Gives each example to the rank that has the fewest tokens so far. `sizes` has them by `id`."""
    shares: list[list[Example]] = [[] for _ in range(dp_size)]
    token_counts = np.zeros(dp_size)
    for example in examples:
        rank = token_counts.argmin()
        shares[rank].append(example)
        token_counts[rank] += sizes[id(example)]
    return shares


def _divide_in_order(
    ordered: Sequence[tuple[Example, int]], sizes: Mapping[int, int], dp_size: int
) -> list[list[Example]]:
    """Gives each rank a consecutive part of the collator's order, so that examples with one prefix stay together."""
    costs = np.array([sizes[id(example)] - saving for example, saving in ordered])
    middles = costs.cumsum() - costs / 2
    shares: list[list[Example]] = [[] for _ in range(dp_size)]
    for (example, _), middle in zip(ordered, middles, strict=True):
        shares[int(dp_size * middle / costs.sum())].append(example)
    return shares


def pad_with_empty(per_rank: Sequence[Sequence[MicroBatch]]) -> list[list[MicroBatch]]:
    """Appends empty micro-batches until every rank has equally many."""
    count = max(map(len, per_rank))
    return [[*micro_batches, *[()] * (count - len(micro_batches))] for micro_batches in per_rank]
