"""The store contract for a Qdrant server, the client's local mode, and edge shards."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qdrant_client import models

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
    Store,
)
from meanbit.adapters.keyvalue import KeyValue
from meanbit.adapters.qdrant.edge.folder import ShardFolder
from meanbit.adapters.qdrant.failures import is_forbidden, is_transient
from meanbit.adapters.qdrant.migration import costs, settings, switch
from meanbit.adapters.qdrant.migration.collection import QdrantCollection, entry_for
from meanbit.adapters.qdrant.migration.connection import Connection, borrow, connect, to_shard
from meanbit.adapters.qdrant.stored import added_vector, companion, schema
from meanbit.adapters.qdrant.stored.record import Entry, Record
from meanbit.adapters.qdrant.stored.state import AddedVector
from meanbit.core.errors import InputError, SpaceError
from meanbit.core.space.space import Space

_HAS_NOTES = "notes"
_FORBIDDEN_IN_NAMES = set('<>:"/\\|?*\0\x1f')


def open_store(address: str, *, write: bool) -> Store:
    return QdrantStore(connect(address))


def store_of(client: Any) -> Store:
    return QdrantStore(borrow(client))


class QdrantStore(Store):
    notes: "_Notes"
    deploy = "Deploy wrap(client) in every application. It changes nothing as yet."

    def __init__(self, connection: Connection) -> None:
        self.connection, self.client, self._run = connection, connection.client, connection.run
        self.address = connection.address
        self.scheme = "edge" if connection.edge else ""
        self.threads = not connection.is_local
        self.rows_per_second = 500 if connection.is_local else 3000
        self.pause = (
            "Close the shard in the application, and load the other one afterwards."
            if connection.edge
            else "Pause writers that use the collection's own name and not an alias."
        )
        self.notes = _Notes(connection)
        self.aliases = None if connection.edge else _Aliases(connection)
        self.folders = _Folders(connection) if connection.folder else None

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    def is_transient(self, error: BaseException) -> bool:
        return is_transient(error)

    def open(self, name: str | None, vector: str | None = None) -> QdrantCollection:
        name = name or self.connection.default
        if name is None or name.endswith(companion.SUFFIX) or not self._is_collection(name):
            names = [each for each in self._names() if not each.endswith(companion.SUFFIX)]
            if name is not None or len(names) != 1:
                problem = (
                    "name a collection" if name is None else f"there is no collection {name!r}"
                )
                raise NotFound(f"{problem}. Give as `collection` one of: {names[:50]}")
            name = names[0]
        identity = self._run(companion.real_name(name))
        opened = QdrantCollection(self.connection, name, identity, vector)
        # A companion may be created for notes before its collection is.
        self.notes.replicas = max(
            self.notes.replicas or 1, opened.config.params.replication_factor or 1
        )
        return opened

    def exists(self, name: str) -> bool:
        if self.connection.edge:
            return self.connection.edge.folder(name).is_taken
        return self._is_collection(name)

    def destination(self, to: str, *, write: bool) -> tuple[Store, str]:
        edge = self.connection.edge
        if edge and (to.startswith("edge:") or os.sep in to):
            folder = Path(to.removeprefix("edge:")).expanduser().resolve()
            _check_name(folder.name)
            if any((parent / "segments").is_dir() for parent in folder.parents):
                raise InputError(
                    f"{folder} is inside an edge shard. Give as `to` a folder beside it"
                )
            if folder.parent != edge.root:
                return QdrantStore(to_shard(folder)), folder.name
            to = folder.name
        _check_name(to)
        return self, to

    def assess(self, source: Description, to: str | None, *, in_place: bool) -> Assessment:
        return Assessment(costs.options(source, self.connection.is_local), self._checks(in_place))

    def offer(self, source: Description, wanted: Layout, *, in_place: bool) -> Option:
        own = _own(source)
        for each in schema.users_vectors(own.config.params.vectors).values() if own else ():
            rescaled = schema.datatype(each) == "turbo4" and each.distance != models.Distance.COSINE
            if rescaled and not in_place:
                raise InputError(
                    f"{source.name!r} keeps a vector as turbo4, whose length Qdrant changes each "
                    "time it is written, so a copy would differ. Migrate it in place"
                )
        sizes = costs.Costs(source, self.connection.is_local)
        return sizes.upgraded(wanted.completed(costs.CAPABILITIES), in_place=in_place)

    def _checks(self, in_place: bool) -> list[Check]:
        if self.connection.edge or self.connection.is_local:
            place = self.connection.folder
            folder = place and next(each for each in (place, *place.parents) if each.exists())
            writable = folder is None or os.access(folder, os.W_OK)
            return [Check("rights", writable, f"the store is {'' if writable else 'not '}writable")]
        need = schema.ADDED_VECTOR if in_place else schema.NEW_COLLECTION
        fault = self._run(schema.version_fault(need))
        version = Check("version", not fault, fault or f"Qdrant {self.client.info().version}")
        return [version, self._rights()]

    def _rights(self) -> Check:
        """Qdrant tells a key's rights only by refusing, and the plan must write nothing."""
        need = "metadata, aliases and the companion need a key with the global manage right"
        try:
            self.client.list_full_snapshots()
        except Exception as error:
            if is_forbidden(error):
                return Check("rights", False, f"this key is limited to some collections: {need}")
        return Check("rights", None, f"{need}; a read-only key fails at the first write")

    def create(self, name: str, source: Description, layout: Layout, space: Space) -> Collection:
        own, params, user_vector = _own(source), costs.params_of(source), source.vector or ""
        schema.check_fits(space, params)
        if not self._is_collection(name):
            ours = AddedVector(
                entry_for(own, space) if own else Entry.of(space), space, user_vector
            )
            wanted = {
                "vectors_config": {user_vector: params.model_copy(update=schema.to_disk(params))}
            }
            if own:
                wanted = settings.for_creation(own.config, user_vector)
            self._run(
                added_vector.create(
                    name, wanted, Record(vector=user_vector, active=ours.entry), ours
                )
            )
        target = self.open(name, user_vector)
        if target.space != space:
            raise SpaceError(f"{name!r} exists in another Space. Give another target as `to`")
        target.adopt(source)
        return target

    def switch(self, move: Move) -> list[str]:
        if move.in_place:
            told = self._run(switch.serve(move))
        elif self.connection.edge:
            path = str(self.connection.edge.root / move.target)
            return [f"Load the new shard: wrap(EdgeShard.load({path!r}), {path!r})"]
        else:
            return self._run(switch.to_target(move))
        self._settle(move.target)
        return told

    def switch_back(self, move: Move) -> list[str]:
        if move.in_place:
            told = self._run(switch.withdraw(move))
        elif self.connection.edge:
            return [f"Load the shard {move.source!r} again."]
        else:
            return self._run(switch.to_source(move))
        self._settle(move.target)
        return told

    def _settle(self, name: str) -> None:
        """A server moves vectors in the background, and an edge shard only when told to."""
        if self.connection.edge:
            self.open(name).flush(index=True)

    def _is_collection(self, name: str) -> bool:
        _check_name(name)
        known = self._run(companion.real_name(name))
        return bool(self.client.collection_exists(known))

    def _names(self) -> list[str]:
        return sorted(each.name for each in self.client.get_collections().collections)


