"""The store contract for a Qdrant server, the client's local mode, and edge shards."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from qdrant_client import models

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.contract import (
    Aliases,
    Assessment,
    Check,
    Collection,
    Description,
    Folders,
    Layout,
    Move,
    Notes,
    NotFound,
    Option,
    Removal,
    Store,
)
from meanbit.adapters.keyvalue import KeyValue
from meanbit.adapters.qdrant.api import Api, is_shard
from meanbit.adapters.qdrant.failures import is_forbidden, is_transient
from meanbit.adapters.qdrant.migration import costs, settings, switch
from meanbit.adapters.qdrant.migration.collection import QdrantCollection
from meanbit.adapters.qdrant.migration.connection import Connection, borrow, connect, folder_in
from meanbit.adapters.qdrant.migration.dialect import QdrantDialect
from meanbit.adapters.qdrant.stored import added_vector, barriers, schema
from meanbit.adapters.qdrant.stored.companion import SUFFIX, Companion, real_name
from meanbit.adapters.qdrant.stored.record import Entry, Record
from meanbit.adapters.qdrant.stored.state import AddedVector, record_of
from meanbit.core.errors import InputError, SpaceError
from meanbit.core.space.space import Space

_HAS_NOTES = "notes"
_NEEDS_MANAGE = "metadata, aliases and the companion need a key with the global manage right"
_FORBIDDEN_IN_NAMES = set('<>:"/\\|?*\0\x1f')


def open_store(address: str, *, write: bool) -> Store:
    if address.startswith("edge:"):
        from meanbit.adapters.qdrant.edge.store import EdgeStore

        return EdgeStore.at(folder_in(address))
    return QdrantStore(connect(address))


def open_target(address: str, *, write: bool) -> tuple[Store, str]:
    if address.startswith("edge:"):
        from meanbit.adapters.qdrant.edge.store import EdgeStore

        return EdgeStore.of_shard(folder := folder_in(address)), folder.name
    return QdrantStore(connect(address, may_be_new=True)), ""


def store_of(client: Any) -> Store:
    if is_shard(client) and hasattr(client, "unwrapped"):
        from meanbit.adapters.qdrant.edge.store import EdgeStore

        return EdgeStore.of(client)
    return QdrantStore(borrow(client))


class QdrantStore(Store):
    notes: "_Notes"
    dialect = QdrantDialect()
    deploy = "Deploy wrap(client) in every application. It changes nothing as yet."
    pause = "Pause writers that use the collection's own name and not an alias."

    def __init__(self, connection: Connection) -> None:
        self.connection, self.client, self.api = connection, connection.client, connection.api
        self.address = connection.address
        self.threads = not self.api.is_local
        self.takes_workers = barriers.is_server(self.api)
        self.rows_per_second = 500 if self.api.is_local else 3000
        self.notes = _Notes(self.api)
        self.aliases, self.removal = _Aliases(self.api), _Removal(self.api)
        self.has_other_users = not connection.is_ours_alone
        self.folders = _LocalFolder(connection.folder) if connection.folder else None

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    def is_transient(self, error: BaseException) -> bool:
        return is_transient(error)

    def open(self, name: str | None, vector: str | None = None) -> QdrantCollection:
        name = name or self.connection.default
        if name is None or name.endswith(SUFFIX) or not self._is_collection(name):
            names = [each for each in self._names() if not each.endswith(SUFFIX)]
            if name is not None or len(names) != 1:
                problem = (
                    "name a collection" if name is None else f"there is no collection {name!r}"
                )
                raise NotFound(f"{problem}. Give as `collection` one of: {names[:50]}")
            name = names[0]
        identity = run_blocking(real_name(self.api, name))
        return QdrantCollection(self.connection, name, identity, vector)

    def exists(self, name: str) -> bool:
        return self._is_collection(name)

    def names(self) -> list[str]:
        if self.connection.default:
            return [self.connection.default]
        return [
            name for name in self._names() if not name.endswith(SUFFIX) and not self._is_copy(name)
        ]

    def _is_copy(self, name: str) -> bool:
        """Its source stands for it, until the migration is finished."""
        return bool(run_blocking(self.notes.of(name).read(["state"])))

    def line_to_change(self, move: Move) -> str:
        return "client = meanbit.adapters.qdrant.wrap(client)"

    def destination(self, to: str, *, write: bool) -> tuple[Store, str]:
        check_name(to)
        return self, to

    def assess(self, source: Description, to: str | None, *, in_place: bool) -> Assessment:
        return Assessment(costs.options(source, self.api), self._checks(in_place))

    def offer(self, source: Description, wanted: Layout, *, in_place: bool) -> Option:
        own = _own(source)
        for each in schema.users_vectors(own.config.params.vectors).values() if own else ():
            rescaled = schema.datatype(each) == "turbo4" and each.distance != models.Distance.COSINE
            if rescaled and not in_place:
                raise InputError(
                    f"{source.name!r} keeps a vector as turbo4, whose length Qdrant changes each "
                    "time it is written, so a copy would differ. Migrate it in place"
                )
        sizes = costs.Costs(source, self.api)
        return sizes.upgraded(wanted.completed(costs.CAPABILITIES), in_place=in_place)

    def _checks(self, in_place: bool) -> list[Check]:
        if self.connection.folder or self.api.is_local:
            place = self.connection.folder
            folder = place and next(each for each in (place, *place.parents) if each.exists())
            writable = folder is None or os.access(folder, os.W_OK)
            return [Check("rights", writable, f"the store is {'' if writable else 'not '}writable")]
        need = schema.REMOVED_VECTOR if in_place else schema.NEW_COLLECTION
        fault = run_blocking(schema.version_fault(self.api, need))
        version = Check("version", not fault, fault or f"Qdrant {self.client.info().version}")
        return [version, self._rights()]

    def _rights(self) -> Check:
        """Qdrant tells a key's rights only by refusing, and the plan must write nothing."""
        try:
            self.client.list_full_snapshots()
        except Exception as error:
            if is_forbidden(error):
                return Check("rights", False, f"this key is too limited: {_NEEDS_MANAGE}")
        return Check("rights", None, f"{_NEEDS_MANAGE}; a read-only key fails at the first write")

    def create(self, name: str, source: Description, layout: Layout, space: Space) -> Collection:
        own, params, user_vector = _own(source), costs.params_of(source), source.vector or ""
        schema.check_fits(space, params)
        if not self._is_collection(name):
            kind: Any = layout.index
            entry = (
                own.entry_for(space, kind) if own else Entry.of(space, kind or self._usual(space))
            )
            ours = AddedVector(entry, space, user_vector)
            wanted = {
                "vectors_config": {user_vector: params.model_copy(update=schema.to_disk(params))}
            }
            if own:
                wanted = settings.for_creation(own.config, user_vector)
            run_blocking(
                added_vector.create(
                    self.api, name, wanted, Record(vector=user_vector, active=ours.entry), ours
                )
            )
        target = self.open(name, user_vector)
        if target.space != space:
            raise SpaceError(f"{name!r} exists in another Space. Give another target as `to`")
        target.adopt(source)
        return target

    def switch(self, move: Move) -> list[str]:
        if move.elsewhere:
            return [
                f"Point your applications at {move.to!r} in {self.address}, through wrap(client)."
            ]
        return run_blocking((switch.serve if move.in_place else switch.to_target)(self.api, move))

    def switch_back(self, move: Move) -> list[str]:
        undo = switch.withdraw if move.in_place else switch.to_source
        return run_blocking(undo(self.api, move))

    def _usual(self, space: Space) -> Any:
        """The 1-bit quantization for vectors that cannot be tried first."""
        lacks_turbo = self.api.is_local or run_blocking(
            schema.version_fault(self.api, schema.TURBO)
        )
        return "binary" if lacks_turbo or space.codec is None else "turbo"

    def _is_collection(self, name: str) -> bool:
        check_name(name)
        known = run_blocking(real_name(self.api, name))
        with _naming_rights():
            return bool(self.client.collection_exists(known))

    def _names(self) -> list[str]:
        return sorted(each.name for each in self.client.get_collections().collections)


