"""From queries to their candidates: tables, the choice of blocks, and the scan."""

from typing import Any

import numpy as np

from meanbit.core.kernels.compiler import kernel, step
from meanbit.core.kernels.pool import SPARE, thin, without_copies
from meanbit.core.kernels.products import dot, multiply
from meanbit.core.kernels.routing import READ, queue_best, queue_marked, queue_rest
from meanbit.core.kernels.scan import estimate, scan_blocks
from meanbit.core.kernels.simd import load, splat, store, total
from meanbit.core.kernels.tables import GROUP_TABLES, fill_tables, round_tables

# Codes past this size come from RAM and not the cache, which then sets the pace. So many queries
# take turns at one window of them before any moves on.
CACHED_BYTES = 8 << 20
MOST_TOGETHER = 256
_WINDOW_BYTES = 768 << 10
_FEW_TOGETHER = 8
_SHARERS = 1.5  # Of a block, on average. Fewer gain nothing from taking turns.
_LEAD_BLOCKS = 24  # Read at once even so: the likeliest, which set a high bar for the rest.
_ROUTER_REACH = 6.0
_FLOOR, _EXACT_FLOOR, _ALONG, _BAR = range(4)


@step
def _is_blind(scoring: Any, coordinates: Any, member: Any, energy: Any) -> Any:
    seen = splat(0, np.float32, 16)
    for at in range(0, len(scoring.axis_variances), 16):
        values = load(coordinates, member * coordinates.shape[1] + at, 16)
        seen = seen + values * values * load(scoring.axis_variances, at, 16)
    return total(seen) < scoring.least_variance * energy


@step
def _add(products: Any, member: Any, bias: Any, out: Any) -> None:
    for at in range(0, len(bias), 16):
        store(out, at, load(products, member * len(bias) + at, 16) + load(bias, at, 16))


