"""A frozen model's log-probabilities, computed once before training and shared among runs through the cache.

The model is then not in memory during training.
"""

import logging
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from harness.core.types import Example
from harness.data.sampling.batching import batched
from harness.execution.caching.layout import FixedLayout, fingerprint_model, hash_examples
from harness.execution.executor import Executor
from harness.storage.cache import is_cached, write_cache_entry

log = logging.getLogger(__name__)

SCORES = np.dtype([("key", np.uint64), ("log_prob", np.float64)])
SAVE_SECONDS = 30


class _Scores:
    """Log-probabilities by key. Of equal keys, the first counts."""

    def __init__(self, scores: np.ndarray) -> None:
        self._keys, first = np.unique(scores["key"], return_index=True)
        self.scores = scores[first]

    def find(self, keys: np.ndarray) -> np.ndarray | None:
        """Returns None unless it has all of them."""
        indices = np.searchsorted(self._keys, keys)
        has_all = indices.max() < len(self._keys) and (self._keys[indices] == keys).all()
        return self.scores["log_prob"][indices] if has_all else None


class ReferenceLogProbCache:
    """The summed log-probability of each completion, looked up by a hash of its example's tokens."""

    def __init__(self, cache: Path, device: torch.device) -> None:
        self._cache = cache
        self._device = device
        self._scores = _Scores(np.empty(0, SCORES))

    def reference_log_probs(self, examples: Sequence[Example]) -> Tensor:
        log_probs = self._scores.find(_compute_own_keys(examples))
        if log_probs is None:
            raise LookupError("A precomputed model has scored only the run's own examples, as they were loaded.")
        return torch.from_numpy(log_probs).to(self._device, non_blocking=True)

    def fill(self, reference: Executor, layout: FixedLayout, check_stop: Callable[[], None]) -> None:
        """Scores the micro-batches of the layout that are not cached yet."""
        ranks = reference.ranks
        probe = reference.run_micro_batch(reference.engine.policy.probe_examples())["token_log_probs"]
        folder = self._cache / "reference" / fingerprint_model(reference, probe, self._cache)
        # Read once for all ranks: other runs add to the folder meanwhile.
        stored = _Scores(ranks.run_on_main(lambda: _read(folder, self._cache)))

        iterate = partial(layout.iterate, reference.collator, ranks.device)

        def find_missing() -> Iterator[Sequence[Example]]:
            return (each for each in iterate() if stored.find(_compute_keys(each)) is None)

        if missing := sum(map(len, find_missing())):
            log.info("Scoring %s rows with the reference. Other runs will find them cached.", f"{missing:,}")
            fresh = self._score(reference, find_missing(), missing, folder, check_stop)
            stored = _Scores(np.concatenate([stored.scores, *fresh]))
        by_example = (_key_by_example(micro_batch, stored) for micro_batch in iterate())
        self._scores = _Scores(np.concatenate([np.empty(0, SCORES), *by_example]))

    def _score(
        self,
        reference: Executor,
        micro_batches: Iterable[Sequence[Example]],
        total: int,
        folder: Path,
        check_stop: Callable[[], None],
    ) -> list[np.ndarray]:
        ranks = reference.ranks
        scores: list[np.ndarray] = []
        saved = scored = 0
        saved_at = time.monotonic()
        try:
            for group in batched(micro_batches, ranks.dp.size):
                check_stop()
                own = group[ranks.dp.rank] if ranks.dp.rank < len(group) else ()
                values = reference.run_micro_batch(own)["log_probs"].tolist()
                for micro_batch, sums in zip(group, ranks.dp.gather(values), strict=False):
                    scores.append(_make_scores(_compute_keys(micro_batch), sums))
                    scored += len(micro_batch)
                if ranks.is_main and time.monotonic() > saved_at + SAVE_SECONDS:
                    _write(folder, scores[saved:])
                    saved = len(scores)
                    saved_at = time.monotonic()
                    log.info("Scored %s of %s rows.", f"{scored:,}", f"{total:,}")
        finally:
            if ranks.is_main:
                _write(folder, scores[saved:])
        return scores


def _compute_keys(examples: Sequence[Example]) -> np.ndarray:
    """Returns a key for each completion. Its rounding depends on all the examples, so they are all hashed."""
    count = sum(len(example.groups) for example in examples)
    return np.uint64(hash_examples(examples)) + np.arange(count, dtype=np.uint64)


def _compute_own_keys(examples: Sequence[Example]) -> np.ndarray:
    """Returns the keys by which a run looks completions up, whatever examples they come with."""
    return np.concatenate([_compute_keys([example]) for example in examples])


def _key_by_example(micro_batch: Sequence[Example], stored: _Scores) -> np.ndarray:
    log_probs = stored.find(_compute_keys(micro_batch))
    assert log_probs is not None
    return _make_scores(_compute_own_keys(micro_batch), log_probs.tolist())


def _make_scores(keys: np.ndarray, log_probs: Sequence[float]) -> np.ndarray:
    return np.array(list(zip(keys, log_probs, strict=True)), SCORES)


def _read(folder: Path, cache: Path) -> np.ndarray:
    """Returns the scores in all intact files. Those of a damaged file are computed again."""
    files = [file for file in sorted(folder.glob("*.npy")) if is_cached(file, cache)]
    return np.concatenate([np.empty(0, SCORES), *map(np.load, files)])


def _write(folder: Path, scores: list[np.ndarray]) -> None:
    if scores:
        with write_cache_entry(folder / f"{uuid.uuid4().hex}.npy") as tmp, tmp.open("wb") as file:
            np.save(file, np.concatenate(scores))
