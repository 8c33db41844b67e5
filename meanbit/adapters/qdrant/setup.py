"""A collection as a wrapper knows it, and the cache that keeps that knowledge current."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np
from qdrant_client import models

from meanbit.adapters.qdrant import companion, schema
from meanbit.adapters.qdrant.failures import is_transient
from meanbit.adapters.qdrant.flow import Flow, T, call
from meanbit.adapters.qdrant.record import KEY, Entry, Record, broken, fingerprint_in
from meanbit.core.checks import Floats
from meanbit.core.errors import InputError
from meanbit.core.pending import PendingSpace
from meanbit.core.space import Space

if TYPE_CHECKING:
    from meanbit.core.drift import DriftMonitor

REFRESH_SECONDS = 5.0
_MAX_CACHED = 10_000
_FLOAT16_MAX = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class Ours:
    """One vector of ours, ready to use."""

    entry: Entry
    space: Space
    theirs: str
    """The name of the user's vector that it is made from."""

    @cached_property
    def name(self) -> str:
        return self.entry.name

    @cached_property
    def lacking(self) -> models.Filter:
        """Points that have the user's vector and not this one."""
        without = models.Filter(must_not=[models.HasVectorCondition(has_vector=self.name)])
        # Qdrant tests every point. Nested, the rare condition goes first and spares the other.
        return models.Filter(must=[without, models.HasVectorCondition(has_vector=self.theirs)])

    def encode(self, vectors: Floats) -> Floats:
        """Scaled to a typical length of 1, which centred vectors have already, to suit float16."""
        scaled: Floats = self.space.documents(vectors) / np.float32(
            self.space.frame.geometry.radius
        )
        return np.clip(scaled, -_FLOAT16_MAX, _FLOAT16_MAX, out=scaled)

    def usable(self, vectors: Floats) -> Any:
        """Which stored rows can be encoded: Qdrant accepts zero vectors under Cosine."""
        if self.space.metric != "cosine" and self.space.scores == "original":
            return np.ones(len(vectors), dtype=bool)
        return vectors.any(axis=1)


@dataclass(frozen=True)
class Setup:
    """With no `record`, a plain collection."""

    name: str
    record: Record | None = None
    active: Ours | None = None
    written: tuple[Ours, ...] = ()
    pending: PendingSpace | None = None
    limits: models.StrictModeConfigOutput = field(default_factory=models.StrictModeConfigOutput)

    @property
    def space(self) -> Space | None:
        return self.active.space if self.active else None

    @property
    def theirs(self) -> str:
        return self.record.vector if self.record else ""


def record_of(name: str, info: models.CollectionInfo) -> Record | None:
    """The collection's record, once it is known to describe the collection's vectors."""
    vectors = schema.dense_vectors(info.config.params.vectors)
    stored = (info.config.metadata or {}).get(KEY)
    if stored is None:
        if any(fingerprint_in(each) for each in vectors):
            raise broken(name, f"it has a vector of meanbit's but no {KEY!r} metadata")
        return None
    record = Record.parse(name, stored)
    if record.vector not in vectors or (record.active and record.active.name not in vectors):
        raise broken(name, "its metadata describes vectors that it does not have")
    if record.next and record.next.name not in vectors:
        # The record is written before a vector is added, and after one is removed.
        return record.changed(next=None)
    return record


@dataclass
class Context:
    """What the flows of one wrapper share."""

    monitor: "DriftMonitor | None" = None
    cloud_inference: bool = False
    unwrapped_writers: bool = True
    refresh: float = REFRESH_SECONDS
    local_mode: bool = False
    freeze_tried_at: dict[str, int] = field(default_factory=dict)
    _setups: dict[str, tuple[float, Setup]] = field(default_factory=dict)
    _spaces: WeakValueDictionary[str, Space] = field(default_factory=WeakValueDictionary)

    def forget(self) -> None:
        """Any name may be an alias of the collection that changed, so all are read again."""
        self._setups = {name: (0.0, setup) for name, (_, setup) in list(self._setups.items())}

    def setup(self, name: str, *, fresh: bool = False) -> Flow[Setup]:
        expiry, setup = self._setups.get(name, (0.0, None))
        now = time.monotonic()
        if setup is None or fresh or now >= expiry:
            setup = yield from self._load(name)
            if len(self._setups) >= _MAX_CACHED:
                self._setups = {}
            self._setups[name] = (now + self.refresh, setup)
        return setup

    def attempt(
        self, name: str, job: Callable[[Setup], Flow[T]], *, fresh: bool = False
    ) -> Flow[T]:
        """Run `job`, and once more if it failed because the collection's Space had changed."""
        setup = yield from self.setup(name, fresh=fresh)
        try:
            return (yield from job(setup))
        except Exception as error:
            if is_transient(error):
                raise
            current = yield from self.setup(name, fresh=True)
            if current.record == setup.record:
                raise
        return (yield from job(current))

    def _load(self, name: str) -> Flow[Setup]:
        info = yield call("get_collection", name)
        record = record_of(name, info)
        if record is None:
            return Setup(name)
        vectors = schema.dense_vectors(info.config.params.vectors)
        written = []
        for entry in record.entries:
            space = self._spaces.get(entry.fingerprint)
            if space is None:
                owner = yield from companion.real_name(name)
                space = yield from companion.load_space(owner, entry.fingerprint)
                self._spaces[entry.fingerprint] = space
            expected = Entry.of(space)
            if (entry.mean, entry.scores) != (expected.mean, expected.scores):
                raise broken(name, "its metadata and its Space disagree")
            try:
                schema.check_fits(space, vectors[record.vector])
            except InputError as error:
                raise broken(name, "its Space is for other vectors") from error
            written.append(Ours(entry, space, record.vector))
        return Setup(
            name,
            record,
            written[0] if record.active else None,
            tuple(written),
            PendingSpace.from_json(record.pending) if record.pending else None,
            schema.limits_of(info.config),
        )
