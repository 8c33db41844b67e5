"""Index with its vectors out of the page cache, and under filters beside FAISS's IVF. Linux only.

python -m benchmarks.serving FILE.npz [--rows 100000 1000000] [--only cold|filters]
"""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

import faiss
import numpy as np

import meanbit
from benchmarks.common import load, synthetic, table
from benchmarks.peers_indexes import ladder, training_rows
from benchmarks.speed_calls import seconds, shown
from meanbit.core.arrays.exact import ExactSearch, recall


def bytes_read():
    return int(Path("/proc/self/io").read_text().split("read_bytes: ")[1].split()[0])


def cold(data, index):
    with tempfile.TemporaryDirectory() as folder:
        index.save(folder)
        times, sizes = [], []
        for query in data.queries[:100]:
            index.release()
            with next(Path(folder).glob("vectors-*")).open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            before = bytes_read()
            times.append(seconds(index.search, [query]))
            sizes.append(bytes_read() - before)
        warm = min(seconds(index.search, data.queries) for _ in range(5))
    each = np.median(sizes) / index.tuning.candidates
    return [[f"{len(index):,}", shown(warm), shown(np.median(times)), f"{each / 1e3:,.1f} kB"]]


def timed(search, queries, truth):
    """Recall, and the time of one query alone."""
    found = np.concatenate([search(query[None])[1] for query in queries])
    return recall(truth, found), min(seconds(search, queries[:, None]) for _ in range(2))


def fastest_ivf(ivf, allowed, queries, truth):
    selector = faiss.IDSelectorBitmap(np.packbits(allowed, bitorder="little"))
    for probes in ladder(4, ivf.nlist, 1.25):
        params = faiss.SearchParametersIVF(sel=selector, nprobe=probes)
        if recall(truth, ivf.search(queries, 10, params=params)[1]) >= 0.95:
            break
    return timed(partial(ivf.search, k=10, params=params), queries, truth)


def filters(data, index):
    rows, queries, lists = data.corpus, data.queries[:200], int(4 * len(data.corpus) ** 0.5)
    ivf = faiss.index_factory(rows.shape[1], f"IVF{lists},Flat", faiss.METRIC_L2)
    ivf.cp.niter = 10
    ivf.train(training_rows(data, lists))
    ivf.add(rows)
    faiss.omp_set_num_threads(1)
    by_chance, by_topic = np.random.default_rng(0).random(len(rows)), -(rows @ rows[0])
    cases = [("at random", by_chance, share) for share in (0.001, 0.01, 0.1, 0.5, 0.9)]
    for name, order, share in [*cases, ("of one topic", by_topic, 0.1)]:
        allowed = order <= np.quantile(order, share)
        ids = np.flatnonzero(allowed)
        truth = ids[ExactSearch(queries, 10, lambda q, x: q @ x.T).add(rows[ids]).rows]
        results = [
            timed(partial(index.search, allow=ids), queries, truth),
            timed(partial(index.search, allow=meanbit.Filter(ids)), queries, truth),
            fastest_ivf(ivf, allowed, queries, truth),
        ]
        cells = [f"{shown(time)} ({reached:.3f})" for reached, time in results]
        yield [f"{len(rows):,}", f"{share:.1%} {name}", *cells]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--only", choices=["cold", "filters"])
    options = parser.parse_args()
    real = load(options.file)
    parts = {
        cold: ["rows", "warm", "cold", "read for a candidate"],
        filters: ["rows", "allowed", "ids", "`Filter`", "FAISS IVF, bitmap"],
    }
    results = {part: [] for part in parts if options.only in (None, part.__name__)}
    for rows in options.rows:
        data = synthetic(real, rows)
        index = meanbit.Index(meanbit.fit(data.sample, scores="original", queries=data.known))
        index.add(data.corpus)
        index.tune(queries=data.known)
        for part, lines in results.items():
            lines.extend(part(data, index))
    for part, lines in results.items():
        table(parts[part], lines)


if __name__ == "__main__":
    main()