class _Notes(Notes):
    def __init__(self, api: Api) -> None:
        self.api = api
        self.made: set[str] = set()

    def of(self, to: str) -> KeyValue:
        return _TargetNotes(self, to)

    def targets(self, near: str = "") -> list[str]:
        names = sorted(each.name for each in self.api.client.get_collections().collections)
        owners = [name.removesuffix(SUFFIX) for name in names if name.endswith(SUFFIX)]
        return [to for to in owners if run_blocking(Companion(self.api, to).read([_HAS_NOTES]))]

    def tidy(self, to: str) -> None:
        client, companion = self.api.client, Companion(self.api, to)
        self.made.discard(to)
        if client.collection_exists(to) and record_of(to, client.get_collection(to)):
            run_blocking(companion.delete([_HAS_NOTES]))
        elif client.collection_exists(companion.name):
            client.delete_collection(companion.name)


class _Removal(Removal):
    def __init__(self, api: Api) -> None:
        self._api = api

    def describe(self, identity: str, *, is_target: bool) -> str | None:
        return (
            f"the collection {identity}" if self._api.client.collection_exists(identity) else None
        )

    def remove(self, identity: str) -> None:
        client, companion = self._api.client, Companion(self._api, identity)
        if client.collection_exists(identity):
            client.delete_collection(identity)
        if client.collection_exists(companion.name) and not run_blocking(
            companion.read([_HAS_NOTES])
        ):
            client.delete_collection(companion.name)


