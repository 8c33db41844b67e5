"""Forecast against measured recall, peak memory, and the copy's rate, on each backend.

    python -m benchmarks.migration forecast FILE.npz ... [--backends faiss qdrant chroma]
    python -m benchmarks.migration memory FILE.npz [--rows 50000 500000]
    python -m benchmarks.migration rate FILE.npz [--rows 20000]

Qdrant is its edge engine, and Chroma is embedded. For `memory`, each runs in another process.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from benchmarks.common import Dataset, load, peak_memory, synthetic, table
from benchmarks.migration_backends import BACKENDS
from meanbit.core.arrays.exact import unit
from meanbit.migrate import cutover, migrate, verify
from meanbit.migrate.state.session import open_session
from meanbit.migrate.study.recall import RecallMeter


@contextmanager
def filled(name, vectors, light=False):
    """`light` builds next to no graph, for when only our own process is measured."""
    with tempfile.TemporaryDirectory() as folder, closing(BACKENDS[name](Path(folder))) as backend:
        backend.fill(vectors, light)
        yield backend


def forecast(given):
    """At the candidates that the forecast chose, on the queries that no fit has seen."""
    for path in given.files:
        data = load(path)
        for name in given.backends:
            with filled(name, data.corpus) as backend:
                where = {"to": backend.to, "queries": data.all_queries}
                said = migrate(backend.store, backend.name, scores="original", **where).forecast
                backend.optimise()
                with open_session(backend.store, backend.name, None, backend.to) as session:
                    target, pace = session.target(), session.pace
                    recall_meter = RecallMeter(
                        target, target, data.all_queries, 10, pace
                    ).read_all()
                    measured, served = (
                        recall_meter.measure(0.95, said.candidates),
                        recall_meter.measure(0.95),
                    )
            figures = (said.value, measured.value, said.value - measured.value, served.value)
            yield data.name, name, said.candidates, *(f"{figure:.3f}" for figure in figures)


def _peak(connect, name, to, queries):
    store = connect()
    with peak_memory() as peaks:
        migrate(store, name, scores="original", to=to, queries=queries, recall=0.01)
        for step in (verify, cutover):
            peaks.append(0)
            assert step(store, name, to=to, queries=queries).ok
    return peaks


def memory(given):
    data = load(given.files[0])
    narrow = (unit(rows[:, : given.dim]) for rows in (data.corpus, data.all_queries))
    data = Dataset(data.name, *narrow)
    spawn = multiprocessing.get_context("spawn")
    for name in given.backends:
        first = None
        for rows in given.rows or (50_000, 500_000):
            with (
                filled(name, synthetic(data, rows).corpus, light=True) as backend,
                backend.apart() as connect,
                ProcessPoolExecutor(1, spawn) as child,
            ):
                queries = data.all_queries[:300]
                peaks = child.submit(_peak, connect, backend.name, backend.to, queries).result()
            first = first or max(peaks)
            growth = f"{max(peaks) / first - 1:+.0%}"
            yield name, f"{rows:,}", *(f"{peak / 1e6:.0f} MB" for peak in peaks), growth


def rate(given):
    """Our copy is timed from its first read until it is durable, as the bare one is."""
    data = load(given.files[0])
    for name in given.backends:
        for rows in given.rows or (20_000,):
            with filled(name, synthetic(data, rows).corpus) as backend:
                marks, started = {}, time.perf_counter()

                def mark(step, marks=marks):
                    marks.setdefault((step.stage, step.done > 0), time.perf_counter())

                where = {"to": backend.to, "queries": data.all_queries[:300]}
                migrate(backend.store, backend.name, scores="original", progress=mark, **where)
                returned = time.perf_counter()
                backend.flush()
                ended = time.perf_counter()
                whole = ended - started
                ours = marks["tuning", False] - marks["copying", False] + ended - returned
                bare, peer = backend.bare_seconds(), backend.peer_seconds()
            rates = (f"{rows / each:,.0f}" if each else "" for each in (ours, bare, peer))
            yield name, f"{rows:,}", *rates, f"{bare / ours:.0%}", f"{whole:.1f} s"


HEADERS = {
    forecast: ("set", "backend", "candidates", "forecast", "measured", "error", "as migrated"),
    memory: ("backend", "rows", "migrate", "verify", "cutover", "growth of the peak"),
    rate: ("backend", "rows", "ours", "bare", "QdrantClient.migrate", "share", "whole command"),
}


def main():
    parts = {part.__name__: part for part in HEADERS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--rows", nargs="+", type=int)
    parser.add_argument("--dim", type=int, help="for memory: keep this many dimensions")
    given = parser.parse_args()
    table(HEADERS[parts[given.part]], parts[given.part](given))


if __name__ == "__main__":
    main()
