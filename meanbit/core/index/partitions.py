"""Codes in blocks of 64 rows, sorted by partition, with a tail of rows added since."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from meanbit.core.arrays.matrix import ByteMatrix, aligned, kmeans, tour
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Codes, Floats, Ids, chunks
from meanbit.core.codecs.side_bytes import SIDE_BYTES, cells_of
from meanbit.core.index.id_map import with_room
from meanbit.core.kernels.bookkeeping import move_rows
from meanbit.core.kernels.scan import Blocked

PointsOf = Callable[[Ids], Floats]  # From slots.

_FEWEST_TO_SPLIT = 8192
_NO_CENTRES = ByteMatrix.of(np.zeros((0, 1), np.float32))


@dataclass(frozen=True, eq=False)
class Partitions:
    """The partitions are the codec's cells until those grow too large; then each is split.

    No partition spans two cells, so the rows of a block nearly always share their cell.
    """

    cells: ByteMatrix
    euclid: bool
    blocks: Codes  # (block, byte of the row, row in the block)
    slots: NDArray[np.uint32]
    count: int
    starts: Ids  # Of each partition, then of the tail.
    centres: ByteMatrix | None = None
    first_parts: Ids | None = None  # Cell c has partitions first_parts[c] to first_parts[c + 1].

    @classmethod
    def empty(cls, cells: ByteMatrix, euclid: bool, row_bytes: int) -> Self:
        blocks, starts = np.zeros((0, row_bytes, 64), np.uint8), np.zeros(cells.count + 1, np.int64)
        return cls(cells, euclid, blocks, np.zeros(0, np.uint32), 0, starts)

    @property
    def tail(self) -> int:
        return self.count - int(self.starts[-1])

    @property
    def nbytes(self) -> int:
        centres = self.centres.tiles.nbytes + self.centres.scales.nbytes if self.centres else 0
        return self.blocks.nbytes + self.slots.nbytes + self.starts.nbytes + centres

    @cached_property
    def rows(self) -> Blocked:
        routers, own = self.centres or self.cells, self.centres or _NO_CENTRES
        filled = np.flatnonzero(self.starts[1:] > self.starts[:-1])
        bias = np.full(len(routers.scales), -np.inf, np.float32)
        bias[filled] = -routers.half_squares[filled] if self.euclid else 0
        return Blocked(
            self.blocks, self.slots, self.count, self.starts, own.tiles, own.scales, bias
        )

    def read(self, positions: Ids) -> Codes:
        return self.blocks[positions >> 6, :, positions & 63]

    def appended(self, rows: Codes, first_slot: int) -> Self:
        count = self.count + len(rows)
        blocks = with_room(self.blocks, (self.count + 63) >> 6, (count + 63) >> 6)
        slots = with_room(self.slots, self.count, count)
        positions = np.arange(self.count, count)
        blocks[positions >> 6, :, positions & 63] = rows
        slots[self.count : count] = np.arange(first_slot, first_slot + len(rows))
        return replace(self, blocks=blocks, slots=slots, count=count)

    def settled(self, alive: NDArray[np.bool_], points_of: PointsOf) -> Self:
        """The tail sorted in, and dead slots left out."""
        parts = np.empty(self.count, np.uint16)
        sizes = np.diff(self.starts)
        parts[: self.starts[-1]] = np.repeat(np.arange(len(sizes), dtype=np.uint16), sizes)
        if self.centres is None or self.first_parts is None:
            parts[self.starts[-1] :] = self._cells(int(self.starts[-1]))
        else:
            centres = self.centres.rows()
            for cell, positions in self._by_cell(int(self.starts[-1])):
                first, last = self.first_parts[cell : cell + 2]
                if len(positions):
                    parts[positions] = first + self._nearest(
                        centres[first:last], positions, points_of
                    )
        return self._sorted(parts, len(sizes), alive)

    def split(self, alive: NDArray[np.bool_], points_of: PointsOf) -> Self:
        """With partitions of the size that suits the number of rows, if that would double them."""
        # Smaller partitions read fewer rows, but each costs the query a product with its centre.
        size = max(96.0, self.count**0.5 / 4)
        if self.count < max(_FEWEST_TO_SPLIT, 2 * size * (len(self.starts) - 1)):
            return self
        parts = np.empty(self.count, np.uint16)
        centres, first_parts = list(self.cells.rows()[:, None]), [0]
        for cell, positions in self._by_cell(0):
            if len(positions):
                wanted = max(1, round(len(positions) / size))
                some = positions[sample_rows(len(positions), max(1024, 40 * wanted))]
                found, members = kmeans(points_of(self.slots[some].astype(np.int64)), wanted)
                centres[cell] = found[members > 0][tour(found[members > 0])]
                parts[positions] = first_parts[-1] + self._nearest(
                    centres[cell], positions, points_of
                )
            first_parts.append(first_parts[-1] + len(centres[cell]))
        matrix = ByteMatrix.of(np.concatenate(centres))
        partitions = self._sorted(parts, matrix.count, alive)
        return replace(partitions, centres=matrix, first_parts=np.array(first_parts))

    def only(self, kept: NDArray[np.bool_]) -> Self:
        """A copy of the rows whose slots are kept, each in the partition that it was in."""
        order = np.flatnonzero(kept[self.slots[: self.count]])
        return self._moved(order, np.searchsorted(order, self.starts))

    def _cells(self, start: int) -> NDArray[np.uint16]:
        """The cell of each row from position `start` on."""
        cells = np.empty(self.count - start, np.uint16)
        for part in chunks(len(cells), 32):
            positions = np.arange(start + part.start, start + part.stop)
            side = self.blocks[positions >> 6, -SIDE_BYTES:, positions & 63]
            cells[part] = np.minimum(cells_of(side), self.cells.count - 1)
        return cells

    def _by_cell(self, start: int) -> Iterator[tuple[int, Ids]]:
        cells = self._cells(start)
        stops = np.bincount(cells, minlength=self.cells.count).cumsum()
        return enumerate(np.split(start + np.argsort(cells, kind="stable"), stops[:-1]))

    def _nearest(self, centres: Floats, positions: Ids, points_of: PointsOf) -> Ids:
        if len(centres) == 1:
            return np.zeros(len(positions), np.int64)
        matrix, slots = ByteMatrix.of(centres), self.slots[positions].astype(np.int64)
        parts = chunks(len(slots), matrix.dim)
        return np.concatenate([matrix.assign(points_of(slots[part])) for part in parts])

    def _sorted(self, parts: NDArray[np.uint16], count: int, alive: NDArray[np.bool_]) -> Self:
        parts[~alive[self.slots[: self.count]]] = count  # The dead sort last, and are cut off.
        order = np.argsort(parts, kind="stable")
        starts = np.searchsorted(parts[order], np.arange(count + 1, dtype=np.uint16))
        return self._moved(order[: starts[-1]], starts)

    def _moved(self, order: Ids, starts: Ids) -> Self:
        blocks = aligned(((len(order) + 63) >> 6, *self.blocks.shape[1:]), np.uint8)
        move_rows(self.blocks, order, blocks)
        return replace(
            self, blocks=blocks, slots=self.slots[order], count=len(order), starts=starts
        )
