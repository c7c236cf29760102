"""Decides the examples of each step. They depend only on the seed and the step, so there is no state to save."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from harness.core.types import Example
from harness.data.dataset import DatasetSlice
from harness.data.sampling.batching import batched


class BatchSampler:
    """Samples batches from a weighted mixture of sources, in a new random order in each epoch."""

    def __init__(
        self, parts: list[DatasetSlice], batch_size: int, seed: int, shuffle: bool, by_modality: bool = False
    ) -> None:
        self._parts = [part for part in parts if len(part.rows)]
        self._batch_size = batch_size
        self._seed = seed
        self._shuffle = shuffle
        self._draws = [max(1, round(part.weight * len(part.rows))) for part in self._parts]
        self._starts = np.cumsum([0, *(len(part.rows) for part in self._parts)])
        self._order = functools.lru_cache(maxsize=1)(self._draw_order)
        self._steps_per_epoch = math.ceil(sum(self._draws) / batch_size)
        self._prefetcher = ThreadPoolExecutor(max_workers=1)
        self._prefetched: dict[int, Future[list[Example]]] = {}
        self._by_modality = by_modality

    def steps_in(self, epochs: float) -> int:
        """Returns the number of steps in the given number of epochs."""
        return math.ceil(round(epochs * self._steps_per_epoch, 9))

    def epochs_at(self, step: int) -> float:
        """Returns the number of epochs that are complete after a step."""
        return step / self._steps_per_epoch

    def held_out(self, part: DatasetSlice, size: int) -> Iterator[list[Example]]:
        """Yields the evaluation batches of a held-out slice."""
        return batched(part, size)

    def take(self, step: int, on_prefetch: Callable[[list[Example]], None] | None = None) -> list[Example]:
        """Like `at`, but also starts reading the next step's batch, which is slow on a network file system.

        `on_prefetch` is called with that batch, on the thread that has read it.
        """
        batch = self._prefetched[step].result() if step in self._prefetched else self.at(step)
        self._prefetched = {step + 1: self._prefetcher.submit(self._prefetch, step + 1, on_prefetch)}
        return batch

    def _prefetch(self, step: int, on_prefetch: Callable[[list[Example]], None] | None) -> list[Example]:
        batch = self.at(step)
        if on_prefetch:
            on_prefetch(batch)
        return batch

    def at(self, step: int) -> list[Example]:
        """Returns the batch of a step. Steps count from 1, and an epoch's last batch may be short."""
        return [self._get_example(index, (step - 1) // self._steps_per_epoch) for index in self._get_indices(step)]

    def draw(self, step: int, count: int, random: np.random.Generator) -> list[Example]:
        """Returns up to `count` random examples from the mixture of a step's epoch."""
        epoch = (step - 1) // self._steps_per_epoch
        order = self._order(epoch)
        indices = random.choice(order, min(count, len(order)), replace=False)
        return [self._get_example(index, epoch) for index in indices]

    def distinct_examples(self, steps: Iterable[int]) -> Iterator[Example]:
        """Yields every example that these steps use, once."""
        used = np.zeros(self._starts[-1], dtype=bool)
        for step in steps:
            used[self._get_indices(step)] = True
        return map(self._get_example, used.nonzero()[0])

    def _get_indices(self, step: int) -> np.ndarray:
        epoch, batch = divmod(step - 1, self._steps_per_epoch)
        return self._order(epoch)[batch * self._batch_size : (batch + 1) * self._batch_size]

    def _get_example(self, index: np.integer, epoch: int = 0) -> Example:
        source = int(np.searchsorted(self._starts, index, side="right")) - 1
        part = self._parts[source]
        return replace(part.table.in_epoch(part.rows[index - self._starts[source]], epoch), source=part.origin.source)

    def _draw_order(self, epoch: int) -> np.ndarray:
        generator = np.random.default_rng([self._seed, epoch])
        arrange = generator.permutation if self._shuffle else np.asarray
        # Repeating a source's arranged rows gives whole copies first, then a fair draw for the rest.
        drawn = [
            np.resize(arrange(np.arange(start, end)), draws)
            for start, end, draws in zip(self._starts, self._starts[1:], self._draws, strict=False)
        ]
        order = arrange(np.concatenate(drawn))
        return self._group_by_modality(order, arrange) if self._by_modality else order

    def _group_by_modality(self, order: np.ndarray, arrange: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Reorders an epoch so that a batch has only examples with images, or only examples without.

        The last batch of each modality goes into a mixed pool. One full batch of that opens the epoch, and the
        remainder ends it.
        """
        size = self._batch_size
        has_images = np.concatenate([part.table.image_counts()[part.rows] > 0 for part in self._parts])[order]
        whole = []
        pooled = []
        for rows in (order[has_images], order[~has_images]):
            last = max(0, len(rows) - 1) // size * size
            whole.append(rows[:last].reshape(-1, size))
            pooled.append(rows[last:])
        pool = np.concatenate(pooled)
        opening = size if len(pool) >= size else 0
        return np.concatenate([pool[:opening], arrange(np.concatenate(whole)).ravel(), pool[opening:]])
