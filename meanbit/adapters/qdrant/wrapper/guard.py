"""Running the guard of a tuned recall on a collection, and storing what it asks for."""

import functools
import logging
import math
from dataclasses import replace
from typing import Any

from qdrant_client import models

from meanbit.adapters.qdrant.flow import Flow, T, call
from meanbit.adapters.qdrant.stored import companion
from meanbit.adapters.qdrant.stored.points import stored_matrix
from meanbit.adapters.qdrant.stored.record import KEY, MAX_CANDIDATES, Entry
from meanbit.adapters.qdrant.stored.state import AddedVector, Context, Setup, record_of
from meanbit.adapters.qdrant.wrapper.query_inputs import nearest
from meanbit.adapters.qdrant.wrapper.rewrite import rewrite_batch
from meanbit.core.checks import Floats
from meanbit.core.recall import guard

_log = logging.getLogger("meanbit")
_MOST_CANDIDATES = 4000  # For ten hits. Past it a search by floats is quicker.
_QUERIES_A_REQUEST = 32
_WATCHES = 64
_GROWTH, _GROWTH_POWER = 1.25, 0.4  # More points need more candidates, if far from in proportion.


def after_write(context: Context, name: str, written: Floats) -> Flow[None]:
    """`written` are the user's vectors. A failure here must not call their write into doubt."""
    try:
        setup = yield from context.setup(name)
        for ours in setup.written if len(written) else ():
            if _is_guarded(context, ours):
                needed = yield from _needed(context, setup, ours, written)
                if needed is not ours.entry:
                    yield from _store(context, name, needed)
    except Exception as error:
        _warn_once(name, str(error))


@functools.lru_cache(maxsize=_WATCHES)
def _warn_once(name: str, cause: str) -> None:
    _log.warning(
        "could not adjust the search of %r to new points. Run meanbit tune: %s", name, cause
    )


def calibrated(context: Context, setup: Setup, ours: AddedVector) -> Flow[Entry]:
    """An entry that tuning is about to store, with what the guard needs to know of it."""
    known: dict[str, Any] = {"rows": None, "foreseen_misses": None, "raised": None}
    if _is_guarded(context, ours):
        drawn = models.SampleQuery(sample=models.Sample.RANDOM)
        sample = yield from _rows(setup, ours, drawn, 2 * guard.RUN)
        if len(sample) >= guard.FEWEST_ROWS:
            foreseen = guard.foreseen_misses(ours.space, sample)
            known["foreseen_misses"] = yield from _measured(setup, ours, foreseen)
            known["rows"] = yield from _count(setup)
    return ours.entry.model_copy(update=known)


def _is_guarded(context: Context, ours: AddedVector) -> bool:
    """Local mode searches exactly, and the recall of floats is that of Qdrant's own graph."""
    return ours.ranks and ours.space.codec is not None and not context.local_mode


def _needed(context: Context, setup: Setup, ours: AddedVector, written: Floats) -> Flow[Entry]:
    """The entry, with more candidates if the collection has grown or its new points need them."""
    watch, entry = _watch(context, setup.name, ours.entry), ours.entry
    if (rows := watch.newest(written)) is None:
        return entry
    if entry.rows and (count := (yield from _count(setup))) >= _GROWTH * entry.rows:
        entry = _scaled(entry, (count / entry.rows) ** _GROWTH_POWER)
        entry = entry.model_copy(update={"rows": count})
        ours = replace(ours, entry=entry)
    if few := len(rows) < guard.FEWEST_ROWS:
        rows = yield from _rows(setup, ours, nearest(rows[-1].tolist()), guard.RUN)
    foreseen = entry.foreseen_misses
    runs = len(rows) >= guard.FEWEST_ROWS and watch.unfamiliar(ours.space, rows, foreseen)
    if not runs or (yield from _count(setup)) <= entry.candidates:
        return entry
    most = _MOST_CANDIDATES * max(1, entry.k / 10) / entry.candidates
    needed = guard.needed_effort(
        ours.space, runs, foreseen, raised=bool(entry.raised), most=most, neighbours=few
    )
    if (scale := (yield from _measured(setup, ours, needed))) == 1:
        return entry
    more = MAX_CANDIDATES if math.isinf(scale) else _scaled(entry, scale).candidates
    return entry.model_copy(update={"candidates": more, "raised": True})


