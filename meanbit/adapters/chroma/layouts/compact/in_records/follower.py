"""Keep the replica of a compact collection equal to Chroma, through writes from any client."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from chromadb.errors import NotFoundError

from meanbit.adapters.chroma.api import CLOUD_PREDICATES, RawCollection, Reply, Write
from meanbit.adapters.chroma.layouts.compact.in_records import saved_codes
from meanbit.adapters.chroma.layouts.compact.in_records.change_log import ChangeLog, Lease
from meanbit.adapters.chroma.layouts.compact.in_records.replica import Replica
from meanbit.adapters.chroma.layouts.compact.search import Reported
from meanbit.adapters.chroma.stored.companion import REPAIR, Companion, StoredTuning
from meanbit.adapters.chroma.stored.records import STAMP, CompactForm
from meanbit.core.checks import slices
from meanbit.core.errors import SpaceError

_PAGE_VALUES = 200_000
MOST_A_PAGE = 2000
_NEVER = float("-inf")


def _landed(stamps: list[str], reply: Reply) -> int:
    """A lease's writes land in order, so none before the last one seen is still to come."""
    seen = {str(record.get(STAMP)) for record in reply["metadatas"] if record}
    return max((stamps.index(stamp) + 1 for stamp in seen.intersection(stamps)), default=0)


