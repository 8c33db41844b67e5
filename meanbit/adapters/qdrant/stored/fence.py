"""Keeping a merge from overwriting what a wrapped client writes at the same moment.

Qdrant cannot write a point only if it is unchanged. So a merge raises a fence in the collection's
metadata, waits for `LEASE_SECONDS`, and only then reads and writes. A wrapper that has seen no new
mark within that time knows that the merge's read will show its write. Otherwise it waits for the
fence to come down, and sends the write again.

So that wrappers need not look that often, a merge first posts that it is near, and waits for
`QUIET_LEASE_SECONDS`.
"""

import contextlib
import math
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from typing import Literal, NamedTuple, TypeVar

from qdrant_client import models

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.qdrant.api import Api
from meanbit.adapters.qdrant.failures import is_transient
from meanbit.adapters.qdrant.stored import barriers

T = TypeVar("T")

KEY = "meanbit-fence"
LEASE_SECONDS = 0.2
QUIET_LEASE_SECONDS = 5.0
"""A wrapper reads the metadata this often anyway."""
HOLD_SECONDS = 20.0
"""A wrapper waits this long at one fence, in case its merge was killed."""
FORGET_SECONDS = 1200.0
"""An older mark is ignored. Only this needs two machines' clocks, and they may differ by half."""


class Sighting(NamedTuple):
    """What the metadata said when it was asked `at` a monotonic time."""

    at: float
    token: str | None
    state: str

    @classmethod
    def of(cls, info: models.CollectionInfo, at: float) -> "Sighting":
        match (info.config.metadata or {}).get(KEY):
            case {"token": str(token), "state": str(state), "posted": int(posted)}:
                return cls(at, token, state if time.time() - posted < FORGET_SECONDS else "over")
        return cls(at, None, "over")


class Sightings:
    """A wrapper's side."""

    def __init__(self) -> None:
        self.latest: dict[str, Sighting] = {}
        self._deadlines: dict[str | None, float] = {}

    async def respect(self, api: Api, name: str, write: Callable[[], Awaitable[T]]) -> T:
        """Repeat a write until no fence has stood while it ran."""
        before = self.latest.get(name) or await self._look(api, name)
        while True:
            while self._holds(before):
                await api.pause(LEASE_SECONDS / 4)
                before = await self._look(api, name)
            reply = await write()
            after = max(self.latest.get(name, before), before, key=lambda each: each.at)
            quiet = after.state == "over" and barriers.is_server(api)
            if time.monotonic() - after.at >= (QUIET_LEASE_SECONDS if quiet else LEASE_SECONDS):
                try:
                    after = await self._look(api, name)
                except Exception as error:
                    # Another shard may be down, and then no merge can start.
                    if not (quiet and is_transient(error)):
                        raise
            if after.token == before.token:
                return reply
            before = after

    def _holds(self, sighting: Sighting) -> bool:
        if sighting.state != "up":
            return False
        now = time.monotonic()
        return now < self._deadlines.setdefault(sighting.token, now + HOLD_SECONDS)

    async def _look(self, api: Api, name: str) -> Sighting:
        at = time.monotonic()
        self.latest[name] = sighting = Sighting.of(await api.get_collection(name), at)
        return sighting


class Fences:
    """A merge's side."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._posted: dict[str, float] = {}

    async def announce(self, name: str) -> None:
        announced = time.monotonic() - self._posted.get(name, -math.inf) < FORGET_SECONDS / 2
        if barriers.is_server(self._api) and not announced:
            await self._post(name, "near")
            await self._api.pause(QUIET_LEASE_SECONDS)
            self._posted[name] = time.monotonic()

    async def put_up(self, name: str) -> Callable[[], bool]:
        """Returns a function that tells whether there is still time to write."""
        api = self._api
        await self.announce(name)
        self._posted[name] = began = time.monotonic()
        await self._post(name, "up")
        await api.pause(LEASE_SECONDS)
        return lambda: time.monotonic() - began < HOLD_SECONDS / 2

    @contextlib.contextmanager
    def raised(self, name: str) -> Iterator[Callable[[], bool]]:
        api = self._api
        try:
            in_time = run_blocking(self.put_up(name))
            run_blocking(barriers.await_writes(api, name, api.client.get_collection(name)))
            yield in_time
        finally:
            if name in self._posted:
                run_blocking(self._post(name, "near"))

    async def finish(self, name: str) -> None:
        """A mark stays, so that a slow write still learns of this merge."""
        if name in self._posted:
            await self._post(name, "over")
            del self._posted[name]

    async def _post(self, name: str, state: Literal["near", "up", "over"]) -> None:
        mark = {"token": uuid.uuid4().hex, "state": state, "posted": int(time.time())}
        await self._api.update_collection(name, metadata={KEY: mark})
        await barriers.await_settings(self._api, name)


async def changing_vectors(api: Api, name: str, change: Callable[[], Awaitable[object]]) -> None:
    """Add, change or delete a vector, with no optimisation running and no wrapped write under way.

    Replicas change at different moments. In Qdrant 1.19.0 one that refuses a write for naming the
    vector, while another takes it, never receives that write.
    """
    fences = Fences(api)
    try:
        if is_replicated := await barriers.is_replicated(api, name):
            await fences.announce(name)
        await barriers.await_idle(api, name)
        if is_replicated:
            await fences.put_up(name)
            await barriers.await_idle(api, name)
        await change()
    finally:
        await fences.finish(name)
