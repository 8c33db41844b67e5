"""The engine's interface as a collection handle sees it, in the user's vectors.

Chroma's own `Collection` validates arguments, runs the embedding function and shapes replies.
It then calls the methods here, in place of its client's.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from chromadb.types import Collection as Model

from meanbit.adapters.chroma.api import Api, RawCollection, Reply, Write
from meanbit.adapters.chroma.layouts.base import Upgraded, to_distances
from meanbit.adapters.chroma.stored.fence import Fence
from meanbit.adapters.chroma.stored.looks import Look
from meanbit.adapters.chroma.stored.renames import related
from meanbit.adapters.chroma.stored.settings import MARK, check_metadata, users_model
from meanbit.adapters.chroma.wrapper.binding import bind, opened
from meanbit.core.analysis.drift import DriftMonitor
from meanbit.core.errors import InputError

# Calls that carry no vector.
PASSED = frozenset(
    {"_count", "_fork_count", "_get_indexing_status", "get_attached_function", "detach_function"}
)
DELETE = "_delete"
WRITES = frozenset({*Write, DELETE})
REFUSED = {
    "_search": "search() ranks inside the server, which lacks the Space. Use query()",
    "_fork": "fork() would leave the Space behind. Copy the collection with meanbit migrate",
    "attach_function": "attach_function() would read the stored form of the vectors",
}
_ADDRESSES = ("collection_id", "input_collection_id", "id")


@dataclass(frozen=True)
class WrapOptions:
    refresh: float = 1.0
    monitor: DriftMonitor | None = None
    servable: bool = False

    def __deepcopy__(self, memo: object) -> "WrapOptions":
        """Copies of a client report to the one monitor."""
        return self


@dataclass(frozen=True)
class Bound:
    """The collection that a name meant. Replaced whole, since threads share a handle."""

    model: Model
    state: Upgraded | None
    """None if it is plain."""
    fence: Fence
    since: float
    seen: Look


class Gateway:
    """Follows one name through cut-overs."""

    def __init__(self, api: Api, model: Model, options: WrapOptions) -> None:
        self.api, self.options, self._stored = api, options, model
        self._shown = users_model(model, {}) if MARK in (model.metadata or {}) else model
        self._bound: Bound | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Gateway, (self.api, self.model, self.options)

    @property
    def model(self) -> Model:
        """What the handle shows."""
        return self._bound.model if self._bound else self._shown

    @property
    def state(self) -> Upgraded | None:
        return self._bound.state if self._bound else None

    async def open(self, seen: Look) -> None:
        """For a model that has just been fetched, so that its name needs no second look."""
        self._bound = await self._bind(self._stored, seen)

    async def current(self) -> Upgraded | None:
        """The collection that calls go to now. None if it is plain."""
        return (await self._follow(self.options.refresh)).state

    async def _follow(self, max_age: float) -> Bound:
        bound = self._bound
        if bound and bound.seen.holds(max_age):
            return bound
        seen, identity = Look(), (bound.model if bound else self._stored).id
        named = await self.api.find(self.model.name)
        # A handle stays with a collection that its owner renamed, as Chroma's own does.
        if named and named.id != identity and await related(self.api, named.id, identity):
            bound = await self._bind(named, seen)
            opened(self.api).pop(identity, None)
        elif bound is None:
            bound = await self._bind(self._stored, seen)
        else:
            state = bound.state and opened(self.api).get(identity, bound.state)
            bound = replace(bound, state=state, seen=seen)
        self._bound = bound
        return bound

    async def _bind(self, model: Model, seen: Look) -> Bound:
        state = await bind(self.api, model)
        shown = model if state is None else users_model(model, state.origin.graph)
        since = seen.at if model is not self._stored else float("-inf")
        return Bound(shown, state, Fence(self.api, model.id), since, seen)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("__"):
            raise AttributeError(method)
        return lambda **arguments: self.api.run(self._call(method, arguments))

    def _query(self, collection_id: Any, tenant: str, database: str, **arguments: Any) -> Any:
        return self.api.run(self._answer(**arguments))

    async def _answer(
        self, query_embeddings: Any, n_results: int, include: list[str], **filters: Any
    ) -> Reply:
        bound, monitor = await self._follow(self.options.refresh), self.options.monitor
        if (state := bound.state) is None:
            raw = RawCollection(self.api, bound.model.id)
            return await raw.query(query_embeddings, n_results, include, **filters)
        # Codes that were loaded before a switch lack what it carried over.
        max_age = min(self.options.refresh, time.monotonic() - bound.since)
        unasked = monitor is not None and "distances" not in include
        wanted = [*include, "distances"] if unasked else include
        reply = await state.query(query_embeddings, n_results, wanted, max_age, **filters)
        if monitor is not None and state.space is not None:
            for distances in filter(None, reply["distances"]):
                scores = to_distances(np.array(distances, np.float32), state.space.metric)
                monitor.observe_results(state.space, scores, source=self.model.name)
        return reply | {"distances": None, "included": include} if unasked else reply

    async def _call(self, method: str, arguments: dict[str, Any]) -> Any:
        bound = await self._follow(self.options.refresh)
        del arguments["tenant"], arguments["database"]
        given = [key for key in _ADDRESSES if arguments.pop(key, None) is not None]
        if method in WRITES:
            return await self._write_to_live(bound, method, arguments)
        if (state := bound.state) is None or method in PASSED:
            return await self.api.call(method, **dict.fromkeys(given, bound.model.id), **arguments)
        match method:
            case "_get":
                return await state.get(**arguments)
            case "_peek":
                include = ["metadatas", "documents", "embeddings"]
                return await state.get(None, include, limit=arguments["n"])
            case "_modify":
                check_metadata(arguments["new_metadata"])
                await state.notice_freeze()
                return await state.modify(**arguments)
        reason = REFUSED.get(method, f"{method.lstrip('_')}() is unknown to this meanbit")
        raise InputError(f"collection {self.model.name!r} is upgraded, and {reason}")

    async def _write_to_live(self, bound: Bound, method: str, arguments: dict[str, Any]) -> Any:
        """Write again if a switch or a merge began while the write was under way."""
        if arguments.get("limit") is not None:
            arguments = await self._with_ids(bound, **arguments)
        deleted = 0
        while arguments:
            mark = await bound.fence.mark()
            if locked := Fence.is_up(mark):
                async with bound.fence.writers_turn(mark):
                    reply = await self._write(bound, method, arguments)
            else:
                reply = await self._write(bound, method, arguments)
            if method == DELETE:
                deleted = max(deleted, reply["deleted"])
            written, bound = bound, await self._follow(float("inf"))
            if bound.model.id == written.model.id and (locked or await bound.fence.mark() == mark):
                break
        return {"deleted": deleted} if method == DELETE else True

    async def _with_ids(self, bound: Bound, **filters: Any) -> dict[str, Any]:
        """A limited delete, as one that takes no more records if it is repeated. {} for none."""
        ids = (await RawCollection(self.api, bound.model.id).get(**filters))["ids"]
        return filters | {"ids": ids, "limit": None} if ids else {}

    async def _write(self, bound: Bound, method: str, arguments: dict[str, Any]) -> Any:
        state, monitor = bound.state, self.options.monitor
        if state is None:
            return await self.api.call(method, collection_id=bound.model.id, **arguments)
        if method == DELETE:
            return {"deleted": await state.delete(**arguments)}
        vectors = await state.write(Write(method), **arguments)
        if monitor and state.space and vectors is not None:
            monitor.observe_writes(state.space, vectors, source=bound.model.name)
        return True
