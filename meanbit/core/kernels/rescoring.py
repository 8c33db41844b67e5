"""Exact scores for a shortlist, from the rows that `meanbit.core.index.vector_file` stores."""

from typing import Any, NamedTuple

import numpy as np

from meanbit.core.kernels.compiler import kernel, step
from meanbit.core.kernels.heap import (
    EMPTY,
    key_of,
    replace_worst,
    row_of,
    score_of,
    sort_best_first,
)
from meanbit.core.kernels.paging import overlap_if_slow, place_of
from meanbit.core.kernels.products import dot
from meanbit.core.kernels.simd import convert, load, prefetch, reinterpret, splat, store, total

DOT, COSINE, EUCLID, CENTRED, CENTRED_EUCLID = range(5)
_AHEAD = 3  # Rows that are being fetched while one is scored.
_HALF_TO_SINGLE = np.float32(2.0**112)


class Stored(NamedTuple):
    saved: Any  # (slots, bytes in a row)
    added: Any  # The later slots.
    mean: Any  # Padded with zeros to a multiple of 16.
    value_bytes: int
    measure: int


@step
def _from_halves(halves: Any) -> Any:
    # By moving bits, since not every CPU has an instruction for it.
    wide = convert(reinterpret(halves, np.uint16), np.uint32)
    return reinterpret((wide & 0x8000) << 16 | (wide & 0x7FFF) << 13, np.float32) * _HALF_TO_SINGLE


@step
def _unpack(stored: Any, slot: Any, dim: Any, out: Any) -> None:
    """One stored row as floats. A narrow row is (length, step, values); see VectorFile."""
    rows, row = place_of(stored.saved, stored.added, slot)
    at, whole = row * rows.shape[1], dim & ~15
    if stored.value_bytes == 4:
        for column in range(0, whole, 16):
            store(out, column, reinterpret(load(rows, at + 4 * column, 64), np.float32))
        for column in range(whole, dim):
            store(out, column, reinterpret(load(rows, at + 4 * column, 4), np.float32))
        return
    length = total(reinterpret(load(rows, at, 4), np.float32))
    size = total(reinterpret(load(rows, at + 4, 4), np.float32))
    for column in range(0, whole, 16):
        if stored.value_bytes == 2:
            many = _from_halves(load(rows, at + 8 + 2 * column, 32))
        else:
            many = convert(reinterpret(load(rows, at + 8 + column, 16), np.int8), np.float32)
        store(out, column, (many * size + load(stored.mean, column, 16)) * length)
    for column in range(whole, dim):
        if stored.value_bytes == 2:
            one = _from_halves(load(rows, at + 8 + 2 * column, 2))
        else:
            one = convert(reinterpret(load(rows, at + 8 + column, 1), np.int8), np.float32)
        store(out, column, (one * size + load(stored.mean, column, 1)) * length)


@step
def _score(stored: Any, query: Any, vector: Any) -> Any:
    """The query is a unit vector for every measure but DOT and EUCLID."""
    if stored.measure >= CENTRED:
        gain = np.float32(1) / np.sqrt(dot(vector, 0, vector, 0, len(vector)))
        for at in range(0, len(vector), 16):
            store(vector, at, load(vector, at, 16) * gain - load(stored.mean, at, 16))
    products = squares = gaps = splat(0, np.float32, 16)
    for at in range(0, len(vector), 16):
        q, x = load(query, at, 16), load(vector, at, 16)
        products, squares, gaps = products + q * x, squares + x * x, gaps + (q - x) * (q - x)
    if stored.measure == DOT:
        return total(products)
    if stored.measure == EUCLID:
        return np.float32(0) - total(gaps)
    size = total(squares)
    cosine = total(products) / np.sqrt(size) if size >= 1e-36 else np.float32(0)
    return np.float32(2) * cosine - np.float32(2) if stored.measure == CENTRED_EUCLID else cosine


@step
def _fetch(stored: Any, slot: Any) -> None:
    rows, row = place_of(stored.saved, stored.added, slot)
    for at in range(row * rows.shape[1], (row + 1) * rows.shape[1], 64):
        prefetch(rows, at)


@kernel
def rescore(queries: Any, stored: Any, shortlists: Any, scores: Any, slots: Any) -> Any:
    """The best of each query's shortlist of slots, best first. Slots out of range are padding.

    Returns the score of every slot that was listed.
    """
    every = np.full(shortlists.shape, -np.inf, np.float32)
    dim, count = queries.shape[1], len(stored.saved) + len(stored.added)
    query, vector = np.zeros(len(stored.mean), np.float32), np.zeros(len(stored.mean), np.float32)
    heap, clock = np.empty(scores.shape[1], np.int64), np.zeros(3, np.int64)
    for row in range(len(queries)):
        gain = np.float32(1)
        if stored.measure == COSINE:
            length = np.sqrt(dot(queries, row * dim, queries, row * dim, dim))
            gain /= max(length, np.float32(1e-30))
        for column in range(dim):
            query[column] = queries[row, column] * gain
        for place in range(len(heap)):
            heap[place] = EMPTY
        for place in range(-_AHEAD, shortlists.shape[1]):
            if place + _AHEAD < shortlists.shape[1]:
                _fetch(stored, shortlists[row, place + _AHEAD])
            if place >= 0 and 0 <= shortlists[row, place] < count:
                overlap_if_slow(stored.saved, stored.added, shortlists[row], place, clock)
                _unpack(stored, shortlists[row, place], dim, vector)
                every[row, place] = _score(stored, query, vector)
                key = key_of(every[row, place], shortlists[row, place])
                if key > heap[0]:
                    replace_worst(heap, len(heap), key)
        sort_best_first(heap, len(heap))
        for place in range(len(heap)):
            scores[row, place], slots[row, place] = score_of(heap[place]), row_of(heap[place])
    return every
