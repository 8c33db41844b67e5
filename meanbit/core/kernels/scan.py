"""The scan over blocked codes. `meanbit.core.codecs.scan_form` gives the score that it computes.

A block is (bytes in a row, 64 rows), so one vector load holds the same byte of 64 rows. Sums are
kept in 16-bit lanes, which splits the rows into the even and the odd ones.
"""

from typing import Any, NamedTuple

import numpy as np

from meanbit.core.kernels.compiler import step
from meanbit.core.kernels.pool import thin
from meanbit.core.kernels.simd import (
    above,
    convert,
    count_bits,
    fill_from,
    first_bit,
    load,
    lookup,
    prefetch,
    reinterpret,
    splat,
    store,
    total,
)


class Scoring(NamedTuple):
    """A ScanForm as plain arrays."""

    cell_tiles: Any
    cell_scales: Any
    cell_bias: Any
    axis_tiles: Any
    axis_scales: Any
    axis_variances: Any
    columns: Any
    edges: Any
    books: Any
    phases: Any  # Rows of (first group, last group + 1).
    vectors: Any  # inner, anchor, and what to subtract from a query.
    scale_low: int
    scale_step: int
    along_low: np.float32
    along_step: np.float32
    lift: np.float32
    curve: np.float32
    least_variance: np.float32


class Blocked(NamedTuple):
    """Rows before `starts[-1]` are sorted by partition, and the rest are a tail."""

    blocks: Any
    slots: Any
    size: int
    starts: Any
    centre_tiles: Any  # Empty when the partitions are the cells, or a router stands for these.
    centre_scales: Any
    centre_bias: Any  # Minus infinity for partitions that hold nothing.
    copies: int


@step
def _high_nibbles(codes: Any) -> Any:
    return reinterpret(reinterpret(codes, np.uint16) >> 4, np.uint8)


@step
def _sums(
    blocks: Any, at: Any, ahead: Any, phases: Any, tables: Any, steps: Any, floor: Any
) -> Any:
    """The tables' sums for the even and the odd rows of one block, while a later one is fetched."""
    even = odd = splat(floor, np.float32, 32)
    table = 0
    for phase in range(len(phases)):
        both = high = splat(0, np.uint16, 32)
        for offset in range(128 * phases[phase, 0], 128 * phases[phase, 1], 128):
            prefetch(blocks, ahead + offset)
            prefetch(blocks, ahead + offset + 64)
            a, b = load(blocks, at + offset, 64), load(blocks, at + offset + 64, 64)
            first = lookup(load(tables, table, 16), a)
            first = first + lookup(load(tables, table + 16, 16), _high_nibbles(a))
            second = lookup(load(tables, table + 32, 16), b)
            second = second + lookup(load(tables, table + 48, 16), _high_nibbles(b))
            words = reinterpret(first + second, np.uint16)
            both, high = both + words, high + (words >> 8)
            table += 64
        even = even + convert(both - (high << 8), np.float32) * steps[phase]
        odd = odd + convert(high, np.float32) * steps[phase]
    return even, odd


@step
def _cell(blocks: Any, block: Any, lane: Any) -> Any:
    at, side, row = np.uint64(block), blocks.shape[1] - 3, np.uint64(lane)
    upper = (blocks[at, side + 1, row] & 1) | (blocks[at, side + 2, row] & 1) << 1
    return np.uint64(blocks[at, side, row] | upper << 8)


@step
def _gathered_offsets(blocks: Any, at: Any, offsets: Any, cells: Any, out: Any) -> None:
    low = reinterpret(load(blocks, at, 64), np.uint16)
    middle = reinterpret(load(blocks, at + 64, 64), np.uint16) & 257
    high = reinterpret(load(blocks, at + 128, 64), np.uint16) & 257
    upper = middle | high << 1
    store(cells, 0, low & 255 | upper << 8)
    store(cells, 32, low >> 8 | upper & 768)
    for lane in range(64):
        out[lane] = offsets[cells[lane]]


