"""Keep a merge from writing over what a wrapped client writes meanwhile.

Chroma has no compare-and-set. So a merge raises a fence, a note that writers look at once a
second. While it is up they write under a lock, and the merge compares and writes under that lock.
"""

import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from uuid import UUID

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.chroma.api import Api
from meanbit.adapters.chroma.stored.looks import Look, outlast_looks
from meanbit.adapters.chroma.stored.notes import HiddenTexts, has_died, living_token
from meanbit.adapters.chroma.stored.renames import FAMILIES
from meanbit.core.errors import CheckFailed

# A fence that a writer has seen up for this long was left by a merge that died.
ABANDONED_SECONDS = 600.0
_UP, _DOWN = "up:", "down:"


class Fence:
    """Of one collection. Its mark is new each time that it goes up or down."""

    def __init__(self, api: Api, identity: UUID) -> None:
        self._api, self._key = api, f"fence:{identity.hex}"
        self._seen: tuple[str, Look] | None = None
        self._since = time.monotonic()
        self._raised: str | None = None

    async def mark(self) -> str:
        if (seen := self._seen) and seen[1].holds():
            return seen[0]
        look, mark = Look(), await self._read(await HiddenTexts.find(self._api, FAMILIES))
        if not seen or seen[0] != mark:
            self._since = look.at
        self._seen = mark, look
        return mark

    @staticmethod
    def is_up(mark: str) -> bool:
        return mark.startswith(_UP)

    @asynccontextmanager
    async def writers_turn(self, mark: str) -> AsyncIterator[None]:
        """Held for a client's write, having seen the fence up with this mark."""
        async with self._locked() as notes:
            abandoned = time.monotonic() - self._since > ABANDONED_SECONDS
            abandoned |= has_died(self._api, mark.removeprefix(_UP))
            if abandoned and await self._read(notes) == mark:
                await self._lower(notes)
            yield

    @contextmanager
    def raised(self) -> Iterator[None]:
        notes = run_blocking(HiddenTexts.make(self._api, FAMILIES))
        with living_token() as token:
            self._raised = _UP + token
            run_blocking(notes.write({self._key: self._raised}))
            try:
                run_blocking(outlast_looks(self._api))
                yield
            finally:
                run_blocking(self._lower(notes))

    @asynccontextmanager
    async def merges_turn(self) -> AsyncIterator[None]:
        """Within `raised`. No wrapped client writes while this is held."""
        async with self._locked() as notes:
            if await self._read(notes) != self._raised:
                raise CheckFailed("the merge stalled, and writers have gone on. Run this again")
            yield

    @asynccontextmanager
    async def _locked(self) -> AsyncIterator[HiddenTexts]:
        notes = await HiddenTexts.make(self._api, FAMILIES)
        async with notes.locked() as keep:
            yield notes
            await keep()

    async def _read(self, notes: HiddenTexts | None) -> str:
        return "" if notes is None else (await notes.read([self._key])).get(self._key, "")

    async def _lower(self, notes: HiddenTexts) -> None:
        await notes.write({self._key: _DOWN + secrets.token_hex(8)})
