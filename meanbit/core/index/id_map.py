"""Which id each slot holds. A slot is never reused: an upsert takes a new one."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from meanbit.core.arrays.matrix import aligned
from meanbit.core.checks import Codes, Ids, for_kernel
from meanbit.core.kernels.bookkeeping import find_last

MAX_ROWS = 2**32 - 2
NO_BITS: Codes = np.zeros(0, np.uint8)


def with_room(buffer: NDArray[Any], used: int, needed: int) -> NDArray[Any]:
    """`buffer`, or a longer copy. Readers of its first `used` rows are not disturbed by either."""
    if needed <= len(buffer):
        return buffer
    longer = aligned((max(needed, used + used // 8 + 4), *buffer.shape[1:]), buffer.dtype.type)
    longer[:used] = buffer[:used]
    return longer


def are_set(bits: Codes, slots: Ids) -> NDArray[np.bool_]:
    """Bits past the end count as clear."""
    if not len(bits):
        return np.zeros(len(slots), np.bool_)
    values = bits.take(slots >> 3, mode="clip") >> (slots & 7) & 1
    result: NDArray[np.bool_] = (slots >> 3 < len(bits)) & (values == 1)
    return result


def with_set(bits: Codes, slots: Ids) -> Codes:
    more = np.zeros(max(len(bits), int(slots.max()) // 8 + 1), np.uint8)
    more[: len(bits)] = bits
    np.bitwise_or.at(more, slots >> 3, (1 << (slots & 7)).astype(np.uint8))
    return more


@dataclass(frozen=True, eq=False)
class IdMap:
    count: int = 0
    live: int = 0
    next_id: int = 0
    ids: Ids | None = None  # None while every id equals its slot.
    rising: bool = True
    dead: Codes = field(default_factory=lambda: NO_BITS)  # A bit a slot; later slots are alive.
    # The order that sorts the first ids. Made when needed, and shared with later maps.
    sorted_part: list[NDArray[np.uint32]] = field(default_factory=lambda: [np.zeros(0, np.uint32)])

    @property
    def nbytes(self) -> int:
        ids = 0 if self.ids is None else self.ids.nbytes
        return ids + self.dead.nbytes + self.sorted_part[0].nbytes

    def ids_of(self, slots: Ids) -> Ids:
        """-1 stays -1."""
        return slots if self.ids is None else np.where(slots < 0, -1, self.ids[slots])

    def alive(self) -> NDArray[np.bool_]:
        return self.clear_in(self.dead)

    def clear_in(self, bits: Codes) -> NDArray[np.bool_]:
        """For each slot, whether its bit is clear or past the end."""
        known, clear = np.unpackbits(bits, bitorder="little"), np.ones(self.count, np.bool_)
        clear[: len(known)] = known[: self.count] == 0
        return clear

    def live_slots(self) -> Ids:
        return np.flatnonzero(self.alive())

    def find(self, wanted: Ids) -> Ids:
        """The live slot of each id, or -1."""
        if self.ids is None:
            slots = np.where(wanted < self.count, wanted, -1)
        elif self.rising:
            slots = np.searchsorted(self.ids[: self.count], wanted, "right") - 1
            slots[self.ids[slots] != wanted] = -1
        else:
            slots = self._find_unsorted(self.ids[: self.count], for_kernel(wanted, np.int64))
        slots[are_set(self.dead, slots)] = -1
        return slots

    def present(self, ids: Ids) -> Ids:
        """The distinct slots of those ids that are live."""
        slots = self.find(ids)
        slots = slots[slots >= 0]
        return slots if (slots[1:] > slots[:-1]).all() else np.unique(slots)

    def appended(self, new: Ids) -> Self:
        count, ids = self.count + len(new), self.ids
        rising = self.rising and new[0] >= self.next_id and bool((new[1:] > new[:-1]).all())
        if ids is not None or not (rising and new[0] == self.count and new[-1] == count - 1):
            ids = with_room(np.arange(self.count) if ids is None else ids, self.count, count)
            ids[self.count : count] = new
        next_id = max(self.next_id, int(new.max()) + 1)
        live = self.live + len(new)
        return replace(self, count=count, live=live, next_id=next_id, ids=ids, rising=bool(rising))

    def without(self, slots: Ids) -> Self:
        """`slots` are live and distinct."""
        if not len(slots):
            return self
        return replace(self, dead=with_set(self.dead, slots), live=self.live - len(slots))

    def all_but(self, slots: Ids) -> Codes:
        """Bits like `dead`, set for every other slot."""
        others = np.ones(self.count, np.bool_)
        others[slots] = False
        return np.packbits(others, bitorder="little")

    @classmethod
    def of(cls, ids: Ids, next_id: int) -> Self:
        id_map = cls().appended(ids) if len(ids) else cls()
        return replace(id_map, next_id=max(next_id, id_map.next_id))

    def _find_unsorted(self, ids: Ids, wanted: Ids) -> Ids:
        order = self.sorted_part[0]
        # A newer map may have sorted more ids than this one has.
        if not 0 <= len(ids) - len(order) <= max(256, len(ids) // 32):
            order = self.sorted_part[0] = np.argsort(ids, kind="stable").astype(np.uint32)
        slots = np.full(len(wanted), -1)
        find_last(ids, order, wanted, slots)
        recent = len(order) + np.flatnonzero(np.isin(ids[len(order) :], wanted))
        find_last(
            ids, recent[np.argsort(ids[recent], kind="stable")].astype(np.uint32), wanted, slots
        )
        return slots
