"""The store contract for a Qdrant server, the client's local mode, and edge shards."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qdrant_client import models

from meanbit.adapters import signposts
from meanbit.adapters.contract import Check, Collection, Layout, Move, NotFound, Option, Store
from meanbit.adapters.qdrant import companion, options, schema, settings, switching, upgrade
from meanbit.adapters.qdrant.collection import AddedVector, QdrantCollection
from meanbit.adapters.qdrant.connection import Connection, borrow, connect, to_shard
from meanbit.adapters.qdrant.edge_folder import ShardFolder
from meanbit.adapters.qdrant.failures import is_forbidden, is_transient
from meanbit.adapters.qdrant.points import stored_matrix
from meanbit.adapters.qdrant.quantization import TRIAL_ROWS, best_quantization
from meanbit.adapters.qdrant.record import Entry, Record
from meanbit.adapters.qdrant.setup import Context, Ours
from meanbit.core.errors import InputError, SpaceError
from meanbit.core.space import Space

_HAS_NOTES = "notes"
_FORBIDDEN_IN_NAMES = set('<>:"/\\|?*\0\x1f')


def open_store(address: str, *, write: bool) -> Store:
    return QdrantStore(connect(address))


def store_of(client: Any) -> Store:
    return QdrantStore(borrow(client))


class QdrantStore(Store):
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
        self._replicas: int | None = None
        self._noted: set[str] = set()

    def close(self) -> None:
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
                raise NotFound(f"{problem}. Give -c with one of: {names[:50]}")
            name = names[0]
        identity = self._run(companion.real_name(name))
        opened = QdrantCollection(self.connection, name, identity, vector)
        # A companion may be created for notes before its collection is.
        self._replicas = max(self._replicas or 1, opened.config.params.replication_factor or 1)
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
                raise InputError(f"{folder} is inside an edge shard. Give --to a folder beside it")
            if folder.parent != edge.root:
                return QdrantStore(to_shard(folder)), folder.name
            to = folder.name
        _check_name(to)
        return self, to

    def options(self, source: Collection) -> list[Option]:
        return options.options(_own(source))

    def offer(self, source: Collection, wanted: Layout, *, in_place: bool) -> Option:
        own = _own(source)
        if in_place and own.setup.pending:
            raise InputError(
                f"{source.name!r} is a stream whose Space is not frozen yet. Let it grow, or copy "
                "it with --to"
            )
        for each in schema.users_vectors(own.config.params.vectors).values():
            rescaled = schema.datatype(each) == "turbo4" and each.distance != models.Distance.COSINE
            if rescaled and not in_place:
                raise InputError(
                    f"{source.name!r} keeps a vector as turbo4, whose length Qdrant changes each "
                    "time it is written, so a copy would differ. Use --in-place"
                )
        return options.Costs(own).upgraded(options.completed(own, wanted), in_place=in_place)

    def checks(self, source: Collection, *, in_place: bool) -> list[Check]:
        if self.connection.edge or self.connection.is_local:
            folder = self._existing_folder()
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

    def free_bytes(self) -> int | None:
        folder = self._existing_folder()
        return None if folder is None else shutil.disk_usage(folder).free

    def read_notes(self, to: str, keys: Sequence[str]) -> dict[str, str]:
        texts = self._run(companion.read(to, [f"note/{key}" for key in keys]))
        return {key.removeprefix("note/"): text for key, text in texts.items()}

    def write_notes(self, to: str, notes: Mapping[str, str], *, replace: bool = True) -> None:
        if to not in self._noted:
            self._run(companion.create(to, self._replicas))
            self._run(companion.write(to, {_HAS_NOTES: ""}))
            self._noted.add(to)
        texts = {f"note/{key}": text for key, text in notes.items()}
        self._run(companion.write(to, texts, replace=replace))

    def delete_notes(self, to: str, keys: Sequence[str]) -> None:
        self._run(companion.delete(to, [f"note/{key}" for key in keys]))

    def noted(self) -> list[str]:
        if self.connection.edge and not self.connection.edge.root.is_dir():
            return []
        suffix = companion.SUFFIX
        owners = [name.removesuffix(suffix) for name in self._names() if name.endswith(suffix)]
        return [to for to in owners if self._run(companion.read(to, [_HAS_NOTES]))]

    def locate(self, name: str) -> str:
        edge = self.connection.edge
        return f"edge:{edge.root / name}" if edge else self.address

    def signpost(self, source: str, there: Store, to: str) -> bool:
        if there is self:
            return True
        assert isinstance(there, QdrantStore) and there.connection.edge and self.connection.edge
        return signposts.post(self.connection.edge.root / source, there.connection.edge.root / to)

    def leads(self, identity: str) -> list[str]:
        if self.connection.edge is None:
            return []
        shard = self.connection.edge.root / identity
        found = signposts.follow(shard, lambda path: ShardFolder(path).texts.is_dir())
        return [f"edge:{folder}" for folder in found]

    def remember(self, source: Collection) -> Any:
        own = _own(source)
        memory = own.params.memory
        placement = {"memory": memory.value} if memory else {"on_disk": bool(own.params.on_disk)}
        tuning = own.ours and own.ours.entry.model_dump(include={"candidates", "k"})
        return {"placement": placement, "tuning": tuning}

    def create(self, name: str, source: Collection, layout: Layout, space: Space) -> Collection:
        own = _own(source)
        schema.check_fits(space, own.params)
        if not self._is_collection(name):
            ours = Ours(self._entry_for(own, space), space, own.theirs)
            config = own.client.get_collection(own.identity).config
            record = Record(vector=own.theirs, active=ours.entry)
            self._run(upgrade.create(name, settings.for_creation(config, own.theirs), record, ours))
        target = self.open(name, own.theirs)
        if target.space != space:
            raise SpaceError(f"{name!r} exists in another Space. Give another target with --to")
        target.copy_settings(own)
        return target

    def extend(self, source: Collection, layout: Layout, space: Space) -> Collection:
        own = _own(source)
        schema.check_fits(space, own.params)
        name = own.identity
        setup = self._run(Context().setup(name))
        ours = next((each for each in setup.written if each.space == space), None)
        if ours is None:
            ours = Ours(self._entry_for(own, space), space, own.theirs)
            active = setup.active.entry if setup.active else None
            self._run(companion.create(name, self._replicas))
            self._run(companion.save_space(name, space))
            record = Record(vector=own.theirs, active=active, next=ours.entry)
            self._run(companion.save_record(name, record))
            self._run(upgrade.drop_other_vectors(name, [each.name for each in record.entries]))
        self._run(upgrade.add_vector(name, ours))
        return AddedVector(own, space.fingerprint)

    def check_switch(self, move: Move) -> None:
        if move.in_place or self.connection.edge:
            if move.alias is not None:
                raise InputError("no alias is switched in place or for a shard. Leave --alias out")
            return
        if move.alias is not None:
            _check_name(move.alias)
        self._run(switching.aliases_to_move(move))

    def switch(self, move: Move) -> list[str]:
        if move.in_place:
            told = self._run(switching.serve(move))
        elif self.connection.edge:
            path = str(self.connection.edge.root / move.target)
            return [f"Load the new shard: wrap(EdgeShard.load({path!r}), {path!r})"]
        else:
            return self._run(switching.to_target(move))
        self._settle(move.target)
        return told

    def switch_back(self, move: Move) -> list[str]:
        if move.in_place:
            told = self._run(switching.withdraw(move))
        elif self.connection.edge:
            return [f"Load the shard {move.source!r} again."]
        else:
            return self._run(switching.to_source(move))
        self._settle(move.target)
        return told

    def _settle(self, name: str) -> None:
        """A server moves vectors in the background, and an edge shard only when told to."""
        if self.connection.edge:
            self.open(name).finish()

    def _entry_for(self, source: QdrantCollection, space: Space) -> Entry:
        """With TurboQuant if the server has it and it measures better on these vectors."""
        if space.codec is None or self.connection.is_local or source.count() < TRIAL_ROWS:
            return Entry.of(space)
        if self._run(schema.version_fault(schema.TURBO)):
            return Entry.of(space)
        drawn: dict[Any, Any] = {}
        request = models.QueryRequest(
            query=models.SampleQuery(sample=models.Sample.RANDOM),
            limit=source.max_batch,
            with_vector=[source.theirs],
        )
        for _ in range(-(-TRIAL_ROWS // source.max_batch)):
            (reply,) = source.client.query_batch_points(source.identity, [request])
            rows, _present = stored_matrix(reply.points, source.theirs, source.dim)
            drawn |= {hit.id: row for hit, row in zip(reply.points, rows, strict=True) if row.any()}
        return Entry.of(
            space, best_quantization(space, list(drawn.values())) if drawn else "binary"
        )

    def _is_collection(self, name: str) -> bool:
        _check_name(name)
        known = self._run(companion.real_name(name))
        return bool(self.client.collection_exists(known))

    def _names(self) -> list[str]:
        return sorted(each.name for each in self.client.get_collections().collections)

    def _existing_folder(self) -> Path | None:
        folder = self.connection.folder
        return folder and next(each for each in (folder, *folder.parents) if each.exists())


def _own(collection: Collection) -> QdrantCollection:
    if not isinstance(collection, QdrantCollection):
        raise InputError("a Qdrant target needs a Qdrant source. Give --to a name in that store")
    return collection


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
