"""Keeping a merge from overwriting what a wrapped client writes at the same moment.

Qdrant cannot write a point only if it is unchanged. So a merge raises a fence in the collection's
metadata, waits for `LEASE_SECONDS`, and only then reads and writes. A wrapper that has seen no new
fence within that time knows that the merge's read will show its write. Otherwise it waits for the
fence to come down, and sends the write again.
"""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from qdrant_client import models

from meanbit.adapters.qdrant.flow import PAUSE, Flow, T, call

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


def look(name: str) -> Flow[Sighting]:
    at = time.monotonic()
    return Sighting.of((yield call("get_collection", name)), at)


def respecting(sightings: dict[str, Sighting], name: str, write: Callable[[], Flow[T]]) -> Flow[T]:
    """Repeat a write until no fence has stood while it ran."""
    before = sightings.get(name) or (yield from look(name))
    while True:
        while before.is_up:
            yield PAUSE, {"delay": LEASE_SECONDS / 4}
            before = yield from look(name)
        reply = yield from write()
        after = sightings.get(name, before)
        if time.monotonic() - after.at >= LEASE_SECONDS or after.at < before.at:
            after = yield from look(name)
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
