"""Which rows each step trains on. It follows from the seed and the step, so there is nothing to save."""

import functools
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import numpy as np

from harness.contracts import Example
from harness.data.dataset import Part

T = TypeVar("T")


class Batches:
    def __init__(self, parts: list[Part], batch_size: int, seed: int, shuffle: bool) -> None:
        self._parts = [part for part in parts if len(part.rows)]
        self._batch_size, self._seed, self._shuffle = batch_size, seed, shuffle
        self._draws = [max(1, round(part.weight * len(part.rows))) for part in self._parts]
        self._starts = np.cumsum([0, *(len(part.rows) for part in self._parts)])
        self._order = functools.lru_cache(maxsize=1)(self._draw_order)
        self.steps_per_epoch = math.ceil(sum(self._draws) / batch_size)
        self._reader = ThreadPoolExecutor(max_workers=1)
        self._coming: dict[int, Future[list[Example]]] = {}

    def take(self, step: int) -> list[Example]:
        """As `at`. While the step trains, the next one's rows are read, which is slow on a network's file system."""
        rows = self._coming[step].result() if step in self._coming else self.at(step)
        self._coming = {step + 1: self._reader.submit(self.at, step + 1)}
        return rows

    def at(self, step: int) -> list[Example]:
        """Steps count from 1. An epoch's last batch may be short."""
        return [self._example(index) for index in self._indices(step)]

    def distinct_examples(self, steps: Iterable[int]) -> Iterator[Example]:
        """Every row that these steps use, once."""
        used = np.zeros(self._starts[-1], dtype=bool)
        for step in steps:
            used[self._indices(step)] = True
        return map(self._example, used.nonzero()[0])

    def _indices(self, step: int) -> np.ndarray:
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        return self._order(epoch)[batch * self._batch_size : (batch + 1) * self._batch_size]

    def _example(self, index: np.integer) -> Example:
        source = int(np.searchsorted(self._starts, index, side="right")) - 1
        part = self._parts[source]
        return part.table[part.rows[index - self._starts[source]]]

    def _draw_order(self, epoch: int) -> np.ndarray:
        generator = np.random.default_rng([self._seed, epoch])
        arrange = generator.permutation if self._shuffle else np.asarray
        # Repeating a source's arranged rows gives whole copies first, then a fair draw for the rest.
        drawn = [
            np.resize(arrange(np.arange(start, end)), draws)
            for start, end, draws in zip(self._starts, self._starts[1:], self._draws, strict=False)
        ]
        return arrange(np.concatenate(drawn))


def in_batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    return iter(lambda: list(islice(iterator, size)), [])
