"""Chroma through the wrapper and the LangChain store, beside plain Chroma, with default settings.

    python -m benchmarks.chroma FILE.npz [--rows N] [--dim D] [--layouts ...] [--http] [--keep DIR]

Records have a short document and two metadata keys. The layouts take turns at every batch and
call. Opening and RAM are measured in a new process. `--rows` past the file's, or `--dim`, gives
derived rows.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import chromadb
import langchain_chroma
import numpy as np
from langchain_core.embeddings import Embeddings

import meanbit
from benchmarks.common import Dataset, load, synthetic, table
from integration.chroma.support import HOST, embedded, names, serving, settings
from meanbit.adapters.chroma import wrap
from meanbit.adapters.langchain.chroma import Chroma
from meanbit.core.arrays.exact import ExactSearch, recall
from meanbit.migrate import tune

BATCH = 5000
SPACES = {
    "centred": {"scores": "centred", "codec": None},
    "compact": {"scores": "original"},
    "servable": {"scores": "original"},
}
OPENING = """
import sys, time, chromadb, numpy, psutil
folder, layout, port = sys.argv[1:]
queries, start = numpy.load(f"{folder}/queries.npy")[:100], time.perf_counter()
quiet = chromadb.Settings(anonymized_telemetry=False)
if port:
    client = chromadb.HttpClient("127.0.0.1", int(port), settings=quiet)
else:
    client = chromadb.PersistentClient(f"{folder}/{layout}", quiet)
if layout != "plain":
    from meanbit.adapters.chroma import wrap
    client = wrap(client)
docs = client.get_collection("docs")
docs.query(queries[0])
print(time.perf_counter() - start)
for query in queries:
    docs.query(query)
memory = psutil.Process().memory_info()
print(memory.rss - memory.shared)
"""


def dataset(folder, options):
    if not (folder / "queries.npy").exists():
        data = load(options.file)
        if options.dim or (options.rows or 0) > len(data.corpus):
            data = synthetic(data, options.rows, options.dim)
        np.save(folder / "corpus.npy", data.corpus[: options.rows])
        np.save(folder / "queries.npy", data.all_queries)
    return Dataset("", np.load(folder / "corpus.npy", "r"), np.load(folder / "queries.npy"))


def records(numbers):
    tags = [{"half": n % 2, "tenant": n % 1000} for n in numbers]
    return tags, [f"text number {n}" for n in numbers]


def build(folder, data, layouts, seconds):
    """Each layout's records a second. None if `seconds` ran out; another run then goes on."""
    file, deadline = folder / "written.json", time.monotonic() + seconds
    done, docs = json.loads(file.read_text()) if file.exists() else {}, {}
    with ExitStack() as stack:
        for layout in layouts:
            if done.setdefault(layout, [0, 0])[0] == len(data.corpus):
                continue
            client, space = stack.enter_context(embedded(folder / layout)), {}
            if layout != "plain":
                client = wrap(client, servable=layout == "servable")
            if layout != "plain" and not done[layout][0]:
                space = {"space": meanbit.fit(data.sample, queries=data.known, **SPACES[layout])}
            cosine = {"hnsw": {"space": "cosine"}}
            docs[layout] = client.get_or_create_collection(
                "docs", None, cosine, None, None, **space
            )
            docs[layout].query(data.known[0])
        for first in range(0, len(data.corpus), BATCH):
            rows = np.array(data.corpus[first : first + BATCH])
            for layout in (each for each in docs if done[each][0] == first):
                columns, start = records(range(first, first + len(rows))), time.perf_counter()
                docs[layout].add(names(len(rows), first), rows, *columns)
                done[layout] = [first + len(rows), done[layout][1] + time.perf_counter() - start]
                file.write_text(json.dumps(done))
            if time.monotonic() > deadline:
                return print(f"written so far: {done}")
    if "servable" in docs:
        # As `migrate` leaves it. A collection in the folder needs no such step.
        tune(f"chroma:{folder}/servable", "docs", queries=data.known, recall=0.98)
    return {layout: rows / spent for layout, (rows, spent) in done.items()}


class Given(Embeddings):
    """A model that takes no time."""

    def __init__(self, vectors):
        self.vectors = itertools.cycle(vectors.tolist())

    def embed_documents(self, texts):
        return [next(self.vectors) for _ in texts]

    def embed_query(self, text):
        return next(self.vectors)


