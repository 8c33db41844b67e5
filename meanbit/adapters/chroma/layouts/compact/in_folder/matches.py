"""The matches of recent filters, which Chroma takes far longer to list than we to search."""

import threading
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meanbit.adapters.chroma.api import RawCollection
from meanbit.adapters.chroma.layouts.compact.filters import Where
from meanbit.adapters.chroma.layouts.compact.in_folder.files import VectorFiles
from meanbit.core.checks import Ids
from meanbit.core.index.filters import Filter

MOST_BYTES = 16 << 20
_ENTRY_BYTES, _FEW = 512, 256
# Judging more records than this takes about as long as listing again.
_MOST_MENDED = 256


class _Entry(NamedTuple):
    keys: Ids  # Some may be dead.
    allow: Ids | Filter
    size: int
    foreign: int
    written: int


class Matches:
    """An entry is mended for the records that we have written since, and lost to any other write.

    Any number of threads may ask at once, while none writes.
    """

    def __init__(self, raw: RawCollection) -> None:
        self._raw, self._lock = raw, threading.Lock()
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._bytes = self._written = 0
        self._newest: deque[str] = deque(maxlen=_MOST_MENDED)

    def note_written(self, names: Sequence[str]) -> None:
        self._written += len(names)
        self._newest.extend(names)

    def clear(self) -> None:
        self._entries.clear()
        self._bytes = 0

    async def of(self, where: Where, files: VectorFiles, foreign: int) -> Ids | Filter:
        """`foreign` is what `Commits.foreign` gave just now."""
        entry, names = self._entries.get(where.text), files.names
        behind = self._written - entry.written if entry and entry.foreign == foreign else None
        if entry and behind == 0:
            return self._keep(where.text, entry)
        if entry and behind and behind <= _MOST_MENDED and where.is_judged_here:
            changed = list(set(list(self._newest)[-behind:]))
            records = await self._raw.get(changed, where.needs)
            passed = [name for row, name in enumerate(records["ids"]) if where.passed(records, row)]
            others = entry.keys[~np.isin(entry.keys, names.keys(changed))]
            keys = _sorted(np.concatenate([others, names.keys(passed)]))
        else:
            keys = _sorted(names.keys(await self._raw.ids(**where.arguments)))
        size = _ENTRY_BYTES + len(where.text) + keys.nbytes
        # A `Filter` comes to hold its rows' slots and codes, and a bit for every row.
        more = len(keys) * (24 + files.index.space.code_bytes) + len(names) // 8
        prepared = len(keys) > _FEW and more < MOST_BYTES // 2
        allow, size = (Filter(keys), size + more) if prepared else (keys, size)
        return self._keep(where.text, _Entry(keys, allow, size, foreign, self._written))

    def _keep(self, text: str, entry: _Entry) -> Ids | Filter:
        with self._lock:
            if old := self._entries.pop(text, None):
                self._bytes -= old.size
            self._entries[text] = entry
            self._bytes += entry.size
            while self._bytes > MOST_BYTES:
                self._bytes -= self._entries.popitem(last=False)[1].size
        return entry.allow


def _sorted(keys: Ids) -> Ids:
    return np.sort(keys[keys >= 0], kind="stable")
