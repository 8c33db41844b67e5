"""Products of float rows with a matrix of bytes, in whole numbers.

Whole numbers make the result the same in any batch, thread and process, and the matrix is a
quarter the size of floats, so it stays in the CPU's cache.
"""

from typing import Any

import numpy as np

from meanbit.core.kernels._internals import cpu_features
from meanbit.core.kernels.compiler import kernel, step
from meanbit.core.kernels.simd import (
    above,
    convert,
    first_bit,
    least,
    load,
    minimum,
    pair_products,
    reinterpret,
    splat,
    store,
    total,
)

TILE = 64  # Matrix rows that are multiplied together.
GROUP = 4  # Input rows that share one pass over the matrix.
# The part of a tile whose sums for a whole group fit in the CPU's registers.
_LANES = TILE if "+avx512bw" in cpu_features() else 16
_TILE_PAIRS, _LANE_PAIRS = 2 * TILE, 2 * _LANES


@step
def dot(left: Any, left_at: Any, right: Any, right_at: Any, count: Any) -> Any:
    sums, rest = splat(0, np.float32, 16), splat(0, np.float32, 1)
    for at in range(0, count & ~15, 16):
        sums = sums + load(left, left_at + at, 16) * load(right, right_at + at, 16)
    for at in range(count & ~15, count):
        rest = rest + load(left, left_at + at, 1) * load(right, right_at + at, 1)
    return total(sums) + total(rest)


@step
def _times(sums: Any, weights: Any, pair: Any) -> Any:
    return sums + pair_products(weights, reinterpret(splat(pair, np.int32, _LANES), np.int16))


@step
def _one_row(tiles: Any, at: Any, paired: Any) -> Any:
    sums = splat(0, np.int32, TILE)
    for pair in range(paired.shape[1]):
        weights = convert(load(tiles, at + pair * _TILE_PAIRS, _TILE_PAIRS), np.int16)
        both = reinterpret(splat(paired[0, pair], np.int32, TILE), np.int16)
        sums = sums + pair_products(weights, both)
    return sums


@step
def _four_rows(tiles: Any, at: Any, paired: Any) -> Any:
    a = b = c = d = splat(0, np.int32, _LANES)
    for pair in range(paired.shape[1]):
        weights = convert(load(tiles, at + pair * _TILE_PAIRS, _LANE_PAIRS), np.int16)
        a, b = _times(a, weights, paired[0, pair]), _times(b, weights, paired[1, pair])
        c, d = _times(c, weights, paired[2, pair]), _times(d, weights, paired[3, pair])
    return a, b, c, d


@kernel
def multiply(rows: Any, tiles: Any, scales: Any, out: Any) -> None:
    """out[i, j] = rows[i] . matrix[j]. `tiles` is (tile, pair of columns, row in tile, 2)."""
    count, dim = rows.shape
    width, pairs = len(scales), tiles.shape[1]
    rounded = np.zeros((GROUP, 2 * pairs), np.int16)
    paired = rounded.view(np.int32)
    sizes = np.zeros(GROUP, np.float32)
    row = 0
    while row < count:
        group = GROUP if count - row >= GROUP else 1
        for member in range(group):
            # At length 32,000 every value fits int16 and every sum fits int32.
            start = (row + member) * dim
            sizes[member] = np.sqrt(dot(rows, start, rows, start, dim)) / np.float32(32000)
            gain = np.float32(1) / max(sizes[member], np.float32(1e-25))
            for column in range(dim):
                rounded[member, column] = np.int32(np.rint(rows[row + member, column] * gain))
        for first in range(0, width, TILE if group == 1 else _LANES):
            at, to = (first & -TILE) * 2 * pairs + 2 * (first & TILE - 1), row * width + first
            if group == 1:
                sums = convert(_one_row(tiles, at, paired), np.float32)
                store(out, to, sums * load(scales, first, TILE) * sizes[0])
                continue
            (a, b, c, d), scale = _four_rows(tiles, at, paired), load(scales, first, _LANES)
            store(out, to, convert(a, np.float32) * scale * sizes[0])
            store(out, to + width, convert(b, np.float32) * scale * sizes[1])
            store(out, to + 2 * width, convert(c, np.float32) * scale * sizes[2])
            store(out, to + 3 * width, convert(d, np.float32) * scale * sizes[3])
        row += group


@kernel
def nearest(products: Any, half_squares: Any, out: Any) -> None:
    """For each row, the first column with the least half_squares - products."""
    width, count = products.shape[1], len(half_squares)
    for row in range(len(products)):
        lowest = splat(np.inf, np.float32, 16)
        for at in range(0, count, 16):
            cost = load(half_squares, at, 16) - load(products, row * width + at, 16)
            lowest = minimum(lowest, cost)
        best = least(lowest)
        out[row] = 0
        for at in range(0, count, 16):
            cost = load(half_squares, at, 16) - load(products, row * width + at, 16)
            lane = first_bit(~above(cost, best))
            if lane < 16:
                out[row] = at + lane
                break


@kernel
def add_rows(rows: Any, groups: Any, sums: Any) -> None:
    """sums[groups[i]] += rows[i]"""
    for row in range(len(rows)):
        for column in range(rows.shape[1]):
            sums[groups[row], column] += rows[row, column]
