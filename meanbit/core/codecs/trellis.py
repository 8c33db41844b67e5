"""A trellis code whose score is still one 16-entry table look-up for each nibble.

Coordinates are cut into segments. Segment j decodes to left[j][nibble j] + right[j][nibble j + 1],
so neighbouring segments share a nibble and the Viterbi algorithm finds the best code exactly. A
dot product with a query splits into one table for each nibble, as it does for plain sign bits.
A segment of one coordinate gets four bits; one of eight gets half a bit for each.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from meanbit.core.arrays.moments import Doubles
from meanbit.core.checks import Codes, Floats
from meanbit.core.kernels.viterbi import search_paths
from meanbit.core.storage import Arrays, take

WIDEST = 24
BOOKS_FILE = Path(__file__).with_name("trellis_books.npy")

_STAGE_GAIN = 150  # The factor by which four bits cut a coordinate's variance.


@dataclass(frozen=True, eq=False)
class Trellis:
    """Position p codes `columns[p]`. Segment j holds positions `edges[j]` to `edges[j + 1]`."""

    columns: NDArray[np.int32]
    edges: NDArray[np.int32]
    books: Floats  # (position, left or right, nibble)

    @classmethod
    def design(cls, variances: Doubles, nibbles: int) -> "Trellis":
        """Spend `nibbles` on Gaussian coordinates with these falling variances."""
        left = variances.copy()
        columns: list[int] = []
        widths: list[int] = []
        spreads: list[float] = []
        # A coordinate that deserves well over four bits goes through a stage of its own first.
        for _ in range(3):
            heavy = np.flatnonzero(_rates(left, nibbles - len(widths) - 1, np.inf) > 5.5)
            if not 0 < len(heavy) <= nibbles - len(widths) - 3:
                break
            columns += heavy.tolist()
            widths += [1] * len(heavy) + [0]
            spreads += np.sqrt(left[heavy]).tolist()
            left[heavy] /= _STAGE_GAIN
        order = np.argsort(-left, kind="stable")
        last = _widths(left[order], nibbles - len(widths) - 1)
        used = order[: sum(last)]
        widths += last
        books = np.concatenate([gaussian_books(width) for width in widths if width])
        books *= np.concatenate([spreads, np.sqrt(left[used])])[:, None, None]
        edges = np.cumsum([0, *widths], dtype=np.int32)
        return cls(np.array([*columns, *used], np.int32), edges, books)

    @classmethod
    def read(cls, arrays: Arrays, width: int, nibbles: int) -> "Trellis":
        columns = take(arrays, "columns", np.int32, None)
        edges = take(arrays, "edges", np.int32, nibbles)
        if edges[0] != 0 or edges[-1] != len(columns) or (edges[1:] < edges[:-1]).any():
            raise ValueError("the segments do not cover the coordinates")
        if not len(columns) or columns.min() < 0 or columns.max() >= width:
            raise ValueError("a segment names a missing axis")
        return cls(columns, edges, take(arrays, "books", np.float32, len(columns), 2, 16))

    def arrays(self) -> Arrays:
        return {"columns": self.columns, "edges": self.edges, "books": self.books}

    @cached_property
    def width(self) -> int:
        return int(self.columns.max()) + 1

    @property
    def variances(self) -> Floats:
        """Of each column's decoded values."""
        return np.bincount(self.columns, (self.books**2).mean(2).sum(1)).astype(np.float32)

    @cached_property
    def _segments(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.edges) - 1), np.diff(self.edges))

    @cached_property
    def _pairs(self) -> Floats:
        pairs = np.zeros((len(self.edges) - 1, 16, 16), np.float32)
        np.add.at(pairs, self._segments, (self.books[:, 0, :, None] + self.books[:, 1, None]) ** 2)
        return np.stack([pairs, pairs.transpose(0, 2, 1)], 1)

    def encode(self, values: Floats) -> tuple[Codes, Floats]:
        """The nibbles closest to (n, width) values, one to a byte, and what they decode to."""
        nibbles = np.zeros((len(values), len(self.edges)), np.uint8)
        decoded = np.zeros((len(values), self.width), np.float32)
        search_paths(values, self.columns, self.edges, self.books, self._pairs, nibbles, decoded)
        return nibbles, decoded

    def decode(self, nibbles: Codes) -> Floats:
        """(n, position) values. Positions of one column add up."""
        starts, books = 32 * np.arange(len(self.columns)), self.books.ravel()
        left, right = nibbles[:, self._segments], nibbles[:, self._segments + 1]
        values: Floats = books[starts + left] + books[starts + 16 + right]
        return values


@cache
def gaussian_books(width: int) -> Floats:
    """(width, 2, 16) books for unit Gaussians, as `trellis_training` wrote them."""
    start = width * (width - 1) // 2
    books: Floats = np.load(BOOKS_FILE)[start : start + width].astype(np.float32)
    return books


def _rates(variances: Doubles, segments: int, most: float) -> Doubles:
    """Reverse water-filling: the bits for each coordinate that leave equal errors."""
    levels = 0.5 * np.log2(variances)
    low, high = levels.min() - 64, levels.max()
    for _ in range(50):
        water = (low + high) / 2
        rates = np.where(levels - water < 4 / WIDEST, 0, np.minimum(levels - water, most))
        low, high = (water, high) if rates.sum() >= 4 * segments else (low, water)
    return np.where(levels - low < 4 / WIDEST, 0, np.minimum(levels - low, most))


def _widths(variances: Doubles, segments: int) -> list[int]:
    """Cut falling variances into runs that deserve four bits each."""
    useful = min(segments, len(variances))
    rates = _rates(variances, useful, 4)
    spent = np.cumsum([0, *rates[rates > 0]])
    edges = np.rint(np.interp(4 * np.arange(useful + 1), spent, np.arange(len(spent))))
    widths = np.sort(np.clip(np.diff(edges), 1, WIDEST)).astype(int)
    while widths.sum() > len(variances):
        widths[widths.argmax()] -= 1
    return [*widths.tolist(), *[0] * (segments - useful)]
