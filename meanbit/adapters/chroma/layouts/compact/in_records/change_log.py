"""How clients of one compact collection learn of each other's writes.

A writer announces a lease in the companion, then stamps each record that it writes with the
lease's name and the number of the write. The stamp lands with the record, so no crash can part
them, and a write costs no second request. Readers ask for the stamps that open leases have left.
Deletes need no entry: a search finds that a candidate is gone when it fetches it.
"""

import itertools
import re
import secrets
from dataclasses import dataclass
from os import getpid
from time import monotonic

from meanbit.adapters.chroma.api import CLOUD_PREDICATES
from meanbit.adapters.chroma.stored.notes import HiddenTexts

LEASE_WRITES = 256
LEASE_ROWS = 10_000
LEASE_SECONDS = 30.0
# How long after a lease's end readers still look for a write that was under way.
GRACE_SECONDS = 60.0
# By the server's clock, since those of clients may differ.
OLD_SECONDS = 900.0
KEPT_ENTRIES = 32
# Starts the name of a lease on Chroma Cloud, which has only as many stamps as one filter may list.
_SHORT = "000008"

_ENTRY = re.compile(r"lease:(?P<name>[0-9a-f]{12}):(?P<closes>[0-9a-f]*):(?P<time>\d{1,12})")


@dataclass
class Lease:
    name: str
    since: float
    """When this process began it or first saw it, on the monotonic clock."""
    writes: int = 0
    """How many of its writes were made, or have been read."""
    rows: int = 0

    @property
    def size(self) -> int:
        return CLOUD_PREDICATES if self.name.startswith(_SHORT) else LEASE_WRITES

    def stamps(self) -> list[str]:
        """Those that are still to come."""
        return [f"{self.name}{number:02x}" for number in range(self.writes, self.size)]

    def age(self) -> float:
        return monotonic() - self.since


class ChangeLog:
    """One process's side of the log. The caller lets one method run at a time."""

    def __init__(self, notes: HiddenTexts) -> None:
        self._notes, self._cloud = notes, notes.raw.api.cloud
        self._process = getpid()
        self._own: Lease | None = None
        self._own_entries: set[str] = set()
        self._known: list[str] = []
        self._open: dict[str, Lease] = {}
        self._server_ahead = 0.0

    async def stamp(self, rows: int) -> str:
        """The stamp for the next write."""
        self._notice_fork()
        lease = self._own
        if (
            lease is None
            or lease.writes == lease.size
            or lease.rows >= LEASE_ROWS
            or lease.age() > LEASE_SECONDS
        ):
            closes = "" if lease is None else lease.name
            name = _SHORT + secrets.token_hex(3) if self._cloud else secrets.token_hex(6)
            lease = Lease(name, monotonic())
            await self._announce(lease.name, closes)
            await self._prune()
            self._own = lease
        lease.rows += rows
        lease.writes += 1
        return f"{lease.name}{lease.writes - 1:02x}"

    async def written(self) -> None:
        """After a write so slow that readers may have stopped looking, call them back."""
        if self._own and self._own.age() > LEASE_SECONDS + GRACE_SECONDS / 2:
            await self._announce(self._own.name, "")

    def failed(self) -> None:
        """The last write may land yet, so watch for it as for another client's."""
        if self._own:
            lease, self._own = self._own, None
            self._open[lease.name] = Lease(lease.name, monotonic(), lease.writes - 1)

    def _notice_fork(self) -> None:
        """A forked worker leaves the lease to its parent."""
        if self._process != getpid():
            self._process = getpid()
            self.failed()

    async def start_reading(self) -> list[Lease]:
        """Call before reading every record. Gives the leases that may write on after that."""
        self._notice_fork()
        self._known = []
        await self._read_clock()
        entries = await self._entries()
        self.forget(self._take_in(entries))
        return list(self._open.values())

    async def due(self) -> tuple[list[Lease], list[str]] | None:
        """The leases to read, and what to `forget` then. None if unread entries were pruned."""
        self._notice_fork()
        entries = await self._entries()
        keys = [entry[0] for entry in entries]
        if self._known[-1] not in keys if self._known else len(keys) >= KEPT_ENTRIES:
            return None
        ended = self._take_in(entries)
        return list(self._open.values()), ended

    def forget(self, ended: list[str]) -> None:
        for name in ended:
            del self._open[name]

    def _take_in(self, entries: list[re.Match[str]]) -> list[str]:
        known = set(self._known) | self._own_entries
        for entry in entries:
            if entry[0] not in known:
                self._open[entry["name"]] = Lease(entry["name"], monotonic())
        self._known = [entry[0] for entry in entries]
        newest = {entry["name"]: entry for entry in entries}.values()
        over = {entry["closes"] for entry in entries} | {
            e["name"] for e in newest if self._is_old(e)
        }
        limit = LEASE_SECONDS + GRACE_SECONDS
        return [name for name, lease in self._open.items() if name in over or lease.age() > limit]

    async def _read_clock(self) -> float:
        now = await self._notes.raw.api.clock()
        self._server_ahead = now - monotonic()
        return now

    def _is_old(self, entry: re.Match[str]) -> bool:
        return monotonic() + self._server_ahead - int(entry["time"]) > OLD_SECONDS

    async def _entries(self) -> list[re.Match[str]]:
        keys = await self._notes.keys("lease")
        self._own_entries.intersection_update(keys)
        return [entry for key in keys if (entry := _ENTRY.fullmatch(key))]

    async def _announce(self, name: str, closes: str) -> None:
        key = f"lease:{name}:{closes}:{int(await self._read_clock())}"
        await self._notes.write({key: ""}, replace=False)
        self._own_entries.add(key)

    async def _prune(self) -> None:
        # Only from the front, so that a reader whose last entry remains has missed none.
        old = itertools.takewhile(self._is_old, (await self._entries())[:-KEPT_ENTRIES])
        await self._notes.delete([entry[0] for entry in old])
