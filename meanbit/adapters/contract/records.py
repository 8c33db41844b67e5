"""Records on their way between a backend and a migration."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanbit.core.checks import Floats

Id = int | str
"""A plain Python int or str. 1 and "1" are different ids."""


@dataclass(frozen=True)
class Batch:
    """Records as their owner wrote them, with nothing of ours. Each column has a row per id."""

    ids: list[Id]
    vectors: Floats
    """The ORIGINAL vectors, float32 (n, dim). Zeros where `present` is false."""
    present: NDArray[np.bool_] | None = None
    """Which records have the vector. None: all."""
    extras: list[dict[str, Any]] | None = None
    """JSON values by part ("payload", "document", "sparse", "shard key"), compared exactly."""
    others: list[dict[str, Floats]] | None = None
    """Other dense vectors and multi-vectors by name, compared to float32 rounding."""
    stale: NDArray[np.bool_] | None = None
    """Only from `check=True`: where our stored form is missing or is not what the Space gives.

    Allow for rounding: a bit on the edge may differ between batch sizes. None: nowhere.
    """

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def is_bare(self) -> bool:
        """Whether each record is an id and a vector, and nothing more."""
        return self.extras is None and self.others is None and self.present is None

    @staticmethod
    def joined(batches: Sequence[Batch], dim: int) -> Batch:
        """One batch from several."""
        full = [batch for batch in batches if len(batch)]
        if len(full) <= 1:
            return full[0] if full else Batch([], np.empty((0, dim), np.float32))

        def flags(name: str, default: bool) -> Any:
            columns = ((getattr(batch, name), len(batch)) for batch in full)
            return np.concatenate([np.full(n, default) if c is None else c for c, n in columns])

        def objects(name: str) -> Any:
            if all(getattr(batch, name) is None for batch in full):
                return None
            return [row for batch in full for row in getattr(batch, name) or [{}] * len(batch)]

        return Batch(
            [key for batch in full for key in batch.ids],
            np.concatenate([batch.vectors for batch in full]),
            flags("present", True),
            objects("extras"),
            objects("others"),
            flags("stale", False),
        )

    def take(self, rows: Sequence[int]) -> Batch:
        """The given rows, in that order."""
        picked = np.asarray(rows, dtype=np.intp)
        return Batch(
            [self.ids[row] for row in rows],
            self.vectors[picked],
            None if self.present is None else self.present[picked],
            None if self.extras is None else [self.extras[row] for row in rows],
            None if self.others is None else [self.others[row] for row in rows],
            None if self.stale is None else self.stale[picked],
        )

    def with_vectors(self) -> Batch:
        """The records that have the vector."""
        if self.present is None or self.present.all():
            return self
        return self.take(np.flatnonzero(self.present).tolist())
