"""The codes of a compact collection, in RAM. Chroma holds the truth; this is rebuilt from it."""

import threading
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from meanbit.adapters.chroma.layouts.compact.memory import return_freed_memory
from meanbit.adapters.chroma.layouts.compact.names import NameTable
from meanbit.adapters.chroma.stored.records import Searchable
from meanbit.core.arrays.exact import top_k
from meanbit.core.checks import Floats, Ids, for_kernel
from meanbit.core.space.space import Space


class Shortlist(NamedTuple):
    names: list[str]
    estimates: Floats  # One for each place that was asked for.
    outliers: int  # How many more names follow those.

    def expected_misses(self, exact: Floats, bar: float) -> float:
        """Zero if the list was not filled. `exact` has the scores of `names`."""
        from meanbit.core.kernels.miss_estimate import expected_misses

        if len(exact) != len(self.estimates) + self.outliers:
            return 0
        coded = for_kernel(exact[: len(self.estimates)], np.float32)
        return expected_misses(self.estimates, coded, bar)


class _Outliers:
    """The few vectors that codes cannot place, kept whole and searched exactly."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self.vectors: dict[str, Floats] = {}
        self._stacked: tuple[list[str], Floats] | None = None

    def put(self, vectors: dict[str, Floats]) -> None:
        self.vectors |= vectors
        self._stacked = None

    def remove(self, names: Iterable[str]) -> None:
        for name in self.vectors.keys() & names if self.vectors else ():
            del self.vectors[name]
            self._stacked = None

    def best(self, queries: Floats, k: int, among: Sequence[str] | None) -> list[list[str]]:
        if not self.vectors:
            return [[]] * len(queries)
        if self._stacked is None:
            self._stacked = list(self.vectors), np.stack(list(self.vectors.values()))
        names, vectors = self._stacked
        if among is not None:
            allowed = self.vectors.keys() & among
            kept = [name in allowed for name in names]
            names, vectors = list(compress(names, kept)), vectors[kept]
        if not names:
            return [[]] * len(queries)
        return [
            [names[row] for row in rows] for rows in top_k(self._space.score(queries, vectors), k)
        ]


class Replica:
    """An `Index` under Chroma's string ids. No I/O, and safe across threads."""

    def __init__(self, space: Space) -> None:
        # Its compiler is slow to import, and only a process that scans codes needs it.
        from meanbit.core.index import Index

        self._index = Index(space, rescore=None)
        self._names, self._outliers = NameTable(), _Outliers(space)
        self._probe = np.ones((1, space.dim), np.float32)
        self._guard = threading.Lock()

    def __len__(self) -> int:
        return len(self._index) + len(self._outliers.vectors)

    def holds_any(self, names: Sequence[str]) -> bool:
        with self._guard:
            coded = self._index.contains(self._keys(names)).any()
            return bool(coded) or not self._outliers.vectors.keys().isdisjoint(names)

    def put(self, records: Searchable) -> None:
        with self._guard:
            self._remove([*records.names, *records.outliers])
            if records.outliers:
                self._outliers.put(records.outliers)
            if records.names:
                self._names.enter(self._index.add_codes(records.codes), records.names)

    def remove(self, names: Sequence[str]) -> None:
        with self._guard:
            self._remove(names)

    def _keys(self, names: Sequence[str]) -> Ids:
        keys = self._names.keys(names)
        return keys[keys >= 0]

    def _remove(self, names: Sequence[str]) -> None:
        self._outliers.remove(names)
        if len(keys := self._keys(names)):
            self._index.remove(keys)
        if len(self._names) > 2 * len(self._index) + 1024:
            self._names = self._names.only(self._index.ids)

    def keep_only(self, names: Sequence[str]) -> None:
        with self._guard:
            self._outliers.remove(self._outliers.vectors.keys() - names)
            self._index.remove(np.setdiff1d(self._index.ids, self._keys(names)))

    def tidy(self) -> None:
        """After loading: let the index sort its rows, and give the memory that took back."""
        self.nearest(self._probe, 1, 1, None)
        return_freed_memory()

    def nearest(
        self, queries: Floats, k: int, count: int, among: Sequence[str] | None
    ) -> list[Shortlist]:
        """For each query, up to `count` names chosen by their codes, and the k best outliers."""
        with self._guard:
            allow = None if among is None else self._keys(among)
            coded = self._index.shortlist(queries, count, allow=allow)
            found = zip(*coded, self._outliers.best(queries, k, among), strict=True)
            return [
                Shortlist(self._names.names(rows[rows >= 0]) + outliers, estimates, len(outliers))
                for estimates, rows, outliers in found
            ]
