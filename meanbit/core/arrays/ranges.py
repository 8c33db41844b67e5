"""A range search, for anything that can find the best k."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from meanbit.core.checks import Floats, Ids, chunks

Hits: TypeAlias = tuple[Floats, Ids]
"""(queries, k) scores and ids, best first, padded with -inf and -1."""
Ranges: TypeAlias = tuple[Ids, Floats, Ids]
"""Offsets, scores and ids: query i has the hits offsets[i]:offsets[i + 1]."""


def range_by_search(
    search: Callable[[Floats, int], Hits], queries: Floats, threshold: float, count: int
) -> Ranges:
    """Ask for more and more of the `count` rows, until the hits miss the threshold."""
    hits = [(np.zeros(0, np.float32), np.zeros(0, np.int64))] * len(queries)
    open_rows, k = np.arange(len(queries)), 32
    while len(open_rows):
        unfinished = []
        for part in chunks(len(open_rows), k):
            rows = open_rows[part]
            for row, scores, ids in zip(rows, *search(queries[rows], k), strict=True):
                passing = (scores >= threshold) & (ids >= 0)
                hits[row] = scores[passing], ids[passing]
                # The last of k hits are the least certain, so only half of them are relied on.
                if passing[k // 2] and k < count:
                    unfinished.append(row)
        open_rows, k = np.array(unfinished), min(8 * k, count)
    offsets = np.cumsum([0] + [len(scores) for scores, _ in hits])
    scores, ids = map(np.concatenate, zip(*hits, strict=True))
    return offsets, scores, ids
