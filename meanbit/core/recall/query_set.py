"""Queries with known answers, against which any index over a VectorFile can be tuned."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats, Ids
from meanbit.core.index.vector_file import VectorFile
from meanbit.core.recall.stand_ins import blends, documents_target
from meanbit.core.space.space import Space

MOST_QUERIES = 512
_ENOUGH_QUERIES = 50
# Recall that narrow vectors lose against float32, which no search over them can see.
_HIDDEN_LOSS = {"float32": 0.0, "float16": 0.001, "int8": 0.015}


@dataclass(frozen=True, eq=False)
class QuerySet:
    queries: Floats
    k: int  # To ask for. A stored query also finds itself, which does not count.
    target: float
    own_slots: Ids  # -1 for a query that is not stored.
    bars: Floats  # The score of each query's last true neighbour.
    wanted: int

    def recalls(self, scores: Floats, slots: Ids) -> NDArray[np.float64]:
        """By score, so that any of several tied rows will do."""
        hits = (scores >= self.bars[:, None]) & (slots >= 0) & (slots != self.own_slots[:, None])
        result: NDArray[np.float64] = np.minimum(hits.sum(1) / max(self.wanted, 1), 1)
        return result if self.wanted else np.ones(len(hits))


def trial_queries(space: Space, queries: ArrayLike | None) -> Floats | None:
    """A checked copy of the user's queries, or of a sample if they are many."""
    if queries is None:
        return None
    checked = space.check(queries, "queries")
    return checked[sample_rows(len(checked), MOST_QUERIES)]


def trials(
    vectors: VectorFile, live: Ids, queries: Floats | None, recall: float, k: int
) -> list[QuerySet]:
    """One for the real queries; and one for each kind of stand-in, if the real ones are few."""
    found, target = [], min(1.0, recall + _HIDDEN_LOSS[vectors.kind])
    if queries is not None:
        found.append(_trial(vectors, live, queries, np.full(len(queries), -1), target, k))
    if queries is None or len(queries) < _ENOUGH_QUERIES:
        own = live[sample_rows(len(live), MOST_QUERIES)]
        documents = vectors.read(own)
        if len(blended := blends(vectors.space, documents, MOST_QUERIES)):
            found.append(_trial(vectors, live, blended, np.full(len(blended), -1), target, k))
        found.append(_trial(vectors, live, documents, own, documents_target(target), k))
    return found


def _trial(
    vectors: VectorFile, live: Ids, queries: Floats, own: Ids, target: float, k: int
) -> QuerySet:
    extra = int(own[0] >= 0)
    scores, slots = vectors.search_exactly(vectors.space.prepare_queries(queries), live, k + extra)
    wanted = min(k, len(live) - extra)
    others = -np.sort(np.where(slots == own[:, None], np.inf, -scores), axis=1)
    bars = others[:, max(wanted - 1, 0)]
    # Room for rounding, since a query may reach the kernel normalised or not.
    return QuerySet(queries, k + extra, target, own, bars - np.abs(bars) * np.float32(5e-7), wanted)