class Follower:
    """Writes go to Chroma first and to the replica after, under one lock, so both see one order.

    The replica is built on the first search, a user's or the guard's.
    """

    def __init__(self, raw: RawCollection, companion: Companion, form: CompactForm) -> None:
        self.raw, self.companion, self.form = raw, companion, form
        self.tuning: StoredTuning | None = None
        self._change_log = ChangeLog(companion)
        self._lock = raw.api.lock()
        self._replica: Replica | None = None
        self._polled = _NEVER
        self.reported = Reported()

    @property
    def page(self) -> int:
        """How many records to read at a time."""
        fitting = max(_PAGE_VALUES // self.form.packing.dim, 64)
        return min(fitting, MOST_A_PAGE, self.raw.api.read_limit)

    async def write(self, method: Write, columns: dict[str, Any]) -> None:
        """Write one request's records, whose metadatas we own."""
        names = columns["ids"]
        async with self._lock:
            try:
                stamp = await self._change_log.stamp(len(names))
            except NotFoundError:
                raise await self._companion_gone() from None
            for record in columns["metadatas"]:
                record[STAMP] = stamp
            try:
                await self.raw.send(method, **columns)
                if self._replica is not None:
                    await self._apply(self._replica, method, columns)
                await self._change_log.written()
            except BaseException:
                self._change_log.failed()
                self._polled = _NEVER
                raise

    async def _apply(self, replica: Replica, method: Write, columns: Reply) -> None:
        names = columns["ids"]
        # Chroma silently skips an add of an id that it has, and an update of one that it lacks.
        if method == Write.UPDATE or (method == Write.ADD and replica.holds_any(names)):
            await self._reread(replica, names)
        else:
            await self._put(replica, columns)

    async def delete(self, ids: Sequence[str] | None, limit: int | None, **filters: Any) -> int:
        async with self._lock:
            deleted = await self.raw.delete(ids, limit, **filters)
            # After a filtered delete, searches find out which records went.
            if self._replica is not None and ids and not any(filters.values()):
                self._replica.remove(ids)
            return deleted

    async def replica(self, max_age: float) -> Replica:
        """The replica, with every write that ended more than `max_age` seconds ago."""
        asked = time.monotonic()
        if (replica := self._replica) is not None and asked - self._polled < max_age:
            return replica
        async with self._lock:
            if self._replica is None or asked - self._polled >= max_age:
                started = time.monotonic()
                try:
                    self.tuning = await self.companion.tuning()
                except NotFoundError:
                    raise await self._companion_gone() from None
                if self._replica is None or not await self._catch_up():
                    self._replica = None
                    self._replica = await self._load()
                self._polled = started
            return self._replica

    async def forget(self, names: Sequence[str] | None) -> None:
        """Drop those of these records that are gone or damaged. None: all that are gone."""
        async with self._lock:
            if self._replica is not None and names is None:
                self._replica.keep_only(await self.raw.ids())
            elif self._replica is not None and names:
                await self._reread(self._replica, names)

    async def _companion_gone(self) -> SpaceError:
        # If the collection itself was deleted, this raises Chroma's own error.
        await self.raw.count()
        return SpaceError(f"the collection's companion is gone. {REPAIR}")

    async def _load(self) -> Replica:
        assert self.form.space is not None
        for lease in await self._change_log.start_reading():
            for first, stamps in self._stamps_to_come(lease):
                if landed := await self._count_landed(stamps):
                    lease.writes = first + landed
        replica, names = Replica(self.form.space), await self.raw.ids()
        with suppress(*saved_codes.DAMAGE):
            replica, names = await self._from_saved_codes(names) or (replica, names)

        async def load(part: slice) -> None:
            await self._put(replica, await self.raw.get(names[part], ["metadatas"]))

        await self.raw.api.together(load, len(names), self.page)
        names.clear()
        await self.raw.api.compute(replica.tidy)
        return replica

    async def _from_saved_codes(self, present: list[str]) -> tuple[Replica, list[str]] | None:
        """What still holds of them, and the records that remain to be read."""
        space = self.form.space
        assert space is not None
        if (head := await saved_codes.read_head(self.companion, space.fingerprint)) is None:
            return None
        replica, unread = Replica(space), []
        async for found, uncoded in saved_codes.read_pages(self.companion, head, space.code_bytes):
            await self.raw.api.compute(replica.put, found)
            unread += uncoded
        unread += await self.raw.ids(where={STAMP: {"$nin": head.stamps}})
        replica.keep_only(present)
        replica.remove(unread)
        return replica, list(dict.fromkeys(unread))

    async def save_codes(self) -> None:
        """Cloud takes no filter that is long enough to use them."""
        if self.form.space is None or self.raw.api.cloud:
            return
        log, stamps = ChangeLog(self.companion), Counter[str]()
        writing = await log.start_reading()
        saver = saved_codes.CodeSaver(self.companion, self.form.space.fingerprint)
        names = await self.raw.ids()
        for part in slices(len(names), self.page):
            reply = await self.raw.get(names[part], ["metadatas"])
            stamps.update(str(record.get(STAMP)) for record in reply["metadatas"] if record)
            found = self.form.searchable(reply)
            await saver.add(found, set(reply["ids"]).difference(found.names))
        if (due := await log.due()) is not None:
            open_leases = tuple(lease.name for lease in (*writing, *due[0]))
            over = [stamp for stamp, _ in stamps.most_common() if not stamp.startswith(open_leases)]
            await saver.publish(over[: saved_codes.MOST_STAMPS])

    async def _catch_up(self) -> bool:
        due = await self._change_log.due()
        if due is None:
            return False
        leases, ended = due
        for lease in leases:
            await self._read_lease(lease)
        self._change_log.forget(ended)
        return True

    async def _read_lease(self, lease: Lease) -> None:
        assert self._replica is not None
        for first, stamps in self._stamps_to_come(lease):
            where = {STAMP: {"$in": stamps}}
            reply = await self.raw.get(include=["metadatas"], where=where, limit=self.page)
            if len(reply["ids"]) < self.page:
                await self._put(self._replica, reply)
                landed = _landed(stamps, reply)
            else:
                landed = await self._count_landed(stamps)
                await self._reread(self._replica, await self.raw.ids(where=where))
            lease.writes = first + landed if landed else lease.writes

    def _stamps_to_come(self, lease: Lease) -> list[tuple[int, list[str]]]:
        """As many at a time as a filter may list, each lot with the number of its first write."""
        stamps = lease.stamps()
        size = CLOUD_PREDICATES if self.raw.api.cloud else max(1, len(stamps))
        return [(lease.writes + part.start, stamps[part]) for part in slices(len(stamps), size)]

    async def _count_landed(self, stamps: list[str]) -> int:
        """At least this many of the writes have landed, judging by their newest records."""
        where = {STAMP: {"$in": stamps}}
        newest = (await self.raw.ids(where=where))[-self.page :]
        if not newest:
            return 0
        return _landed(stamps, await self.raw.get(newest, ["metadatas"]))

    async def _reread(self, replica: Replica, names: Sequence[str]) -> None:
        for part in slices(len(names), self.page):
            reply = await self.raw.get(names[part], ["metadatas"])
            await self._put(replica, reply)
            replica.remove(list(set(names[part]).difference(reply["ids"])))

    async def _put(self, replica: Replica, reply: Reply) -> None:
        def put() -> None:
            found = self.form.searchable(reply)
            replica.put(found)
            names = [*found.names, *found.outliers]
            self.reported.difference_update(names if self.reported else ())
            if len(names) < len(reply["ids"]):
                damaged = sorted(set(reply["ids"]).difference(names))
                replica.remove(damaged)
                self.reported.report(damaged)

        await self.raw.api.compute(put)
