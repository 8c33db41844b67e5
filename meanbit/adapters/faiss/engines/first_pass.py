"""FAISS's own indexes, as the first pass of a search. Row i of each is slot i of the vectors."""

import math
from pathlib import Path
from typing import Any

import faiss
import numpy as np

from meanbit.adapters.faiss.migration.costs import HNSW_NEIGHBOURS
from meanbit.core.checks import Codes, Ids
from meanbit.core.storage import replacing

FLOAT_FLAT = "float-flat"
CLASSES = {
    "binary-flat": faiss.IndexBinaryFlat,
    "binary-ivf": faiss.IndexBinaryIVF,
    "binary-hnsw": faiss.IndexBinaryHNSW,
    FLOAT_FLAT: faiss.IndexFlatIP,
}


def write_native(index: Any, path: Path) -> None:
    """Save a float index whole or not at all, with no second copy in memory."""
    with replacing(path) as file:
        faiss.write_index(index, faiss.PyCallbackIOWriter(file.write))


def filled(kind: str, rows: Any) -> Any:
    """A new index of these codes, or of these floats. `rows` may be empty."""
    width = rows.shape[1]
    if kind == FLOAT_FLAT:
        index = faiss.IndexFlatIP(width)
    elif kind == "binary-hnsw":
        index = faiss.IndexBinaryHNSW(8 * width, HNSW_NEIGHBOURS)
        index.hnsw.efConstruction = 100
    elif kind == "binary-flat":
        index = faiss.IndexBinaryFlat(8 * width)
    else:
        lists, centres = lists_for(len(rows)), faiss.IndexBinaryFlat(8 * width)
        if lists == 1:
            centres.add(np.zeros((1, width), np.uint8))
        index = faiss.IndexBinaryIVF(centres, 8 * width, lists)
        if lists > 1:
            index.cp.min_points_per_centroid, index.cp.max_points_per_centroid = 1, 64
            index.train(rows)
    if len(rows):
        index.add(rows)
    return index


def lists_for(count: int) -> int:
    return 1 if count < 256 else math.isqrt(count)


def rows_of(index: Any, slots: Ids) -> Any:
    if not len(slots):
        floats = isinstance(index, faiss.IndexFlat)
        return (
            np.empty((0, index.d), np.float32) if floats else np.empty((0, index.d // 8), np.uint8)
        )
    if isinstance(index, faiss.IndexFlat):
        return index.reconstruct_batch(slots)
    if isinstance(index, faiss.IndexBinaryIVF):
        if 8 * len(slots) > index.ntotal:
            return _listed_codes(index)[slots]
        index.make_direct_map(True)
        return np.array([index.reconstruct(slot) for slot in slots.tolist()])
    flat = faiss.downcast_IndexBinary(getattr(index, "storage", index))
    codes: Codes = faiss.rev_swig_ptr(flat.xb.data(), flat.xb.size())
    return codes.reshape(index.ntotal, -1)[slots]


def _listed_codes(index: Any) -> Codes:
    """Not by `reconstruct_n`, which corrupts the heap in FAISS 1.15.0 and earlier."""
    codes = np.empty((index.ntotal, index.code_size), np.uint8)
    for number in range(index.nlist):
        if size := index.invlists.list_size(number):
            slots = faiss.rev_swig_ptr(index.invlists.get_ids(number), size)
            listed = faiss.rev_swig_ptr(index.invlists.get_codes(number), size * index.code_size)
            codes[slots] = listed.reshape(size, -1)
    return codes


def shortlist(index: Any, asked: Any, count: int, share: float, wanted: Any) -> Ids:
    """Up to `count` slots for each query, among those that the bool array `wanted` marks."""
    chosen: dict[str, Any] = {}
    inverted = isinstance(index, faiss.IndexBinaryIVF)
    if wanted is not None and not inverted:
        chosen["sel"] = faiss.IDSelectorBitmap(np.packbits(wanted, bitorder="little"))
    # The graph and the lists must look further to meet as many wanted rows.
    wider = count if wanted is None else min(index.ntotal, int(count / wanted.mean()))
    if inverted:
        probes = max(1, min(index.nlist, math.ceil(share * index.nlist * wider / count - 1e-9)))
        params, count = faiss.SearchParametersIVF(nprobe=probes), wider
    elif isinstance(index, faiss.IndexBinaryHNSW):
        params = faiss.SearchParametersHNSW(efSearch=wider, **chosen)
    else:
        params = faiss.SearchParameters(**chosen) if chosen else None
    slots: Ids = index.search(asked, count, params=params)[1]
    slots[(slots < 0) | (slots >= index.ntotal)] = -1
    if wanted is not None and inverted:  # which takes no selector
        slots[~wanted[slots]] = -1
    return slots
