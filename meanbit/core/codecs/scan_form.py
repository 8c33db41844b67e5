"""The one form of score that the scan kernel computes, for every codec.

    score = query . cell - curve * |cell|^2 + scale * (
        sum of table[j][nibble j] + query . inner + along * (query . anchor + lift) - curve * scale)

The tables come from the query's coordinates on `axes` and from the trellis's books.
"""

from dataclasses import dataclass

from meanbit.core.arrays.matrix import ByteMatrix
from meanbit.core.checks import Floats
from meanbit.core.codecs.side_bytes import SideRanges
from meanbit.core.codecs.trellis import Trellis


@dataclass(frozen=True, eq=False)
class ScanForm:
    cells: ByteMatrix
    axes: ByteMatrix | None  # None: the query's own coordinates.
    trellis: Trellis
    ranges: SideRanges
    inner: Floats
    anchor: Floats
    lift: float
    curve: float
    exact: bool = False  # Whether this is the code's score itself, not a close stand-in.
