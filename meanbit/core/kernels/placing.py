"""The partitions that a row is kept in."""

from typing import Any

import numpy as np

from meanbit.core.kernels.compiler import kernel
from meanbit.core.kernels.heap import (
    EMPTY,
    key_of,
    replace_worst,
    row_of,
    score_of,
    sort_best_first,
)
from meanbit.core.kernels.products import dot
from meanbit.core.kernels.simd import above, first_bit, load

_CHOICES = 32
_ALIKE_PENALTY = np.float32(3.0)


@kernel
def two_nearest(points: Any, products: Any, half_squares: Any, centres: Any, out: Any) -> None:
    """The nearest centre, and a near one that lies in another direction. There are at least two.

    A query that points along a row's offset from the first centre overlooks that centre, and so
    would overlook a second with a like offset (SOAR: Sun et al., NeurIPS 2023).
    """
    dim, width = points.shape[1], len(half_squares)
    heap, offset = np.empty(min(_CHOICES, len(centres)), np.int64), np.empty(dim, np.float32)
    for row in range(len(points)):
        heap[:], bar = EMPTY, np.float32(-np.inf)
        for at in range(0, width, 64):
            found = above(load(products, row * width + at, 64) - load(half_squares, at, 64), bar)
            while found:
                centre = at + first_bit(found)
                found &= found - np.uint64(1)
                key = key_of(products[row, centre] - half_squares[centre], centre)
                if key > heap[0]:
                    replace_worst(heap, len(heap), key)
                    bar = score_of(heap[0])
        sort_best_first(heap, len(heap))
        out[row] = first = max(row_of(heap[0]), 0)
        for column in range(dim):
            offset[column] = points[row, column] - centres[first, column]
        weight = _ALIKE_PENALTY / (2 * dot(offset, 0, offset, 0, dim) + np.float32(1e-30))
        own, best = dot(offset, 0, points, row * dim, dim), np.float32(-np.inf)
        for place in range(1, len(heap)):
            key = heap[place]
            if score_of(key) <= best:
                break
            alike = own - dot(offset, 0, centres, row_of(key) * dim, dim)
            merit = score_of(key) - weight * alike * alike
            if merit > best:
                best, out[row, 1] = merit, row_of(key)
