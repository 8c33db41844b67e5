"""Codes in blocks of 64 rows, sorted by partition, with a tail of rows added since."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from meanbit.core.arrays.matrix import ByteMatrix, aligned
from meanbit.core.checks import Codes, Ids, chunks
from meanbit.core.codecs.base import Codec
from meanbit.core.codecs.side_bytes import SIDE_BYTES, cells_of
from meanbit.core.index.centres import Parts, PointsOf, learnt, placed, refined
from meanbit.core.index.id_map import with_room
from meanbit.core.kernels.bookkeeping import move_rows
from meanbit.core.kernels.scan import Blocked

_FEWEST_TO_SPLIT = 8192
_MOST_PARTITIONS = 16_000  # Each row is compared with every centre.
_NO_CENTRES = ByteMatrix.of(np.zeros((0, 1), np.float32))


@dataclass(frozen=True, eq=False)
class Partitions:
    """The partitions are the codec's cells until those grow too large; then each has a centre."""

    cells: ByteMatrix
    euclid: bool
    blocks: Codes  # (block, byte of the row, row in the block)
    slots: NDArray[np.uint32]
    count: int
    starts: Ids  # Of each partition, then of the tail.
    centres: ByteMatrix | None = None
    copies: int = 1  # Of each row before the tail.
    router: "Partitions | None" = None
    """The centres as codes, which a query scans far sooner than it multiplies them."""

    @classmethod
    def empty(cls, cells: ByteMatrix, euclid: bool, row_bytes: int) -> Self:
        blocks, starts = np.zeros((0, row_bytes, 64), np.uint8), np.zeros(cells.count + 1, np.int64)
        return cls(cells, euclid, blocks, np.zeros(0, np.uint32), 0, starts)

    @property
    def tail(self) -> int:
        return self.count - int(self.starts[-1])

    @property
    def distinct(self) -> int:
        return int(self.starts[-1]) // self.copies + self.tail

    @property
    def nbytes(self) -> int:
        centres = self.centres.tiles.nbytes + self.centres.scales.nbytes if self.centres else 0
        router = self.router.nbytes if self.router else 0
        return self.blocks.nbytes + self.slots.nbytes + self.starts.nbytes + centres + router

    @cached_property
    def rows(self) -> Blocked:
        routers = self.centres or self.cells
        own = self.centres if self.centres and not self.router else _NO_CENTRES
        bias = np.full(0 if self.router else len(routers.scales), -np.inf, np.float32)
        if not self.router:
            filled = np.flatnonzero(self.starts[1:] > self.starts[:-1])
            bias[filled] = -routers.half_squares[filled] if self.euclid else 0
        arrays = self.blocks, self.slots, self.count, self.starts, own.tiles, own.scales, bias
        return Blocked(*arrays, self.copies)

    @cached_property
    def router_rows(self) -> Blocked:
        """With no rows, if there is no router."""
        return self.router.rows if self.router else self.rows._replace(size=0)

    def read(self, positions: Ids) -> Codes:
        return self.blocks[positions >> 6, :, positions & 63]

    def appended(self, rows: Codes, new_slots: Ids) -> Self:
        count = self.count + len(rows)
        blocks = with_room(self.blocks, (self.count + 63) >> 6, (count + 63) >> 6)
        slots = with_room(self.slots, self.count, count)
        positions = np.arange(self.count, count)
        blocks[positions >> 6, :, positions & 63] = rows
        slots[self.count : count] = new_slots
        return replace(self, blocks=blocks, slots=slots, count=count)

    def settled(self, alive: NDArray[np.bool_], points_of: PointsOf) -> Self:
        """The tail sorted in, and dead slots left out."""
        sizes, positions = np.diff(self.starts), self._holding(alive)
        old, new = np.split(positions, [np.searchsorted(positions, self.starts[-1])])
        parts = np.repeat(np.arange(len(sizes), dtype=np.uint16), sizes)[old]
        if self.centres is None:
            new_parts = self._cells(new)
        else:
            slots = self.slots[new].astype(np.int64)
            new_parts = placed(self.centres, self.copies, slots, points_of).ravel()
        positions = np.append(old, np.repeat(new, self.copies))
        return self._sorted(positions, np.append(parts, new_parts))

    def split(
        self, alive: NDArray[np.bool_], points_of: PointsOf, coder: Codec, copies: int
    ) -> Self:
        """With partitions of the size that suits the number of rows, if that is a real change."""
        count, routed = int(alive.sum()), coder.scan_form().exact
        # Smaller partitions read fewer rows, but each costs the query a product with its centre.
        size = max(64.0, count / _MOST_PARTITIONS) if routed else max(96.0, count**0.5 / 4)
        outgrown = count > 1.7 * size * (len(self.starts) - 1)
        outdated = copies != self.copies or (routed and self.centres and not self.router)
        if count < _FEWEST_TO_SPLIT or not (outgrown or outdated):
            return self
        positions = self._once_each(self._holding(alive))
        cells, slots = self._cells(positions), self.slots[positions].astype(np.int64)
        stops = np.bincount(cells).cumsum()[:-1]
        centres = learnt(np.split(slots[np.argsort(cells, kind="stable")], stops), size, points_of)
        centres, parts = refined(centres, copies, slots, points_of, euclid=self.euclid)
        divided = replace(self, centres=centres, copies=copies, router=None)
        divided = divided._sorted(np.repeat(positions, copies), parts.ravel())
        return divided.with_router(coder) if routed else divided

    def with_router(self, coder: Codec) -> Self:
        assert self.centres is not None
        points, router = self.centres.rows(), self.empty(self.cells, self.euclid, self._row_bytes)
        codes = np.concatenate([coder.encode(points[p]) for p in chunks(len(points), 4096)])
        numbers = np.arange(len(points))
        router = router.appended(coder.scan_rows(codes), numbers)
        return replace(self, router=router.settled(numbers >= 0, points.__getitem__))

    def only(self, kept: NDArray[np.bool_]) -> Self:
        """One copy of the rows whose slots are kept, each in a partition that it was in."""
        order = np.sort(self._once_each(self._holding(kept)))
        return replace(self._moved(order, np.searchsorted(order, self.starts)), copies=1)

    def blanked(self, alive: NDArray[np.bool_]) -> Codes:
        """The blocks in use, without the codes of dead slots."""
        blocks = self.blocks[: (self.count + 63) >> 6]
        if len(dead := self._holding(~alive)):
            blocks = blocks.copy()
            blocks[dead >> 6, :-SIDE_BYTES, dead & 63] = 0
        return blocks

    @property
    def _row_bytes(self) -> int:
        return int(self.blocks.shape[1])

    def _holding(self, wanted: NDArray[np.bool_]) -> Ids:
        return np.flatnonzero(wanted[self.slots[: self.count]])

    def _once_each(self, positions: Ids) -> Ids:
        """In the order of their slots."""
        return positions[np.unique(self.slots[positions], return_index=True)[1]]

    def _cells(self, positions: Ids) -> Parts:
        cells = np.empty(len(positions), np.uint16)
        for part in chunks(len(cells), 32):
            side = self.blocks[positions[part] >> 6, -SIDE_BYTES:, positions[part] & 63]
            cells[part] = np.minimum(cells_of(side), self.cells.count - 1)
        return cells

    def _sorted(self, positions: Ids, parts: Parts) -> Self:
        """Only these positions, each in its partition."""
        sizes = np.bincount(parts, minlength=(self.centres or self.cells).count)
        order = positions[np.argsort(parts, kind="stable")]
        return self._moved(order, np.append(0, sizes.cumsum()))

    def _moved(self, order: Ids, starts: Ids) -> Self:
        blocks = aligned(((len(order) + 63) >> 6, *self.blocks.shape[1:]), np.uint8)
        move_rows(self.blocks, order, blocks)
        return replace(
            self, blocks=blocks, slots=self.slots[order], count=len(order), starts=starts
        )
