"""Queries a second at equal recall@10, after exact rescoring.

Each peer gets its fastest setting among those that reach the recall on the scored queries. meanbit
has only what `tune` chose from the known ones. All search on one thread, and build on every core.
"""

import re
import sys
import time
from bisect import bisect_left
from copy import deepcopy
from functools import partial

import numpy as np

from benchmarks.common import table
from benchmarks.peers_indexes import (
    Faiss,
    Hnsw,
    Lorann,
    Meanbit,
    Rabitqlib,
    Scann,
    SymphonyQG,
    Turbovec,
    ladder,
)
from meanbit.core.arrays.exact import recall
from meanbit.core.arrays.parallel import cores

TARGETS = (0.95, 0.99)


def contenders(dataset):
    rows, dim = dataset.corpus.shape
    counts = [count for count in (256, 512, 1024, 2048, 4096) if rows / 2000 < count < rows / 70]
    codes = (f"PQ{dim // 4}x4fs", "RaBitQfs")
    for code in codes:
        yield f"RR{dim},{code}", partial(Faiss, dataset, f"RR{dim},{code}")
    for lists in counts[-2:]:
        for code in (*codes, f"PQ{dim // 4}x4fsr"):
            name = f"RR{dim},IVF{lists},{code}"
            yield name, partial(Faiss, dataset, name, lists)
        for bits in (1, 32):
            yield f"rabitqlib IVF{lists} {bits}", partial(Rabitqlib, dataset, lists, bits)
    name = f"OPQ{dim // 4},IVF{counts[-1] if counts else 64},PQ{dim // 4}x4fs"
    yield name, partial(Faiss, dataset, name, counts[-1] if counts else 64)
    yield Turbovec.name, partial(Turbovec, dataset)
    yield Hnsw.name, partial(Hnsw, dataset)
    for bits, centred in (8, False), (8, True), (32, True):
        yield (
            f"SymphonyQG {bits} {'centred' if centred else 'raw'}",
            partial(SymphonyQG, dataset, bits, centred),
        )
    yield Scann.name, partial(Scann, dataset)
    for kept in dim // 2, None:
        yield f"LoRANN {kept or dim}", partial(Lorann, dataset, kept)


def rate(search, queries, singly, repeats=3):
    calls = [queries[row : row + 1] for row in range(len(queries))] if singly else [queries]
    times = []
    while len(times) < repeats and sum(times) < 0.25:
        start = time.perf_counter()
        for call in calls:
            search(call)
        times.append(time.perf_counter() - start)
    return len(queries) / min(times)


def best_setting(contender, dataset, target):
    """For each depth the fewest probes that reach `target`; then the fastest of those."""

    def reaches(depth, probes):
        found = contender.searcher(depth, probes, cores())(dataset.queries)
        return recall(dataset.truth, found) >= target

    depths = getattr(contender, "depths", ladder(10, 2000, 1.25))
    probes, timed = list(contender.probes), []
    for depth in depths[bisect_left(depths, True, key=lambda d: reaches(d, probes[-1])) :]:
        probes = probes[: bisect_left(probes[:-1], True, key=partial(reaches, depth)) + 1]
        speed = rate(contender.searcher(depth, probes[-1], 1), dataset.queries, singly=False)
        timed.append((speed, depth, probes[-1]))
        if speed < 0.9 * max(timed)[0] or len(probes) == 1:
            break
    if not timed:
        return None
    _, depth, chosen = max(timed)
    return contender.searcher, depth, chosen


def report(dataset, match=""):
    """All are built first, and then timed in turns, since the machine's speed drifts."""
    rows, searches = [], []

    def built(build):
        start = time.perf_counter()
        contender = build()
        seconds, size = time.perf_counter() - start, contender.nbytes
        rows.append(
            [contender.name, f"{size / len(dataset.corpus):,.0f}" if size else "", f"{seconds:.1f}"]
        )
        print(*rows[-1], file=sys.stderr, flush=True)
        return contender

    Meanbit(dataset.first(9000), 2)  # Compiles, if the cache is cold.
    for copies in 1, 2:
        index, tuned = built(partial(Meanbit, dataset, copies)).index, []
        for target in TARGETS:
            index.tune(target, dataset.known)
            tuned.append(deepcopy(index))
            tuned[-1].threads = 1
        found = (recall(dataset.truth, each.search(dataset.queries)[1]) for each in tuned)
        rows[-1][0] += f" ({', '.join(f'{each:.3f}' for each in found)})"
        searches.append([each.search for each in tuned])
    for name, build in contenders(dataset):
        if re.search(match, name):
            contender = built(build)
            settings = (best_setting(contender, dataset, target) for target in TARGETS)
            searches.append([best and partial(on_one_thread, *best) for best in settings])

    def timed(search, singly, is_peer):
        return rate(search() if is_peer else search, dataset.queries, singly) if search else 0

    turns = [
        [
            [timed(s, singly, at > 1) for s in each for singly in (False, True)]
            for at, each in enumerate(searches)
        ]
        for _ in range(3)
    ]
    rates = np.median(turns, 0)
    for row, found in zip(rows, rates, strict=True):
        row += [f"{each:,.0f}" if each else "not reached" for each in found]
    for at in (0, 1) if len(rates) > 2 else ():
        ratios = rates[at] / rates[2:].max(0)
        rows.append(
            [
                f"{['One copy', 'Two copies'][at]} / the fastest peer",
                "",
                "",
                *(f"{r:.2f}" for r in ratios),
            ]
        )
    modes = [f"{target}: {mode}" for target in TARGETS for mode in ("batch", "singly")]
    table([dataset.name, "RAM, B a row", "Build, s", *modes], rows)


def on_one_thread(searcher, depth, probes):
    return searcher(depth, probes, 1)
