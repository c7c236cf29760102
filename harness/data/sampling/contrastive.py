"""Batches that each come from one source, for contrastive losses, which compare the examples of a batch."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterator
from itertools import count, islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from harness.core.errors import UserError, first_line
from harness.core.types import Example
from harness.core.user_code import load_named
from harness.data.dataset import DatasetSlice
from harness.data.sampling import batching
from harness.data.sampling.batch_sampler import BatchSampler

if TYPE_CHECKING:
    from datasets import Dataset
    from torch.utils.data import ConcatDataset


MIXERS = {"proportional": batching.mix_proportionally, "round_robin": batching.mix_round_robin}


class BatchingSpec(NamedTuple):
    """The values of `stage.sampler`, `stage.mixing` and `stage.drop_last`."""

    sampler: str
    mixing: str
    drop_last: bool

    @property
    def is_custom(self) -> bool:
        """Whether the sampler or the mixing is the user's own class, named as `FILE.py:CLASS`."""
        return ":" in self.sampler or ":" in self.mixing


class PerSourceBatchSampler(BatchSampler):
    """A batch sampler whose batches each come from one source. Epochs may differ in length."""

    def __init__(
        self, parts: list[DatasetSlice], batch_size: int, seed: int, shuffle: bool, spec: BatchingSpec
    ) -> None:
        super().__init__(parts, batch_size, seed, shuffle)
        self._spec = spec
        self._epoch_ends = [0]
        self._epoch = functools.lru_cache(maxsize=1)(self._draw_epoch)
        self._datasets = functools.cache(lambda source: _as_dataset(self._parts[source]))
        if spec.is_custom and self._parts:
            self._check_draws_repeat()

    def steps_in(self, epochs: float) -> int:
        whole = math.ceil(epochs)
        while len(self._epoch_ends) <= whole:
            self._count_another_epoch()
        before, after = self._epoch_ends[whole - 1 : whole + 1]
        return before + math.ceil(round((epochs - whole + 1) * (after - before), 9))

    def epochs_at(self, step: int) -> float:
        epoch = self._find_epoch(step)
        before, after = self._epoch_ends[epoch : epoch + 2]
        return epoch + (step - before) / (after - before)

    def held_out(self, part: DatasetSlice, size: int) -> Iterator[list[Example]]:
        """Yields evaluation batches. They are shuffled, since files are often sorted by label, with a fixed seed."""
        order = np.random.default_rng(0).permutation(len(part.rows))
        if self._spec.sampler == "no_duplicates":
            batches = batching.batch_without_duplicates(order, _get_text_keys(part), size)
        else:
            batches = batching.split_into_batches(order, size)
        return ([part.get_example(row) for row in part.rows[batch]] for batch in batches)

    def _get_indices(self, step: int) -> np.ndarray:
        epoch = self._find_epoch(step)
        return self._epoch(epoch)[step - 1 - self._epoch_ends[epoch]]

    def _find_epoch(self, step: int) -> int:
        while self._epoch_ends[-1] < step:
            self._count_another_epoch()
        return bisect.bisect_left(self._epoch_ends, step) - 1

    def _count_another_epoch(self) -> None:
        epoch = len(self._epoch_ends) - 1
        # A slice is assigned, and nothing appended, since the prefetching thread may count the same epoch.
        self._epoch_ends[epoch + 1 : epoch + 2] = [self._epoch_ends[epoch] + len(self._epoch(epoch))]

    def _draw_epoch(self, epoch: int) -> list[np.ndarray]:
        """Returns the batches of an epoch, as indices into the concatenated sources."""
        sources = [self._sample_weighted(source, epoch) for source in range(len(self._parts))]
        random = np.random.default_rng([self._seed, epoch])
        if mix := MIXERS.get(self._spec.mixing):
            offset = [
                [batch + start for batch in source_batches]
                for source_batches, start in zip(sources, self._starts, strict=False)
            ]
            return mix(offset, random.permutation if self._shuffle else np.asarray)
        from torch.utils.data import ConcatDataset

        dataset: ConcatDataset[object] = ConcatDataset(map(self._datasets, range(len(sources))))
        drawn = [_DrawnBatches(batches, self._batch_size, self._spec.drop_last) for batches in sources]
        batches = self._run_custom_sampler("mixing", dataset, epoch, random, batch_samplers=drawn)
        if any(np.ptp(np.searchsorted(self._starts, batch, side="right")) for batch in batches):
            raise UserError(
                f"stage.mixing={self._spec.mixing} gives a batch with rows of two sources. Keep them apart."
            )
        return batches

    def _sample_weighted(self, source: int, epoch: int) -> list[np.ndarray]:
        """Returns a source's batches for an epoch. A weight takes fewer batches, or samples the source again.

        Repeating rows within one draw would make them each other's negatives.
        """
        first = self._sample(source, epoch, 0)
        wanted = max(1, round(self._parts[source].weight * len(first)))
        draws = (self._sample(source, epoch, repeat) if repeat else first for repeat in count())
        return list(islice((batch for draw in draws for batch in draw), wanted))

    def _sample(self, source: int, epoch: int, repeat: int) -> list[np.ndarray]:
        """Returns the batches of one pass over a source. `repeat` counts the passes within the epoch."""
        part = self._parts[source]
        size = self._batch_size
        name = self._spec.sampler
        random = np.random.default_rng([self._seed, epoch, source + 1, repeat])
        arrange: batching.Arrange = random.permutation if self._shuffle else np.asarray
        if name == "batch_sampler":
            batches = batching.split_into_batches(arrange(np.arange(len(part.rows))), size)
        elif name == "no_duplicates":
            batches = batching.batch_without_duplicates(arrange(np.arange(len(part.rows))), _get_text_keys(part), size)
        elif name == "group_by_label":
            batches = batching.batch_by_label(part.table.keys(part.rows)[:, -1], size, arrange)
        else:
            options = {
                "batch_size": size,
                "drop_last": self._spec.drop_last,
                "valid_label_columns": ["label", "score"],
            }
            return self._run_custom_sampler("sampler", self._datasets(source), epoch, random, **options)
        if kept := [batch for batch in batches if len(batch) == size or not self._spec.drop_last]:
            return kept
        fix = "Remove stage.drop_last" if batches else "It needs two labels that have two rows each"
        raise UserError(f"stage.sampler={name} makes no batch of {part.origin.resolved.name}. {fix}.")

    def _run_custom_sampler(
        self,
        key: str,
        dataset: Dataset | ConcatDataset[object],
        epoch: int,
        random: np.random.Generator,
        **options: object,
    ) -> list[np.ndarray]:
        """Returns the batches of the user's sampler. It is built anew each epoch, so a resumed run draws the same."""
        import torch

        name = getattr(self._spec, key)
        seed = int(random.integers(2**31))
        make = load_named(f"stage.{key}", name)
        try:
            sampler = make(dataset, **options, generator=torch.Generator().manual_seed(seed), seed=seed)
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            batches = [np.array(batch, dtype=np.int64) for batch in sampler]
        except Exception as error:
            raise UserError(f"stage.{key}={name} fails: {type(error).__name__}: {first_line(error)}") from None
        if not batches or not all(_are_valid_indices(batch, len(dataset)) for batch in batches):
            raise UserError(f"stage.{key}={name} must yield lists of indices from 0 to {len(dataset) - 1:,}.")
        return batches

    def _check_draws_repeat(self) -> None:
        first, second = ([batch.tolist() for batch in self._draw_epoch(0)] for _ in range(2))
        if first != second:
            raise UserError(
                "stage.sampler or stage.mixing draws other batches each time, so ranks would disagree. "
                "Draw only from the `generator` or the `seed` that it is given."
            )


class _DrawnBatches(list[list[int]]):
    """A source's batches, with the attributes that a custom mixer expects of a batch sampler."""

    def __init__(self, batches: list[np.ndarray], batch_size: int, drop_last: bool) -> None:
        super().__init__(batch.tolist() for batch in batches)
        self.batch_size = batch_size
        self.drop_last = drop_last

    def set_epoch(self, epoch: int) -> None:
        pass


def _are_valid_indices(batch: np.ndarray, length: int) -> bool:
    return batch.ndim == 1 and batch.size > 0 and batch.min() >= 0 and batch.max() < length


def _get_text_keys(part: DatasetSlice) -> np.ndarray:
    return part.table.keys(part.rows)[:, : len(part.table.report["columns"]["texts"])]


def _as_dataset(part: DatasetSlice) -> Dataset:
    """Returns a slice as the `datasets.Dataset` that samplers written for sentence-transformers take."""
    from datasets import Dataset

    columns = part.table.report["columns"]
    rows = [example.fields for example in part]
    values = {name: [row["texts"][index] for row in rows] for index, name in enumerate(columns["texts"])}
    if columns["label"]:
        values["label" if columns["shape"] == "classes" else "score"] = [row["label"] for row in rows]
    return Dataset.from_dict(values)
