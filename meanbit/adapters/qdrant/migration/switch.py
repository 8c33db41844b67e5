"""Cut-over and rollback: by aliases for a copy, and by the record for a migration in place."""

from typing import Any

from qdrant_client import models

from meanbit.adapters.contract import Move
from meanbit.adapters.qdrant.api import Api
from meanbit.adapters.qdrant.stored import added_vector, schema
from meanbit.adapters.qdrant.stored.companion import Companion
from meanbit.adapters.qdrant.stored.record import Entry, Record
from meanbit.adapters.qdrant.stored.state import REFRESH_SECONDS, record_of
from meanbit.core.errors import InputError, SpaceError

_FOLLOWS = f"Wrapped clients follow within {REFRESH_SECONDS:g} seconds."


async def aliases_to_move(api: Api, move: Move) -> list[str]:
    """Every alias of the source moves, or its writers would be split between two collections."""
    aliases = await _aliases(api)
    moved = [alias for alias, owner in aliases.items() if owner in (move.source, move.target)]
    new = move.alias or (None if moved else f"{move.name}-live")
    if new is None or new in moved:
        return moved
    if new in aliases or (await api.collection_exists(new)):
        raise InputError(
            f"the name {new!r} is taken, and an alias cannot replace a collection. Give a free "
            f"one as `alias`, such as {new + '-live'!r}, and make applications use it"
        )
    return [new, *moved]


async def to_target(api: Api, move: Move) -> list[str]:
    moved = await aliases_to_move(api, move)
    await _point(api, moved, move.target)
    told = [f"The alias {alias!r} now means {move.target!r}." for alias in moved]
    if move.name == move.source:
        told.append(
            f"An alias cannot take the name of the collection {move.source!r}, which stays as it "
            f"is. Make applications use {moved[0]!r}."
        )
    return told


async def to_source(api: Api, move: Move) -> list[str]:
    moved = [alias for alias, owner in (await _aliases(api)).items() if owner == move.target]
    await _point(api, moved, move.source)
    return [f"The alias {alias!r} now means {move.source!r}." for alias in moved]


async def serve(api: Api, move: Move) -> list[str]:
    name = move.target
    record = await _record(api, name)
    entry = _find(record, move.fingerprint)
    if record is None or entry is None:
        raise SpaceError(f"{name!r} does not have this migration's vector. Run migrate again")
    if len(record.entries) > 1:
        await schema.require_version(api, schema.REMOVED_VECTOR)
    await Companion(api, name).save_record(Record(vector=record.vector, active=entry))
    await added_vector.drop_other_vectors(api, name, [entry.name])
    if record.active is not None and record.active is not entry:
        await Companion(api, name).delete_space(record.active.fingerprint)
    await added_vector.place(api, name, record.vector)
    return [f"{name!r} is searched by our vector, and its original vector is on disk.", _FOLLOWS]


async def withdraw(api: Api, move: Move) -> list[str]:
    """For a refit, the older vector has been filled again by now."""
    name, memo, older = move.target, move.memo or {}, None
    record = await _record(api, name)
    if record is not None:
        await schema.require_version(api, schema.REMOVED_VECTOR)
        leaving = _find(record, move.fingerprint)
        older = next((entry for entry in record.entries if entry is not leaving), None)
        older = older and older.model_copy(update=memo.get("tuning") or {})
        # The record names the vector until that is gone, so wrappers never find it unexplained.
        both = Record(vector=record.vector, active=older, next=leaving)
        await Companion(api, name).save_record(both)
        await added_vector.drop_other_vectors(api, name, [older.name] if older else [])
        await Companion(api, name).save_record(both.changed(next=None) if older else None)
    await Companion(api, name).delete_space(move.fingerprint)
    if memo.get("placement"):
        await added_vector.place(api, name, move.vector or "", memo["placement"])
    if older is None:
        return [f"{name!r} is a plain collection again, with every write since.", _FOLLOWS]
    return [
        f"{name!r} is back in its earlier Space, with every write since. To make it plain, call "
        f"meanbit.adapters.qdrant.downgrade(client, {name!r}).",
        _FOLLOWS,
    ]


async def _record(api: Api, name: str) -> Record | None:
    return record_of(name, (await api.get_collection(name)))


def _find(record: Record | None, fingerprint: str) -> Entry | None:
    entries = record.entries if record else []
    return next((entry for entry in entries if entry.fingerprint == fingerprint), None)


async def _aliases(api: Api) -> dict[str, str]:
    listed = await api.get_aliases()
    return {each.alias_name: each.collection_name for each in listed.aliases}


async def _point(api: Api, aliases: list[str], collection: str) -> None:
    # Creating an alias that exists repoints it, so no name is ever unbound.
    changes: list[Any] = [
        models.CreateAliasOperation(
            create_alias=models.CreateAlias(collection_name=collection, alias_name=alias)
        )
        for alias in aliases
    ]
    if changes:
        await api.update_collection_aliases(changes)
