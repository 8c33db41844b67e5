"""Named texts, kept in a collection of their own that listings hide."""

import hashlib
import re
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Self

import numpy as np
from chromadb.errors import ChromaError

from meanbit.adapters.chroma.api import Api, RawCollection, Write
from meanbit.adapters.keyvalue import KeyValue
from meanbit.core.checks import slices
from meanbit.core.errors import CheckFailed, SpaceError

# Chroma Cloud takes 4,096 bytes in a value and 32 keys in a record.
VALUE_CHARS = 4000
PLACEHOLDER = np.ones(1, np.float32)
# Nobody searches a graph of placeholders, so it is as small and quick to build as it can be.
TINY_GRAPH = {"max_neighbors": 4, "ef_construction": 4}
LOCK_SECONDS = 30.0

_HIDDEN = re.compile(r"meanbit-(space|notes|draft)-[0-9a-f]{32}")
_NOTES_PER_CALL = 16
_tokens_in_use: set[str] = set()


def is_hidden(name: str) -> bool:
    return _HIDDEN.fullmatch(name) is not None


def notes_name(subject: str) -> str:
    return f"meanbit-notes-{hashlib.sha256(subject.encode()).hexdigest()[:32]}"


@contextmanager
def living_token() -> Iterator[str]:
    _tokens_in_use.add(token := secrets.token_hex(8))
    try:
        yield token
    finally:
        _tokens_in_use.discard(token)


def has_died(api: Api, token: str) -> bool:
    """Known only for an embedded engine, all of whose clients are in this process."""
    return not api.remote and token not in _tokens_in_use


class HiddenTexts(KeyValue):
    """A key's kind is the part before any colon."""

    max_text = 24 * VALUE_CHARS

    def __init__(self, raw: RawCollection) -> None:
        self.raw = raw

    @classmethod
    async def find(cls, api: Api, name: str) -> Self | None:
        model = await api.find(name)
        return None if model is None else cls(RawCollection(api, model.id))

    @classmethod
    async def make(cls, api: Api, name: str, metadata: dict[str, str] | None = None) -> Self:
        try:
            model = await api.call(
                "get_or_create_collection",
                name=name,
                metadata=metadata,
                configuration={"hnsw": dict(TINY_GRAPH)},
            )
        except ChromaError:
            # Of two racing creators, Chroma may fail the second.
            if (model := await api.find(name)) is None:
                raise
        return cls(RawCollection(api, model.id))

    async def read(self, keys: Sequence[str]) -> dict[str, str]:
        notes = {}
        for part in slices(len(keys), _NOTES_PER_CALL):
            reply = await self.raw.get(list(dict.fromkeys(keys[part])), ["metadatas"])
            for key, record in zip(reply["ids"], reply["metadatas"], strict=True):
                try:
                    notes[key] = "".join(record[str(place)] for place in range(record["parts"]))
                except (KeyError, TypeError) as error:
                    raise SpaceError(f"meanbit's stored note {key!r} is damaged") from error
        return notes

    async def keys(self, kind: str) -> list[str]:
        """The keys of one kind, oldest first."""
        return await self.raw.ids(where={"kind": kind})

    async def write(self, texts: Mapping[str, str], *, replace: bool = True) -> None:
        """Without `replace`, the first writer of a key wins: Chroma ignores a second `add`."""
        keys = list(texts)
        for part in slices(len(keys), _NOTES_PER_CALL):
            await self.raw.write(
                Write.UPSERT if replace else Write.ADD,
                ids=keys[part],
                embeddings=[PLACEHOLDER] * len(keys[part]),
                metadatas=[_record(key, texts[key]) for key in keys[part]],
            )

    async def delete(self, keys: Sequence[str]) -> None:
        await self.raw.delete(list(dict.fromkeys(keys)))

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        """Hold a lock across processes. Await the value before each write, to keep the lock.

        A holder that shows no life for `LOCK_SECONDS` of the waiter's own clock is taken as dead.
        """
        shown = 0.0

        async def keep() -> None:
            nonlocal shown
            if time.monotonic() - shown < LOCK_SECONDS / 6:
                return
            if (await self._holder()).get("0") != token:
                raise CheckFailed("this writer stalled and lost its lock. Repeat the call")
            shown = time.monotonic()
            await self.raw.write(Write.UPDATE, ids=["lock"], metadatas=[{"beat": shown}])

        with living_token() as token:
            await self._acquire(token)
            shown = time.monotonic()
            try:
                yield keep
            finally:
                await self.raw.delete(["lock"], where={"0": token})

    async def _acquire(self, token: str) -> None:
        watched: dict[str, Any] = {}
        since = time.monotonic()
        while True:
            if not watched:
                await self.write({"lock": token}, replace=False)
            holder = await self._holder()
            if holder.get("0") == token:
                return
            if holder != watched:
                watched, since = holder, time.monotonic()
            elif holder and (
                time.monotonic() - since > LOCK_SECONDS or has_died(self.raw.api, holder["0"])
            ):
                await self.raw.delete(["lock"], where={"0": holder["0"]})
            if holder:
                await self.raw.api.sleep(0.02)

    async def _holder(self) -> dict[str, Any]:
        records = (await self.raw.get(["lock"], ["metadatas"]))["metadatas"]
        return records[0] if records else {}


def _record(key: str, text: str) -> dict[str, Any]:
    values = {str(place): text[part] for place, part in enumerate(slices(len(text), VALUE_CHARS))}
    return {"kind": key.partition(":")[0], "parts": len(values), **values}