@kernel
def shortlist(
    queries: Any,
    scoring: Any,
    rows: Any,
    router: Any,
    skip: Any,
    share: Any,
    out: Any,
    blind: Any,
    estimates: Any,
    refine: Any,
) -> None:
    """Fill `out` with the positions of each query's best estimates, in no order; -1 pads.

    `share` of the partitions is read, and all of the tail. Slots whose bit is set in `skip` are
    passed over. `blind` marks the queries about which the codes say too little. `estimates` gets
    those rows' estimates; with `refine`, without the tables' rounding.
    """
    dim, wanted, phases, vectors = queries.shape[1], out.shape[1], scoring.phases, scoring.vectors
    pooled = wanted * rows.copies
    blocks, tail, block_bytes = (
        (rows.size + 63) >> 6,
        rows.starts[-1] >> 6,
        rows.blocks.shape[1] * 64,
    )
    own_centres, own_axes = len(rows.centre_scales) > 0, len(scoring.axis_scales) > 0
    windowed = blocks * block_bytes > CACHED_BYTES and len(queries) * share > _SHARERS
    most = (
        max(2, min(MOST_TOGETHER, (32 << 20) // (blocks + 24 * pooled)))
        if windowed
        else _FEW_TOGETHER
    )
    together, window = min(most, len(queries)), max(64, _WINDOW_BYTES // block_bytes & ~63)

    asked = np.empty((together, dim), np.float32)
    cell_products = np.empty((together, len(scoring.cell_scales)), np.float32)
    centre_products = np.empty((together, len(rows.centre_scales)), np.float32)
    coordinates = np.empty((together, len(scoring.axis_scales)), np.float32) if own_axes else asked
    bias = router.centre_bias if router.size else rows.centre_bias
    routes, spans = (
        np.empty(len(bias), np.float32),
        np.empty(GROUP_TABLES * phases[-1, 1], np.float32),
    )
    tables = np.empty(16 * len(spans), np.float32)
    lanes = np.empty(64, np.uint16), np.empty(64, np.float32)
    queue = np.empty(max(blocks, router.size) + 1, np.int64)
    seen = np.empty(2 << int(np.log2(3 * pooled + SPARE)) if rows.copies > 1 else 0, np.int64)
    # Even a full scan starts with the likeliest blocks, so few later rows pass the bar.
    likely = share if share < 1 else 1 / 32
    probes = min(int(router.size * likely) + 1, router.size)
    nearest = np.empty(2 * probes + SPARE, np.float32), np.empty(2 * probes + SPARE, np.int64)
    router_marks, unnamed = np.empty((router.size + 63) >> 6, np.uint8), queue[:0]
    # A row for each query that is under way.
    active = together if windowed else 1
    rounded, steps = (
        np.empty((active, 32 * len(spans)), np.uint8),
        np.empty((active, len(phases)), np.float32),
    )
    offsets, numbers = np.zeros((active, 1024), np.float32), np.empty((active, 4), np.float32)
    queued, held = np.empty((active, (blocks + 63) & ~63), np.uint8), np.empty(active, np.int64)
    scores = np.empty((active, 2 * pooled + SPARE), np.float32)
    positions = np.empty((active, 2 * pooled + SPARE), np.int64)
    state = phases, rounded, steps, offsets, numbers, scores, positions, lanes, held

    for first in range(0, len(queries), active):
        count, member = min(active, len(queries) - first), first % together
        if member == 0:
            group = min(together, len(queries) - first)
            for other in range(group):
                for column in range(dim):
                    asked[other, column] = queries[first + other, column] - vectors[2, column]
            multiply(asked[:group], scoring.cell_tiles, scoring.cell_scales, cell_products)
            if own_axes:
                multiply(asked[:group], scoring.axis_tiles, scoring.axis_scales, coordinates)
            if own_centres:
                multiply(asked[:group], rows.centre_tiles, rows.centre_scales, centre_products)

        for one in range(count):
            me, marks = member + one, queued[one]
            height = dot(asked, me * dim, vectors, dim, dim)
            energy = dot(asked, me * dim, asked, me * dim, dim) - height * height
            blind[first + one] = _is_blind(scoring, coordinates, me, energy)
            along = height + scoring.lift
            floor = dot(asked, me * dim, vectors, 0, dim) + along * scoring.along_low
            floor += fill_tables(coordinates, me, scoring, tables, spans)
            numbers[one, _EXACT_FLOOR], numbers[one, _ALONG] = floor, along * scoring.along_step
            numbers[one, _FLOOR] = floor + round_tables(
                tables, spans, phases, rounded[one], steps[one]
            )
            numbers[one, _BAR], held[one] = -np.inf, 0
            _add(cell_products, me, scoring.cell_bias, offsets[one])
            _add(centre_products if own_centres else cell_products, me, bias, routes)
            for block in range(len(marks)):
                marks[block] = 0
            if router.size:
                work = router_marks, queue, lanes, skip[:0]
                best = nearest[0][: _route(scoring, router, routes, state, one, nearest, work)]
                stop = queue_best(best, nearest[1], rows.starts, blocks, marks, queue)
            else:
                stop = queue_best(
                    routes, unnamed, rows.starts, int(tail * likely) + 1, marks, queue
                )
            stop = queue_rest(tail if share < 1 else 0, blocks, marks, queue, stop)
            if windowed:
                stop = min(stop, _LEAD_BLOCKS)
                for place in range(stop):
                    marks[queue[place]] = READ
            _scan(scoring, rows, queue, stop, skip, state, one, pooled)

        for start in range(0, blocks if windowed else 0, window):
            for one in range(count):
                stop = queue_marked(queued[one], start, min(start + window, blocks), queue)
                _scan(scoring, rows, queue, stop, skip, state, one, pooled)

        for one in range(count):
            if held[one] < pooled:
                stop = queue_rest(0, blocks, queued[one], queue, 0)
                _scan(scoring, rows, queue, stop, skip, state, one, pooled)
            if rows.copies > 1:
                held[one] = without_copies(scores[one], positions[one], held[one], rows.slots, seen)
            if held[one] > wanted:
                held[one] = thin(scores[one], positions[one], held[one], wanted, wanted)[0]
            for place in range(wanted):
                out[first + one, place] = positions[one, place] if place < held[one] else -1
                estimates[first + one, place] = scores[one, place] if place < held[one] else -np.inf
            if refine:
                fill_tables(coordinates, member + one, scoring, tables, spans)
                terms, floor = _terms(scoring, numbers, one), numbers[one, _EXACT_FLOOR]
                for place in range(held[one]):
                    estimates[first + one, place] = estimate(
                        rows.blocks, positions[one, place], tables, floor, offsets[one], terms
                    )


@step
def _terms(scoring: Any, numbers: Any, one: Any) -> Any:
    return scoring.scale_low, scoring.scale_step, numbers[one, _ALONG], scoring.curve


@step
def _query(scoring: Any, state: Any, one: Any) -> Any:
    phases, rounded, steps, offsets, numbers = state[:5]
    terms = _terms(scoring, numbers, one)
    return phases, rounded[one], steps[one], numbers[one, _FLOOR], offsets[one], terms


@step
def _scan(
    scoring: Any, rows: Any, queue: Any, count: Any, skip: Any, state: Any, one: Any, wanted: Any
) -> None:
    numbers, scores, positions, lanes, held = state[4:]
    query, pool = _query(scoring, state, one), (scores[one], positions[one], lanes, wanted)
    held[one], numbers[one, _BAR] = scan_blocks(
        rows, queue, count, query, skip, pool, held[one], numbers[one, _BAR]
    )


@step
def _route(
    scoring: Any, router: Any, cells: Any, state: Any, one: Any, nearest: Any, work: Any
) -> Any:
    """Fill `nearest` with the best centres' estimates and partitions. Returns a padded length."""
    (scores, named), (marks, queue, lanes, none) = nearest, work
    query, probes = _query(scoring, state, one), (len(scores) - SPARE) // 2
    for block in range(len(marks)):
        marks[block] = 0
    # The best centres lie in the better cells.
    wanted = len(marks) * _ROUTER_REACH * np.sqrt(probes / router.size)
    count = queue_best(cells, named[:0], router.starts, int(wanted) + 4, marks, queue)
    pool = scores, named, lanes, probes
    held = scan_blocks(router, queue, count, query, none, pool, 0, np.float32(-np.inf))[0]
    if held > probes:
        held = thin(scores, named, held, probes, probes)[0]
    for place in range(held):
        named[place] = router.slots[named[place]]
    store(scores, held, splat(-np.inf, np.float32, 64))
    return (held + 63) & ~63
