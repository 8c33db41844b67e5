"""The centred layout: Chroma's own graph searches centred unit vectors."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import numpy as np

from meanbit.adapters.chroma.api import CLOUD_QUERIES, Reply, Write
from meanbit.adapters.chroma.layouts.base import Upgraded
from meanbit.adapters.chroma.stored.records import EARLY, CentredForm
from meanbit.core.checks import Floats, slices
from meanbit.core.space.space import Space


class Centred(Upgraded):
    """Until a stream freezes, its records hold uncentred unit vectors and packed originals.

    Encoding them again reads and then writes, and Chroma has no compare-and-set. So early writes,
    the freeze and that rewrite each hold the companion's lock; later writes need none.
    """

    form: CentredForm

    def _form(self, space: Space | None) -> CentredForm:
        return CentredForm(self.plan.dim, space)

    async def send(self, method: Write, columns: dict[str, Any]) -> None:
        await self.raw.send(method, **columns)

    async def _store(self, method: Write, vectors: Floats, columns: dict[str, Any]) -> None:
        if self.space is None:
            async with self.companion.locked():
                if not await self.companion.read(["space"]):
                    return await self.send(method, self.stored(vectors, columns))
            await self.notice_freeze()
        return await super()._store(method, vectors, columns)

    async def _publish(self, space: Space) -> None:
        async with self.companion.locked():
            await self.companion.publish(space)

    async def _adopt(self, space: Space) -> None:
        if not await self.companion.read(["settled"]):
            await self._encode_early_records(self._form(space))
        await super()._adopt(space)

    async def _encode_early_records(self, form: CentredForm) -> None:
        erased = dict.fromkeys([EARLY, *form.packing.keys])
        async with self.companion.locked() as keep:
            if await self.companion.read(["settled"]):
                return
            async for reply in self._pages(list(form.needs)):
                embeddings = list(form.settled(reply))
                await keep()
                await self.raw.write(
                    Write.UPDATE,
                    ids=reply["ids"],
                    embeddings=embeddings,
                    metadatas=[erased] * len(embeddings),
                )
            for _ in range(3):
                if not await self._relink(keep):
                    break
            await self.companion.write({"settled": ""})

    async def _relink(self, keep: Callable[[], Awaitable[None]]) -> bool:
        """Moving every vector can cut a few out of Chroma's graph. Another update links them in."""
        lost = 0
        async for reply in self._pages(["embeddings"]):
            stored = list(np.asarray(reply["embeddings"], np.float32))
            hits = await self.raw.query(stored, 1, ["distances"])
            rows = [
                row for row, found in enumerate(hits["distances"]) if min(found, default=1) > 1e-5
            ]
            await keep()
            await self.raw.write(
                Write.UPDATE,
                ids=[reply["ids"][row] for row in rows],
                embeddings=[stored[row] for row in rows],
            )
            lost += len(rows)
        return lost > 0

    async def _pages(self, include: list[str]) -> AsyncIterator[Reply]:
        names, most = await self.raw.ids(), CLOUD_QUERIES if self.api.cloud else 250
        for part in slices(len(names), min(most, await self.batch_rows())):
            reply = await self.raw.get(names[part], include)
            if reply["ids"]:
                yield reply

    async def _search(
        self, queries: Floats, k: int, include: list[str], max_age: float, **filters: Any
    ) -> Reply:
        reply = await self.raw.query(
            self.form.queries(queries), k, self._columns(include), **filters
        )
        if "embeddings" in include:
            await self.notice_freeze()
            columns = ("ids", "metadatas", "embeddings")
            hits = zip(*(reply[column] for column in columns), strict=True)
            reply["embeddings"] = [
                self._originals(dict(zip(columns, each, strict=True))) for each in hits
            ]
        return reply
