"""How an Index's build time, RAM and speed grow with its rows. Rows past the file's are derived.

python -m benchmarks.growth FILE.npz [--rows 100000 1000000 10000000] [--copies 2]

The vectors need room in TMPDIR.
"""

import argparse
import time

import numpy as np

import meanbit
from benchmarks.common import derived, load, peak_memory, table
from benchmarks.speed import rate
from meanbit.core.arrays.exact import ExactSearch, recall, unit


def measured(data, space, size, copies):
    index, adding = meanbit.Index(space, copies=copies), 0
    exact = ExactSearch(data.queries, 10, lambda q, x: q @ x.T)
    with peak_memory() as peaks:
        time.sleep(0.1)
        peaks.append(0)
        for _, part in derived(data.corpus, size, np.random.default_rng(0)):
            exact.add(rows := unit(part))
            start = time.perf_counter()
            index.add(rows)
            adding += time.perf_counter() - start
        start = time.perf_counter()
        index.tune(queries=data.known)
        tuning = time.perf_counter() - start
    index.threads = 1
    found = recall(exact.rows, index.search(data.queries)[1])
    rates = (f"{rate(index.search, data.queries, singly):,.0f}" for singly in (False, True))
    sizes = (f"{each / 1e6:,.0f}" for each in (index.nbytes, peaks[1] - peaks[0]))
    return f"{size:,}", f"{adding:.1f}", f"{tuning:.1f}", *sizes, f"{found:.3f}", *rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000, 10_000_000])
    parser.add_argument("--copies", type=int, default=1)
    options = parser.parse_args()
    data = load(options.file)
    space = meanbit.fit(data.sample, scores="original", queries=data.known)
    measured(data, space, 10_000, options.copies)  # Compiles, if the cache is cold.
    header = "Rows", "add, s", "tune, s", "RAM, MB", "Peak, MB", "Recall", "Batch", "Singly"
    table(header, (measured(data, space, size, options.copies) for size in options.rows))


if __name__ == "__main__":
    main()