@step
def _cell_offsets(blocks: Any, block: Any, offsets: Any, cells: Any, out: Any) -> None:
    """offsets[cell] for the even rows, then the odd. Rows sorted by cell form one or two runs."""
    side = blocks.shape[1] - 3
    at = (block * blocks.shape[1] + side) * 64
    high = load(blocks, at + 64, 64) ^ load(blocks, at + 63, 64)
    high = high | (load(blocks, at + 128, 64) ^ load(blocks, at + 127, 64))
    changed = (load(blocks, at, 64) ^ load(blocks, at - 1, 64)) | (high & 1)
    runs = above(changed, 0) | np.uint64(1)
    if count_bits(runs) > 3:
        return _gathered_offsets(blocks, at, offsets, cells, out)
    even = odd = splat(0, np.float32, 32)
    while runs:
        lane = first_bit(runs)
        runs &= runs - np.uint64(1)
        offset = offsets[_cell(blocks, block, lane)]
        even, odd = fill_from(even, offset, (lane + 1) >> 1), fill_from(odd, offset, lane >> 1)
    store(out, 0, even)
    store(out, 32, odd)
    return None


@step
def _finish(sums: Any, offsets: Any, scale_bytes: Any, along_bytes: Any, terms: Any) -> Any:
    scale_low, scale_step, along_step, curve = terms
    scale = reinterpret(convert(scale_bytes, np.int32) * scale_step + scale_low, np.float32)
    return offsets + scale * (sums + convert(along_bytes, np.float32) * along_step - scale * curve)


@step
def estimate(blocks: Any, position: Any, tables: Any, floor: Any, offsets: Any, terms: Any) -> Any:
    """One row's estimate, from the float tables."""
    block, lane, side = position >> 6, position & 63, blocks.shape[1] - 3
    at, low, high = block * blocks.shape[1] * 64 + lane, floor, np.float32(0)
    for byte in range(side):
        code = np.int64(total(load(blocks, at + 64 * byte, 1)))
        low += total(load(tables, 32 * byte + (code & 15), 1))
        high += total(load(tables, 32 * byte + 16 + (code >> 4), 1))
    scale, along = load(blocks, at + 64 * side + 64, 1), load(blocks, at + 64 * side + 128, 1)
    offset = splat(offsets[_cell(blocks, block, lane)], np.float32, 1)
    return total(_finish(splat(low + high, np.float32, 1), offset, scale, along, terms))


@step
def scan_blocks(
    rows: Any, queue: Any, count: Any, query: Any, skip: Any, pool: Any, held: Any, bar: Any
) -> Any:
    """Offer the rows of the blocks in queue[:count] to the pool. Returns `held` and `bar` anew."""
    phases, tables, steps, floor, offsets, terms = query
    scores, positions, (cells, estimates), wanted = pool
    blocks, size = rows.blocks, rows.blocks.shape[1] * 64
    for place in range(count):
        block = np.uint64(queue[place])
        at, ahead = np.int64(block) * size, queue[min(place + 2, count - 1)] * size
        for line in range(size - 192, size, 64):
            prefetch(blocks, ahead + line)
        _cell_offsets(blocks, np.int64(block), offsets, cells, estimates)
        even, odd = _sums(blocks, at, ahead, phases, tables, steps, floor)
        scale = reinterpret(load(blocks, at + size - 128, 64), np.uint16)
        along = reinterpret(load(blocks, at + size - 64, 64), np.uint16)
        even = _finish(even, load(estimates, 0, 32), scale & 255, along & 255, terms)
        odd = _finish(odd, load(estimates, 32, 32), scale >> 8, along >> 8, terms)
        better = above(even, bar) | above(odd, bar) << np.uint64(32)
        if not better:
            continue
        store(estimates, 0, even)
        store(estimates, 32, odd)
        while better:
            lane = first_bit(better)
            better &= better - np.uint64(1)
            position = np.int64(block) * 64 + 2 * (lane & 31) + (lane >> 5)
            if position < rows.size and not (len(skip) and _is_set(skip, rows.slots[position])):
                scores[np.uint64(held)] = estimates[np.uint64(lane)]
                positions[np.uint64(held)] = position
                held += 1
        if held >= 2 * wanted + 16:
            held, bar = thin(scores, positions, held, wanted, wanted + wanted // 4)
    return held, bar


@step
def _is_set(bits: Any, slot: Any) -> Any:
    byte = np.int64(slot) >> 3
    return byte < len(bits) and bits[byte] >> (slot & 7) & 1 == 1
