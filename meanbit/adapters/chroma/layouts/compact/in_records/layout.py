"""Compact search on a server: scan codes in RAM, then rescore on originals read from Chroma."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from meanbit.adapters.chroma.api import COLUMNS, RawCollection, Reply, Write, only
from meanbit.adapters.chroma.layouts.compact.filters import Where
from meanbit.adapters.chroma.layouts.compact.in_records.follower import Follower
from meanbit.adapters.chroma.layouts.compact.in_records.guard import Guard
from meanbit.adapters.chroma.layouts.compact.in_records.replica import Shortlist
from meanbit.adapters.chroma.layouts.compact.search import STEP_VALUES, Asked, Compact, Hits
from meanbit.adapters.chroma.stored.companion import Companion, Origin, StoredTuning
from meanbit.adapters.chroma.stored.records import CompactForm
from meanbit.core.arrays.exact import similarity, top_k, unit
from meanbit.core.checks import MAX_K, Floats, Ids, slices
from meanbit.core.recall.effort import Effort, candidates_for, generous_candidates
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.space import Space

# Each candidate is a record to read, so a query looks no further than this of its own accord.
_MOST_RETRIED = 2000
SAVED_FROM_ROWS = 10_000


class InRecords(Compact):
    """Records from before a stream's freeze are never rewritten: the replica encodes them."""

    form: CompactForm

    def __init__(
        self, raw: RawCollection, companion: Companion, origin: Origin, plan: Space | PendingSpace
    ) -> None:
        super().__init__(raw, companion, origin, plan)
        self.follower = Follower(raw, companion, self.form)
        self._guard = Guard(self)

    def _form(self, space: Space | None) -> CompactForm:
        return CompactForm(self.plan.dim, space)

    async def _adopt(self, space: Space) -> None:
        self.follower.form = self._form(space)
        await super()._adopt(space)

    async def send(self, method: Write, columns: dict[str, Any]) -> None:
        await self.follower.write(method, columns)

    async def guard_recall(self, written: Floats) -> None:
        await self._guard.after_write(written)

    async def delete(self, ids: Sequence[str] | None, limit: int | None, **filters: Any) -> int:
        return await self.follower.delete(ids, limit, **filters)

    def candidates(self, k: int, rows: int) -> int:
        """How many candidates to rescore for k hits, in a collection of this many rows."""
        space, tuning = self.space, self.follower.tuning
        if space is None:
            return k
        if tuning is None:
            return max(k, min(generous_candidates(space, k), MAX_K), space.least_candidates(rows))
        return min(candidates_for(tuning, k, rows, space=space), MAX_K)

    async def set_candidates(self, candidates: int, k: int) -> None:
        rows = max(1, await self.raw.count())
        tuning = await self._guard.calibrated(StoredTuning(candidates, k, rows))
        await self.companion.set_tuning(tuning)
        self.follower.tuning = tuning
        if rows >= SAVED_FROM_ROWS:
            await self.follower.save_codes()

    async def load(self, max_age: float) -> int:
        return len(await self.follower.replica(max_age))

    async def _nearest(
        self, queries: Floats, asked: Asked, ids: Sequence[str] | None, where: Where | None
    ) -> list[Hits]:
        k, among = asked.k, await self._matching(ids, where)
        effort = Effort(self.candidates(k, asked.rows)).guarded()
        effort = Effort(max(k, asked.candidates)) if asked.candidates else effort
        if among is None and not asked.rows:
            among = await self.raw.ids()
        if among is None or (asked.rows and len(among) > effort.candidates):
            return await self._by_codes(queries, asked, effort, among)
        stored, found = await self._fetch(among, asked.columns), []
        for part in slices(len(queries), 256):
            found += await self.api.compute(self._rank_all, queries[part], k, stored)
        return found

    async def _by_codes(
        self, queries: Floats, asked: Asked, effort: Effort, among: list[str] | None
    ) -> list[Hits]:
        ranked, k, count = [], asked.k, effort.candidates
        for part in slices(len(queries), max(1, STEP_VALUES // (count * self.plan.dim))):
            stored, lists = await self._shortlist(queries[part], k, count, among, asked.columns)
            ranked += await self.api.compute(self._rank, queries[part], k, stored, lists)
        found = [hits for hits, _ in ranked]
        again = [row for row, (_, misses) in enumerate(ranked) if misses > effort.most_misses(k)]
        if again and effort.wider().candidates <= _MOST_RETRIED:
            wider = await self._by_codes(queries[again], asked, effort.wider(), among)
            for row, hits in zip(again, wider, strict=True):
                found[row] = hits
        return found

    async def _fetch(self, names: list[str], columns: list[str]) -> Reply:
        """Those of the records that exist and are sound, with their originals as "vectors"."""
        empty: Reply = {column: [] for column in ("ids", "metadatas", *columns)}
        stored = await self.read(names, columns) if names else empty
        vectors, sound = await self.api.compute(self.form.originals, stored)
        if not sound.all():
            self.follower.reported.report(only(stored, ~sound)["ids"])
            stored, vectors = only(stored, sound), vectors[sound]
        return stored | {"vectors": vectors}

    async def _shortlist(
        self, queries: Floats, k: int, count: int, among: list[str] | None, columns: list[str]
    ) -> tuple[Reply, list[Shortlist]]:
        """Each query's candidates and their records, past any deleted or damaged meanwhile."""
        rounds = 0
        while True:
            replica = await self.follower.replica(float("inf"))
            found = await self.api.compute(replica.nearest, queries, k, count, among)
            names = list(dict.fromkeys(chain.from_iterable(each.names for each in found)))
            stored = await self._fetch(names, columns)
            rounds += 1
            if len(stored["ids"]) == len(names) or rounds == 8:
                return stored, found
            gone = list(set(names).difference(stored["ids"]))
            await self.follower.forget(gone if rounds != 3 else None)

    def _rank_all(self, queries: Floats, k: int, stored: Reply) -> list[Hits]:
        rows = np.arange(len(stored["ids"]))
        return [_best(stored, rows, each, k) for each in self._score(queries, stored["vectors"])]

    def _rank(
        self, queries: Floats, k: int, stored: Reply, lists: list[Shortlist]
    ) -> list[tuple[Hits, float]]:
        """Each query's best in its own shortlist, and how many better ones that may have missed."""
        place, ranked = {name: row for row, name in enumerate(stored["ids"])}, []
        for query, listed in zip(queries, lists, strict=True):
            rows = np.array([place[name] for name in listed.names if name in place], np.intp)
            scores = self._score(query[None], stored["vectors"][rows])[0]
            hits = _best(stored, rows, scores, k)
            ranked.append((hits, listed.expected_misses(scores, min(hits.scores, default=np.inf))))
        return ranked

    def _score(self, queries: Floats, vectors: Floats) -> Floats:
        if not len(vectors):
            return np.empty((len(queries), 0), np.float32)
        if self.space is not None:
            return self.space.score(queries, vectors)
        if self.plan.scores == "centred":
            queries, vectors = unit(queries), unit(vectors)
        return similarity(queries, vectors, self.plan.metric)


def _best(stored: Reply, rows: Ids, scores: Floats, k: int) -> Hits:
    """With records of its own, so that a large batch does not hold on to all of its candidates."""
    best = top_k(scores[None], k)[0]
    picked = rows[best].tolist()
    records = {c: [stored[c][row] for row in picked] for c in COLUMNS if stored.get(c) is not None}
    vectors = {"vectors": stored["vectors"][rows[best]]}
    return Hits(records | vectors, list(range(len(picked))), scores[best].tolist())
