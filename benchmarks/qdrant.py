"""An upgraded Qdrant collection against Qdrant's own 1-bit settings, which take the same RAM.

python -m benchmarks.qdrant search FILE.npz ... [--on edge|rest|grpc] [--rows N] [--keep FOLDER]
python -m benchmarks.qdrant cold FILE.npz ... [--keep FOLDER]
python -m benchmarks.qdrant writes FILE.npz [--on edge|rest|grpc]
python -m benchmarks.qdrant growth FILE.npz [--on edge|rest|grpc] [--rows N]

A server is started from QDRANT_BIN, with Qdrant's defaults. With --keep, `build` makes the
collections beforehand. Both sides are tuned on the known queries, and scored on the others.
"""

import argparse
import gc
import os
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import qdrant_edge as qe
from qdrant_client import models

import meanbit
from benchmarks.common import load, synthetic, table
from integration.qdrant.servers import Cluster
from meanbit.adapters import qdrant
from meanbit.adapters.qdrant.edge.as_edge import to_edge
from meanbit.adapters.qdrant.migration.store import store_of
from meanbit.adapters.qdrant.stored.schema import quantization_config
from meanbit.core.analysis.forecast import split_queries
from meanbit.core.arrays.exact import recall, top_k
from meanbit.core.recall.effort import least_effort, meets, steps
from meanbit.migrate import cutover, migrate, tune

NATIVE, OURS = ("binary", "turbo"), "ours"
TARGET, K, PASSES = 0.95, 10, 3
MOST_MIGRATED = 200_000


def effort(candidates, width):
    codes = models.QuantizationSearchParams(rescore=True, oversampling=(candidates + 0.5) / K)
    return models.SearchParams(hnsw_ef=width, quantization=codes)


class Shards:
    """Each collection is a shard, which is loaded while it is in use."""

    def __init__(self, folder, optimizers=None):
        self.folder, self.optimizers, self.open = folder, optimizers, {}

    def exists(self, name):
        return (self.folder / name).exists()

    def create(self, name, dim, kind=None, **upgraded):
        codes = to_edge(kind and quantization_config(kind))
        params = qe.EdgeVectorParams(
            dim, qe.Distance.Cosine, on_disk=bool(kind), quantization_config=codes
        )
        (self.folder / name).mkdir(parents=True)
        path, config = str(self.folder / name), qe.EdgeConfig(params, optimizers=self.optimizers)
        made = qdrant.create_shard(path, config, **upgraded) if upgraded else None
        self.open[name] = made or qe.EdgeShard.create(path, config)

    def write(self, name, vectors, first):
        build = qdrant.UpdateOperation if hasattr(self.open[name], "space") else qe.UpdateOperation
        listed = [qe.Point(*each) for each in enumerate(vectors.tolist(), first)]
        self.open[name].update(build.upsert_points(listed))

    def settle(self, name):
        self.handle(name).optimize()
        self.handle(name).flush()

    def handle(self, name):
        if name not in self.open:
            self.open[name] = qe.EdgeShard.load(str(self.folder / name))
        if name.startswith(OURS) and not hasattr(self.open[name], "space"):
            self.open[name] = qdrant.wrap(self.open[name], self.folder / name)
        return self.open[name]

    def store(self, name=OURS):
        return self.handle(name), None

    def search(self, name, params=None):
        shard, params = self.handle(name), to_edge(params)
        return lambda q: shard.query(qe.QueryRequest(K, query=qe.Query.Nearest(q), params=params))

    def shares(self, search, queries, wrapped):
        """The seconds in the engine, and those that the wrapper adds."""
        if not wrapped:
            return seconds(search, queries), 0
        with timing(self.handle(OURS)._engine, "on_shard") as inner:
            whole = seconds(search, queries)
        return sum(inner) / len(queries), whole - sum(inner) / len(queries)

    def close(self):
        while self.open:
            self.open.popitem()[1].close()


