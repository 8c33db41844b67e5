"""Uniform samples. The first rows of a store are often one topic, so they never stand for it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanbit.core.checks import Floats, Ids


def sample_rows(count: int, size: int, seed: int = 0) -> Ids:
    """At most `size` of `count` row numbers, in rising order."""
    if count <= size:
        return np.arange(count)
    return np.sort(np.random.default_rng(seed).choice(count, size, replace=False))


class Reservoir:
    """A uniform sample of at most `size` rows from a stream of unknown length."""

    def __init__(self, size: int, seed: int = 0) -> None:
        self.size = size
        self.seen = 0
        self._random = np.random.default_rng(seed)
        self._rows: Floats = np.empty((0, 0), np.float32)

    @property
    def rows(self) -> Floats:
        return self._rows[: self.seen]

    def add(self, vectors: NDArray[Any]) -> None:
        if not self.seen:
            self._rows = np.empty((self.size, vectors.shape[1]), np.float32)
        numbers = np.arange(self.seen, self.seen + len(vectors))
        # Row t replaces a random one of the t + 1 so far, if that one is in the sample.
        places = np.where(numbers < self.size, numbers, self._random.integers(numbers + 1))
        taken = places < self.size
        self._rows[places[taken]] = vectors[taken]
        self.seen += len(vectors)
