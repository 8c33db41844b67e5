"""Both Chroma layouts beside plain Chroma, on the embedded engine.

    python -m benchmarks.chroma FILE.npz [--rows N] [--dim D] [--code-bytes N] [--keep FOLDER]

Each store is written, and its RAM measured, in a process of its own. Queries are timed in one
process, the layouts taking turns. `--rows` past the file's, or `--dim`, gives synthetic rows.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import meanbit
from benchmarks.common import load, synthetic, table
from integration.chroma.support import embedded, names
from meanbit.adapters.chroma import wrap
from meanbit.adapters.chroma.migration.store import store_of
from meanbit.core.arrays.exact import ExactSearch, recall
from meanbit.migrate import tune

BATCH = 2000


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def create(client, space):
    if space is None:
        return client.create_collection(
            "docs", None, {"hnsw": {"space": "cosine"}}, embedding_function=None
        )
    return wrap(client).create_collection("docs", embedding_function=None, space=space)


def open_docs(client, layout):
    return (client if layout == "plain" else wrap(client)).get_collection("docs")


def write(folder, layout):
    corpus = np.load(folder / "corpus.npy")
    space = None if layout == "plain" else meanbit.load(folder / f"{layout}.space")
    with embedded(folder / f"{layout}-tiny") as client:
        create(client, space).add(names(1000), corpus[:1000])
    with embedded(folder / layout) as client:
        docs, add, spent = create(client, space), client._server._add, []

        def timed_add(**arguments):
            start = time.perf_counter()
            add(**arguments)
            spent.append(time.perf_counter() - start)

        client._server._add, start = timed_add, time.perf_counter()
        for row in range(0, len(corpus), BATCH):
            part = corpus[row : row + BATCH]
            docs.add(names(len(part), row), part)
        rate, alone = len(corpus) / (time.perf_counter() - start), len(corpus) / sum(spent)
    (folder / f"{layout}.json").write_text(json.dumps(f"{rate:,.0f} ({alone:,.0f})"))


def memory(folder, layout, queries):
    """Resident bytes with 1,000 records, what the whole store adds, and the time to a first hit."""
    tiny = embedded(folder / f"{layout}-tiny")
    open_docs(tiny, layout).query(queries[:2])
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    docs = open_docs(embedded(folder / layout), layout)
    docs.query(queries[0])
    opening = time.perf_counter() - start
    for query in queries:
        docs.query(query)
    return before, psutil.Process().memory_info().rss - before, opening


def build(folder, data, layout):
    if layout != "plain":
        size = layout.partition("-")[2]
        settings = {"scores": "original", "code_bytes": int(size)} if size else {}
        settings = settings or {"scores": "centred", "codec": None}
        meanbit.fit(data.sample, queries=data.known, **settings).save(folder / f"{layout}.space")
    apart(write, folder, layout)


def found(docs, queries):
    return np.array(docs.query(queries, include=[])["ids"], int)


def median_times(calls, queries):
    """Milliseconds for each call, taking turns."""
    times = {name: [] for name in calls}
    for query in queries:
        for name, call in calls.items():
            start = time.perf_counter()
            call(query)
            times[name].append(time.perf_counter() - start)
    return {name: 1000 * np.median(each) for name, each in times.items()}


def measure(folder, data, layouts):
    used = {layout: apart(memory, folder, layout, data.queries[:100]) for layout in layouts}
    clients = {layout: embedded(folder / layout) for layout in layouts}
    docs = {layout: open_docs(client, layout) for layout, client in clients.items()}
    count, quality, candidates = len(data.corpus), {}, {}
    for layout in layouts:
        truth = data.truth
        if layout.startswith("compact"):
            tune(clients[layout], "docs", queries=data.known, recall=max(0.95, quality["plain"]))
            candidates[layout] = store_of(clients[layout]).open("docs").candidates(10)
        elif layout == "centred":
            space = docs[layout].space
            truth = ExactSearch(data.queries, 10, space.score).add(data.corpus).rows
            reply = docs[layout].query(data.queries[:100], include=["distances"])
            hits = zip(data.queries, np.array(reply["ids"], int), reply["distances"], strict=False)
            gap = max(np.abs(1 - space.score(q, data.corpus[i]) - d).max() for q, i, d in hits)
            print(f"centred distances differ from NumPy's by at most {gap:.1e}")
        quality[layout] = recall(truth, found(docs[layout], data.queries))

    calls = {layout: docs[layout].query for layout in layouts}
    for layout, wanted in candidates.items():
        bare, random = clients[layout].get_collection("docs"), np.random.default_rng(0)
        lists = iter(
            [random.choice(count, wanted, replace=False).astype(str).tolist() for _ in data.queries]
        )
        calls[f"{layout} fetch"] = lambda _, bare=bare, lists=lists: bare.get(next(lists))
    if "centred" in layouts:
        # The same search without the wrapper, since the two graphs differ too.
        form, engine = docs["centred"]._client.state.form, clients["centred"].get_collection("docs")
        prepared = iter(form.queries(data.queries)[::-1])
        calls["centred fetch"] = lambda _: engine.query(next(prepared))
    times = median_times(calls, data.queries[:400])

    rows = []
    for layout in layouts:
        fixed, grown, opening = used[layout]
        disk = sum(path.stat().st_size for path in (folder / layout).rglob("*") if path.is_file())
        fetch = f" ({times[f'{layout} fetch']:.2f})" if layout != "plain" else ""
        rows.append(
            [
                layout,
                f"{grown / count:,.0f}",
                f"{fixed / 1e6:.0f}",
                f"{quality[layout]:.3f}",
                candidates.get(layout, ""),
                f"{times[layout]:.2f}{fetch}",
                json.loads((folder / f"{layout}.json").read_text()),
                f"{disk / count:,.0f}",
                f"{opening:.1f}",
            ]
        )
    header = "layout|RAM, B a record|fixed RAM, MB|recall@10|candidates|query, ms (engine alone)"
    table(
        [*header.split("|"), "writes a second (engine alone)", "disk, B a record", "opening, s"],
        rows,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--dim", type=int)
    parser.add_argument("--code-bytes", type=int, nargs="*", help="default: dim / 8")
    parser.add_argument("--no-centred", action="store_true")
    parser.add_argument(
        "--keep", type=Path, help="keep the stores here, and reuse those that exist"
    )
    parser.add_argument("--only-write", action="store_true", help="with --keep: measure later")
    options = parser.parse_args()
    data = load(options.file)
    if options.dim or (options.rows or 0) > len(data.corpus):
        data = synthetic(data, options.rows, options.dim)
    elif options.rows:
        data = data.first(options.rows)
    sizes = [data.corpus.shape[1] // 8] if options.code_bytes is None else options.code_bytes
    layouts = ["plain", *["centred"] * (not options.no_centred), *(f"compact-{s}" for s in sizes)]
    print(data.name, data.corpus.shape)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        np.save(folder / "corpus.npy", data.corpus)
        for layout in layouts:
            if not (folder / f"{layout}.json").exists():
                build(folder, data, layout)
        if not options.only_write:
            measure(folder, data, layouts)


if __name__ == "__main__":
    main()
