"""Mending a collection from its original vectors."""

import contextlib
import json
from functools import partial
from typing import Any

from qdrant_client import models

from meanbit.adapters.qdrant.flow import Flow, call
from meanbit.adapters.qdrant.stored import added_vector, companion, fill, schema
from meanbit.adapters.qdrant.stored.points import stored_matrix
from meanbit.adapters.qdrant.stored.record import KEY, VERSION, Entry, Record, fingerprint_in
from meanbit.adapters.qdrant.stored.state import AddedVector, Context
from meanbit.adapters.qdrant.wrapper import guard
from meanbit.core.arrays.sampling import Reservoir
from meanbit.core.checks import Scores
from meanbit.core.errors import InputError, SpaceError
from meanbit.core.space.fit import FIT_ROWS, fit
from meanbit.core.space.space import Space


def repair(context: Context, name: str, *, everything: bool) -> Flow[int]:
    mended, check = 0, partial(guard.after_write, context, name)
    for ours in (yield from context.setup(name)).written:
        mended += yield from fill.fill(name, ours, None if everything else ours.lacking, check)
    return mended


def rebuild(
    alias: str, space: Space | None, scores: Scores | None, vector: str | None
) -> Flow[Space]:
    name = yield from companion.real_name(alias)
    info = yield call("get_collection", name)
    vectors = schema.dense_vectors(info.config.params.vectors)
    records = yield from _surviving_records(name, info)
    if vector is None:
        vector = next((each.vector for each in records if each.vector in vectors), None)
    user_vector = schema.choose_vector(schema.users_vectors(vectors), vector)
    entries = [entry for each in records for entry in each.entries]
    if space is None:
        space = yield from _surviving_space(name, vectors, entries, scores)
    if space is None:
        space = yield from _refit(name, user_vector, vectors[user_vector], scores, entries)
    schema.check_fits(space, vectors[user_vector])
    entry = Entry.of(space)
    if entry.name in vectors:
        known = [each for each in entries if each.fingerprint == entry.fingerprint]
        turbo = isinstance(vectors[entry.name].quantization_config, models.TurboQuantization)
        entry = Entry.of(space, "turbo" if turbo else "binary").model_copy(
            update=known[0].model_dump(include={"candidates", "k"}) if known else {}
        )
    else:
        yield from schema.require_version(schema.ADDED_VECTOR)
    ours = AddedVector(entry, space, user_vector)
    yield from companion.create(name, info.config.params.replication_factor)
    yield from companion.save_space(name, space)
    yield from added_vector.add_vector(name, ours)
    yield from fill.fill(name, ours)
    yield from companion.save_record(name, Record(vector=user_vector, active=entry))
    yield from added_vector.drop_other_vectors(name, [ours.name])
    return space


def downgrade(alias: str, *, on_disk: bool) -> Flow[None]:
    name = yield from companion.real_name(alias)
    info = yield call("get_collection", name)
    record = next(iter((yield from _surviving_records(name, info))), None)
    vectors = schema.dense_vectors(info.config.params.vectors)
    if record is not None and record.vector in vectors:
        # Searches leave our vector first, and the record names it until it is gone.
        leaving = Record(vector=record.vector, next=record.active or record.next)
        yield call("update_collection", name, metadata={KEY: leaving.stored()})
        if not on_disk:
            yield from added_vector.place(
                name, record.vector, schema.to_ram(vectors[record.vector])
            )
    yield from added_vector.drop_other_vectors(name, [])
    yield from companion.save_record(name, None)
    for fingerprint in filter(None, map(fingerprint_in, vectors)):
        yield from companion.delete_space(name, fingerprint)


def _surviving_records(name: str, info: models.CollectionInfo) -> Flow[list[Record]]:
    copies = [(info.config.metadata or {}).get(KEY)]
    spare = yield from companion.read(name, ["record"])
    with contextlib.suppress(KeyError, ValueError, RecursionError):
        copies.append(json.loads(spare["record"]))
    records = []
    for stored in copies:
        try:
            records.append(Record.parse(name, stored))
        except SpaceError:
            version = stored.get("version") if isinstance(stored, dict) else None
            if isinstance(version, int) and version > VERSION:
                raise
    return records


def _surviving_space(
    name: str, vectors: dict[str, Any], entries: list[Entry], scores: Scores | None
) -> Flow[Space | None]:
    """The vectors' names say which Space the points were written in, whatever the metadata says."""
    present = [each for each in map(fingerprint_in, vectors) if each]
    recorded = [entry.fingerprint for entry in entries if entry.fingerprint in present]
    for fingerprint in dict.fromkeys(recorded + present):
        with contextlib.suppress(SpaceError):
            space = yield from companion.load_space(name, fingerprint)
            if scores in (None, space.scores):
                return space
    return None


def _refit(
    name: str,
    user_vector: str,
    params: models.VectorParams,
    scores: Scores | None,
    entries: list[Entry],
) -> Flow[Space]:
    if scores is None and not entries:
        raise InputError(
            f"nothing says which scores {name!r} gave. Pass scores='original' or "
            "scores='centred', or a saved Space as space="
        )
    scores = scores or entries[0].scores
    floats = scores == "centred" and (not entries or entries[0].quantization == "none")
    sample = Reservoir(FIT_ROWS)

    def draw(points: list[Any]) -> Flow[None]:
        yield from ()
        rows, _ = stored_matrix(points, user_vector, params.size)
        if rows.any():
            sample.add(rows[rows.any(axis=1)])

    yield from fill.walk(name, [user_vector], draw)
    if not sample.seen:
        raise InputError(f"{name!r} has no vectors to fit on. Pass a Space as space=")
    metric = schema.METRICS[params.distance]
    return fit(sample.rows, scores=scores, metric=metric, codec=None if floats else "rotated")
