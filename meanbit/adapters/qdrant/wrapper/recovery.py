"""Mending a collection from its original vectors."""

import contextlib
import json
from functools import partial
from typing import Any

from qdrant_client import models

from meanbit.adapters.qdrant.api import Api
from meanbit.adapters.qdrant.stored import added_vector, fill, schema
from meanbit.adapters.qdrant.stored.companion import Companion, real_name
from meanbit.adapters.qdrant.stored.record import KEY, VERSION, Entry, Record, fingerprint_in
from meanbit.adapters.qdrant.stored.state import AddedVector, Context
from meanbit.adapters.qdrant.wrapper import guard
from meanbit.core.checks import Scores
from meanbit.core.errors import InputError, SpaceError
from meanbit.core.space.fit import FIT_ROWS, fit
from meanbit.core.space.space import Space


async def repair(context: Context, name: str, *, everything: bool) -> int:
    mended, check = 0, partial(guard.after_write, context, name)
    for ours in (await context.setup(name)).written:
        mended += await fill.fill(
            context.api, name, ours, None if everything else ours.lacking, check
        )
    return mended


async def drop_original_graph(context: Context, alias: str) -> None:
    name = await real_name(context.api, alias)
    setup = await context.setup(name)
    if setup.active is None or len(setup.written) > 1:
        raise InputError(f"{name!r} is not upgraded, or is being migrated. Run cutover first")
    if not setup.active.ranks and setup.active.space.scores == "original":
        raise InputError(
            f"codes cannot rank the points of {name!r}, so its searches need the original "
            "vector's graph. Refit it first"
        )
    await repair(context, name, everything=True)
    await added_vector.regrow_graph(context.api, name, setup.active)
    await added_vector.drop_graph(context.api, name, setup.user_vector)


async def rebuild(
    api: Api, alias: str, space: Space | None, scores: Scores | None, vector: str | None
) -> Space:
    name = await real_name(api, alias)
    info = await api.get_collection(name)
    vectors = schema.dense_vectors(info.config.params.vectors)
    records = await _surviving_records(api, name, info)
    if vector is None:
        vector = next((each.vector for each in records if each.vector in vectors), None)
    user_vector = schema.choose_vector(schema.users_vectors(vectors), vector)
    entries = [entry for each in records for entry in each.entries]
    if space is None:
        space = await _surviving_space(api, name, vectors, entries, scores)
    if space is None:
        space = await _refit(api, name, user_vector, vectors[user_vector], scores, entries)
    schema.check_fits(space, vectors[user_vector])
    entry = Entry.of(space)
    if entry.name in vectors:
        known = [each for each in entries if each.fingerprint == entry.fingerprint]
        kind = schema.kind_of(vectors[entry.name].quantization_config) or "binary"
        entry = Entry.of(space, kind).model_copy(
            update=known[0].model_dump(include={"candidates", "k"}) if known else {}
        )
    else:
        await schema.require_version(api, schema.ADDED_VECTOR)
    if any(fingerprint_in(each) and each != entry.name for each in vectors):
        await schema.require_version(api, schema.REMOVED_VECTOR)
    ours = AddedVector(entry, space, user_vector)
    await Companion(api, name).create(info.config.params.replication_factor)
    await Companion(api, name).save_space(space)
    await added_vector.add_vector(api, name, ours)
    await fill.fill(api, name, ours)
    await added_vector.regrow_graph(api, name, ours)
    await Companion(api, name).save_record(Record(vector=user_vector, active=entry))
    await added_vector.drop_other_vectors(api, name, [ours.name])
    return space


async def downgrade(api: Api, alias: str, *, on_disk: bool) -> None:
    name = await real_name(api, alias)
    info = await api.get_collection(name)
    record = next(iter(await _surviving_records(api, name, info)), None)
    vectors = schema.dense_vectors(info.config.params.vectors)
    if any(map(fingerprint_in, vectors)):
        await schema.require_version(api, schema.REMOVED_VECTOR)
    if record is not None and record.vector in vectors:
        # Searches leave our vector first, and the record names it until it is gone.
        leaving = Record(vector=record.vector, next=record.active or record.next)
        await api.update_collection(name, metadata={KEY: leaving.stored()})
        if not on_disk:
            await added_vector.place(
                api, name, record.vector, schema.to_ram(vectors[record.vector])
            )
    await added_vector.drop_other_vectors(api, name, [])
    await Companion(api, name).save_record(None)
    for fingerprint in filter(None, map(fingerprint_in, vectors)):
        await Companion(api, name).delete_space(fingerprint)


async def _surviving_records(api: Api, name: str, info: models.CollectionInfo) -> list[Record]:
    copies = [(info.config.metadata or {}).get(KEY)]
    spare = await Companion(api, name).read(["record"])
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


async def _surviving_space(
    api: Api, name: str, vectors: dict[str, Any], entries: list[Entry], scores: Scores | None
) -> Space | None:
    """The vectors' names say which Space the points were written in, whatever the metadata says."""
    present = [each for each in map(fingerprint_in, vectors) if each]
    recorded = [entry.fingerprint for entry in entries if entry.fingerprint in present]
    for fingerprint in dict.fromkeys(recorded + present):
        with contextlib.suppress(SpaceError):
            space = await Companion(api, name).load_space(fingerprint)
            if scores in (None, space.scores):
                return space
    return None


async def _refit(
    api: Api,
    name: str,
    user_vector: str,
    params: models.VectorParams,
    scores: Scores | None,
    entries: list[Entry],
) -> Space:
    if scores is None and not entries:
        raise InputError(
            f"nothing says which scores {name!r} gave. Pass scores='original' or "
            "scores='centred', or a saved Space as space="
        )
    scores = scores or entries[0].scores
    floats = scores == "centred" and (not entries or entries[0].quantization == "none")
    sample = await fill.sample(api, name, user_vector, params.size, FIT_ROWS)
    if not sample.seen:
        raise InputError(f"{name!r} has no vectors to fit on. Pass a Space as space=")
    metric = schema.METRICS[params.distance]
    return fit(sample.rows, scores=scores, metric=metric, codec=None if floats else "rotated")
