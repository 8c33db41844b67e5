"""Keeping a merge from overwriting what a wrapped client writes at the same moment.

Qdrant cannot write a point only if it is unchanged. So a merge raises a fence in the collection's
metadata, waits for `LEASE_SECONDS`, and only then reads and writes. A wrapper that has seen no new
fence within that time knows that the merge's read will show its write. Otherwise it waits for the
fence to come down, and sends the write again.
"""

import contextlib
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from qdrant_client import models

from meanbit.adapters.qdrant.api import Api

T = TypeVar("T")

KEY = "meanbit-fence"
LEASE_SECONDS = 0.2
HOLD_SECONDS = 30.0
"""After this long a fence counts as down, in case its merge was killed."""


class Sighting(NamedTuple):
    """What the metadata said when it was asked `at` a monotonic time."""

    at: float
    token: str | None
    until: float

    @classmethod
    def of(cls, info: models.CollectionInfo, at: float) -> "Sighting":
        match (info.config.metadata or {}).get(KEY):
            case {"token": str(token), "until": float(until) | int(until)}:
                return cls(at, token, until)
        return cls(at, None, 0)

    @property
    def is_up(self) -> bool:
        return time.time() < self.until


async def look(api: Api, name: str) -> Sighting:
    at = time.monotonic()
    return Sighting.of((await api.get_collection(name)), at)


async def respecting(
    api: Api, sightings: dict[str, Sighting], name: str, write: Callable[[], Awaitable[T]]
) -> T:
    """Repeat a write until no fence has stood while it ran."""
    before = sightings.get(name) or (await look(api, name))
    while True:
        while before.is_up:
            await api.pause(LEASE_SECONDS / 4)
            before = await look(api, name)
        reply = await write()
        after = sightings.get(name, before)
        if time.monotonic() - after.at >= LEASE_SECONDS or after.at < before.at:
            after = await look(api, name)
        sightings[name] = after
        if after.token == before.token:
            return reply
        before = after


@contextlib.contextmanager
def raised(client: Any, name: str) -> Iterator[None]:
    token = uuid.uuid4().hex

    def post(until: float) -> None:
        client.update_collection(name, metadata={KEY: {"token": token, "until": until}})

    post(time.time() + HOLD_SECONDS)
    try:
        time.sleep(LEASE_SECONDS)
        yield
    finally:
        # The token stays, so that a slow write still learns of this fence.
        post(0)
