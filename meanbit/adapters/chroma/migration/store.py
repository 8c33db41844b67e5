"""The store contract for Chroma: `chroma:PATH`, `chroma:URL`, or a client."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

import chromadb
import httpx
from chromadb.api import ClientAPI
from chromadb.errors import ChromaError, NotFoundError, RateLimitError
from chromadb.types import Collection as Model

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.chroma.api import Api
from meanbit.adapters.chroma.migration import costs, folders, servers
from meanbit.adapters.chroma.migration.collection import ChromaCollection
from meanbit.adapters.chroma.stored import creation, renames
from meanbit.adapters.chroma.stored.notes import HiddenTexts, is_hidden, notes_name
from meanbit.adapters.chroma.stored.settings import Schema, check_metadata
from meanbit.adapters.chroma.wrapper.client import WrappedClient
from meanbit.adapters.contract import (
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
    Renames,
    Store,
)
from meanbit.adapters.keyvalue import KeyValue
from meanbit.core.errors import InputError
from meanbit.core.space.space import Space

SCHEME = "chroma:"
_NAME = re.compile(r"(?!.*\.\.)(?!(\d+\.){3}\d+$)[a-zA-Z0-9][a-zA-Z0-9._-]{1,510}[a-zA-Z0-9]")
_PASSING = re.compile(
    r"\b(408|413|429|502|503|504)\b|timed? ?out|too large|length limit|unavailable|is locked", re.I
)
_RESTORED = ":restored"


def open_store(address: str, *, write: bool) -> Store:
    return _open(address, write=write, must_exist=True)


def _open(address: str, *, write: bool, must_exist: bool) -> "ChromaStore":
    place = address.removeprefix(SCHEME)
    if "://" in place:
        cleanup = ExitStack()
        return ChromaStore(servers.connect(place, cleanup), cleanup)
    folder = Path(place).expanduser()
    if folder.name == folders.DATABASE:
        folder = folder.parent
    if not place or (must_exist and not folders.is_store(folder)):
        # What follows an "@" is safe to show; what comes before it may be a password.
        raise NotFound(
            f"there is no Chroma store at {place.rpartition('@')[2]!r}. Give the folder that holds "
            f"{folders.DATABASE}, or a server as chroma:http://HOST:PORT"
        )
    if (
        not folders.is_store(folder)
        and folder.exists()
        and (folder.is_file() or any(folder.iterdir()))
    ):
        raise InputError(f"{folder} is not a Chroma store, and not empty. Give a new folder")
    return ChromaStore(None, ExitStack(), folder, write=write)


def store_of(client: Any) -> Store:
    plain = client.plain if isinstance(client, WrappedClient) else client
    if not isinstance(plain, ClientAPI):
        raise InputError(
            "give a blocking Chroma client, such as PersistentClient or HttpClient, and the "
            f"collection's name; not a {type(plain).__name__}"
        )
    return ChromaStore(plain, ExitStack())


class ChromaStore(Store):
    scheme = "chroma"
    threads = True
    deploy = "Deploy wrap(client) in every application. It changes nothing as yet."
    pause = (
        "Pause every writer: Chroma swaps the names in two steps, and an unwrapped client's open "
        "handle goes on writing to the old collection until it is restarted."
    )

    def __init__(
        self, client: Any, cleanup: ExitStack, folder: Path | None = None, *, write: bool = True
    ) -> None:
        """Either a client, or a folder that is opened on first use."""
        self._client, self._cleanup, self._write = client, cleanup, write
        settings = client and client.get_settings()
        if folder is None and settings.chroma_server_host:
            url = servers.shown_url(client._server._api_url, client.tenant, client.database)
            self.address, self._folder = SCHEME + url, None
        else:
            self._folder = folder or (
                Path(settings.persist_directory) if settings.is_persistent else None
            )
            self.address = f"{SCHEME}{self._folder}" if self._folder else ""
        self._obstacle = self._folder and folders.obstacle(self._folder)
        self._refusal = self._obstacle or (None if write else "this store was opened only to read")
        self.notes, self.renames = _Notes(self), _Renames(self)
        self.folders = _Folder(self, self._folder.resolve()) if self._folder else None

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def is_transient(self, error: BaseException) -> bool:
        if isinstance(error, httpx.TransportError | RateLimitError) or super().is_transient(error):
            return True
        # Chroma's client raises a bare Exception for a reply that it does not know.
        from_server = isinstance(error, ChromaError) or type(error) is Exception
        known = isinstance(error, NotFoundError)
        return from_server and not known and _PASSING.search(str(error)) is not None

    @property
    def _unborn(self) -> bool:
        """Whether this is a new folder that nothing has been written to."""
        return self._client is None and not (self._folder and folders.is_store(self._folder))

    @property
    def _api(self) -> Api:
        if self._client is None:
            assert self._folder is not None
            if self._unborn and self._refusal:
                raise NotFound(f"there is no Chroma store at {self._folder}")
            opener = folders.open_to_read if self._refusal else folders.open_folder
            self._client = opener(self._folder, self._cleanup)
        return Api(self._client._server, self._client.tenant, self._client.database)

    @property
    def _api_to_write(self) -> Api:
        if self._refusal:
            raise InputError(self._refusal)
        return self._api

    def open(self, name: str | None, vector: str | None = None) -> Collection:
        if vector is not None:
            raise InputError("a Chroma record has one vector. Leave `vector` out")
        if name and name.endswith(_RESTORED):
            return self._restored(name.removesuffix(_RESTORED))
        models = {m.name: m for m in self._models() if not is_hidden(m.name)}
        if model := next((m for m in models.values() if str(m.id) == name), None):
            return ChromaCollection(self._api, model, self._refusal)
        if name is None and len(models) == 1:
            (name,) = models
        if name not in models:
            problem = "give a `collection`" if name is None else f"no collection {name!r}"
            raise NotFound(f"{problem}. {self.address} has: {', '.join(sorted(models)) or 'none'}")
        view = ChromaCollection(self._api, models[name], self._refusal)
        if not view.dim:
            raise InputError(f"collection {name!r} is empty. Add vectors to it first")
        return view

    def exists(self, name: str) -> bool:
        if name.endswith(_RESTORED):
            return self._restored_folder(name.removesuffix(_RESTORED)).exists()
        return any(name in (model.name, str(model.id)) for model in self._models())

    def _models(self) -> list[Model]:
        return [] if self._unborn else run_blocking(self._api.models())

    def destination(self, to: str, *, write: bool) -> tuple[Store, str]:
        if not to.startswith(SCHEME):
            if not _NAME.fullmatch(to) or is_hidden(to):
                raise InputError(
                    "`to` must be chroma:PATH for a new folder, or a collection's name: 3 to 512 "
                    "letters, digits or any of . _ -, with a letter or digit at each end"
                )
            return self, to
        other = _open(to, write=write, must_exist=False)
        here, there = self._folder, other._folder
        if other.address == self.address or (here and there and here.resolve() == there.resolve()):
            other._cleanup.close()
            raise InputError("`to` names the source's own store. Give a collection's name instead")
        return other, ""

    def assess(self, source: Description, to: str | None, *, in_place: bool) -> Assessment:
        options = costs.options(source)
        if self._folder is None:
            rights = "Chroma cannot say; we need to create, rename and write collections"
            return Assessment(options, [Check("rights", None, rights)])
        if self._obstacle:
            folder = self._folder.resolve()
            beside = folder.parent if os.access(folder.parent, os.W_OK) else Path.cwd()
            places = (beside / f"{folder.name}-v{number}" for number in count(2))
            names = (f"{SCHEME}{place}" for place in places if not place.exists())
            return Assessment(options, [Check("folder", False, self._obstacle)], names)
        check = Check("folder", True, "no other process is seen to have it open")
        if folders.other_users(self._folder) is None:
            check = Check("folder", None, "make sure that no other process has the folder open")
        return Assessment(options, [check])

    def offer(self, source: Description, wanted: Layout, *, in_place: bool) -> Option:
        return costs.offer(source, wanted)

    def create(self, name: str, source: Description, layout: Layout, space: Space) -> Collection:
        api, own = self._api_to_write, source.details
        if not self.exists(name):
            check_metadata(metadata := source.settings.get("metadata") or None)
            usual = Schema(chromadb.Schema().serialize_to_json())
            schema = own.schema() if isinstance(own, ChromaCollection) else usual
            # The same draft each time, so that a killed call leaves nothing behind for long.
            draft = notes_name(name).replace("-notes-", "-draft-")
            run_blocking(creation.create(api, name, space, schema, metadata, draft))
        return self.open(name)

    def switch(self, move: Move) -> list[str]:
        if move.elsewhere:
            return [f"Point your applications at {self.address}, through wrap(client)."]
        aside = renames.retired_name(move.name, move.target)
        self._hand_over(move, move.source, move.target, aside)
        return [
            f"{move.name} is now the upgraded collection, and the old one is kept as {aside}.",
            "Wrapped clients have followed. Restart any that are not wrapped.",
        ]

    def switch_back(self, move: Move) -> list[str]:
        if not move.elsewhere:
            self._hand_over(move, move.target, move.source, move.to)
            return [f"{move.name} is the old collection again, and the upgraded one is {move.to}."]
        if move.restored and move.restored.endswith(_RESTORED):
            return [
                "Point your applications at the folder beside the source whose name ends in "
                f"-restored-{move.source[:8]}. It has the writes made since the cut-over, in the "
                "format of this Chroma. The source folder is unchanged."
            ]
        return ["Point your applications at the source store again."]

    def _hand_over(self, move: Move, giver: str, taker: str, aside: str) -> None:
        interim = renames.interim_prefix(move.name, move.target)
        api = self._api_to_write
        run_blocking(
            renames.hand_over(
                api, move.name, giver=giver, taker=taker, aside=aside, interim=interim
            )
        )

    def _restored_folder(self, identity: str) -> Path:
        if self._folder is None or not re.fullmatch(r"[0-9a-f-]{36}", identity):
            raise InputError("the migration's saved state names a restored copy that cannot exist")
        folder = self._folder.resolve()
        return folder.with_name(f"{folder.name}-restored-{identity[:8]}")

    def _restored(self, identity: str, *, make: bool = False) -> Collection:
        """The collection in a lasting copy of a folder that must itself stay as it is."""
        copy = self._restored_folder(identity)
        if make and self._folder and not copy.exists():
            partial = copy.with_name(f"{copy.name}.partial")
            folders.copy_store(self._folder.resolve(), partial)
            with ExitStack() as cleanup:
                folders.open_folder(partial, cleanup)
            partial.rename(copy)
        store = self._cleanup.enter_context(open_store(f"{SCHEME}{copy}", write=self._write))
        view = store.open(identity)
        view.identity = identity + _RESTORED
        return view


class _Notes(Notes):
    def __init__(self, store: ChromaStore) -> None:
        self._store = store
        self._books: dict[str, _TargetNotes] = {}

    def of(self, to: str) -> KeyValue:
        return self._books.setdefault(to, _TargetNotes(self._store, to))

    def targets(self, near: str = "") -> list[str]:
        subjects = ((each.name, (each.metadata or {}).get("to")) for each in self._store._models())
        return [to for name, to in subjects if isinstance(to, str) and name == notes_name(to)]


class _TargetNotes(KeyValue):
    """A hidden collection, which the first write makes."""

    max_text = HiddenTexts.max_text

    def __init__(self, store: ChromaStore, to: str) -> None:
        self._store, self._to = store, to
        self._book: HiddenTexts | None = None

    async def _found(self) -> HiddenTexts | None:
        if self._book is None and not self._store._unborn:
            self._book = await HiddenTexts.find(self._store._api, notes_name(self._to))
        return self._book

    async def read(self, keys: Sequence[str]) -> dict[str, str]:
        return await book.read(keys) if (book := await self._found()) else {}

    async def write(self, texts: Mapping[str, str], *, replace: bool = True) -> None:
        api, to = self._store._api_to_write, self._to
        book = await self._found() or await HiddenTexts.make(api, notes_name(to), {"to": to})
        await book.write(texts, replace=replace)

    async def delete(self, keys: Sequence[str]) -> None:
        if self._store._api_to_write and (book := await self._found()):
            await book.delete(keys)


class _Renames(Renames):
    def __init__(self, store: ChromaStore) -> None:
        self._store = store

    def set_aside(self, move: Move) -> list[Collection]:
        store, prefix = self._store, renames.interim_prefix(move.name, move.target)
        found = (store.open(str(m.id)) for m in store._models() if m.name.startswith(prefix))
        return [collection for collection in found if collection.count()]


class _Folder(Folders):
    shared = True

    def __init__(self, store: ChromaStore, path: Path) -> None:
        self._store, self._path = store, path

    def path_of(self, name: str) -> Path:
        return self._path

    def address_of(self, path: Path) -> str:
        return f"{SCHEME}{path}"

    def is_target(self, path: Path) -> bool:
        return folders.is_store(path)

    def restore_point(self, move: Move) -> Collection | None:
        if self._store._obstacle and not folders.other_users(self._path):
            return self._store._restored(move.source, make=self._store._write)
        return None