def _count(setup: Setup) -> Flow[int]:
    return int((yield call("count", setup.name, exact=False)).count)


def _watch(context: Context, name: str, entry: Entry) -> guard.KeepingWatch:
    """Each keeps some rows, so the longest unused goes once there are many."""
    key = name, entry.fingerprint
    watch = context.watches[key] = context.watches.pop(key, guard.KeepingWatch())
    if len(context.watches) > _WATCHES:
        context.watches.pop(next(iter(context.watches.copy())), None)
    return watch


def _store(context: Context, alias: str, needed: Entry) -> Flow[None]:
    """Others write the record too, so it is read just before. A newer tuning is left alone."""
    context.forget()
    name = yield from companion.real_name(alias)
    if (record := record_of(name, (yield call("get_collection", name)))) is None:
        return
    slot = "next" if record.next and record.next.name == needed.name else "active"
    now = getattr(record, slot)
    same = now and (now.name, now.foreseen_misses) == (needed.name, needed.foreseen_misses)
    if same and now.candidates < needed.candidates:
        record = record.changed(**{slot: needed})
        yield call("update_collection", name, metadata={KEY: record.stored()})
        context.forget()
        yield from companion.save_spare_record(name, record)


def _scaled(entry: Entry, scale: float) -> Entry:
    candidates = min(round(entry.candidates * scale), MAX_CANDIDATES - 1)
    return entry.model_copy(update={"candidates": max(entry.k, candidates)})


def _measured(setup: Setup, ours: AddedVector, measurement: guard.Measurement[T]) -> Flow[T]:
    try:
        probes, scale = next(measurement)
        while True:
            tried = replace(ours, entry=_scaled(ours.entry, scale))
            probes, scale = measurement.send((yield from _scores(setup, tried, probes)))
    except StopIteration as stop:
        result: T = stop.value
        return result


def _scores(setup: Setup, ours: AddedVector, probes: Floats) -> Flow[Floats]:
    k, step = ours.entry.k, setup.limits.search_max_batchsize or _QUERIES_A_REQUEST
    blank = models.QueryRequest(using=ours.user_vector, limit=k, with_payload=False)
    asked = [blank.model_copy(update={"query": nearest(each)}) for each in probes.tolist()]
    replies = []
    for start in range(0, len(asked), step):
        replies += yield from _ask(setup, ours, asked[start : start + step])
    sign = -1 if ours.space.metric == "euclid" and ours.space.scores == "original" else 1
    return guard.padded([[sign * hit.score for hit in reply.points] for reply in replies], k)


def _rows(setup: Setup, ours: AddedVector, query: Any, count: int) -> Flow[Floats]:
    request = models.QueryRequest(
        query=query,
        using=ours.user_vector,
        limit=min(count, setup.limits.max_query_limit or count),
        with_payload=False,
        with_vector=[ours.user_vector],
    )
    (reply,) = yield from _ask(setup, ours, [request])
    rows, _ = stored_matrix(reply.points, ours.user_vector, ours.space.dim)
    usable: Floats = rows[rows.any(axis=1)]
    return usable


def _ask(setup: Setup, ours: AddedVector, requests: list[Any]) -> Flow[list[Any]]:
    """Points without our vector are found at any effort, so they are not looked for."""
    requests, _ = yield from rewrite_batch(
        Context(), replace(setup, may_have_strays=False), ours, requests
    )
    return list((yield call("query_batch_points", setup.name, requests=requests)))
