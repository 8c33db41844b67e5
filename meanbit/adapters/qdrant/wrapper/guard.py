"""Running the guard of a tuned recall on a collection, and storing what it asks for."""

import functools
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from qdrant_client import models

from meanbit.adapters.qdrant.api import Api
from meanbit.adapters.qdrant.stored import raised
from meanbit.adapters.qdrant.stored.points import stored_matrix
from meanbit.adapters.qdrant.stored.record import MAX_CANDIDATES, Entry
from meanbit.adapters.qdrant.stored.state import AddedVector, Context, Setup
from meanbit.adapters.qdrant.wrapper.query_inputs import nearest
from meanbit.adapters.qdrant.wrapper.rewrite import rewritten
from meanbit.adapters.qdrant.wrapper.strays import Strays
from meanbit.core.checks import Floats
from meanbit.core.recall import guard
from meanbit.core.recall.effort import candidates_for

_log = logging.getLogger("meanbit")
_MOST_CANDIDATES = 4000  # For ten hits. Past it a search by floats is quicker.
_QUERIES_A_REQUEST = 32
_WATCHES = 64
_GROWTH, _GROWTH_POWER = 1.25, 0.4  # More points need more candidates, if far from in proportion.


async def after_write(context: Context, name: str, written: Floats) -> None:
    """`written` are the user's vectors. A failure here must not call their write into doubt."""
    try:
        setup = await context.setup(name)
        for ours in setup.written if len(written) else ():
            if _is_guarded(context, ours):
                needed = await _needed(context, setup, ours, written)
                if needed is not ours.entry:
                    await raised.save(context.api, name, needed)
                    context.forget()
    except Exception as error:
        _warn_once(name, str(error))


@functools.lru_cache(maxsize=_WATCHES)
def _warn_once(name: str, cause: str) -> None:
    _log.warning(
        "could not adjust the search of %r to new points. Run meanbit tune: %s", name, cause
    )


async def calibrated(context: Context, setup: Setup, ours: AddedVector) -> Entry:
    """An entry that tuning is about to store, with what the guard needs to know of it."""
    known: dict[str, Any] = {"rows": None, "foreseen_misses": None, "raised": None}
    if _is_guarded(context, ours):
        drawn = models.SampleQuery(sample=models.Sample.RANDOM)
        sample = await _rows(context.api, setup, ours, drawn, 2 * guard.RUN)
        if len(sample) >= guard.FEWEST_ROWS:
            foreseen = guard.foreseen_misses(ours.space, sample)
            known["foreseen_misses"] = await guard.awaited(
                foreseen, _search(context.api, setup, ours)
            )
            known["rows"] = await _count(context.api, setup)
    return ours.entry.model_copy(update=known)


def _is_guarded(context: Context, ours: AddedVector) -> bool:
    """Local mode searches exactly, and the recall of floats is that of Qdrant's own graph."""
    return ours.ranks and ours.space.codec is not None and not context.api.is_local


async def _needed(context: Context, setup: Setup, ours: AddedVector, written: Floats) -> Entry:
    """The entry, with more candidates if the collection has grown or its new points need them."""
    watch, entry = _watch(context, setup.name, ours.entry), ours.entry
    if (rows := watch.newest(written)) is None:
        return entry
    api, space, count = context.api, ours.space, await _count(context.api, setup)
    if entry.rows and count >= _GROWTH * entry.rows:
        grown = candidates_for(entry, entry.k, count, power=_GROWTH_POWER, space=space)
        entry = _scaled(entry, grown / entry.candidates).model_copy(update={"rows": count})
        ours = replace(ours, entry=entry)
    foreseen = entry.foreseen_misses
    runs, few = await watch.suspects(
        space, rows, foreseen, lambda row: _rows(api, setup, ours, nearest(row.tolist()), guard.RUN)
    )
    if not runs or count <= entry.candidates:
        return entry
    most = guard.most_effort(_MOST_CANDIDATES, entry.k, entry.candidates)
    needed = guard.needed_effort(
        space, runs, foreseen, raised=bool(entry.raised), most=most, neighbours=few
    )
    if (scale := await guard.awaited(needed, _search(api, setup, ours))) == 1:
        return entry
    more = MAX_CANDIDATES if math.isinf(scale) else _scaled(entry, scale).candidates
    return entry.model_copy(update={"candidates": more, "raised": True})


async def _count(api: Api, setup: Setup) -> int:
    return int((await api.count(setup.name, exact=False)).count)


def _watch(context: Context, name: str, entry: Entry) -> guard.KeepingWatch:
    """Each keeps some rows, so the longest unused goes once there are many."""
    key = name, entry.fingerprint
    watch = context.watches[key] = context.watches.pop(key, guard.KeepingWatch())
    if len(context.watches) > _WATCHES:
        context.watches.pop(next(iter(context.watches.copy())), None)
    return watch


def _scaled(entry: Entry, scale: float) -> Entry:
    candidates = min(round(entry.candidates * scale), MAX_CANDIDATES - 1)
    return entry.model_copy(update={"candidates": max(entry.k, candidates)})


def _search(api: Api, setup: Setup, ours: AddedVector) -> Callable[[Floats, float], Any]:
    return lambda probes, scale: _scores(
        api, setup, replace(ours, entry=_scaled(ours.entry, scale)), probes
    )


async def _scores(api: Api, setup: Setup, ours: AddedVector, probes: Floats) -> Floats:
    k, step = ours.entry.k, setup.limits.search_max_batchsize or _QUERIES_A_REQUEST
    blank = models.QueryRequest(using=ours.user_vector, limit=k, with_payload=False)
    asked = [blank.model_copy(update={"query": nearest(each)}) for each in probes.tolist()]
    replies = []
    for start in range(0, len(asked), step):
        replies += await _ask(api, setup, ours, asked[start : start + step])
    sign = -1 if ours.space.metric == "euclid" and ours.space.scores == "original" else 1
    return guard.padded([[sign * hit.score for hit in reply.points] for reply in replies], k)


async def _rows(api: Api, setup: Setup, ours: AddedVector, query: Any, count: int) -> Floats:
    request = models.QueryRequest(
        query=query,
        using=ours.user_vector,
        limit=min(count, setup.limits.max_query_limit or count),
        with_payload=False,
        with_vector=[ours.user_vector],
    )
    (reply,) = await _ask(api, setup, ours, [request])
    rows, _ = stored_matrix(reply.points, ours.user_vector, ours.space.dim)
    usable: Floats = rows[rows.any(axis=1)]
    return usable


async def _ask(api: Api, setup: Setup, ours: AddedVector, requests: list[Any]) -> list[Any]:
    """Points without our vector are found at any effort, so they are not looked for."""
    none = Strays(Context(api), setup, ours, asked=True)
    requests = [(await rewritten(none, each))[0] for each in requests]
    return list(await api.query_batch_points(setup.name, requests=requests))
