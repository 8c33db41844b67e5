"""The codes of a compact collection, in RAM. Chroma holds the truth; this is rebuilt from it."""

import ctypes
import sys
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meanbit.adapters.chroma.names import NameTable
from meanbit.core.checks import Codes, Floats, for_kernel
from meanbit.core.space import Space


class Shortlist(NamedTuple):
    names: list[str]
    estimates: Floats  # One for each place that was asked for.

    def expected_misses(self, exact: Floats, bar: float) -> float:
        """Zero if the list was not filled. `exact` has the scores of `names`."""
        from meanbit.core.kernels.doubt import expected_misses

        full = len(exact) == len(self.estimates)
        return expected_misses(self.estimates, for_kernel(exact, np.float32), bar) if full else 0


class Mirror:
    """An `Index` under Chroma's string ids. No I/O, and safe across threads."""

    def __init__(self, space: Space) -> None:
        # Its compiler is slow to import, and only a process that scans codes needs it.
        from meanbit.core.index import Index

        self._index = Index(space, rescore=None)
        self._names = NameTable()
        self._probe = np.ones((1, space.dim), np.float32)
        self._guard = threading.Lock()

    def __len__(self) -> int:
        return len(self._index)

    @property
    def bloated(self) -> bool:
        """Whether the names of deleted records outnumber the rest."""
        return len(self._names) > 2 * len(self._index) + 50_000

    def holds(self, names: Sequence[str]) -> list[bool]:
        with self._guard:
            rows = self._names.rows(names)
            held = rows >= 0
            if held.any():
                held[held] = self._index.contains(rows[held])
            return list(held.tolist())

    def put(self, names: Sequence[str], codes: Codes) -> None:
        if not names:
            return
        with self._guard:
            known = len(self._names)
            rows = self._names.enter(names)
            if (rows < known).any():
                self._index.remove(rows[rows < known])
            self._index.add_codes(codes, rows)

    def remove(self, names: Sequence[str]) -> None:
        with self._guard:
            rows = self._names.rows(names)
            if (rows >= 0).any():
                self._index.remove(rows[rows >= 0])

    def keep_only(self, names: Sequence[str]) -> None:
        with self._guard:
            gone = np.setdiff1d(self._index.ids, self._names.rows(names))
            if len(gone):
                self._index.remove(gone)

    def tidy(self) -> None:
        """After loading: let the index sort its rows, and give the memory that took back."""
        self.nearest(self._probe, 1, None)
        # glibc keeps freed pages, which here come to several times the size of the codes.
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)

    def nearest(self, queries: Floats, count: int, among: Sequence[str] | None) -> list[Shortlist]:
        """For each query, up to `count` names, chosen by their codes."""
        with self._guard:
            allow = None
            if among is not None:
                rows = self._names.rows(among)
                allow = rows[rows >= 0]
            return [
                Shortlist(self._names.names(rows[rows >= 0]), estimates)
                for estimates, rows in zip(
                    *self._index.shortlist(queries, count, allow=allow), strict=True
                )
            ]
