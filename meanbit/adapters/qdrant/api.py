"""One awaitable face for every kind of client, so that the adapter's logic is written once."""

import asyncio
import inspect
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

from qdrant_client import AsyncQdrantClient, QdrantClient

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.qdrant._internals import is_local_mode


class Api:
    """The methods of `client` as coroutines. Those of a blocking client never suspend."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.is_local = is_local_mode(client)
        """The client's local mode, which searches exactly and serves one thread."""
        self._waits = isinstance(client, AsyncQdrantClient)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy leaves out the methods made so far, which are bound to this client."""
        return Api, (self.client,)

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        if name.startswith("_"):
            raise AttributeError(name)

        async def method(*args: Any, **kwargs: Any) -> Any:
            reply = getattr(self.client, name)(*args, **kwargs)
            return await reply if self._waits and inspect.isawaitable(reply) else reply

        setattr(self, name, method)
        return method

    async def pause(self, seconds: float) -> None:
        if self._waits:
            await asyncio.sleep(seconds)
        else:
            time.sleep(seconds)


class BlockingClient:
    """An asynchronous client, for callers that cannot await."""

    def __init__(self, client: AsyncQdrantClient) -> None:
        self._given = client
        self._twin: QdrantClient | None = None
        if not is_local_mode(client):
            # Its connections belong to an event loop, which the caller may be blocking.
            self._twin = QdrantClient(**{**client.init_options, "check_compatibility": False})

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._given, name)
        if not inspect.iscoroutinefunction(member):
            return member
        if self._twin is not None:
            return getattr(self._twin, name)
        return lambda *args, **kwargs: run_blocking(member(*args, **kwargs))

    def close(self) -> None:
        if self._twin is not None:
            self._twin.close()


def is_shard(client: Any) -> bool:
    """Whether this is an edge shard, bare or wrapped. It does not import qdrant-edge."""
    edge = sys.modules.get("qdrant_edge")
    return edge is not None and isinstance(client, edge.EdgeShard)
