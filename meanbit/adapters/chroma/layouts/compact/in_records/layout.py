"""The compact layout: scan codes in RAM, then rescore the best on originals read from Chroma."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from meanbit.adapters.chroma.api import RawCollection, Reply, Write, only
from meanbit.adapters.chroma.layouts.base import Upgraded, to_distances
from meanbit.adapters.chroma.layouts.compact.in_records.follower import Follower
from meanbit.adapters.chroma.layouts.compact.in_records.guard import Guard
from meanbit.adapters.chroma.layouts.compact.in_records.replica import Shortlist
from meanbit.adapters.chroma.stored.companion import Companion, Origin, StoredTuning
from meanbit.adapters.chroma.stored.records import CompactForm
from meanbit.core.arrays.exact import similarity, top_k, unit
from meanbit.core.checks import MAX_K, Floats, slices
from meanbit.core.recall.effort import Effort, candidates_for, generous_candidates
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.space import Space

# The most vector values that one step of a search holds.
_STEP_VALUES = 4_000_000
# Given ids and a filter together, SQLite tries each id against each of the filter's matches.
_FEW_IDS = 8
# Each candidate is a record to read, so a query looks no further than this of its own accord.
_MOST_RETRIED = 2000


class Compact(Upgraded):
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

    async def _store(self, method: Write, vectors: Floats, columns: dict[str, Any]) -> None:
        await self.send(method, await self.api.compute(self.stored, vectors, columns))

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

    async def _search(
        self,
        queries: Floats,
        k: int,
        include: list[str],
        max_age: float,
        candidates: int | None = None,
        **filters: Any,
    ) -> Reply:
        # Asked once: another thread may see a stream freeze while this one searches.
        frozen = self.space is not None
        rows = len(await self.follower.replica(max_age)) if frozen else 0
        effort = (
            Effort(max(k, candidates)) if candidates else Effort(self.candidates(k, rows)).guarded()
        )
        among = await self._matching(frozen, **filters)
        columns = ["metadatas", *(column for column in ("documents", "uris") if column in include)]
        hits: list[Reply] = []
        if among is not None and (len(among) <= effort.candidates or not frozen):
            stored = await self._fetch(among, columns)
            for part in slices(len(queries), 256):
                hits += await self.api.compute(self._rank, queries[part], k, stored, None)
        else:
            hits = await self._by_codes(queries, k, effort, among, columns)
        return {
            column: [each[column] for each in hits] if column in ("ids", *include) else None
            for column in ("ids", "embeddings", "documents", "uris", "metadatas", "distances")
        } | {"data": None}

    async def _by_codes(
        self, queries: Floats, k: int, effort: Effort, among: list[str] | None, columns: list[str]
    ) -> list[Reply]:
        hits: list[Reply] = []
        count = effort.candidates
        for part in slices(len(queries), max(1, _STEP_VALUES // (count * self.plan.dim))):
            stored, found = await self._shortlist(queries[part], k, count, among, columns)
            hits += await self.api.compute(self._rank, queries[part], k, stored, found)
        again = [row for row, hit in enumerate(hits) if hit["misses"] > effort.most_misses(k)]
        if again and effort.wider().candidates <= _MOST_RETRIED:
            wider = await self._by_codes(queries[again], k, effort.wider(), among, columns)
            for row, hit in zip(again, wider, strict=True):
                hits[row] = hit
        return hits

    async def _matching(
        self, frozen: bool, ids: Sequence[str] | None = None, **filters: Any
    ) -> list[str] | None:
        """The ids that a search may return. None: all, once there is a Space to scan by."""
        if not any(filters.values()) and (frozen or ids is not None):
            return None if ids is None else list(dict.fromkeys(ids))
        if ids is None:
            return await self.raw.ids(**filters)
        wanted = set(ids)
        if 0 < len(wanted) <= _FEW_IDS:
            filters["ids"] = list(wanted)
        return [name for name in await self.raw.ids(**filters) if name in wanted]

    async def _fetch(self, names: list[str], columns: list[str]) -> Reply:
        """Those of the records that exist and are sound, with their originals as "vectors"."""
        empty: Reply = {column: [] for column in ("ids", *columns)}
        stored = await self.raw.get(names, columns) if names else empty
        vectors, sound = await self.api.compute(self.form.originals, stored)
        if not sound.all():
            self.follower.report(only(stored, ~sound)["ids"])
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

    def _rank(
        self, queries: Floats, k: int, stored: Reply, found: list[Shortlist] | None
    ) -> list[Reply]:
        """The best k for each query among its own `found`, or else among all that is `stored`."""
        vectors = stored["vectors"]
        rows = np.arange(len(vectors))
        if found is None:
            scored = [(rows, scores) for scores in self._score(queries, vectors)]
        else:
            place = dict(zip(stored["ids"], rows.tolist(), strict=True))
            lists = (
                np.array([place[n] for n in each.names if n in place], np.intp) for each in found
            )
            scored = [
                (own, self._score(query[None], vectors[own])[0])
                for query, own in zip(queries, lists, strict=True)
            ]
        hits = []
        for number, (own, scores) in enumerate(scored):
            best = top_k(scores[None], k)[0]
            picked = own[best].tolist()
            hit: Reply = {
                column: [stored[column][row] for row in picked]
                for column in ("ids", "metadatas", "documents", "uris")
                if stored.get(column) is not None
            }
            hit["distances"] = (to_distances(scores[best], self.plan.metric) + 0.0).tolist()
            hit["embeddings"] = vectors[picked].astype(np.float64) if picked else []
            if found is not None:
                hit["misses"] = found[number].expected_misses(
                    scores, float(scores[best].min(initial=np.inf))
                )
            hits.append(hit)
        return hits

    def _score(self, queries: Floats, vectors: Floats) -> Floats:
        if not len(vectors):
            return np.empty((len(queries), 0), np.float32)
        if self.space is not None:
            return self.space.score(queries, vectors)
        if self.plan.scores == "centred":
            queries, vectors = unit(queries), unit(vectors)
        return similarity(queries, vectors, self.plan.metric)
