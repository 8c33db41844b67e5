"""Queries that recall is measured with, and how to mark what a search finds for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meanbit.core.arrays.exact import less_rounding
from meanbit.core.arrays.moments import Doubles
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats
from meanbit.core.recall.effort import Setting, meets
from meanbit.core.recall.stand_ins import blends
from meanbit.core.space.space import Space

MOST_QUERIES = 512


@dataclass(frozen=True, eq=False)
class QuerySet:
    queries: Floats
    own: NDArray[Any] | None = None
    """The queries' ids, if they are stored. Each then finds itself too, which does not count."""
    true_scores: Floats = field(default_factory=lambda: np.empty((0, 0), np.float32))
    """Of each query's true neighbours, best first."""

    @property
    def extra(self) -> int:
        """How many more hits than k to ask for."""
        return int(self.own is not None)

    def target(self, recall: float) -> float:
        """A stored document lies nearer to its neighbours than a real query, so may miss less."""
        return recall if self.own is None else 1 - (1 - recall) / 5

    def answered(self, k: int, scores: Floats, ids: NDArray[Any]) -> Self:
        """With the truth: an exact search's `k + extra` hits or more, or else every row."""
        others = -np.sort(np.where(self._others(ids), -scores, np.inf), axis=1)
        return replace(self, true_scores=others[:, : min(k, scores.shape[1] - self.extra)])

    def recalls(self, scores: Floats, ids: NDArray[Any]) -> Doubles:
        """From the exact scores of a search's hits, so that any of several tied rows will do."""
        if not (wanted := self.true_scores.shape[1]):
            return np.ones(len(scores))
        others = self._others(ids)
        counted = others & (others.cumsum(1) <= wanted)
        hits = counted & (scores >= less_rounding(self.true_scores[:, -1:]))
        result: Doubles = hits.sum(1) / wanted
        return result

    def _others(self, ids: NDArray[Any]) -> NDArray[np.bool_]:
        return np.ones(ids.shape, np.bool_) if self.own is None else ids != self.own[:, None]


def stand_in_sets(
    space: Space | None, documents: Floats, own: NDArray[Any], count: int, seed: int = 0
) -> list[QuerySet]:
    """Up to `count` blends of stored documents, and then those documents themselves."""
    stored = QuerySet(documents, own)
    if space is None or space.codec is None:  # The backend's own graph then decides the recall.
        return [stored]
    return [QuerySet(blends(space, documents, count, seed)), stored]


def all_meet(
    sets: Sequence[QuerySet], recalls: Callable[[QuerySet, Setting], Doubles], recall: float
) -> Callable[[Setting], bool]:
    """A test of settings, for `least_effort`. `recalls` gives each query's."""
    return lambda setting: all(meets(recalls(each, setting), each.target(recall)) for each in sets)


def tuning_queries(space: Space, queries: ArrayLike | None) -> Floats | None:
    """A checked copy of the user's queries, or of a sample if they are many."""
    if queries is None:
        return None
    checked = space.check(queries, "queries")
    return checked[sample_rows(len(checked), MOST_QUERIES)]
