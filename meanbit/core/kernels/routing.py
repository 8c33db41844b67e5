"""Choose which blocks a query reads."""

from typing import Any

import numpy as np

from meanbit.core.kernels.compiler import step
from meanbit.core.kernels.simd import above, first_bit, least, load, minimum, splat

READ = 2  # A block's mark once it has been read. It is 1 when queued, and 0 before.
_BANDS = 24  # From the best partition down to the average one.


@step
def queue_best(routes: Any, named: Any, starts: Any, wanted: Any, queued: Any, queue: Any) -> Any:
    """Queue the blocks of the partitions with the highest `routes` until there are `wanted`.

    `named` gives each route's partition, unless it is empty. Minus infinity pads `routes` to a
    multiple of 64. Taking them in narrow bands of score is nearly as good as sorting, and cheaper.
    """
    negated = splat(np.inf, np.float32, 16)
    for at in range(0, len(routes), 16):
        negated = minimum(negated, load(routes, at, 16) * -1)
    best, gaps, sampled = -least(negated), np.float32(0), 0
    for at in range(0, len(routes), 1 + len(routes) // 64):
        if routes[at] > -np.inf:
            gaps += best - routes[at]
            sampled += 1
    band = gaps / np.float32(_BANDS * max(sampled, 1))
    count, top = 0, np.float32(np.inf)
    for level in range(1, 2 * _BANDS + 1):
        bottom = best - band * np.float32(level) if level < 2 * _BANDS else np.float32(-np.inf)
        for at in range(0, len(routes), 64):
            values = load(routes, at, 64)
            found = above(values, bottom) & ~above(values, top)
            while found:
                partition = np.uint64(at + first_bit(found))
                found &= found - np.uint64(1)
                if len(named):
                    partition = np.uint64(named[partition])
                last = (starts[partition + np.uint64(1)] + 63) >> 6
                for block in range(starts[partition] >> 6, last):
                    count = _queue(block, queued, queue, count)
        if count >= wanted:
            break
        top = bottom
    return count


@step
def queue_rest(first: Any, stop: Any, queued: Any, queue: Any, count: Any) -> Any:
    """Queue every block from `first` to `stop` that is not queued yet."""
    for block in range(first, stop):
        count = _queue(block, queued, queue, count)
    return count


@step
def queue_marked(queued: Any, start: Any, stop: Any, queue: Any) -> Any:
    """A new queue of the blocks in this range that are marked but not read."""
    count = 0
    for at in range(start, stop, 64):
        found = above(load(queued, at, 64) & 1, 0)
        while found:
            queue[count] = at + first_bit(found)
            found &= found - np.uint64(1)
            count += 1
    return count


@step
def _queue(block: Any, queued: Any, queue: Any, count: Any) -> Any:
    # Without a branch, which would be mispredicted: `queue` has one place to spare.
    queue[np.uint64(count)] = block
    count += np.int64(queued[np.uint64(block)] == 0)
    queued[np.uint64(block)] = 1
    return count
