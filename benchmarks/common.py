"""The protocol that every benchmark shares."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
import psutil

from meanbit.core.arrays.exact import ExactSearch, unit


@dataclass(frozen=True)
class Dataset:
    """Unit vectors. Every third query is `known` to fits, and is never scored."""

    name: str
    corpus: np.ndarray
    all_queries: np.ndarray
    qrels: np.ndarray | None = None  # rows of (row in all_queries, corpus row, relevance)

    @cached_property
    def known(self):
        return np.ascontiguousarray(self.all_queries[::3])

    @cached_property
    def queries(self):
        return np.delete(self.all_queries, np.s_[::3], 0)

    @cached_property
    def sample(self):
        """Half the corpus, 20,000 rows at most."""
        rows = np.random.default_rng(0).permutation(len(self.corpus))
        return self.corpus[rows[: min(20_000, len(rows) // 2)]]

    @cached_property
    def truth(self):
        return ExactSearch(self.queries, 10, lambda q, x: q @ x.T).add(self.corpus).rows

    def first(self, rows):
        return replace(self, corpus=self.corpus[:rows], qrels=None)


def load(path):
    """Read an .npz of `corpus`, `queries` and, optionally, `qrels`."""
    with np.load(path) as file:
        corpus, queries = (unit(file[name].astype(np.float32)) for name in ("corpus", "queries"))
        return Dataset(Path(path).stem, corpus, queries, file.get("qrels"))


def synthetic(dataset, rows=None, dim=None, seed=0):
    """A larger or wider set derived from a real one.

    More rows: each is a real row blended with two random others, so topics keep their shape and
    no row is a near copy. More dimensions: random tanh features of the real vectors, which keep
    their neighbourhoods and common component but fill every dimension.
    """
    random = np.random.default_rng(seed)
    real, queries = dataset.corpus, dataset.all_queries
    rows, mean = rows or len(real), real.mean(0)
    if dim and dim != real.shape[1]:
        spread = np.sqrt(((real[:5000] - mean) ** 2).sum(1).mean())
        weights = random.standard_normal((real.shape[1], dim), np.float32) * (2 / spread)
        common = unit(random.standard_normal((1, dim), np.float32)) * np.linalg.norm(mean)

        def widen(x):
            return unit(common + spread * unit(np.tanh((x - mean) @ weights)))
    else:
        widen = unit
    queries = widen(queries)
    corpus = np.empty((rows, queries.shape[1]), np.float32)
    for numbers, part in derived(real, rows, random):
        corpus[numbers] = widen(part)
    return Dataset(f"synthetic {rows:,} x {corpus.shape[1]} from {dataset.name}", corpus, queries)


def derived(real, rows, random):
    """Batches of row numbers and rows: first the real ones, then blends of them."""
    mean = real.mean(0)
    for start in range(0, rows, 10_000):
        numbers = np.arange(start, min(start + 10_000, rows))
        part = real[numbers % len(real)]
        extra = numbers >= len(real)
        others = real[random.integers(len(real), size=(2, extra.sum()))] - mean
        part[extra] = mean + 0.8 * (part[extra] - mean) + 0.42 * others.sum(0)
        yield numbers, part


@contextmanager
def peak_memory():
    """A list whose last entry follows the process's most anonymous bytes. Append 0 to begin anew.

    Pages of mapped files are left out, since the system may drop them.
    """
    process, peaks, done = psutil.Process(), [0], threading.Event()

    def watch():
        while not done.wait(0.005):
            info = process.memory_info()
            peaks[-1] = max(peaks[-1], info.rss - getattr(info, "shared", 0))

    threading.Thread(target=watch, daemon=True).start()
    yield peaks
    done.set()


def table(header, rows):
    """Print a Markdown table."""
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
