"""Keep the best estimates of a scan.

Rows above a bar are appended to a pool, and now and then the bar is raised and the pool thinned.
Unlike a heap, that has almost no branches for the CPU to mispredict.
"""

from typing import Any

import numpy as np

from meanbit.core.kernels.compiler import step
from meanbit.core.kernels.simd import above, count_bits, least, load, minimum, splat, store

SPARE = 192  # Room past twice the wanted size: for one more block, and for whole vectors.


@step
def _count_above(scores: Any, held: Any, bar: Any) -> Any:
    count = 0
    for at in range(0, held, 64):
        count += count_bits(above(load(scores, at, 64), bar))
    return count


@step
def thin(scores: Any, positions: Any, held: Any, wanted: Any, most: Any) -> Any:
    """Keep the best `wanted` to `most` of `held` finite scores, where held > most.

    Returns how many are kept, and a bar that at least `wanted` of them reach.
    """
    store(scores, held, splat(scores[0], np.float32, 64))
    lowest = negated = splat(np.inf, np.float32, 16)
    for at in range(0, held, 16):
        values = load(scores, at, 16)
        lowest, negated = minimum(lowest, values), minimum(negated, values * -1)
    store(scores, held, splat(-np.inf, np.float32, 64))
    # At least `wanted` scores reach `low`, and fewer than that pass `high`.
    low, high, passing = least(lowest), -least(negated), 0
    middle = np.float32(0.5) * low + np.float32(0.5) * high
    while low < middle < high:
        count = _count_above(scores, held, middle)
        if count > most:
            low = middle
        else:
            high, passing = middle, count
            if count >= wanted:
                low = middle
        middle = np.float32(0.5) * low + np.float32(0.5) * high
    if passing < wanted:
        count = _count_above(scores, held, low)
        if count <= most:
            high, passing = low, count
    # `low` and `high` have met, so scores tied at `high` fill what is left.
    kept, ties = np.uint64(0), max(wanted - passing, 0)
    for at in range(held):
        score = scores[at]
        scores[kept], positions[kept] = score, positions[at]
        tied = (ties > 0) & (score == high)
        ties -= tied
        kept += np.uint64((score > high) | tied)
    return np.int64(kept), high


@step
def without_copies(scores: Any, positions: Any, held: Any, slots: Any, seen: Any) -> Any:
    """Keep one row of each slot, and return how many. `seen` is a power of two, over `held`."""
    for at in range(len(seen)):
        seen[at] = -1
    kept, mask = 0, len(seen) - 1
    for at in range(held):
        slot = np.int64(slots[positions[at]])
        place = slot * 0x9E3779B1 >> 16 & mask
        while seen[place] != slot and seen[place] >= 0:
            place = (place + 1) & mask
        scores[kept], positions[kept] = scores[at], positions[at]
        kept += seen[place] < 0
        seen[place] = slot
    return kept
