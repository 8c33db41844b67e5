"""Calls to Chroma, the same for blocking and async clients.

The adapter's logic is written once, as coroutines. Over a blocking client they never suspend,
so `run_blocking` runs them without an event loop.
"""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager
from enum import StrEnum
from itertools import compress
from typing import Any, TypeAlias, TypeVar
from uuid import UUID

import numpy as np
from chromadb.api.async_api import AsyncServerAPI
from chromadb.errors import NotFoundError
from chromadb.types import Collection as Model

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.chroma import _internals
from meanbit.core.arrays.parallel import in_parallel
from meanbit.core.checks import slices

T = TypeVar("T")
Reply: TypeAlias = dict[str, Any]

COLUMNS = ("ids", "embeddings", "metadatas", "documents", "uris")
# Chroma Cloud's quotas for one request. Each value of an `$in` counts as a predicate.
CLOUD_RECORDS, CLOUD_QUERIES, CLOUD_PREDICATES, CLOUD_DIMENSIONS = 300, 20, 8, 4096
REQUESTS_AT_ONCE = 3
# SQLite binds at most 32,766 values to one statement.
LOCAL_RECORDS = 30_000


class Write(StrEnum):
    ADD = "_add"
    UPSERT = "_upsert"
    UPDATE = "_update"


class _ThreadLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


