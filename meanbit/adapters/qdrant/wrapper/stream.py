"""A collection that starts empty: it holds originals alone until there are enough to fit on."""

import logging

from meanbit.adapters.qdrant.stored import added_vector, fill
from meanbit.adapters.qdrant.stored.companion import Companion, real_name
from meanbit.adapters.qdrant.stored.record import Entry, Record
from meanbit.adapters.qdrant.stored.state import AddedVector, Context, Setup
from meanbit.core.checks import Floats
from meanbit.core.space.freezing import FreezeSchedule

_log = logging.getLogger("meanbit")


async def freeze_if_ready(context: Context, setup: Setup, written: Floats) -> None:
    """Called after a write that has succeeded, which a failure here must not call into doubt."""
    assert setup.pending is not None and setup.record is not None and setup.record.stream
    stream, first = setup.record.stream, FreezeSchedule(setup.pending).next_attempt(0)
    exact = setup.limits.search_allow_exact is not False
    try:
        count = (await context.api.count(setup.name, exact=exact)).count
        if count >= context.next_freeze_attempt.get(stream, first):
            context.next_freeze_attempt[stream] = count + count // 4  # Stands if this one fails.
            await _freeze(context, setup.name, count, written)
    except Exception as error:
        _log.warning("could not freeze %r, and will try again as it grows: %s", setup.name, error)


async def _freeze(context: Context, alias: str, count: int, written: Floats) -> None:
    name = await real_name(context.api, alias)
    setup = await context.setup(name, fresh=True)
    if setup.pending is None or setup.record is None or setup.record.stream is None:
        context.forget()
        return
    stream, companion = setup.record.stream, Companion(context.api, name)
    claim, marks = f"frozen/{stream}", f"marks/{stream}"
    if claim not in (noted := (await companion.read([claim, marks]))):
        schedule, ready = FreezeSchedule(setup.pending, noted.get(marks)), False
        if count >= schedule.next_attempt(count):
            size = setup.pending.dim, setup.pending.max_rows
            stored = (await fill.sample(context.api, name, setup.user_vector, *size)).rows
            if not (ready := schedule.attempt(count, stored, written)):
                await companion.write({marks: schedule.to_json()})
        if not ready:
            context.next_freeze_attempt[stream] = schedule.next_attempt(count)
            return
        proposed = setup.pending.fit(stored)
        await companion.save_space(proposed)
        await companion.write({claim: proposed.fingerprint}, replace=False)
    # Whoever won the claim, every writer now completes the same Space.
    winner = (await companion.read([claim]))[claim]
    space = await companion.load_space(winner)
    ours = AddedVector(Entry.of(space), space, setup.user_vector)
    if await _still_pending(context, name):
        await companion.save_record(setup.record.changed(next=ours.entry))
        await added_vector.add_vector(context.api, name, ours)
        await fill.fill(context.api, name, ours)
    if await _still_pending(context, name):
        await companion.save_record(Record(vector=setup.user_vector, active=ours.entry))
        if ours.entry.quantization != "none":
            await added_vector.place(context.api, name, setup.user_vector)
    await companion.delete([marks])
    context.forget()


async def _still_pending(context: Context, name: str) -> bool:
    return (await context.setup(name, fresh=True)).pending is not None
