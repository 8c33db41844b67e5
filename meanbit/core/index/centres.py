"""The centres of an index's partitions, and which of them each row belongs to."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from meanbit.core.arrays.matrix import ByteMatrix, kmeans, tour
from meanbit.core.arrays.parallel import in_parallel
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats, Ids, for_kernel
from meanbit.core.kernels.placing import two_nearest

PointsOf = Callable[[Ids], Floats]  # From slots.
Parts = NDArray[np.uint16]

_ROWS_AT_ONCE = 128


def learnt(cells: Iterable[Ids], size: float, points_of: PointsOf) -> ByteMatrix:
    """A centre for about every `size` of each cell's slots. Like ones are adjacent."""
    filled = [slots for slots in cells if len(slots)]

    def within(slots: Ids) -> Floats:
        wanted = max(1, round(len(slots) / size))
        some = slots[sample_rows(len(slots), max(256, 64 * wanted))]
        found, members = kmeans(points_of(np.sort(some)), wanted, rounds=4)
        return found[members > 0][tour(found[members > 0])]

    return ByteMatrix.of(np.concatenate([within(slots) for slots in filled]))


def placed(centres: ByteMatrix, copies: int, slots: Ids, points_of: PointsOf) -> Parts:
    """(slots, copies) partitions."""
    parts = np.empty((len(slots), copies), np.uint16)
    floats = centres.rows() if copies > 1 else None

    def place(rows: slice) -> None:
        points = for_kernel(points_of(slots[rows]), np.float32)
        products = centres.times(points)
        if copies == 1:
            parts[rows, 0] = centres.closest(products)
        else:
            two_nearest(points, products, centres.half_squares, floats, parts[rows])

    in_parallel(place, len(slots), _ROWS_AT_ONCE)
    return parts
