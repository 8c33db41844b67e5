"""A whole search in one compiled call, since a single query costs about as much as a few calls."""

from typing import Any

import numpy as np
from numba import types
from numba.experimental import structref

from meanbit.core.kernels.compiler import kernel
from meanbit.core.kernels.miss_estimate import expected_misses
from meanbit.core.kernels.products import dot
from meanbit.core.kernels.rescoring import rescore
from meanbit.core.kernels.shortlisting import shortlist

UNCHECKED = -1
BLIND, DOUBTFUL = -2, -3  # In place of a query's first slot.


@structref.register
class _BundleType(types.StructRef):  # type: ignore[misc]
    pass


class Bundle(structref.StructRefProxy):  # type: ignore[misc]
    """An index's arrays as one native object, which a call passes without unpacking each."""


structref.define_proxy(Bundle, _BundleType, ["scoring", "rows", "router", "stored"])


@kernel
def bundle(scoring: Any, rows: Any, router: Any, stored: Any) -> Any:
    return Bundle(scoring, rows, router, stored)


@kernel
def search(
    queries: Any,
    index: Any,
    skip: Any,
    share: Any,
    candidates: Any,
    most_misses: Any,
    scores: Any,
    slots: Any,
) -> int:
    """Returns how many queries are marked, or UNCHECKED if one is zero, huge or not finite."""
    dim, rows = queries.shape[1], index.rows
    for at in range(0, queries.size, dim):
        if not 1e-29 <= dot(queries, at, queries, at, dim) <= 1e29:
            return UNCHECKED
    found = np.empty((len(queries), candidates), np.int64)
    blind, estimates = np.empty(len(queries), np.bool_), np.empty(found.shape, np.float32)
    shortlist(
        queries, index.scoring, rows, index.router, skip, share, found, blind, estimates, False
    )
    for row in range(len(found)):
        for place in range(candidates):
            if found[row, place] >= 0:
                found[row, place] = rows.slots[found[row, place]]
    exact = rescore(queries, index.stored, found, scores, slots)
    return mark(blind, estimates, exact, most_misses, scores, slots)


@kernel
def mark(blind: Any, estimates: Any, exact: Any, most_misses: Any, scores: Any, slots: Any) -> int:
    """Mark the queries whose hits cannot be trusted, and count them."""
    marked = 0
    for row in range(len(blind)):
        if blind[row]:
            slots[row, 0] = BLIND
        elif (
            most_misses < np.inf
            and expected_misses(estimates[row], exact[row], scores[row, -1]) > most_misses
        ):
            slots[row, 0] = DOUBTFUL
        marked += slots[row, 0] <= BLIND
    return marked
