"""A rank's images, loaded in the background: their features if those are cached, else their pixels."""

import threading
from collections import ChainMap, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from torch import Tensor

from harness.models.vision.tiling import Tiler
from harness.storage.features import FeatureCache
from harness.storage.pictures import Picture, readers

BATCHES_HELD = 3  # the step that trains, the next, and an evaluation's


class Loaded(NamedTuple):
    arrangement: np.ndarray
    pixels: Tensor | None
    features: Tensor | None


class Gallery:
    def __init__(self, find: Callable[[int], Picture], tiler: Tiler, cache: FeatureCache | None = None) -> None:
        self._find, self._tiler, self.cache = find, tiler, cache
        self._held: deque[dict[int, Future[Loaded]]] = deque(maxlen=BATCHES_HELD)
        self._lock = threading.Lock()

    def expect(self, image_ids: Iterable[int]) -> dict[int, Future[Loaded]]:
        with self._lock:
            held, wanted = ChainMap(*self._held), dict.fromkeys(image_ids)
            if all(image_id in held for image_id in wanted):
                return {image_id: held[image_id] for image_id in wanted}
            self._held.append({each: held.get(each) or readers().submit(self._load, each) for each in wanted})
            return self._held[-1]

    def take(self, image_ids: Iterable[int]) -> dict[int, Loaded]:
        return {
            image_id: self._refreshed(image_id, future.result()) for image_id, future in self.expect(image_ids).items()
        }

    def _refreshed(self, image_id: int, loaded: Loaded) -> Loaded:
        """Its features may have been cached since it was loaded."""
        if loaded.features is None and self.cache:
            return loaded._replace(features=self.cache.get(image_id))
        return loaded

    def _load(self, image_id: int) -> Loaded:
        picture = self._find(image_id)
        features = self.cache.get(image_id) if self.cache else None
        pixels = self._tiler.pixels(picture.open()) if features is None else None
        return Loaded(self._tiler.arrangement(picture.width, picture.height), pixels, features)
