"""The centres of an index's partitions, and which of them each row belongs to."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from meanbit.core.arrays.exact import lengths
from meanbit.core.arrays.matrix import ByteMatrix, kmeans, tour
from meanbit.core.arrays.parallel import in_parallel
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats, Ids, for_kernel, slices
from meanbit.core.kernels.placing import choose, nearest_few
from meanbit.core.kernels.products import add_rows

PointsOf = Callable[[Ids], Floats]  # From slots.
Parts = NDArray[np.uint16]

_ROWS_AT_ONCE, _ROWS_A_TASK = 128, 512
_CHOICES, _ROUNDS = 32, 4


def learnt(cells: Iterable[Ids], size: float, points_of: PointsOf) -> ByteMatrix:
    """A centre for about every `size` of each cell's slots. Like ones are adjacent."""
    filled = [slots for slots in cells if len(slots)]

    def within(cell: slice) -> Floats:
        slots = filled[cell.start]
        wanted = max(1, round(len(slots) / size))
        some = slots[sample_rows(len(slots), max(256, 64 * wanted))]
        found, members = kmeans(points_of(np.sort(some)), wanted, rounds=4)
        return found[members > 0][tour(found[members > 0])]

    return ByteMatrix.of(np.concatenate(in_parallel(within, len(filled), 1)))


def placed(centres: ByteMatrix, copies: int, slots: Ids, points_of: PointsOf) -> Parts:
    """(slots, copies) partitions."""
    return _chosen(centres, _choices(centres, slots, points_of), copies, slots, points_of)[0]


def refined(
    centres: ByteMatrix, copies: int, slots: Ids, points_of: PointsOf, *, euclid: bool
) -> tuple[ByteMatrix, Parts]:
    """As `placed`, with the centres moved to stand for their rows, second copies included.

    Centres move little, so only the first round compares each row with all of them.
    """
    choices = _choices(centres, slots, points_of)
    for _ in range(_ROUNDS):
        parts, sums, squares = _chosen(centres, choices, copies, slots, points_of)
        sizes = np.bincount(parts.ravel(), minlength=centres.count)[:, None]
        means, filled = centres.rows(), lengths(sums)[:, 0] > 0
        means[filled] = sums[filled] / sizes[filled]
        if not euclid and filled.any():
            # The mean of scattered rows is short, though the best of them is no worse a match.
            gains = np.sqrt(np.sqrt(squares[filled] * sizes[filled]) / lengths(sums[filled]))
            means[filled] *= gains / np.median(gains)
        centres = ByteMatrix.of(means)
    return centres, parts


def _choices(centres: ByteMatrix, slots: Ids, points_of: PointsOf) -> Parts:
    choices = np.empty((len(slots), min(_CHOICES, centres.count)), np.uint16)

    def compare(rows: slice) -> None:
        nearest_few(centres.times(points_of(slots[rows])), centres.half_squares, choices[rows])

    in_parallel(compare, len(slots), _ROWS_AT_ONCE)
    return choices


def _chosen(
    centres: ByteMatrix, choices: Parts, copies: int, slots: Ids, points_of: PointsOf
) -> tuple[Parts, Floats, Floats]:
    """Each row's partitions, and each partition's sums of its rows and of their squared lengths."""
    parts, floats = np.empty((len(slots), copies), np.uint16), centres.rows()
    sums, squares = np.zeros_like(floats), np.zeros_like(floats[:, :1])

    def place(slab: slice, rows: slice) -> tuple[Floats, Parts]:
        points, chosen = for_kernel(points_of(slots[slab][rows]), np.float32), parts[slab][rows]
        choose(points, choices[slab][rows], floats, centres.half_squares, chosen)
        return points, chosen

    for slab in slices(len(slots), 16 * _ROWS_A_TASK):
        # Summed in order, so that the centres do not depend on the number of threads.
        for points, chosen in in_parallel(partial(place, slab), len(slots[slab]), _ROWS_A_TASK):
            for column in chosen.T.astype(np.int64, order="C"):
                add_rows(points, column, sums)
                add_rows(lengths(points) ** 2, column, squares)
    return parts, sums, squares
