"""What the wrapper asks of the thing that holds the vectors. `meanbit.Index` is one."""

from typing import Any, Protocol, Self

import faiss
import numpy as np
from numpy.typing import NDArray

from meanbit.core.arrays.ranges import Hits, Ranges
from meanbit.core.checks import Floats, Ids, Metric
from meanbit.core.errors import InputError
from meanbit.core.index import Tuning
from meanbit.core.index.saves import Saves


class Engine(Protocol):
    """Keys never change. Scores are `Space.score`'s, padded with -inf beside the key -1.

    Input is already checked, and the wrapper keeps writes apart from everything else.
    """

    space: Any
    attachment: bytes = b""
    saves: Saves
    edits: int = 0
    """Counts writes, if they can also come from outside the wrapper."""
    kind: str | None = None
    reads_need_lock: bool = True

    @property
    def rescore(self) -> Any: ...
    @property
    def ids(self) -> Ids: ...
    @property
    def nbytes(self) -> int: ...
    def __len__(self) -> int: ...
    def contains(self, ids: Ids, /) -> NDArray[np.bool_]: ...
    def upsert(self, vectors: Floats, ids: Ids, /) -> object: ...
    def remove(self, ids: Ids, /) -> int: ...
    def reconstruct(self, ids: Ids, /) -> Floats: ...
    def search(
        self, queries: Floats, k: int, /, *, allow: Ids | None = ..., candidates: int | None = ...
    ) -> Hits: ...
    def range_search(
        self, queries: Floats, threshold: float, /, *, allow: Ids | None = ...
    ) -> Ranges: ...
    def tune(self, recall: float = ..., queries: Any = ..., k: int = ...) -> Tuning | None: ...

    def take_tuning(self, other: Self, /) -> None:
        """Keep what another saver has tuned."""
        return

    def tuned_candidates(self, k: int, /) -> int | None:
        return None

    def stale(self, ids: Ids, vectors: Floats, /) -> NDArray[np.bool_] | None:
        return None

    def release(self) -> None:
        """Let go of mapped pages."""
        return


def from_score(score: Any, metric: Metric, metric_type: int) -> Any:
    """A score in `Space.score`'s convention, as FAISS reports it."""
    if metric_type != faiss.METRIC_L2:
        return score
    return 0 - score if metric == "euclid" else 2 - 2 * score


def to_score(reported: Any, metric: Metric, metric_type: int) -> Any:
    if metric_type != faiss.METRIC_L2:
        return reported
    return -reported if metric == "euclid" else 1 - reported / 2


def refuse_unknown(ids: Ids, known: NDArray[np.bool_]) -> None:
    if not known.all():
        raise InputError(f"id {ids[known.argmin()]} is not in the index")
