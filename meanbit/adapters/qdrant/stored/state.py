"""A collection as a wrapper knows it, and the cache that keeps that knowledge current."""

import copy
import logging
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from qdrant_client import models

from meanbit.adapters.qdrant.api import Api
from meanbit.adapters.qdrant.failures import is_overload, is_refusal, is_transient
from meanbit.adapters.qdrant.stored import barriers, fence, raised, schema
from meanbit.adapters.qdrant.stored.companion import SUFFIX, find_space
from meanbit.adapters.qdrant.stored.record import (
    KEY,
    MAX_CANDIDATES,
    Entry,
    Record,
    broken,
    fingerprint_in,
)
from meanbit.core.arrays.exact import lengths
from meanbit.core.checks import Floats, refuses_zero
from meanbit.core.errors import InputError, SpaceError
from meanbit.core.recall.guard import KeepingWatch
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.space import Space

if TYPE_CHECKING:
    from meanbit.core.analysis.drift import DriftMonitor

T = TypeVar("T")

_log = logging.getLogger("meanbit")
_warned: set[str] = set()

REFRESH_SECONDS = 5.0
_LAG_SECONDS = 0.2
_CENTRAL = 0.8
_MAX_CACHED = 10_000
_FLOAT16_MAX = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class AddedVector:
    """One vector of ours, ready to use."""

    entry: Entry
    space: Space
    user_vector: str
    """The name of the user's vector that it is made from."""
    rounded: bool = False
    """Whether the collection keeps the user's vector in less than float32."""

    @cached_property
    def name(self) -> str:
        return self.entry.name

    @cached_property
    def lacking(self) -> models.Filter:
        """Points that have the user's vector and not this one."""
        without = models.Filter(must_not=[models.HasVectorCondition(has_vector=self.name)])
        # Qdrant tests every point. Nested, the rare condition goes first and spares the other.
        return models.Filter(must=[without, models.HasVectorCondition(has_vector=self.user_vector)])

    def encode(self, vectors: Floats) -> Floats:
        """Scaled to a typical length of 1, which centred vectors have already, to suit float16."""
        scaled: Floats = self.space.documents(vectors) / np.float32(
            self.space.transform.geometry.radius
        )
        return scaled

    def expected(self, originals: Floats, present: Any = True) -> tuple[Floats, Any]:
        """Our vectors, and which rows get one. A search finds the others by the user's vector."""
        if refuses_zero(self.space.scores):
            wanted = present & originals.any(axis=1)
        else:
            wanted = present & ~(
                self.space.transform.outliers(originals) | self._is_central(originals)
            )
        encoded = np.zeros((len(originals), self.space.width), np.float32)
        if wanted.any():
            encoded[wanted] = self.encode(originals[wanted])
        return encoded, wanted & (np.abs(encoded).max(axis=1) < _FLOAT16_MAX)

    def _is_central(self, originals: Floats) -> Any:
        """Under Euclid a row near the mean is near every query, and its signs do not show that."""
        transform = self.space.transform
        if transform.metric != "euclid" or transform.shell or not transform.reach:
            return False
        typical = transform.spread**0.5
        return lengths(originals - transform.mean)[:, 0] < typical * min(
            _CENTRAL, typical / transform.reach
        )

    @cached_property
    def ranks(self) -> bool:
        """Whether our codes are of use. If not, searches go by floats."""
        return self.entry.candidates < MAX_CANDIDATES and not self.space.shortlist_share


@dataclass(frozen=True)
class Setup:
    """With no `record`, a plain collection."""

    name: str
    record: Record | None = None
    active: AddedVector | None = None
    written: tuple[AddedVector, ...] = ()
    pending: PendingSpace | None = None
    limits: models.StrictModeConfigOutput = field(default_factory=models.StrictModeConfigOutput)
    most_scanned: int = 0
    """Qdrant scores this many points that match a filter one by one. Past it, it walks a graph."""
    info: models.CollectionInfo | None = None

    @property
    def defers_writes(self) -> bool:
        """Whether an awaited write waits for its points to be indexed."""
        return bool(self.info and self.info.config.optimizer_config.prevent_unoptimized)

    @property
    def our_names(self) -> list[str]:
        """Also where `written` is empty because the Space may not be read."""
        return [entry.name for entry in self.record.entries] if self.record else []

    @property
    def space(self) -> Space | None:
        return self.active.space if self.active else None

    @property
    def user_vector(self) -> str:
        return self.record.vector if self.record else ""


def record_of(name: str, info: models.CollectionInfo) -> Record | None:
    """The collection's record, once it is known to describe the collection's vectors."""
    vectors = schema.dense_vectors(info.config.params.vectors)
    stored = (info.config.metadata or {}).get(KEY)
    if stored is None:
        if any(fingerprint_in(each) for each in vectors):
            raise broken(name, f"it has a vector of meanbit's but no {KEY!r} metadata")
        return None
    record = raised.laid_over(Record.parse(name, stored), info)
    if record.vector not in vectors or (record.active and record.active.name not in vectors):
        raise broken(name, "its metadata describes vectors that it does not have")
    if record.next and record.next.name not in vectors:
        # The record is written before a vector is added, and after one is removed.
        return record.changed(next=None)
    return record


