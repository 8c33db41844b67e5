"""Each public call of Space and Index at several sizes, the scan's bandwidth, and start-up.

python -m benchmarks.speed_calls FILE.npz [--rows 1000 100000 1000000] [--only calls|scan|start]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import meanbit
from benchmarks.common import load, synthetic, table

AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi,+bmi2,+popcnt"}
FIRST_SEARCH = """
import meanbit, numpy as np
rows = np.random.default_rng(0).standard_normal((2000, 64))
index = meanbit.Index(meanbit.fit(rows, scores="original"))
index.add(rows), index.search(rows[0]), index.tune(), index.search(rows[0], allow=range(1000))
"""


def seconds(call, items=(None,)):
    start = time.perf_counter()
    for item in items:
        call(item)
    return (time.perf_counter() - start) / len(items)


def shown(time):
    return (
        f"{time * 1e6:,.0f} µs"
        if time < 1e-3
        else f"{time * 1e3:,.1f} ms"
        if time < 1
        else f"{time:.1f} s"
    )


def calls(data):
    rows, queries, made, times = data.corpus, data.queries[:200], {}, {}
    random = np.random.default_rng(0)
    times["`fit`"] = seconds(lambda _: made.update(space=meanbit.fit(rows, scores="original")))
    space = made["space"]
    index, bare = meanbit.Index(space), meanbit.Index(space, rescore=None)
    times["`encode`, all rows"] = seconds(lambda _: made.update(codes=space.encode(rows)))
    times["`add`, all rows"] = seconds(lambda _: index.add(rows))
    bare.add_codes(made["codes"])
    bare.search(queries[0])
    times["first `search`"] = seconds(index.search, queries[:1])
    times["`search`, untuned"] = seconds(index.search, queries)
    times["`search`, `rescore=None`"] = seconds(bare.search, queries)
    times["`tune`"] = seconds(lambda _: index.tune(0.95, data.known))
    times["`search`, tuned"] = seconds(index.search, queries)
    bar = np.median(index.search(queries)[0][:, -1])
    times["`range_search`, about 10 hits"] = seconds(lambda q: index.range_search(q, bar), queries)
    some = random.choice(len(rows), 200, replace=False)
    times["`reconstruct`, one"] = seconds(index.reconstruct, some)
    with tempfile.TemporaryDirectory() as folder:
        times["`save`"] = seconds(index.save, [folder])
        times["`load`"] = seconds(meanbit.Index.load, [folder])
        times["`add`, one"] = seconds(index.add, queries)
        times["`save` after adds"] = seconds(index.save, [folder])
        times["`upsert`, one"] = seconds(lambda i: index.upsert(rows[i], i), some)
        times["`remove`, one"] = seconds(index.remove, some)
        times["`add`, then `search`"] = seconds(lambda q: (index.add(q), index.search(q)), queries)
    return times


def scan(data):
    """A full scan's bytes a second, beside a plain pass over as many bytes."""
    index = meanbit.Index(meanbit.fit(data.sample, scores="original"), None, threads=1)
    index.add(data.corpus)
    size = len(index) * index.space.code_bytes
    plain = np.ones(size // 8, np.uint64)
    reading = min(seconds(np.bitwise_or.reduce, [plain]) for _ in range(30))
    summing = min(seconds(np.max, [plain.view(np.uint8)]) for _ in range(30))
    took = (
        min(seconds(lambda q: index.shortlist(q, 10), [data.queries[:64]]) for _ in range(4)) / 64
    )
    best = min(reading, summing)
    rates = [f"{size / time / 1e9:.0f}" for time in (took, best)]
    return [f"{len(index):,}", shown(took), *rates, f"{best / took:.0%}"]


def start_up():
    def run(program, **variables):
        return seconds(
            lambda _: subprocess.run(
                [sys.executable, "-c", program], env=os.environ | variables, check=True
            )
        )

    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (run(FIRST_SEARCH, NUMBA_CACHE_DIR=cache) for _ in range(2))
    importing = min(run("import meanbit") for _ in range(5))
    table(
        ["new process", "time"],
        [
            ["`import meanbit`", shown(importing)],
            ["fit, add, tune and search, compiling", shown(cold)],
            ["the same, cached", shown(warm)],
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 100_000, 1_000_000])
    parser.add_argument("--only", choices=["calls", "scan", "start"])
    options = parser.parse_args()
    real = load(options.file)
    if options.only in (None, "calls"):
        calls(real.first(1000))  # Loads the kernels.
        columns = [calls(synthetic(real, rows)) for rows in options.rows]
        table(
            ["call", *(f"{rows:,} rows" for rows in options.rows)],
            [[name, *(shown(column[name]) for column in columns)] for name in columns[0]],
        )
    if options.only in (None, "scan"):
        print("\nNUMBA_CPU_NAME:", os.environ.get("NUMBA_CPU_NAME", "this CPU"))
        table(
            ["rows", "a query", "scan, GB/s", "plain read, GB/s", "share"],
            [scan(synthetic(real, rows)) for rows in options.rows],
        )
        if "NUMBA_CPU_NAME" not in os.environ and os.uname().machine == "x86_64":
            again = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--only", "scan"]
            sys.stdout.flush()
            subprocess.run(again, env=os.environ | AVX2, check=True)
    if options.only in (None, "start"):
        start_up()


if __name__ == "__main__":
    main()
