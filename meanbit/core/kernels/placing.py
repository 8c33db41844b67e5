"""The partitions that a row is kept in."""

from typing import Any

import numpy as np

from meanbit.core.kernels.compiler import kernel
from meanbit.core.kernels.heap import EMPTY, key_of, replace_worst, row_of, score_of
from meanbit.core.kernels.products import dot
from meanbit.core.kernels.simd import above, first_bit, load

_ALIKE_PENALTY = np.float32(3.0)


@kernel
def nearest_few(products: Any, half_squares: Any, out: Any) -> None:
    """Fill each row of `out` with its nearest centres, in no order."""
    width, heap = len(half_squares), np.empty(out.shape[1], np.int64)
    for row in range(len(out)):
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
        for place in range(len(heap)):
            out[row, place] = max(row_of(heap[place]), 0)


@kernel
def choose(points: Any, choices: Any, centres: Any, half_squares: Any, out: Any) -> None:
    """Of a row's choices the nearest and, for a second copy, a near one in another direction.

    A query that points along a row's offset from the first centre overlooks that centre, and so
    would overlook a second with a like offset (SOAR: Sun et al., NeurIPS 2023).
    """
    dim = points.shape[1]
    nearness, offset = np.empty(choices.shape[1], np.float32), np.empty(dim, np.float32)
    for row in range(len(points)):
        listed, best = choices[row], 0
        for place, centre in enumerate(listed):
            nearness[place] = dot(points, row * dim, centres, centre * dim, dim)
            nearness[place] -= half_squares[centre]
            if nearness[place] > nearness[best]:
                best = place
        out[row] = first = listed[best]
        if out.shape[1] == 1:
            continue
        for column in range(dim):
            offset[column] = points[row, column] - centres[first, column]
        weight = _ALIKE_PENALTY / (2 * dot(offset, 0, offset, 0, dim) + np.float32(1e-30))
        own, highest = dot(offset, 0, points, row * dim, dim), np.float32(-np.inf)
        for place, centre in enumerate(listed):
            if centre != first and nearness[place] > highest:
                alike = own - dot(offset, 0, centres, centre * dim, dim)
                merit = nearness[place] - weight * alike * alike
                if merit > highest:
                    highest, out[row, 1] = merit, centre
