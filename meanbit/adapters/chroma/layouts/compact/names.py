"""Chroma's string ids under an index's numbers, in about a quarter of the memory of a dict."""

import threading
from collections.abc import Sequence

import numpy as np

from meanbit.core.checks import Ids, slices

_TEXT = np.dtypes.StringDType()


def _hashes(names: Sequence[str]) -> Ids:
    return np.fromiter(map(hash, names), np.int64, len(names))


class NameTable:
    """Keys only rise: a name that is entered again gets a new one, and the old one stays known.

    Any number of threads may read it, while none enters names.
    """

    def __init__(self, keys: Ids | None = None, names: Sequence[str] = ()) -> None:
        self._keys = np.empty(0, np.int64) if keys is None else keys
        self._names = np.array(names, _TEXT)
        self._count = len(self._names)
        # The way from a name to its place is built on first use, since a search needs none.
        self._hashing = threading.Lock()
        self._sorted_hashes, self._sorted_places = np.empty(0, np.int64), np.empty(0, np.uint32)
        self._unsorted: dict[str, int] = {}
        self._hashed = 0

    def __len__(self) -> int:
        return self._count

    def names(self, keys: Ids) -> list[str]:
        names: list[str] = self._names[self._keys[: self._count].searchsorted(keys)].tolist()
        return names

    def keys(self, names: Sequence[str]) -> Ids:
        """The newest key of each name, or -1."""
        if not self._count or not len(names):
            return np.full(len(names), -1, np.int64)
        with self._hashing:
            self._hash_the_newest()
        places = self._sorted_places_of(names)
        if self._unsorted:
            newer = np.array([self._unsorted.get(name, -1) for name in names])
            places = np.maximum(places, newer)
        return np.where(places < 0, -1, self._keys[places])

    def enter(self, keys: Ids, names: Sequence[str]) -> None:
        start, end = self._count, self._count + len(names)
        if end > len(self._names):
            room = end - start + end // 8
            self._keys = np.concatenate([self._keys[:start], np.empty(room, np.int64)])
            self._names = np.concatenate([self._names[:start], np.empty(room, _TEXT)])
        self._keys[start:end], self._names[start:end], self._count = keys, names, end

    def only(self, keys: Ids) -> "NameTable":
        """With just these of its keys, which rise."""
        return self if len(keys) == self._count else NameTable(keys, self.names(keys))

    def _hash_the_newest(self) -> None:
        done, end = len(self._sorted_hashes), self._count
        if end - done <= max(1024, end // 32):
            new = self._names[self._hashed : end].tolist()
            self._unsorted.update(zip(new, range(self._hashed, end), strict=True))
        else:
            new, parts = self._names[done:end], slices(end - done, 1 << 16)
            hashes = np.concatenate([_hashes(new[part].tolist()) for part in parts])
            order = np.argsort(hashes, kind="stable")
            before = self._sorted_hashes.searchsorted(hashes[order], "right")
            self._sorted_hashes = np.insert(self._sorted_hashes, before, hashes[order])
            self._sorted_places = np.insert(self._sorted_places, before, done + order)
            self._unsorted = {}
        self._hashed = end

    def _sorted_places_of(self, names: Sequence[str]) -> Ids:
        places = np.full(len(names), -1, np.int64)
        hashes, texts = _hashes(names), np.array(names, _TEXT)
        rows, at = np.arange(len(names)), self._sorted_hashes.searchsorted(hashes, "right") - 1
        # From the newest place with a name's hash, back past any other names that share it.
        while len(rows := rows[at[rows] >= 0]):
            rows = rows[self._sorted_hashes[at[rows]] == hashes[rows]]
            tried = self._sorted_places[at[rows]]
            same = self._names[tried] == texts[rows]
            places[rows[same]], rows = tried[same], rows[~same]
            at[rows] -= 1
        return places
