"""Computes the means of metrics over micro-batches, ranks and batches."""

from collections import Counter
from typing import Self

import torch
from torch import Tensor

from harness.core.types import Terms
from harness.distributed.context import DistContext
from harness.models.moe.balance import summarise_load
from harness.storage.example_files import ExampleResults, add_result


class MetricAccumulator:
    """The running sum and count of each metric. The sums stay on the device, so adding to them never waits for it."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()
        self._by_example: list[tuple[str, str, Tensor, int]] = []
        self._expert_counts: list[Tensor] = []

    def add_expert_counts(self, counts: Tensor) -> None:
        """Adds a micro-batch's number of tokens for each expert of each layer."""
        self._expert_counts.append(counts)

    def add_example(self, example_id: str, terms: Terms) -> None:
        """Keeps one example's share of the metrics. It does not count in the means, which `add` feeds."""
        for name, values in terms.items():
            if values.numel():
                self._by_example.append((example_id, name, values.detach().sum(dtype=torch.float64), values.numel()))

    def get_example_results(self) -> ExampleResults:
        """Returns the sum and the count of each metric, for each example that `add_example` was given."""
        results: ExampleResults = {}
        sums = torch.stack([total for _, _, total, _ in self._by_example]).tolist() if self._by_example else []
        for (example_id, name, _, count), total in zip(self._by_example, sums, strict=True):
            add_result(results, example_id, name, total, count)
        return results

    def add(self, terms: Terms) -> None:
        for name, values in terms.items():
            self._sums[name] = values.detach().sum(dtype=torch.float64) + self._sums.get(name, 0)
            self._counts[name] += values.numel()

    def merge(self, other: Self) -> None:
        self._expert_counts += other._expert_counts
        for name, total in other._sums.items():
            self._sums[name] = total + self._sums.get(name, 0)
            self._counts[name] += other._counts[name]

    def means(self, ranks: DistContext) -> dict[str, float]:
        """Returns each metric's mean over all data-parallel ranks. Every rank must call it."""
        values = torch.stack(list(self._sums.values())).tolist() if self._sums else []
        sums: dict[str, float] = {}
        counts: Counter[str] = Counter()
        own_load = [torch.stack(self._expert_counts).sum(dim=0).cpu()] if self._expert_counts else []
        loads: list[Tensor] = []
        for rank_values, rank_counts, rank_load in ranks.dp.gather((values, self._counts, own_load)):
            loads += rank_load
            counts.update(rank_counts)
            for name, value in zip(rank_counts, rank_values, strict=True):
                sums[name] = sums.get(name, 0.0) + value
        means = {name: total / counts[name] for name, total in sums.items() if counts[name]}
        return means | (summarise_load(torch.stack(loads).sum(dim=0)) if loads else {})
