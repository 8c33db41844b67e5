"""Queries a second at equal recall@10, after exact rescoring.

Every contender, meanbit too, gets its fastest setting among those that reach the recall on the
scored queries. The row "meanbit, tuned" has only what `tune` chose from the known queries.
"""

import re
import sys
import time
from bisect import bisect_left
from functools import partial

from benchmarks.common import table
from benchmarks.peers_indexes import Faiss, Hnsw, Meanbit, Rabitqlib, Turbovec, ladder
from meanbit.core.arrays.exact import recall
from meanbit.core.arrays.parallel import cores

TARGETS = (0.95, 0.99)
MODES = [(threads, singly) for threads in (1, 2) for singly in (False, True)]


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


def rate(search, queries, singly, repeats=3):
    calls = [queries[row : row + 1] for row in range(len(queries))] if singly else [queries]
    times = []
    while len(times) < repeats and sum(times) < 0.25:
        start = time.perf_counter()
        for call in calls:
            search(call)
        times.append(time.perf_counter() - start)
    return len(queries) / min(times)


def best_rates(contender, dataset, target):
    """For each depth the fewest probes that reach `target`; then the best rates over those."""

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
    return [
        rate(contender.searcher(depth, chosen, threads), dataset.queries, singly, 7)
        for threads, singly in MODES
    ]


def report(dataset, match=""):
    rows, results = len(dataset.corpus), {target: [] for target in TARGETS}

    def built(build):
        start = time.perf_counter()
        return build(), time.perf_counter() - start

    def record(contender, seconds):
        size = contender.nbytes / rows
        for target in TARGETS:
            rates = best_rates(contender, dataset, target)
            results[target].append((contender.name, size, seconds, rates))
            print(target, *results[target][-1], file=sys.stderr)

    Meanbit(dataset.first(2000))  # Compiles, if the cache is cold.
    ours, seconds = built(partial(Meanbit, dataset))
    for target in TARGETS:
        tuning = built(partial(ours.index.tune, target, dataset.known))[1]
        rates = []
        for ours.index.threads, singly in MODES:
            rates.append(rate(ours.index.search, dataset.queries, singly, 7))
        found = recall(dataset.truth, ours.index.search(dataset.queries)[1])
        name = f"meanbit, tuned (recall {found:.3f})"
        results[target].append((name, ours.nbytes / rows, seconds + tuning, rates))
    record(ours, seconds)
    del ours
    for name, build in contenders(dataset):
        if re.search(match, name):
            record(*built(build))

    for target, found in results.items():
        print(f"\n{dataset.name}: queries a second at recall@10 >= {target}\n")
        modes = [f"{'singly' if singly else 'batch'}, {threads} thr." for threads, singly in MODES]
        table(
            ["index", "RAM, B a vector, all in", "build, s", *modes],
            [
                [name, f"{size:,.0f}", f"{seconds:.1f}", *(f"{r:,.0f}" for r in rates or [0] * 4)]
                for name, size, seconds, rates in found
            ],
        )
        peers = [
            rates for name, *_, rates in found[2:] if rates and name[:4] not in ("HNSW", "turb")
        ]
        if peers and found[1][3]:
            ratios = [ours / max(rates) for ours, *rates in zip(found[1][3], *peers, strict=True)]
            print("\nmeanbit / fastest 1-bit peer:", ", ".join(f"{ratio:.2f}" for ratio in ratios))