class Server:
    def __init__(self, folder, grpc):
        self.cluster = Cluster(settings={"storage.storage_path": str(folder.resolve())})
        self.raw = self.cluster.nodes[0].client(grpc=grpc)
        self.wrapped, self.grpc = qdrant.wrap(self.raw), grpc
        self.exists = self.raw.collection_exists

    def create(self, name, dim, kind=None, **upgraded):
        codes = kind and quantization_config(kind)
        params = models.VectorParams(
            size=dim, distance="Cosine", on_disk=bool(kind), quantization_config=codes
        )
        self.wrapped.create_collection(name, params, **upgraded)

    def write(self, name, vectors, first):
        rows = enumerate(vectors.tolist(), first)
        listed = [models.PointStruct(id=row, vector=vector) for row, vector in rows]
        (self.wrapped if name == OURS else self.raw).upsert(name, listed)

    def settle(self, name):
        time.sleep(1)
        store_of(self.raw).open(name).flush(index=True)
        while self.raw.get_collection(name).status != "green":
            time.sleep(0.5)

    def store(self, name=OURS):
        return self.wrapped, name

    def search(self, name, params=None):
        client = self.wrapped if name == OURS else self.raw
        return lambda query: client.query_points(name, query, search_params=params).points

    def shares(self, search, queries, wrapped):
        """The seconds that the server reports for all requests, and those that the wrapper adds."""
        with timing(self.raw, "query_points") as inner:
            added = seconds(search, queries) - sum(inner) / len(queries)
        api = self.raw.grpc_points if self.grpc else self.raw.http.search_api
        with timing(api, "Query" if self.grpc else "query_points", lambda r: r.time) as own:
            seconds(search, queries)
        return sum(own) / len(queries), added * wrapped

    def close(self):
        self.raw.close()
        self.cluster.nodes[0].stop()
        self.cluster.close()


@contextmanager
def timing(owner, method, reported=None):
    times, call = [], getattr(owner, method)

    def timed(*args, **kwargs):
        start = time.perf_counter()
        reply = call(*args, **kwargs)
        times.append(reported(reply) if reported else time.perf_counter() - start)
        return reply

    setattr(owner, method, timed)
    yield times
    setattr(owner, method, call)


def seconds(search, queries):
    """The mean, so that a wrapper's occasional checks count too."""
    start = time.perf_counter()
    for query in queries:
        search(query)
    return (time.perf_counter() - start) / len(queries)


def recalls(search, queries, truth):
    found = ([hit.id for hit in search(query)] for query in queries)
    return np.array([np.isin(true, ids).mean() for true, ids in zip(truth, found, strict=True)])


def fill(engine, name, rows):
    for start in range(0, len(rows), 500):
        engine.write(name, rows[start : start + 500], start)


def build(engine, data):
    for name in (*NATIVE, OURS):
        if engine.exists(name):
            continue
        if name in NATIVE:
            engine.create(name, data.corpus.shape[1], name)
            fill(engine, name, data.corpus)
        elif len(data.corpus) <= MOST_MIGRATED:
            migrated(engine, data)
        else:
            written_upgraded(engine, data)
        engine.settle(name)


def migrated(engine, data):
    """A plain collection that is migrated in place, with every default, and finished."""
    engine.create(OURS, data.corpus.shape[1])
    fill(engine, OURS, data.corpus)
    migrate(*engine.store(), scores="original", in_place=True, queries=data.known)
    cutover(*engine.store())
    qdrant.drop_original_graph(*engine.store())


def written_upgraded(engine, data):
    """A finished collection, without the hours that two cores spend on a graph of the floats."""
    guiding = split_queries(data.known)[0]
    space = meanbit.fit(data.sample, scores="original", codec="rotated", queries=guiding)
    kind = qdrant.best_quantization(space, data.corpus[::50], data.known)
    engine.create(OURS, space.dim, space=space, quantization=kind)
    qdrant.drop_original_graph(*engine.store())
    fill(engine, OURS, data.corpus)
    engine.settle(OURS)
    tune(*engine.store(), queries=data.known)


def tuned(engine, name, data):
    """The candidates and graph width of the quickest setting that passes our own test."""
    asked = split_queries(data.known)[1]
    known, truth = asked.tolist(), top_k(asked @ data.corpus.T, K)
    settings = []
    for width in 32, 48, 64, 100, 150, 200, 300, 400:

        def passes(candidates, width=width):
            return meets(
                recalls(engine.search(name, effort(candidates, width)), known, truth), TARGET
            )

        # Qdrant widens the search to the candidates, so only the last width goes past them.
        most = 2000 if width == 400 else width
        if passes(most):
            settings.append((least_effort(steps(K, most, 24), passes), width))
            if len(settings) == 2:
                break
    searches = {each: engine.search(name, effort(*each)) for each in settings or [(2000, 400)]}
    return min(searches, key=lambda each: engine.shares(searches[each], known, False)[0])


def contenders(engine, data):
    """By name: a label, the vectors rescored in each segment, and the search's parameters."""
    entry = store_of(engine.store()[0]).open(engine.store()[1]).ours.entry
    found = {OURS: (f"meanbit, {entry.quantization}", entry.candidates, None)}
    for name in NATIVE:
        candidates, width = tuned(engine, name, data)
        found[name] = f"native {name}", candidates, effort(candidates, width)
    return found


