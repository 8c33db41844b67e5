"""Index out of the page cache, under filters beside FAISS's IVF, and under writes. Linux only.

python -m benchmarks.serving FILE.npz [--rows N] [--copies 2] [--only cold filters writes]
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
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
            for path in Path(folder).glob("vectors-*"):
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            before = bytes_read()
            times.append(seconds(index.search, [query]))
            sizes.append(bytes_read() - before)
        warm = min(seconds(index.search, data.queries) for _ in range(5))
    each = np.median(sizes) / index.tuning.candidates
    return [[f"{len(index):,}", shown(warm), shown(np.median(times)), f"{each / 1e3:,.1f} kB"]]


def bytes_written():
    return int(Path("/proc/self/io").read_text().split("wchar: ")[1].split()[0])


def writes(data, tuned):
    """One thread searches, and another adds 1,000 rows a second until it has tuned itself again."""
    rows, half = data.corpus, int(0.48 * len(data.corpus))
    index, written = meanbit.Index(tuned.space, copies=tuned.copies), []
    index.add(rows[:half])
    index.tune(queries=data.known)
    index.add(rows[half : 2 * half - 2000])

    def write():
        while index.tuning.rows == half or len(index) < len(rows):
            first = len(index) if len(index) < len(rows) else 500 * len(written) % half
            ids = np.arange(first, min(first + 500, len(rows)))
            written.append(seconds(lambda _, ids=ids: index.upsert(rows[ids], ids)))
            time.sleep(0.5)

    with ThreadPoolExecutor(1) as pool, tempfile.TemporaryDirectory() as folder:
        index.search(data.queries[0])
        writer, searches, found = pool.submit(write), [], []
        while not writer.done():
            searches += [seconds(index.search, [query]) for query in data.queries]
            found.append(
                recall(data.truth, index.search(data.queries)[1]) if len(index) == len(rows) else 1
            )
        writer.result()
        index.save(folder)
        index.remove([len(rows) // 3])
        before, saving = bytes_written(), seconds(index.save, [folder])
    times = *np.quantile(searches, [0.5, 0.99]), max(written)
    return [
        [
            *map(shown, times),
            f"{min(found):.3f}",
            f"{shown(saving)}, {(bytes_written() - before) / 1e6:.0f} MB",
        ]
    ]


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
    parser.add_argument("--rows", type=int, help="more than the file has are derived from it")
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--only", nargs="+", default=["cold", "filters", "writes"])
    options = parser.parse_args()
    data = synthetic(load(options.file), options.rows) if options.rows else load(options.file)
    parts = {
        cold: ["Rows", "Warm", "Cold", "Read for a candidate"],
        filters: ["Rows", "Allowed", "A list of ids", "`Filter`", "FAISS IVF, bitmap"],
        writes: [
            "Median search",
            "99th percentile",
            "Slowest write",
            "Least recall",
            "Saving one removal",
        ],
    }
    space = meanbit.fit(data.sample, scores="original", queries=data.known)
    index = meanbit.Index(space, copies=options.copies)
    if options.only != ["writes"]:
        index.add(data.corpus)
        index.tune(queries=data.known)
    for part, header in parts.items():
        if part.__name__ in options.only:
            table(header, list(part(data, index)))


if __name__ == "__main__":
    main()