class _Notes(Notes):
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.replicas: int | None = None
        self.made: set[str] = set()

    def of(self, to: str) -> KeyValue:
        return _TargetNotes(self, to)

    def targets(self, near: str = "") -> list[str]:
        connection, suffix = self.connection, companion.SUFFIX
        if connection.edge and not connection.edge.root.is_dir():
            return []
        names = sorted(each.name for each in connection.client.get_collections().collections)
        owners = [name.removesuffix(suffix) for name in names if name.endswith(suffix)]
        return [to for to in owners if connection.run(companion.read(to, [_HAS_NOTES]))]


class _TargetNotes(KeyValue):
    max_text = 500_000

    def __init__(self, notes: _Notes, to: str) -> None:
        self._notes, self._run, self._to = notes, notes.connection.run, to

    async def read(self, keys: Sequence[str]) -> dict[str, str]:
        texts = self._run(companion.read(self._to, [f"note/{key}" for key in keys]))
        return {key.removeprefix("note/"): text for key, text in texts.items()}

    async def write(self, texts: Mapping[str, str], *, replace: bool = True) -> None:
        if self._to not in self._notes.made:
            self._run(companion.create(self._to, self._notes.replicas))
            self._run(companion.write(self._to, {_HAS_NOTES: ""}))
            self._notes.made.add(self._to)
        named = {f"note/{key}": text for key, text in texts.items()}
        self._run(companion.write(self._to, named, replace=replace))

    async def delete(self, keys: Sequence[str]) -> None:
        self._run(companion.delete(self._to, [f"note/{key}" for key in keys]))


class _Aliases(Aliases):
    def __init__(self, connection: Connection) -> None:
        self._run = connection.run

    def check(self, move: Move) -> None:
        if move.alias is not None:
            _check_name(move.alias)
        self._run(switch.aliases_to_move(move))


class _Folders(Folders):
    """Edge shards, each in a folder of its own, or the one folder of the client's local mode."""

    def __init__(self, connection: Connection) -> None:
        self._edge, self._folder = connection.edge, connection.folder
        self.shared = connection.edge is None

    def path_of(self, name: str) -> Path | None:
        return self._edge.root / name if self._edge else self._folder

    def address_of(self, path: Path) -> str:
        return f"{'edge' if self._edge else 'qdrant'}:{path}"

    def is_target(self, path: Path) -> bool:
        return ShardFolder(path).texts.is_dir()


def _own(source: Description) -> QdrantCollection | None:
    return source.details if isinstance(source.details, QdrantCollection) else None


def _check_name(name: str) -> None:
    """A name goes into a URL's path, or becomes a folder's."""
    too_long = len(name.encode()) > 255 - len(companion.SUFFIX)
    if name in ("", ".", "..") or too_long or _FORBIDDEN_IN_NAMES & set(name):
        raise InputError(
            "a collection's name has 1 to 247 bytes, and none of < > : \" / \\ | ? *. "
            "The target is a collection in the same store"
        )
    if name.endswith(companion.SUFFIX):
        raise InputError(f"names that end in {companion.SUFFIX} are companions. Choose another")
