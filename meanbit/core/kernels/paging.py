"""Bring rows of a mapped file into RAM: all at once if they are on the disk, and cheaply if not."""

import mmap
import time
from typing import Any

import numpy as np
from numba import types

from meanbit.core.kernels.compiler import kernel, step

# Eight rows take longer than this only if one comes from a disk.
_SLOW_NANOSECONDS = 40_000
_MOST_AT_ONCE = 128 << 10  # Linux may cut a longer request short.

_clock = types.ExternalFunction("clock_gettime", types.intc(types.intc, types.uintp))
_advise = types.ExternalFunction("madvise", types.intc(types.uintp, types.uintp, types.intc))


@step
def place_of(saved: Any, added: Any, slot: Any) -> Any:
    return (saved, slot) if slot < len(saved) else (added, slot - len(saved))


@step
def overlap_if_slow(saved: Any, added: Any, slots: Any, at: Any, clock: Any) -> None:
    """Call before reading slots[at], for each in turn. Once that is slow, the rest are asked for.

    `clock` is three int64. Slots out of range are passed over.
    """
    if at == 0 or (at & 7 == 1 and clock[2] >= 0):
        _clock(time.CLOCK_MONOTONIC, clock.ctypes.data)
        before, clock[2] = clock[2], clock[0] * 1_000_000_000 + clock[1]
        if at and clock[2] - before > _SLOW_NANOSECONDS:
            _ask_for(saved, added, slots[at:])
            clock[2] = -1


@kernel
def bring_in(saved: Any, added: Any, slots: Any) -> int:
    """Before NumPy reads these rows. The sum is returned only so that no read is optimised away."""
    clock, touched = np.zeros(3, np.int64), 0
    for at in range(len(slots)):
        overlap_if_slow(saved, added, slots, at, clock)
        if clock[2] < 0:
            break
        if 0 <= slots[at] < len(saved) + len(added):
            touched += _touch(saved, added, slots[at])
    return touched


@step
def _touch(saved: Any, added: Any, slot: Any) -> Any:
    rows, row = place_of(saved, added, slot)
    return np.int64(rows[row, 0]) + np.int64(rows[row, -1])


@step
def _ask_for(saved: Any, added: Any, slots: Any) -> None:
    """Rows that follow each other are one request."""
    start = end = 0
    for slot in slots:
        if 0 <= slot < len(saved) + len(added):
            rows, row = place_of(saved, added, slot)
            first = np.int64(rows.ctypes.data) + row * rows.shape[1]
            page = first & -mmap.PAGESIZE
            if not start <= page <= end or first + rows.shape[1] - start > _MOST_AT_ONCE:
                _advise(start, end - start, mmap.MADV_WILLNEED)
                start = end = page
            end = max(end, first + rows.shape[1])
    _advise(start, end - start, mmap.MADV_WILLNEED)