@dataclass
class Context:
    """A client, and what the calls of one wrapper share."""

    api: Api
    monitor: "DriftMonitor | None" = None
    unwrapped_writers: bool | None = None
    refresh: float = REFRESH_SECONDS
    sole_user: bool = False
    """Whether no other process can have the collection open, as with an edge shard."""
    wrote_strays: set[str] = field(default_factory=set)
    next_freeze_attempt: dict[str, int] = field(default_factory=dict)
    watches: dict[Hashable, KeepingWatch] = field(default_factory=dict)
    lookouts: dict[Hashable, Any] = field(default_factory=dict)
    _setups: dict[str, tuple[float, Setup]] = field(default_factory=dict)
    _fences: fence.Sightings = field(default_factory=fence.Sightings)
    _spaces: WeakValueDictionary[str, Space] = field(default_factory=WeakValueDictionary)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the options, and reads all else afresh."""
        return Context, (self.api, self.monitor, self.unwrapped_writers, self.refresh)

    def __deepcopy__(self, memo: Any) -> "Context":
        """It reports to the same monitor."""
        api = copy.deepcopy(self.api, memo)
        return Context(api, self.monitor, self.unwrapped_writers, self.refresh)

    @property
    def cloud_inference(self) -> bool:
        return getattr(self.api.client, "cloud_inference", False)

    def forget(self) -> None:
        """Any name may be an alias of the collection that changed, so all are read again."""
        self._setups |= {name: (0.0, setup) for name, (_, setup) in list(self._setups.items())}

    async def setup(self, name: str, *, fresh: bool = False) -> Setup:
        expiry, setup = self._setups.get(name, (0.0, None))
        now = time.monotonic()
        if setup is None or fresh or now >= expiry:
            try:
                setup = await self._load_settled(name)
            except Exception as error:
                # Reading the settings needs every shard, which the call itself may not.
                if setup is None or fresh or not is_transient(error):
                    raise
                now -= 0.9 * self.refresh  # So that it is soon tried again.
            if len(self._setups) >= _MAX_CACHED:
                self._setups.clear()
                self._fences.latest.clear()
            self._setups[name] = (now + self.refresh, setup)
        return setup

    async def attempt(self, name: str, search: Callable[[Setup], Awaitable[T]]) -> T:
        """If the server refuses our form of a search, the user's own gives original scores too."""
        try:
            return await self._in_current_space(name, search)
        except Exception as error:
            _, setup = self._setups.get(name, (0.0, Setup(name)))
            if not (is_refusal(error) and setup.active and setup.active.entry.scores == "original"):
                raise
            cause = error
        reply = await search(Setup(name))
        _warn_of_fallback(name, f"the server refused our form of a search: {cause}")
        return reply

    async def write(
        self, name: str, job: Callable[[Setup], Awaitable[T]], *, fresh: bool = False
    ) -> T:
        await self.setup(name, fresh=fresh)
        return await self.past_merges(name, lambda: self._in_current_space(name, job))

    def past_merges(self, name: str, write: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        return write() if self.sole_user else self._fences.respect(self.api, name, write)

    async def _in_current_space(self, name: str, job: Callable[[Setup], Awaitable[T]]) -> T:
        """Run `job`, and once more if it failed because the collection's Space had changed."""
        setup = await self.setup(name)
        try:
            return await job(setup)
        except Exception as error:
            if is_overload(error):
                raise
            current = await self.setup(name, fresh=True)
            if current.record == setup.record:
                raise
        return await job(current)

    async def _load_settled(self, name: str) -> Setup:
        """Loading takes several requests, between which a switch may come, or a node catch up."""
        try:
            return await self._load(name)
        except SpaceError:
            if not barriers.is_server(self.api):
                raise
        await self.api.pause(_LAG_SECONDS)
        return await self._load(name)

    async def _load(self, name: str) -> Setup:
        asked = time.monotonic()
        info = await self.api.get_collection(name)
        self._fences.latest[name] = fence.Sighting.of(info, asked)
        record = record_of(name, info)
        if record is None:
            return Setup(name)
        vectors = schema.dense_vectors(info.config.params.vectors)
        written = []
        for entry in record.entries:
            known = self._spaces.get(entry.fingerprint)
            space = known or await find_space(self.api, name, entry.fingerprint)
            if space is None:
                return _without_space(name, record)
            self._spaces[entry.fingerprint] = space
            expected = Entry.of(space)
            if (entry.mean, entry.scores) != (expected.mean, expected.scores):
                raise broken(name, "its metadata and its Space disagree")
            try:
                schema.check_fits(space, vectors[record.vector])
            except InputError as error:
                raise broken(name, "its Space is for other vectors") from error
            rounded = schema.datatype(vectors[record.vector]) != "float32"
            written.append(AddedVector(entry, space, record.vector, rounded))
        active, limits = written[0] if record.active else None, schema.limits_of(info.config)
        return Setup(
            name,
            record,
            active,
            tuple(written),
            PendingSpace.from_json(record.pending) if record.pending else None,
            limits,
            schema.most_scanned(info.config, record.vector),
            info,
        )


def _without_space(name: str, record: Record) -> Setup:
    """Such a client searches the user's vector, and writes points that lack ours."""
    need = (
        f"its token needs read access to {name + SUFFIX!r}, or for an alias to the companion of "
        "the collection that the alias means"
    )
    if record.active and record.active.scores == "centred":
        raise SpaceError(f"this client cannot give the centred scores of {name!r}: {need}")
    _warn_of_fallback(name, need)
    return Setup(name, record)


def _warn_of_fallback(name: str, cause: str) -> None:
    if name not in _warned:
        _warned.add(name)
        _log.warning("searching %r without its codes, which is slower: %s", name, cause)
