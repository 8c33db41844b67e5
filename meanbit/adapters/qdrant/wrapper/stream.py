"""A collection that starts empty: it holds originals alone until there are enough to fit on."""

import logging
from typing import Any

from qdrant_client import models

from meanbit.adapters.qdrant.flow import Flow, call
from meanbit.adapters.qdrant.stored import added_vector, companion, fill
from meanbit.adapters.qdrant.stored.points import stored_matrix
from meanbit.adapters.qdrant.stored.record import Entry, Record
from meanbit.adapters.qdrant.stored.state import AddedVector, Context, Setup
from meanbit.core.arrays.sampling import Reservoir
from meanbit.core.checks import Floats
from meanbit.core.space.freezing import FreezeSchedule
from meanbit.core.space.pending import PendingSpace

_log = logging.getLogger("meanbit")


def freeze_if_ready(context: Context, setup: Setup, written: Floats) -> Flow[None]:
    """Called after a write that has succeeded, which a failure here must not call into doubt."""
    assert setup.pending is not None and setup.record is not None and setup.record.stream
    stream, first = setup.record.stream, FreezeSchedule(setup.pending).next_attempt(0)
    try:
        count = (yield call("count", setup.name)).count
        if count >= context.next_freeze_attempt.get(stream, first):
            context.next_freeze_attempt[stream] = count + count // 4  # Stands if this one fails.
            yield from _freeze(context, setup.name, count, written)
    except Exception as error:
        _log.warning("could not freeze %r, and will try again as it grows: %s", setup.name, error)


def _freeze(context: Context, alias: str, count: int, written: Floats) -> Flow[None]:
    name = yield from companion.real_name(alias)
    setup = yield from context.setup(name, fresh=True)
    if setup.pending is None or setup.record is None or setup.record.stream is None:
        context.forget()
        return
    stream = setup.record.stream
    claim, marks = f"frozen/{stream}", f"marks/{stream}"
    if claim not in (noted := (yield from companion.read(name, [claim, marks]))):
        schedule, ready = FreezeSchedule(setup.pending, noted.get(marks)), False
        if count >= schedule.next_attempt(count):
            stored = yield from _stored(name, setup.user_vector, setup.pending)
            if not (ready := schedule.attempt(count, stored, written)):
                yield from companion.write(name, {marks: schedule.to_json()})
        if not ready:
            context.next_freeze_attempt[stream] = schedule.next_attempt(count)
            return
        proposed = setup.pending.fit(stored)
        yield from companion.save_space(name, proposed)
        yield from companion.write(name, {claim: proposed.fingerprint}, replace=False)
    # Whoever won the claim, every writer now completes the same Space.
    winner = (yield from companion.read(name, [claim]))[claim]
    space = yield from companion.load_space(name, winner)
    ours = AddedVector(Entry.of(space), space, setup.user_vector)
    if (yield from _still_pending(context, name)):
        yield from companion.save_record(name, setup.record.changed(next=ours.entry))
        yield from added_vector.add_vector(name, ours)
        yield from fill.fill(name, ours)
    if (yield from _still_pending(context, name)):
        yield from companion.save_record(name, Record(vector=setup.user_vector, active=ours.entry))
        if ours.entry.quantization != "none":
            yield from added_vector.place(name, setup.user_vector)
    yield from companion.delete(name, [marks])
    context.forget()


def _still_pending(context: Context, name: str) -> Flow[bool]:
    return (yield from context.setup(name, fresh=True)).pending is not None


def _stored(name: str, user_vector: str, pending: PendingSpace) -> Flow[Floats]:
    sample = Reservoir(pending.max_rows)

    def keep(points: list[Any]) -> Flow[None]:
        yield from ()
        rows, _ = stored_matrix(points, user_vector, pending.dim)
        sample.add(rows[rows.any(axis=1)])

    only = models.Filter(must=[models.HasVectorCondition(has_vector=user_vector)])
    yield from fill.walk(name, [user_vector], keep, only)
    return sample.rows