def report_search(engine, data):
    build(engine, data)
    found, queries = contenders(engine, data), data.queries[:400].tolist()
    searches = {name: engine.search(name, params) for name, (*_, params) in found.items()}
    gc.freeze()
    passes = [
        [
            (seconds(s, queries), *engine.shares(s, queries, name == OURS))
            for name, s in searches.items()
        ]
        for _ in range(PASSES)
    ]
    rows = []
    for (name, (label, count, _)), times in zip(found.items(), np.median(passes, 0), strict=True):
        share = recalls(searches[name], data.queries.tolist(), data.truth).mean()
        rows.append([label, f"{share:.3f}", count, *(f"{1000 * t:.3f}" for t in times)])
    title = f"{data.name}, {len(data.corpus):,} rows"
    table([title, "Recall", "Rescored", "Call, ms", "Engine, ms", "Wrapper, ms"], rows)


def report_cold(engine, data):
    """Twenty searches after the floats leave the page cache, five times over."""
    build(engine, data)
    rows = []
    for name, (label, _, params) in contenders(engine, data).items():
        times = []
        for part in np.split(data.queries[:105], 5):
            engine.close()
            for file in (engine.folder / name).glob("segments/*/vector_storage*/**/*"):
                if file.is_file() and not file.name.startswith("quantized"):
                    with file.open("rb") as handle:
                        os.fsync(handle.fileno())
                        os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            search = engine.search(name, params)
            search(part[0].tolist())
            times.append(seconds(search, part[1:].tolist()))
        rows.append([label, f"{1000 * np.median(times):.2f}"])
    table([f"{data.name}, cold", "Call, ms"], rows)


def report_writes(engine, data):
    """Batches of 250 in turns, too few in all for either collection to start on its graph."""
    space = meanbit.fit(data.sample, scores="original", codec="rotated", queries=data.known)
    spent = {"plain": 0, OURS: 0}
    engine.create("plain", space.dim)
    engine.create(OURS, space.dim, space=space)
    for start in range(0, 6000, 250):
        for name in spent:
            began = time.perf_counter()
            engine.write(name, data.corpus[start : start + 250], start)
            spent[name] += time.perf_counter() - began
    rates = [f"{6000 / each:,.0f}" for each in spent.values()]
    header = ["Points a second", "Plain", "Upgraded", "Share"]
    table(header, [[data.name, *rates, f"{spent['plain'] / spent[OURS]:.0%}"]])


def report_growth(engine, data):
    """`migrate` in place, on a tenth of the rows and on all. Qdrant's own graph is timed apart."""
    rows = []
    for count in len(data.corpus) // 10, len(data.corpus):
        name, marks = f"{OURS}-{count}", {}

        def mark(step, marks=marks):
            marks.setdefault(step.stage, time.perf_counter())

        engine.create(name, data.corpus.shape[1])
        fill(engine, name, data.corpus[:count])
        engine.settle(name)
        began, given = time.perf_counter(), {"queries": data.known, "progress": mark}
        migrate(*engine.store(name), scores="original", in_place=True, **given)
        whole, graph = time.perf_counter() - began, marks["tuning"] - marks["indexing"]
        rows.append([f"{count:,}", *(f"{each:.1f}" for each in (whole, graph, whole - graph))])
    table([f"{data.name}, rows", "migrate, s", "Qdrant's graph, s", "The rest, s"], rows)


def native_recall(data, quantization):
    """From codes alone on the raw vectors: "binary", with an 8-bit query, or "turboquant"."""
    alone = models.SearchParams(hnsw_ef=256, quantization={"rescore": False})
    eager = qe.EdgeOptimizersConfig(indexing_threshold=1, default_segment_number=1)
    with tempfile.TemporaryDirectory() as folder, closing(Shards(Path(folder), eager)) as engine:
        engine.create("native", data.corpus.shape[1], quantization.removesuffix("quant"))
        engine.write("native", data.corpus, 0)
        engine.settle("native")
        search = engine.search("native", alone)
        return recall(data.truth, [[hit.id for hit in search(q)] for q in data.queries.tolist()])


if __name__ == "__main__":
    reports = {
        "build": build,
        "search": report_search,
        "cold": report_cold,
        "writes": report_writes,
        "growth": report_growth,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=reports)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--on", choices=["edge", "rest", "grpc"], default="edge")
    parser.add_argument("--rows", type=int, help="40,000 at most by default. More are derived")
    parser.add_argument("--keep", help="a folder in which the collections stay for the next run")
    given = parser.parse_args()
    for real in map(load, given.files):
        many = (given.rows or 0) > len(real.corpus)
        data = synthetic(real, given.rows) if many else real.first(given.rows or 40_000)
        with tempfile.TemporaryDirectory() as scratch:
            place = Path(given.keep or scratch) / f"{real.name}-{len(data.corpus)}"
            edge = given.on == "edge"
            engine = (
                Shards(place / "edge") if edge else Server(place / "server", given.on == "grpc")
            )
            with closing(engine):
                reports[given.what](engine, data)
