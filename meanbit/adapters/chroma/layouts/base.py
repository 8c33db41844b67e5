"""What the layouts share: reads and writes in the user's terms, and a stream's freeze."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from meanbit.adapters.chroma.api import RawCollection, Reply, Write, only, rows_of
from meanbit.adapters.chroma.stored.companion import Companion, Origin
from meanbit.adapters.chroma.stored.records import Form, Record, damage, refuse_our_keys, users_part
from meanbit.adapters.chroma.stored.settings import MARK, PENDING, marked
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats, Metric, check_k, slices
from meanbit.core.errors import InputError, SpaceError
from meanbit.core.space.freezing import FreezeSchedule
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.space import Space

_WRITE_VALUES = 1_500_000
_log = logging.getLogger("meanbit")


def to_distances(scores: Any, metric: Metric) -> Any:
    """Scores as Chroma's distances, and distances as scores."""
    return -scores if metric == "euclid" else 1 - scores


class Upgraded(ABC):
    """One collection that has a Space or waits for one. All handles on a client share it."""

    def __init__(
        self, raw: RawCollection, companion: Companion, origin: Origin, plan: Space | PendingSpace
    ) -> None:
        self.raw, self.api, self.companion, self.origin = raw, raw.api, companion, origin
        self.plan = plan
        self.form = self._form(plan if isinstance(plan, Space) else None)
        self._next_try = 0

    @property
    def space(self) -> Space | None:
        return self.form.space

    @abstractmethod
    def _form(self, space: Space | None) -> Form: ...

    async def _store(self, method: Write, vectors: Floats, columns: dict[str, Any]) -> None:
        """Encode and write one request's records."""
        await self.send(method, await self.api.compute(self.stored, vectors, columns))

    async def _update_records(self, method: Write, columns: dict[str, Any]) -> None:
        """A write that carries no vector."""
        await self.raw.write(method, **columns)

    async def read(
        self, ids: Sequence[str] | None, columns: Sequence[str], **filters: Any
    ) -> Reply:
        """Stored records, from which `form.originals` can take the vectors."""
        return await self.raw.get(ids, list({*columns, *self.form.needs}), **filters)

    @abstractmethod
    async def send(self, method: Write, columns: dict[str, Any]) -> None:
        """Write one request's records, as `stored` gave them."""

    @abstractmethod
    async def _search(
        self, queries: Floats, k: int, include: list[str], max_age: float, **filters: Any
    ) -> Reply:
        """Chroma's reply, with our keys still in it but the originals as its embeddings."""

    async def guard_recall(self, written: Floats) -> None:
        """Raise a tuned effort if these new vectors need it, where writing does not."""
        return

    async def _adopt(self, space: Space) -> None:
        """Begin to use the Space that a stream was frozen in."""
        self.plan, self.form = space, self._form(space)

    async def write(self, method: Write, embeddings: Any, **columns: Any) -> Floats | None:
        """Add, upsert or update. Returns the checked vectors, if there were any."""
        refuse_our_keys(columns["metadatas"])
        if embeddings is None:
            await self._update_records(method, columns)
            return None
        vectors = self.plan.check(embeddings, "embeddings")
        for part in slices(len(vectors), await self.batch_rows()):
            await self.notice_freeze()
            await self._store(method, vectors[part], rows_of(columns, part))
        if self.space is None:
            try:
                await self._freeze_if_ready(vectors)
            except InputError as error:
                # The write itself has landed, and the stream stays searchable.
                _log.warning("cannot fit the stream's Space yet: %s", error)
        else:
            await self.guard_recall(vectors)
        return vectors

    async def batch_rows(self) -> int:
        """As many as the client allows, in a request well under a server's 40 MB."""
        return min(await self.api.write_limit(), _WRITE_VALUES // self.plan.dim)

    def stored(self, vectors: Floats, columns: dict[str, Any]) -> dict[str, Any]:
        """The columns that Chroma gets."""
        embeddings, records = self.form.encode(columns["ids"], vectors)
        for record, theirs in zip(records, columns.get("metadatas") or (), strict=False):
            record.update(theirs or ())
        return columns | {"embeddings": list(embeddings), "metadatas": [r or None for r in records]}

    async def delete(self, ids: Sequence[str] | None, limit: int | None, **filters: Any) -> int:
        return await self.raw.delete(ids, limit, **filters)

    async def get(self, ids: Sequence[str] | None, include: list[str], **filters: Any) -> Reply:
        if "embeddings" in include:
            reply = await self.read(ids, self._columns(include), **filters)
            await self.notice_freeze()
            reply["embeddings"] = self._originals(reply)
            reply.pop("vectors", None)
        else:
            reply = await self.raw.get(ids, include, **filters)
        records = reply["metadatas"]
        reply["metadatas"] = self._users_parts(records) if "metadatas" in include else None
        reply["included"] = include
        return reply

    async def query(
        self, queries: Any, k: int, include: list[str], max_age: float, **filters: Any
    ) -> Reply:
        vectors = self.plan.check(queries, "query_embeddings")
        check_k(k)
        while True:
            space = self.space
            reply = await self._search(vectors, k, include, max_age, **filters)
            if space is None:
                await self.notice_freeze()
            if self.space is space:
                break
        if "metadatas" in include:
            reply["metadatas"] = list(map(self._users_parts, reply["metadatas"]))
        else:
            reply["metadatas"] = None
        reply["included"] = include
        return reply

    def _users_parts(self, records: list[Any]) -> list[Any]:
        return list(map(users_part, records))

    def _columns(self, include: Sequence[str]) -> list[str]:
        """What to ask Chroma for, so as to give the user `include`."""
        if "embeddings" not in include:
            return list(include)
        others = (column for column in include if column != "embeddings")
        return list(dict.fromkeys([*others, *self.form.needs]))

    def _originals(self, reply: Reply) -> Any:
        vectors, sound = self.form.originals(reply)
        if not sound.all():
            raise SpaceError(damage(only(reply, ~sound)["ids"]))
        return vectors.astype(np.float64) if reply["ids"] else []

    async def notice_freeze(self) -> None:
        if self.space is None and (space := await self.companion.space()):
            await self._adopt(space)
            await self._mark(space)

    async def freeze(self) -> None:
        """Fit a stream's Space on what it has stored. Of racing writers, one's Space is kept."""
        await self.notice_freeze()
        if isinstance(plan := self.plan, PendingSpace):
            await self._fit(plan, await self._sample(plan))

    async def _freeze_if_ready(self, written: Floats) -> None:
        plan, count = self.plan, await self.raw.count()
        if isinstance(plan, Space) or count < self._next_try:
            return
        self._next_try = count + count // 4  # Stands if this attempt fails.
        schedule = FreezeSchedule(plan, (await self.companion.read(["marks"])).get("marks"))
        if count >= schedule.next_attempt(count):
            sample = await self._sample(plan)
            if await self.api.compute(schedule.attempt, count, sample, written):
                await self._fit(plan, sample)
                return
            await self.companion.write({"marks": schedule.to_json()})
        self._next_try = schedule.next_attempt(count)

    async def _sample(self, plan: PendingSpace) -> Floats:
        names = await self.raw.ids()
        rows = sample_rows(len(names), plan.max_rows, 0)
        reply = await self.read([names[row] for row in rows], [])
        vectors, sound = self.form.originals(reply)
        sample: Floats = vectors[sound]
        return sample

    async def _fit(self, plan: PendingSpace, sample: Floats) -> None:
        await self.notice_freeze()
        if self.space is None:
            await self._publish(await self.api.compute(plan.fit, sample))
            await self.notice_freeze()

    async def _publish(self, space: Space) -> None:
        await self.companion.publish(space)

    async def _mark(self, space: Space) -> None:
        model = await self.api.find_by_id(self.raw.id)
        if model and (model.metadata or {}).get(MARK) == PENDING:
            await self.modify(new_metadata=model.metadata)

    async def modify(self, new_metadata: Record | None, **changes: Any) -> None:
        if new_metadata is not None:
            new_metadata = marked(new_metadata, self.space, cloud=self.api.cloud)
        await self.api.modify(self.raw.id, new_metadata=new_metadata, **changes)