class _TargetNotes(Companion):
    """The first note creates the companion, and marks it as one that has notes."""

    max_text = 500_000

    def __init__(self, notes: _Notes, to: str) -> None:
        super().__init__(notes.api, to, "note/")
        self._notes = notes

    async def read(self, keys: Sequence[str]) -> dict[str, str]:
        with _naming_rights():
            return await super().read(keys)

    async def write(self, texts: Mapping[str, str], *, replace: bool = True) -> None:
        with _naming_rights():
            if self.owner not in self._notes.made:
                await self.create()
                await Companion(self.api, self.owner).write({_HAS_NOTES: ""})
                self._notes.made.add(self.owner)
            await super().write(texts, replace=replace)


@contextlib.contextmanager
def _naming_rights() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_forbidden(error):
            raise InputError(f"the server refused this key: {_NEEDS_MANAGE}") from error
        raise


class _Aliases(Aliases):
    def __init__(self, api: Api) -> None:
        self._api = api

    def check(self, move: Move) -> None:
        if move.alias is not None:
            check_name(move.alias)
        run_blocking(switch.aliases_to_move(self._api, move))


class _LocalFolder(Folders):
    """The one folder of the client's local mode."""

    shared = True

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path_of(self, name: str) -> Path | None:
        return self._folder

    def address_of(self, path: Path) -> str:
        return f"qdrant:{path}"

    def is_target(self, path: Path) -> bool:
        return False


def _own(source: Description) -> QdrantCollection | None:
    return source.details if isinstance(source.details, QdrantCollection) else None


def check_name(name: str) -> None:
    """A name goes into a URL's path, or becomes a folder's."""
    too_long = len(name.encode()) > 255 - len(SUFFIX)
    if name in ("", ".", "..") or too_long or _FORBIDDEN_IN_NAMES & set(name):
        raise InputError(
            "a collection's name has 1 to 247 bytes, and none of < > : \" / \\ | ? *. "
            "The target is a collection in the same store"
        )
    if name.endswith(SUFFIX):
        raise InputError(f"names that end in {SUFFIX} are companions. Choose another")
