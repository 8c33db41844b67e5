"""The time of each call of the FAISS wrapper beside IndexFlatIP, and of reading each file format.

python -m benchmarks.faiss_calls FILE.npz --rows 1000 100000 [--layouts flat index ...] [--files]
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import faiss
import numpy as np

import meanbit
from benchmarks.common import load, synthetic, table
from meanbit.adapters.faiss import read_index, wrap, write_index
from meanbit.adapters.files import open_vectors
from meanbit.core.arrays.exact import ExactSearch, recall

LAYOUTS = {
    "flat": None,
    "index": ("original", "allocated", None),
    "floats": ("centred", None, None),
    "binary-flat": ("original", "rotated", "binary-flat"),
    "binary-ivf": ("original", "rotated", "binary-ivf"),
    "binary-hnsw": ("original", "rotated", "binary-hnsw"),
}


def milliseconds(call, times=1):
    """The median of up to `times` calls, each given its number. Slow calls get three."""
    spent = []
    while len(spent) < times and (len(spent) < 3 or sum(spent) < 0.5):
        start = time.perf_counter()
        call(len(spent))
        spent.append(time.perf_counter() - start)
    return 1000 * statistics.median(spent)


def measure(dataset, layout, folder):
    corpus, queries, path = dataset.corpus, dataset.queries, str(folder / layout)
    index, save, read = faiss.IndexFlatIP(corpus.shape[1]), faiss.write_index, faiss.read_index
    score = np.inner
    if LAYOUTS[layout]:
        scores, codec, kind = LAYOUTS[layout]
        known = dataset.known if codec else None
        space = meanbit.fit(dataset.sample, scores=scores, metric="dot", codec=codec, queries=known)
        index, save, read = wrap(index, space, kind=kind), write_index, read_index
        score = space.score
        warm = wrap(faiss.IndexFlatIP(space.dim), space, kind=kind)  # loads the compiled kernels
        warm.add(corpus[:1000])
        warm.search(queries[:1], 10)
    times = {"add all": milliseconds(lambda _: index.add(corpus))}
    times["tune"] = milliseconds(lambda _: LAYOUTS[layout] and index.tune(0.95, dataset.known))
    times["save"] = milliseconds(lambda _: save(index, path))
    index = None
    times["open"] = milliseconds(lambda _: read(path), 3)
    index = read(path)
    truth = ExactSearch(queries[:200], 10, score).add(corpus).rows
    times["recall@10"] = recall(truth, index.search(queries[:200], 10)[1])
    times["search one"] = milliseconds(lambda i: index.search(queries[i : i + 1], 10), 200)
    times["search 100"] = milliseconds(lambda _: index.search(queries[:100], 10), 5)
    for name, share in (("50%", 0.5), ("0.1%", 0.001)):
        chosen = np.flatnonzero(np.random.default_rng(0).random(len(corpus)) < share)
        params = faiss.SearchParameters(sel=faiss.IDSelectorBatch(chosen))
        times[f"selector, {name}"] = milliseconds(
            lambda i, params=params: index.search(queries[i : i + 1], 10, params=params), 50
        )
    radius = float(np.median(index.search(queries[:20], 10)[0][:, -1]))
    times["range search"] = milliseconds(
        lambda i: index.range_search(queries[i : i + 1], radius), 50
    )
    times["reconstruct"] = milliseconds(lambda i: index.reconstruct(i), 200)
    times["add one"] = milliseconds(lambda i: index.add(queries[i : i + 1]), 200)
    times["remove one"] = milliseconds(lambda i: index.remove_ids(np.array([i])), 50)
    times["save again"] = milliseconds(lambda _: save(index, path))
    return times


def file_rates(vectors, folder):
    import pandas as pd

    lists = pd.DataFrame({"id": range(len(vectors)), "embedding": list(vectors)})
    np.savez(folder / "v.npz", vectors)
    lists.to_parquet(folder / "v.parquet")
    np.savetxt(folder / "v.csv", vectors, "%.8g", ",")
    with (folder / "v.jsonl").open("w") as file:
        file.writelines(json.dumps({"embedding": row.tolist()}) + "\n" for row in vectors)
    peers = {
        "npz": lambda path: np.load(path)["arr_0"],
        "parquet": lambda path: np.stack(pd.read_parquet(path)["embedding"]),
        "csv": lambda path: pd.read_csv(path, header=None).to_numpy(),
        "jsonl": lambda path: np.stack(pd.read_json(path, lines=True)["embedding"]),
    }
    for suffix, peer in peers.items():
        path = folder / f"v.{suffix}"
        spent = [milliseconds(lambda _, f=f, p=path: f(p), 3) for f in (open_vectors, peer)]
        yield [f"`.{suffix}`", *(f"{len(vectors) / each * 1000:,.0f}" for each in spent)]


def shown(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.01 else f"{value:.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--rows", nargs="+", type=int, default=[1000, 100_000])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--files", action="store_true", help="time the file readers instead")
    arguments = parser.parse_args()
    faiss.omp_set_num_threads(1)
    real = load(arguments.file)
    for count in arguments.rows:
        dataset = real.first(count) if count <= len(real.corpus) else synthetic(real, count)
        with tempfile.TemporaryDirectory() as name:
            if arguments.files:
                header = [f"{count:,} rows", "Rows a second", "NumPy or pandas"]
                table(header, list(file_rates(dataset.corpus, Path(name))))
                continue
            columns = [measure(dataset, layout, Path(name)) for layout in arguments.layouts]
        rows = [[call, *(shown(column[call]) for column in columns)] for call in columns[0]]
        table([f"{count:,} rows, ms", *arguments.layouts], rows)


if __name__ == "__main__":
    main()
