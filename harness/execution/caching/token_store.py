"""Tensors with a row for each token of an example, in a folder with a file for each micro-batch of a fixed layout."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from harness.core.errors import RunError
from harness.core.types import Example
from harness.data.sampling.batching import batched
from harness.distributed.context import DistContext
from harness.execution.caching.layout import hash_examples
from harness.storage.cache import is_cached, write_cache_entry

log = logging.getLogger(__name__)

LOCATIONS = np.dtype([("example", np.uint64), ("file", np.uint64), ("start", np.int64), ("end", np.int64)])
LOG_SECONDS = 30
MicroBatches = Callable[[], Iterable[Sequence[Example]]]
Compute = Callable[[Sequence[Example]], Mapping[str, Tensor]]
"""Runs this rank's micro-batch, which may be empty, and returns the rows of its examples in their order."""


class TokenStore:
    """The stored rows of one model. Any rank can read any example, also where each node has a cache of its own."""

    def __init__(self, folder: Path, cache: Path, ranks: DistContext, count_rows: Callable[[Example], int]) -> None:
        self.folder = folder
        self._cache = cache
        self._ranks = ranks
        self._count_rows = count_rows
        self._keys = np.empty(0, np.uint64)
        self._locations = np.empty(0, LOCATIONS)

    def index(self, micro_batches: Iterable[Sequence[Example]]) -> None:
        """Notes where each example's rows belong."""
        parts = [np.empty(0, LOCATIONS), *map(self._locate, micro_batches)]
        locations = np.concatenate(parts)
        self._keys, first = np.unique(locations["example"], return_index=True)
        self._locations = locations[first]

    def _locate(self, micro_batch: Sequence[Example]) -> np.ndarray:
        file = hash_examples(micro_batch)
        counts = list(map(self._count_rows, micro_batch))
        rows = zip(micro_batch, np.cumsum(counts), counts, strict=True)
        return np.array([(hash_examples([example]), file, end - count, end) for example, end, count in rows], LOCATIONS)

    @property
    def file_count(self) -> int:
        return len(np.unique(self._locations["file"]))

    def find_missing(self) -> set[int]:
        """Returns the files that some rank does not find intact. All ranks must call it."""
        files = set(self._locations["file"].tolist())

        def check() -> set[int]:
            return {file for file in files if not is_cached(self._get_path(file), self._cache)}

        return set().union(*self._ranks.gather(self._ranks.main_process_first(check)))

    def fill(self, micro_batches: MicroBatches, compute: Compute, check_stop: Callable[[], None]) -> None:
        """Computes the missing files. All ranks must call it, and all raise `RunError` if one cannot write."""
        dp = self._ranks.dp
        # The ranks divide the work. If some then cannot see what others wrote, they all compute that themselves.
        for shares in dict.fromkeys((dp.size, 1)):
            missing = self.find_missing()
            needed = (each for each in (micro_batches() if missing else ()) if _take(missing, hash_examples(each)))
            total = len(missing)
            logged_at = time.monotonic()
            for group in batched(needed, shares):
                check_stop()
                own = group[dp.rank % shares] if dp.rank % shares < len(group) else ()
                self._write(own, compute(own))
                if time.monotonic() > logged_at + LOG_SECONDS:
                    log.info("Cached %s of %s micro-batches.", f"{total - len(missing):,}", f"{total:,}")
                    logged_at = time.monotonic()

    def _write(self, micro_batch: Sequence[Example], rows: Mapping[str, Tensor]) -> None:
        failure = None
        path = self._get_path(hash_examples(micro_batch))
        try:
            if micro_batch and not is_cached(path, self._cache):
                with write_cache_entry(path) as temp:
                    temp.write_bytes(save({name: tensor.cpu().contiguous() for name, tensor in rows.items()}))
        except RunError as error:
            failure = str(error)
        if failure := next(filter(None, self._ranks.gather(failure)), None):
            raise RunError(failure)

    def read(self, examples: Sequence[Example]) -> dict[str, Tensor] | None:
        """Returns the examples' rows in CPU memory, or None if one is unknown, or its file has been deleted."""
        if (indices := self._find(examples)) is None:
            return None
        try:
            parts = [self._read_rows(*location.tolist()[1:]) for location in self._locations[indices]]
        except FileNotFoundError:
            return None
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def __contains__(self, example: Example) -> bool:
        return self._find([example]) is not None

    def _find(self, examples: Sequence[Example]) -> np.ndarray | None:
        keys = np.array([hash_examples([example]) for example in examples], np.uint64)
        indices = np.searchsorted(self._keys, keys)
        return indices if indices.max() < len(self._keys) and (self._keys[indices] == keys).all() else None

    def _read_rows(self, file: int, start: int, end: int) -> dict[str, Tensor]:
        with safe_open(self._get_path(file), "pt") as stored:
            return {name: stored.get_slice(name)[start:end] for name in stored.keys()}  # noqa: SIM118 (it is no dict)

    def _get_path(self, file: int) -> Path:
        return self.folder / f"{file:016x}.safetensors"


def _take(items: set[int], item: int) -> bool:
    """Removes the item from the set, and returns whether it was there."""
    is_there = item in items
    items.discard(item)
    return is_there