class Api:
    """One database of one Chroma engine or server."""

    def __init__(self, engine: Any, tenant: str, database: str) -> None:
        self.engine, self.tenant, self.database = engine, tenant, database
        self.is_async = isinstance(engine, AsyncServerAPI)
        host = engine.get_settings().chroma_server_host
        self.remote, self.cloud = bool(host), str(host).endswith(".trychroma.com")
        self.read_limit = CLOUD_RECORDS if self.cloud else LOCAL_RECORDS

    @classmethod
    def of(cls, client: Any) -> "Api":
        return cls(_internals.engine_of_client(client), client.tenant, client.database)

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """The result, or for an async client the coroutine to await."""
        return coroutine if self.is_async else run_blocking(coroutine)

    async def settle(self, result: Any) -> Any:
        return await result if self.is_async and inspect.isawaitable(result) else result

    async def call(self, method: str, **arguments: Any) -> Any:
        call = getattr(self.engine, method)
        return await self.settle(call(tenant=self.tenant, database=self.database, **arguments))

    async def compute(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run arithmetic without holding up an event loop."""
        if self.is_async:
            return await asyncio.to_thread(function, *arguments)
        return function(*arguments)

    async def together(
        self, work: Callable[[slice], Coroutine[Any, Any, None]], count: int, size: int
    ) -> None:
        """`work` on each run of `size`, a few at once, so that client and server both keep busy."""
        if not self.is_async:
            in_parallel(lambda part: run_blocking(work(part)), count, size, REQUESTS_AT_ONCE)
            return
        parts = list(slices(count, size))
        for some in slices(len(parts), REQUESTS_AT_ONCE):
            await asyncio.gather(*map(work, parts[some]))

    async def sleep(self, seconds: float) -> None:
        if self.is_async:
            await asyncio.sleep(seconds)
        else:
            time.sleep(seconds)

    def lock(self) -> AbstractAsyncContextManager[Any]:
        return asyncio.Lock() if self.is_async else _ThreadLock()

    async def write_limit(self) -> int:
        limit: int = await self.settle(self.engine.get_max_batch_size())
        return min(limit, self.read_limit) if limit > 0 else self.read_limit

    async def clock(self) -> float:
        """The server's time in seconds, on which all of its clients agree."""
        return float(await self.settle(self.engine.heartbeat())) / 1e9

    async def find(self, name: str) -> Model | None:
        try:
            model: Model = await self.call("get_collection", name=name)
        except NotFoundError:
            return None
        return model

    async def models(self) -> list[Model]:
        found: list[Model] = []
        while page := await self.call("list_collections", limit=100, offset=len(found)):
            found += page
        return found

    async def find_by_id(self, identity: UUID | str) -> Model | None:
        return next((each for each in await self.models() if str(each.id) == str(identity)), None)

    async def modify(self, identity: UUID, **changes: Any) -> None:
        """`new_name`, `new_metadata` or `new_configuration`."""
        await self.call("_modify", id=identity, **changes)

    async def drop(self, name: str) -> None:
        if await self.find(name):
            await self.call("delete_collection", name=name)


class RawCollection:
    """The stored records of one collection, in requests that the server accepts."""

    def __init__(self, api: Api, identity: UUID) -> None:
        self.api, self.id = api, identity

    async def call(self, method: str, **arguments: Any) -> Any:
        return await self.api.call(method, collection_id=self.id, **arguments)

    async def count(self) -> int:
        return int(await self.call("_count"))

    async def get(
        self, ids: Sequence[str] | None = None, include: Sequence[str] = (), **filters: Any
    ) -> Reply:
        size = self.api.read_limit
        paged = filters.get("limit") is not None or filters.get("offset")
        if ids is None or len(ids) <= size or paged:
            reply: Reply = await self.call("_get", ids=ids, include=list(include), **filters)
            return reply
        pages = [await self.get(ids[part], include, **filters) for part in slices(len(ids), size)]
        for column in COLUMNS:
            if pages[0][column] is not None:
                pages[0][column] = [value for page in pages for value in page[column]]
        return pages[0]

    async def ids(self, **filters: Any) -> list[str]:
        """Every id that matches, oldest first, even while others delete records."""
        found: list[str] = []
        # Chroma sorts every match for each page, so pages are as large as it allows.
        size = self.api.read_limit if self.api.cloud else 2_000_000
        offset = 0
        recent: set[str] = set()
        while True:
            page = (await self.get(limit=size, offset=offset, **filters))["ids"]
            if offset and not (page and page[0] in recent):
                # Pages overlap by one. Deletes have moved unseen records before this one.
                offset = max(0, offset - size // 2)
                continue
            found += [name for name in page if name not in recent] if recent else page
            if len(page) < size:
                return found
            recent.update(page)
            offset += size - 1

    async def query(self, queries: Any, k: int, include: Sequence[str], **filters: Any) -> Reply:
        """A search of Chroma's own graph."""
        reply: Reply = await self.call(
            "_query", query_embeddings=list(queries), n_results=k, include=list(include), **filters
        )
        return reply

    async def send(self, method: Write, **columns: Any) -> None:
        """One request."""
        await self.call(method, **columns)

    async def write(self, method: Write, **columns: Any) -> None:
        for part in slices(len(columns["ids"]), await self.api.write_limit()):
            await self.send(method, **rows_of(columns, part))

    async def delete(
        self, ids: Sequence[str] | None, limit: int | None = None, **filters: Any
    ) -> int:
        if ids is None:
            return int((await self.call("_delete", ids=None, limit=limit, **filters))["deleted"])
        deleted = 0
        for part in slices(len(ids), await self.api.write_limit()):
            left = None if limit is None else limit - deleted
            deleted += (await self.call("_delete", ids=ids[part], limit=left, **filters))["deleted"]
        return deleted


def only(reply: Reply, kept: Any) -> Reply:
    """The records of a reply, or of a write, for which `kept` is true."""
    columns = (column for column in COLUMNS if reply.get(column) is not None)
    arrays = (column for column in ("vectors", "codes") if reply.get(column) is not None)
    taken: Reply = {column: reply[column][np.asarray(kept, np.bool_)] for column in arrays}
    return reply | taken | {column: list(compress(reply[column], kept)) for column in columns}


def rows_of(columns: dict[str, Any], part: slice) -> dict[str, Any]:
    return {name: None if values is None else values[part] for name, values in columns.items()}


def may_move(value: Any) -> bool:
    """Whether Chroma's JSON parser may read this value as a neighbouring float."""
    if isinstance(value, list):
        return any(map(may_move, value))
    if not isinstance(value, float) or value == 0:
        return False
    return float(f"{value:.15g}") != value or not 1e-7 < abs(value) < 1e15
