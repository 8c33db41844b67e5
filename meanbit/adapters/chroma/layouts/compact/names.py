"""Chroma's string ids as row numbers, in about a fifth of the memory of a dict."""

from collections.abc import Sequence

import numpy as np

from meanbit.core.checks import Ids

_TEXT = np.dtypes.StringDType()


def _hashes(names: Sequence[str]) -> Ids:
    return np.fromiter(map(hash, names), np.int64, len(names))


class NameTable:
    """Rows count up from 0 and never change. Not safe across threads."""

    def __init__(self) -> None:
        self._names = np.empty(0, _TEXT)
        self._count = 0
        self._sorted_hashes = np.empty(0, np.int64)
        self._sorted_rows = np.empty(0, np.uint32)
        # The newest names, and any whose hash another name has taken.
        self._unsorted: dict[str, int] = {}

    def __len__(self) -> int:
        return self._count

    def names(self, rows: Ids) -> list[str]:
        names: list[str] = self._names[rows].tolist()
        return names

    def rows(self, names: Sequence[str]) -> Ids:
        """The row of each name, or -1."""
        rows = np.full(len(names), -1, np.int64)
        if len(self._sorted_hashes) and len(names):
            places = np.searchsorted(self._sorted_hashes[:-1], _hashes(names))
            rows[:] = self._sorted_rows[places]
            rows[self._names[rows] != np.array(names, _TEXT)] = -1
        if self._unsorted:
            unknown = np.flatnonzero(rows < 0).tolist()
            rows[unknown] = [self._unsorted.get(names[place], -1) for place in unknown]
        return rows

    def enter(self, names: Sequence[str]) -> Ids:
        """The row of each of these distinct names. New names get new rows."""
        rows = self.rows(names)
        places = np.flatnonzero(rows < 0).tolist()
        new = [names[place] for place in places]
        start, end = self._count, self._count + len(new)
        if end > len(self._names):
            grown = np.empty(end + end // 4, _TEXT)
            grown[:start] = self._names[:start]
            self._names = grown
        self._names[start:end] = new
        self._count = end
        rows[places] = np.arange(start, end)
        self._unsorted.update(zip(new, range(start, end), strict=True))
        if len(self._unsorted) > max(1024, end // 32):
            self._sort()
        return rows

    def _sort(self) -> None:
        names = list(self._unsorted)
        rows = np.fromiter(self._unsorted.values(), np.uint32, len(names))
        hashes, first = np.unique(_hashes(names), return_index=True)
        places = np.searchsorted(self._sorted_hashes, hashes)
        free = places == np.searchsorted(self._sorted_hashes, hashes, side="right")
        self._sorted_hashes = np.insert(self._sorted_hashes, places[free], hashes[free])
        self._sorted_rows = np.insert(self._sorted_rows, places[free], rows[first[free]])
        clashing = np.delete(np.arange(len(names)), first[free])
        self._unsorted = {names[place]: int(rows[place]) for place in clashing}
