"""The store contract for Chroma: `chroma:PATH`, `chroma:URL`, or a client."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

import httpx
from chromadb.api import ClientAPI
from chromadb.errors import ChromaError, NotFoundError, RateLimitError

from meanbit.adapters import signposts
from meanbit.adapters.blocking import finish
from meanbit.adapters.chroma import costs, creation, folders, renames, servers
from meanbit.adapters.chroma.client import WrappedClient
from meanbit.adapters.chroma.link import Link
from meanbit.adapters.chroma.notes import MAX_NOTE, Notes, is_hidden, notes_name
from meanbit.adapters.chroma.settings import check_metadata
from meanbit.adapters.chroma.view import View
from meanbit.adapters.contract import Check, Collection, Layout, Move, NotFound, Option, Store
from meanbit.core.errors import InputError
from meanbit.core.space import Space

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
    max_note = MAX_NOTE
    pause = (
        "Pause every writer: Chroma swaps the names in two steps, and an unwrapped client's open "
        "handle goes on writing to the old collection until it is restarted."
    )

    def __init__(
        self, client: Any, cleanup: ExitStack, folder: Path | None = None, *, write: bool = True
    ) -> None:
        """Either a client, or a folder that is opened on first use."""
        self._client, self._cleanup, self._write = client, cleanup, write
        self._notes: dict[str, Notes] = {}
        settings = client and client.get_settings()
        if folder is None and settings.chroma_server_host:
            url = servers.shown_url(client._server._api_url, client.tenant, client.database)
            self.address, self._folder = SCHEME + url, None
        else:
            self._folder = folder or (
                Path(settings.persist_directory) if settings.is_persistent else None
            )
            self.address = f"{SCHEME}{self._folder}" if self._folder else "STORE"
        self._obstacle = self._folder and folders.obstacle(self._folder)
        self._refusal = self._obstacle or (None if write else "this store was opened only to read")

    def close(self) -> None:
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
    def _link(self) -> Link:
        if self._client is None:
            assert self._folder is not None
            if self._unborn and self._refusal:
                raise NotFound(f"there is no Chroma store at {self._folder}")
            opener = folders.open_to_read if self._refusal else folders.open_folder
            self._client = opener(self._folder, self._cleanup)
        return Link(self._client._server, self._client.tenant, self._client.database)

    @property
    def _link_to_write(self) -> Link:
        if self._refusal:
            raise InputError(self._refusal)
        return self._link

    def open(self, name: str | None, vector: str | None = None) -> Collection:
        if vector is not None:
            raise InputError("a Chroma record has one vector. Leave --vector out")
        models = {m.name: m for m in finish(self._link.models()) if not is_hidden(m.name)}
        if name is None and len(models) == 1:
            (name,) = models
        if name not in models:
            problem = "choose a collection with -c" if name is None else f"no collection {name!r}"
            raise NotFound(f"{problem}. {self.address} has: {', '.join(sorted(models)) or 'none'}")
        view = View(self._link, models[name], self._refusal)
        if not view.dim:
            raise InputError(f"collection {name!r} is empty. Add vectors to it first")
        return view

    def reopen(self, identity: str, vector: str | None = None) -> Collection:
        if identity.endswith(_RESTORED):
            return self._restored(identity.removesuffix(_RESTORED))
        model = None if self._unborn else finish(self._link.find_by_id(identity))
        if model is None:
            raise NotFound(f"the collection with the id {identity} is gone from {self.address}")
        return View(self._link, model, self._refusal)

    def exists(self, name: str) -> bool:
        return not self._unborn and finish(self._link.find(name)) is not None

    def destination(self, to: str, *, write: bool) -> tuple[Store, str]:
        if not to.startswith(SCHEME):
            if not _NAME.fullmatch(to) or is_hidden(to):
                raise InputError(
                    "--to must be chroma:PATH for a new folder, or a collection's name: 3 to 512 "
                    "letters, digits or any of . _ -, with a letter or digit at each end"
                )
            return self, to
        other = _open(to, write=write, must_exist=False)
        here, there = self._folder, other._folder
        if other.address == self.address or (here and there and here.resolve() == there.resolve()):
            other.close()
            raise InputError("--to names the source's own store. Give a collection's name instead")
        return other, ""

    def target_for(self, source: Collection) -> Iterator[str]:
        if not (self._obstacle and self._folder):
            return super().target_for(source)
        folder = self._folder.resolve()
        beside = folder.parent if os.access(folder.parent, os.W_OK) else Path.cwd()
        places = (beside / f"{folder.name}-v{number}" for number in count(2))
        return (f"{SCHEME}{place}" for place in places if not place.exists())

    def options(self, source: Collection) -> list[Option]:
        return costs.options(source)

    def offer(self, source: Collection, wanted: Layout, *, in_place: bool) -> Option:
        if in_place:
            raise InputError("Chroma cannot migrate in place. Give a target with --to")
        return costs.offer(source, wanted, source.count())

    def checks(self, source: Collection, *, in_place: bool) -> list[Check]:
        if self._folder is None:
            schemas = isinstance(source, View) and bool(source.model().serialized_schema)
            detail = "has schemas" if schemas else "is too old: upgrade it to Chroma 1.5 or later"
            rights = "Chroma cannot say; we need to create, rename and write collections"
            return [
                Check("server version", schemas, f"the server {detail}"),
                Check("rights", None, rights),
            ]
        if self._obstacle:
            return [Check("folder", False, self._obstacle)]
        if folders.other_users(self._folder) is None:
            return [Check("folder", None, "make sure that no other process has the folder open")]
        return [Check("folder", True, "no other process is seen to have it open")]

    def free_bytes(self) -> int | None:
        if self._folder is None:
            return None
        folder = self._folder.resolve()
        return shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free

    def _notes_of(self, to: str) -> Notes | None:
        unseen = to not in self._notes and not self._unborn
        if unseen and (notes := finish(Notes.find(self._link, notes_name(to)))):
            self._notes[to] = notes
        return self._notes.get(to)

    def read_notes(self, to: str, keys: Sequence[str]) -> dict[str, str]:
        notes = self._notes_of(to)
        return {} if notes is None else finish(notes.read(keys))

    def write_notes(self, to: str, notes: Mapping[str, str], *, replace: bool = True) -> None:
        link = self._link_to_write
        book = self._notes_of(to) or finish(Notes.make(link, notes_name(to), {"to": to}))
        finish(book.write(notes, replace=replace))

    def delete_notes(self, to: str, keys: Sequence[str]) -> None:
        if self._link_to_write and (notes := self._notes_of(to)):
            finish(notes.delete(keys))

    def noted(self) -> list[str]:
        models = [] if self._unborn else finish(self._link.models())
        subjects = ((model.name, (model.metadata or {}).get("to")) for model in models)
        return [to for name, to in subjects if isinstance(to, str) and name == notes_name(to)]

    def locate(self, name: str) -> str:
        return f"{SCHEME}{self._folder.resolve()}" if self._folder else self.address

    def signpost(self, source: str, there: Store, to: str) -> bool:
        if there is self:
            return True
        if not (self._folder and isinstance(there, ChromaStore) and there._folder):
            return False
        return signposts.post(self._folder.resolve(), there._folder.resolve(), source)

    def leads(self, identity: str) -> list[str]:
        if self._folder is None:
            return []
        found = signposts.follow(self._folder.resolve(), folders.is_store, identity)
        return [f"{SCHEME}{folder}" for folder in found]

    def create(self, name: str, source: Collection, layout: Layout, space: Space) -> Collection:
        if not isinstance(source, View):
            raise InputError("a Chroma target needs a Chroma source")
        link = self._link_to_write
        if not self.exists(name):
            metadata = source.model().metadata
            check_metadata(metadata)
            # The same draft each time, so that a killed call leaves nothing behind for long.
            draft = notes_name(name).replace("-notes-", "-draft-")
            finish(creation.create(link, name, space, source.schema(), metadata, draft))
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
        strays = renames.stray_prefix(move.name, move.target)
        link = self._link_to_write
        finish(
            renames.hand_over(link, move.name, giver=giver, taker=taker, aside=aside, strays=strays)
        )

    def strays(self, move: Move) -> list[Collection]:
        prefix, link = renames.stray_prefix(move.name, move.target), self._link
        models = (model for model in finish(link.models()) if model.name.startswith(prefix))
        views = (View(link, model, self._refusal) for model in models)
        return [view for view in views if view.count()]

    def restore_point(self, move: Move) -> Collection:
        if self._obstacle and self._folder and not folders.other_users(self._folder):
            return self._restored(move.source, make=self._write)
        return self.reopen(move.source)

    def _restored(self, identity: str, *, make: bool = False) -> Collection:
        """The collection in a lasting copy of a folder that must itself stay as it is."""
        if self._folder is None or not re.fullmatch(r"[0-9a-f-]{36}", identity):
            raise InputError("the migration's saved state names a restored copy that cannot exist")
        folder = self._folder.resolve()
        copy = folder.with_name(f"{folder.name}-restored-{identity[:8]}")
        if make and not copy.exists():
            partial = copy.with_name(f"{copy.name}.partial")
            folders.copy_store(folder, partial)
            with ExitStack() as cleanup:
                folders.open_folder(partial, cleanup)
            partial.rename(copy)
        store = self._cleanup.enter_context(open_store(f"{SCHEME}{copy}", write=self._write))
        view = store.reopen(identity)
        view.identity = identity + _RESTORED
        return view