def calls(docs, store, data):
    """By name: how often to make each call, and the call, which takes a number."""
    queries, extra = data.queries, itertools.count(len(data.corpus))
    same = {"tenant": 999}

    def add_texts(count):
        numbers = [next(extra) for _ in range(count)]
        store.add_texts(*records(numbers)[::-1], ids=[f"new {n}" for n in numbers])

    def add_rows(count):
        numbers = [next(extra) for _ in range(count)]
        vectors = np.array(store.embeddings.embed_documents(numbers), np.float32)
        docs.add([f"new {n}" for n in numbers], vectors, *records(numbers))

    def new_half(n):
        return {"$and": [{"half": 1}, {"tenant": {"$ne": 1 + 2 * n}}]}

    def filtered(where):
        return lambda n: docs.query(queries[n], where=where(n))

    return {
        "one query": (300, lambda n: docs.query(queries[n % len(queries)])),
        "32 at once": (20, lambda n: docs.query(queries[8 * n :][:32])),
        "filter, half match, new": (5, filtered(new_half)),
        "filter, half match, repeated": (5, filtered(lambda _: {"half": 1})),
        "filter, 5% match, new": (5, filtered(lambda n: {"tenant": {"$lt": 50 + n}})),
        "filter, 5% match, repeated": (5, filtered(lambda _: {"tenant": {"$lt": 50}})),
        "filter, 0.1% match, new": (5, filtered(lambda n: {"tenant": n})),
        "filter, 0.1% match, repeated": (5, filtered(lambda _: same)),
        "add one": (40, lambda n: docs.add([f"one {n}"], queries[n], *records([n]))),
        "LangChain: one query": (300, lambda _: store.similarity_search("", 10)),
        "LangChain: 0.1%, repeated": (5, lambda _: store.similarity_search("", 10, same)),
        "LangChain: add one": (40, lambda _: add_texts(1)),
        "add 2,000": (3, lambda _: add_rows(2000)),
        "LangChain: add 2,000": (3, lambda _: add_texts(2000)),
    }


def median_times(count, turns):
    times = np.empty((count, len(turns)))
    for number, (turn, call) in itertools.product(range(count), enumerate(turns)):
        start = time.perf_counter()
        call(number)
        times[number, turn] = time.perf_counter() - start
    return 1000 * np.median(times, 0)


def measure(folder, data, rates, options, stack):
    about, each_calls, collections = [], [], []
    for layout in options.layouts:
        disk = sum(path.stat().st_size for path in (folder / layout).rglob("*") if path.is_file())
        port = stack.enter_context(serving(folder / layout)) if options.http else ""
        command = [sys.executable, "-c", OPENING, folder, layout, str(port)]
        # The first run fills the system's cache.
        _, said = (subprocess.check_output(command) for _ in range(2))
        opening, ram = map(float, said.split())
        plain = (
            chromadb.HttpClient(HOST, port, settings=settings())
            if port
            else embedded(folder / layout)
        )
        docs = (plain if layout == "plain" else wrap(plain)).get_collection("docs")
        truth, asked = data.truth, data.queries
        if layout == "centred":
            truth = ExactSearch(asked, 10, docs.space.score).add(data.corpus).rows
        found = [docs.query(part, include=[])["ids"] for part in np.array_split(asked, 20)]
        quality = recall(truth, np.concatenate(found).astype(int))
        about.append([f"{quality:.3f}", f"{rates[layout]:,.0f}", f"{disk / len(data.corpus):,.0f}"])
        about[-1] += [f"{opening:.2f}", f"{ram / 1e6:,.0f}"]
        kind = langchain_chroma.Chroma if layout == "plain" else Chroma
        near = data.corpus[:12_000]
        jitter = np.random.default_rng(0).normal(0, 0.3 * near[0].std(), near.shape)
        model = Given(np.vstack([np.resize(asked, (345, near.shape[1])), near + jitter]))
        each_calls.append(calls(docs, kind("docs", model, client=plain), data))
        collections.append(docs)
    labels = ["recall@10", "writes a second", "disk, B a record", "opening, s", "anonymous RAM, MB"]
    rows = list(zip(labels, *about, strict=True))
    for name, (count, _) in each_calls[0].items():
        times = median_times(count, [each[name][1] for each in each_calls])
        rows.append([f"{name}, ms", *(f"{each:,.2f}" for each in times)])
    table([f"{len(data.corpus):,} x {data.corpus.shape[1]}", *options.layouts], rows)
    for docs in collections:
        added = docs.get(offset=len(data.corpus), include=[])["ids"]
        for start in range(0, len(added), BATCH):
            docs.delete(added[start : start + BATCH])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--dim", type=int)
    parser.add_argument("--layouts", nargs="+", default=["plain", "compact"], help=str([*SPACES]))
    parser.add_argument("--http", action="store_true", help="needs servable in place of compact")
    parser.add_argument("--tune", action="store_true", help="tune compact on the known queries")
    parser.add_argument("--keep", type=Path, help="keep the stores here, and reuse them")
    parser.add_argument("--only-write", type=float, metavar="SECONDS", help="with --keep")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(exist_ok=True)
        data = dataset(folder, options)
        rates = build(folder, data, options.layouts, options.only_write or np.inf)
        if options.tune:
            tune(f"chroma:{folder}/compact", "docs", queries=data.known)
        if not options.only_write:
            measure(folder, data, rates, options, stack)


if __name__ == "__main__":
    main()
