"""Knowing which points lack our vector, without passing over them all in each search.

Qdrant has no index of missing vectors. So the answer of a full look is kept for as long as a cheap
signal shows that it still holds. An edge shard's signal is its revision. A server's is the gap
between its quick counts of the two vectors.
"""

import math
import time
from dataclasses import dataclass
from typing import Any

from qdrant_client import models

from meanbit.adapters.qdrant.stored import schema
from meanbit.adapters.qdrant.stored.state import AddedVector, Context, Setup

MAX_STRAYS = 1000
"""The most that are listed, and that one centred search scores itself."""
FEW_POINTS = 10_000
"""A look at so many costs a server less than the two counts do."""
LEASE_SECONDS = 0.2
"""How long an answer holds unchecked, once the migration is finished."""
# Later engines cap each count at the number of live points, so a deleted point hides a stray.
_LAST_WITH_TRUE_COUNTS = (1, 19)
_MOST_LOOKOUTS = 10_000


@dataclass
class Lookout:
    """What a wrapper knows of the points of one collection that others wrote."""

    setup: Setup | None = None
    ids: list[Any] | None = None
    """The strays at the last look. None if they were too many to list."""
    strays: models.Filter | None = None
    signal: Any = None
    true_counts: bool | None = None
    next_check: float = 0
    next_look: float = 0
    # See `one_stage.is_sound`.
    audited_version: int = -1
    next_audit: float = 0
    doubted_until: float = 0


def lookout_of(context: Context, setup: Setup, ours: AddedVector) -> Lookout:
    key = setup.name, ours.name
    if (lookout := context.lookouts.get(key)) is None:
        if len(context.lookouts) >= _MOST_LOOKOUTS:
            context.lookouts.clear()
        lookout = context.lookouts[key] = Lookout()
    return lookout


def page_size(setup: Setup) -> int:
    limits = setup.limits
    return min(filter(None, (MAX_STRAYS + 1, limits.max_query_limit, limits.condition_max_size)))


@dataclass
class Strays:
    """Those that one call must search too. They are asked for once, and only if it needs them."""

    context: Context
    setup: Setup
    ours: AddedVector
    consistency: Any = None
    searches: int = 1
    asked: bool = False
    found: models.Filter | None = None

    async def filter(self) -> models.Filter | None:
        """What matches them all, or None if there are none."""
        if not self.asked:
            self.found, self.asked = await self._find(), True
        return self.found

    async def _find(self) -> models.Filter | None:
        context, setup, ours = self.context, self.setup, self.ours
        if setup.limits.require_tenant_filter:
            return ours.lacking
        if context.api.is_local:  # Its filters are slow, so a batch looks once.
            return ours.lacking if self.searches <= 1 or await self._listed(ours.lacking) else None
        lookout, began = lookout_of(context, setup, ours), time.monotonic()
        if lookout.setup is setup and began < lookout.next_check and not self._wrote_some:
            return lookout.strays
        lease, signal = self._lease(), await self._signal(lookout)
        if signal is None and not (lease or self.searches > 1 or self._is_small):
            # The search looks for itself, which is quick under a selective filter.
            return ours.lacking
        strays = lookout.strays
        if signal is None or began >= lookout.next_look or not await self._holds(lookout, signal):
            strays = await self._look(lookout, signal)
        now = time.monotonic()
        # However large the collection, checks under a lease take a twentieth of the time at most.
        lookout.setup, lookout.next_check = setup, lease and now + max(lease, 20 * (now - began))
        return strays

    async def _holds(self, lookout: Lookout, signal: Any) -> bool:
        if lookout.ids is None:
            return True  # Every search looks for itself.
        if signal != lookout.signal:
            return False
        # One that has been mended would hide a new one from the counts.
        unchanged = self.context.sole_user or not lookout.ids
        return unchanged or await self._listed(lookout.strays) == lookout.ids

    async def _look(self, lookout: Lookout, signal: Any) -> models.Filter | None:
        began, strays = time.monotonic(), self.ours.lacking
        ids = await self._listed(strays)
        now, many = time.monotonic(), len(ids) >= page_size(self.setup)
        if signal is not None and signal != await self._signal(lookout):
            signal = math.nan  # A write came in between.
        listed = schema.all_of(models.Filter(must=[models.HasIdCondition(has_id=ids)]), strays)
        found = strays if many else listed if ids else None
        lookout.ids, lookout.strays, lookout.signal = None if many else ids, found, signal
        lookout.next_look = now + max(self.context.refresh, 100 * (now - began))
        return found

    async def _listed(self, only: models.Filter | None) -> list[Any]:
        points, _ = await self.context.api.scroll(
            self.setup.name,
            scroll_filter=only,
            limit=page_size(self.setup),
            with_payload=False,
            consistency=self.consistency,
        )
        return [point.id for point in points]

    async def _signal(self, lookout: Lookout) -> Any:
        """None where there is none that is both cheap and sure. Replicas count differently."""
        api, name, info = self.context.api, self.setup.name, self.setup.info
        if self.context.sole_user:
            return api.client.folder(name).revision()
        if info is None or self._is_small or (info.config.params.replication_factor or 1) > 1:
            return None
        if lookout.true_counts is None or lookout.setup is not self.setup:
            version = schema.version_in(await api.info())
            lookout.true_counts = version is not None and version <= _LAST_WITH_TRUE_COUNTS
        if not lookout.true_counts:
            return None
        # In this order, a wrapped write in between widens the gap and cannot hide a stray.
        ours = await api.count(name, _having(self.ours.name), exact=False)
        return (
            await api.count(name, _having(self.ours.user_vector), exact=False)
        ).count - ours.count

    def _lease(self) -> float:
        context, info = self.context, self.setup.info
        if context.sole_user or context.unwrapped_writers or self._wrote_some or info is None:
            return 0
        if context.unwrapped_writers is False:
            return context.refresh
        params = schema.dense_vectors(info.config.params.vectors)[self.ours.user_vector]
        return min(LEASE_SECONDS, context.refresh) if schema.is_graphless(params) else 0

    @property
    def _wrote_some(self) -> bool:
        """Even a wrapped write leaves our vector out where it cannot stand for a point."""
        return self.ours.name in self.context.wrote_strays

    @property
    def _is_small(self) -> bool:
        return self.setup.info is None or (self.setup.info.points_count or 0) <= FEW_POINTS


def _having(vector: str) -> models.Filter:
    return models.Filter(must=[models.HasVectorCondition(has_vector=vector)])
