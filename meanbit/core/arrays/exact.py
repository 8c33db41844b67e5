"""Exact search in plain NumPy: the truth that every approximate result is measured against."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanbit.core.checks import Floats, Ids, Metric, chunks


def lengths(vectors: NDArray[Any]) -> Floats:
    """The length of each row, as a column."""
    result: Floats = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    return result


def unit(vectors: NDArray[Any]) -> Floats:
    """Rows of length 1. Rows that are zero, or too short to square in float32, become zero."""
    sizes = lengths(vectors)
    sizes[sizes < 1e-18] = np.inf
    result: Floats = vectors / sizes
    return result


def similarity(queries: Floats, vectors: Floats, metric: Metric) -> Floats:
    """(queries, vectors) scores, higher is closer: cosine, dot, or minus the squared distance."""
    if metric == "cosine":
        return unit(queries) @ unit(vectors).T
    if metric == "dot":
        return queries @ vectors.T
    # |q|^2 - 2 q.x + |x|^2 cancels for close pairs, which are the ones that matter.
    left, right = queries.astype(np.float64), vectors.astype(np.float64)
    scores = 2 * left @ right.T - lengths(left) ** 2 - lengths(right).T ** 2
    result: Floats = np.minimum(scores, 0).astype(np.float32)
    return result


def less_rounding(scores: Any) -> Any:
    """The least score that ties with each of these."""
    return scores - 1e-6 * np.abs(scores)


def top_k(scores: NDArray[Any], k: int) -> Ids:
    """The columns of each row's `k` highest scores, best first."""
    if k >= scores.shape[1]:
        return np.argsort(-scores, axis=1, kind="stable")
    best = np.sort(np.argpartition(scores, -k, axis=1)[:, -k:], axis=1)
    order = np.argsort(-np.take_along_axis(scores, best, 1), axis=1, kind="stable")
    return np.take_along_axis(best, order, 1)


class ExactSearch:
    """The best `k` rows for each query, over vectors that arrive batch by batch."""

    def __init__(self, queries: Floats, k: int, score: Callable[[Floats, Any], Floats]) -> None:
        self.queries, self.k, self.score = queries, k, score
        self.seen = 0
        self.scores: Floats = np.empty((len(queries), 0), np.float32)
        self.rows: Ids = np.empty((len(queries), 0), np.int64)

    def add(self, vectors: NDArray[Any]) -> "ExactSearch":
        for part in chunks(len(vectors), max(vectors.shape[1], len(self.queries)) // 4 + 1):
            new, columns = self._contenders(self.score(self.queries, vectors[part]))
            scores = np.hstack([self.scores, new])
            rows = np.hstack([self.rows, columns + self.seen + part.start])
            keep = top_k(scores, self.k)
            self.scores = np.take_along_axis(scores, keep, 1)
            self.rows = np.take_along_axis(rows, keep, 1)
        self.seen += len(vectors)
        return self

    def _contenders(self, scores: Floats) -> tuple[Floats, Ids]:
        """The scores that may enter the best k, and their columns."""
        if self.scores.shape[1] < self.k:
            columns = top_k(scores, self.k)
            return np.take_along_axis(scores, columns, 1), columns
        # Few pass the k-th best so far, and a comparison is far cheaper than a selection.
        query, column = np.divmod(np.flatnonzero(scores > self.scores[:, -1:]), scores.shape[1])
        place = np.arange(len(query)) - np.searchsorted(query, query)
        passing = np.full((len(scores), place.max(initial=0) + 1), -np.inf, np.float32)
        columns = np.zeros(passing.shape, np.int64)
        passing[query, place], columns[query, place] = scores[query, column], column
        return passing, columns


def recalls(truth: Iterable[Iterable[Any]], found: Iterable[Iterable[Any]]) -> NDArray[np.float64]:
    """For each query, the share of its true neighbours that were found."""
    pairs = ((set(wanted), set(got)) for wanted, got in zip(truth, found, strict=True))
    return np.array([len(wanted & got) / len(wanted) if wanted else 1.0 for wanted, got in pairs])


def recall(truth: Iterable[Iterable[Any]], found: Iterable[Iterable[Any]]) -> float:
    return float(recalls(truth, found).mean())


def recall_interval(per_query: NDArray[np.float64]) -> tuple[float, float]:
    """A 95% interval for the mean of the queries' `recalls`."""
    mean = float(per_query.mean())
    reach = 1.96 * float(per_query.std(ddof=1)) / len(per_query) ** 0.5 if len(per_query) > 1 else 1
    return max(0.0, mean - reach), min(1.0, mean + reach)
