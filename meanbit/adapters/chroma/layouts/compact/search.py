"""The search of a compact collection, wherever it keeps its vectors."""

import logging
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from meanbit.adapters.chroma.api import RawCollection, Reply
from meanbit.adapters.chroma.layouts.base import Upgraded, to_distances
from meanbit.adapters.chroma.layouts.compact.filters import Where
from meanbit.adapters.chroma.stored.companion import Companion, Origin
from meanbit.adapters.chroma.stored.records import damage
from meanbit.core.checks import MAX_K, Floats
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.space import Space

STEP_VALUES = 4_000_000
"""The most vector values that one step of a search holds."""
# Given ids and a filter together, SQLite tries each id against each of the filter's matches.
_FEW_IDS = 8
# A try on the nearest records may read this share of them, and costs less than a listing would.
_TRIED_SHARE = 1 / 64
_NARROW_FILTERS = 10_000
_TEXTS = ("metadatas", "documents", "uris")
_log = logging.getLogger("meanbit")


class Asked(NamedTuple):
    k: int
    columns: list[str]
    """Of Chroma's, which the hits must have."""
    vectors: bool
    """Whether the hits must have their originals."""
    rows: int
    """In the collection. 0 until a stream freezes."""
    candidates: int | None


class Hits(NamedTuple):
    """Of one query, best first."""

    records: Reply
    rows: list[int]
    scores: list[float]

    def passing(self, where: Where, k: int) -> "Hits":
        kept = [at for at, row in enumerate(self.rows) if where.passed(self.records, row)][:k]
        return Hits(self.records, [self.rows[at] for at in kept], [self.scores[at] for at in kept])

    def column(self, name: str) -> list[Any]:
        values = self.records[name]
        return [values[row] for row in self.rows]


class Reported(set[str]):
    """The damaged records that a warning has named."""

    def report(self, damaged: Sequence[str]) -> None:
        if new := [name for name in damaged if name not in self]:
            self.update(new)
            _log.warning("searches leave out what they cannot read: %s", damage(new))


class Compact(Upgraded):
    """Chroma's graph holds only placeholders, so we find the hits and ask it for their records."""

    def __init__(
        self, raw: RawCollection, companion: Companion, origin: Origin, plan: Space | PendingSpace
    ) -> None:
        super().__init__(raw, companion, origin, plan)
        self._narrow: set[int] = set()

    @abstractmethod
    async def load(self, max_age: float) -> int:
        """Have the codes of every write older than `max_age` in RAM. Gives their number."""

    @abstractmethod
    async def _nearest(
        self, queries: Floats, asked: Asked, ids: Sequence[str] | None, where: Where | None
    ) -> list[Hits]:
        """The best of the records that `_matching` would list."""

    async def _search(
        self, queries: Floats, k: int, include: list[str], max_age: float, **more: Any
    ) -> Reply:
        ids, where, where_document = map(more.get, ("ids", "where", "where_document"))
        rows = await self.load(max_age) if self.space is not None else 0
        columns = [column for column in _TEXTS if column in include]
        asked, found = (
            Asked(k, columns, "embeddings" in include, rows, more.get("candidates")),
            None,
        )
        given = Where(where, where_document) if where or where_document else None
        if given is not None and ids is None:
            found = await self._nearest_first(queries, asked, given)
        if found is None:
            found = await self._nearest(queries, asked, ids, given)
        reply: Reply = dict.fromkeys(("ids", "embeddings", *_TEXTS, "distances", "data"))
        for column in ("ids", *columns):
            reply[column] = [hits.column(column) for hits in found]
        if "distances" in include:
            metric = self.plan.metric
            reply["distances"] = [[to_distances(s, metric) + 0.0 for s in h.scores] for h in found]
        if asked.vectors:
            reply["embeddings"] = [
                h.records["vectors"][h.rows].astype(np.float64) if h.rows else [] for h in found
            ]
        return reply

    async def _nearest_first(
        self, queries: Floats, asked: Asked, where: Where
    ) -> list[Hits] | None:
        """Chroma is slow to list a broad filter's matches, and the nearest records hold enough."""
        width = 5 * asked.k + 10
        cheap = width * len(queries) <= _TRIED_SHARE * asked.rows and width <= MAX_K
        # Cloud's engine is another, which we cannot check our judgement against.
        if not cheap or not where.is_judged_here or self.api.cloud:
            return None
        if hash(where.text) in self._narrow:
            return None
        await self.raw.get(limit=0, **where.arguments)  # For the errors that Chroma would give.
        wide = asked._replace(k=width, columns=list({*asked.columns, *where.needs}))
        found = [h.passing(where, asked.k) for h in await self._nearest(queries, wide, None, None)]
        if all(len(hits.rows) == asked.k for hits in found):
            return found
        if len(self._narrow) >= _NARROW_FILTERS:
            self._narrow.clear()
        self._narrow.add(hash(where.text))
        return None

    async def _matching(self, ids: Sequence[str] | None, where: Where | None) -> list[str] | None:
        """The ids that a search may return. None: all."""
        if where is None:
            return None if ids is None else list(dict.fromkeys(ids))
        if ids is None:
            return await self.raw.ids(**where.arguments)
        wanted = set(ids)
        few = list(wanted) if 0 < len(wanted) <= _FEW_IDS else None
        return [name for name in await self.raw.ids(ids=few, **where.arguments) if name in wanted]
