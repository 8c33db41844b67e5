"""The store contract for Chroma: `chroma:PATH`, `chroma:URL`, or a client."""

import os
import re
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

import chromadb
import httpx
from chromadb.api import ClientAPI
from chromadb.errors import ChromaError, NotFoundError, RateLimitError

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.chroma.migration import costs, folders
from meanbit.adapters.chroma.migration.access import SCHEME, Access
from meanbit.adapters.chroma.migration.collection import ChromaCollection
from meanbit.adapters.chroma.migration.dialect import ChromaDialect
from meanbit.adapters.chroma.migration.notes import ChromaNotes
from meanbit.adapters.chroma.migration.removal import ChromaRemoval
from meanbit.adapters.chroma.migration.restoring import (
    RESTORED,
    ChromaFolder,
    open_restored,
    restored_folder,
)
from meanbit.adapters.chroma.stored import creation, renames
from meanbit.adapters.chroma.stored.notes import is_hidden, notes_name
from meanbit.adapters.chroma.stored.settings import Schema, check_metadata
from meanbit.adapters.chroma.stored.vector_folders import SERVABLE
from meanbit.adapters.chroma.wrapper.client import WrappedClient
from meanbit.adapters.contract import (
    Application,
    Assessment,
    Check,
    Collection,
    Description,
    Layout,
    Move,
    NotFound,
    Option,
    Renames,
    Store,
)
from meanbit.core.errors import InputError
from meanbit.core.space.space import Space

_NAME = re.compile(r"(?!.*\.\.)(?!(\d+\.){3}\d+$)[a-zA-Z0-9][a-zA-Z0-9._-]{1,510}[a-zA-Z0-9]")
_PASSING = re.compile(
    r"\b(408|413|429|502|503|504)\b|timed? ?out|too large|length limit|unavailable|is locked", re.I
)


def open_store(address: str, *, write: bool) -> Store:
    return ChromaStore(Access.to(address, write=write))


def open_target(address: str, *, write: bool) -> tuple[Store, str]:
    return ChromaStore(Access.to(address, write=write, must_exist=False)), ""


def store_of(client: Any) -> Store:
    plain = client.plain if isinstance(client, WrappedClient) else client
    if not isinstance(plain, ClientAPI):
        raise InputError(
            "give a blocking Chroma client, such as PersistentClient or HttpClient, and the "
            f"collection's name; not a {type(plain).__name__}"
        )
    servable = plain is not client and client.options.servable
    return ChromaStore(Access(plain, ExitStack(), servable=servable))


class ChromaStore(Store):
    scheme = "chroma"
    threads = True
    dialect = ChromaDialect()
    removal: ChromaRemoval
    deploy = "Deploy wrap(client) in every application. It changes nothing as yet."
    pause = (
        "Pause every writer: Chroma swaps the names in two steps, and an unwrapped client's open "
        "handle goes on writing to the old collection until it is restarted."
    )

    def __init__(self, access: Access) -> None:
        self.access, self.address, folder = access, access.address, access.folder
        self.notes, self.renames = ChromaNotes(access), _Renames(access)
        self.folders = ChromaFolder(access, folder.resolve()) if folder else None
        self.removal = ChromaRemoval(access)
        self.has_other_users = not access.is_ours_alone

    def __exit__(self, *_: object) -> None:
        self.access.cleanup.close()
        self.removal.give_room_back()

    def is_transient(self, error: BaseException) -> bool:
        if isinstance(error, httpx.TransportError | RateLimitError) or super().is_transient(error):
            return True
        # Chroma's client raises a bare Exception for a reply that it does not know.
        from_server = isinstance(error, ChromaError) or type(error) is Exception
        known = isinstance(error, NotFoundError)
        return from_server and not known and _PASSING.search(str(error)) is not None

    def open(self, name: str | None, vector: str | None = None) -> Collection:
        if vector is not None:
            raise InputError("a Chroma record has one vector. Leave `vector` out")
        if name and name.endswith(RESTORED):
            return open_restored(self.access, name)
        models = {m.name: m for m in self.access.models() if not is_hidden(m.name)}
        if model := next((m for m in models.values() if str(m.id) == name), None):
            return self.access.collection(model)
        if name is None and len(models) == 1:
            (name,) = models
        if name not in models:
            problem = "give a `collection`" if name is None else f"no collection {name!r}"
            raise NotFound(f"{problem}. {self.address} has: {', '.join(sorted(models)) or 'none'}")
        collection = self.access.collection(models[name])
        if not collection.dim:
            raise InputError(f"collection {name!r} is empty. Add vectors to it first")
        return collection

    def exists(self, name: str) -> bool:
        if name.endswith(RESTORED):
            return restored_folder(self.access, name).exists()
        return any(name in (model.name, str(model.id)) for model in self.access.models())

    def names(self) -> list[str]:
        targets = self.notes.targets()
        named = (model.name for model in self.access.models() if model.dimension)
        return sorted(n for n in named if not (is_hidden(n) or n in targets or renames.is_aside(n)))

    def application(self, collection: Collection) -> Application | None:
        # Chroma writes to a folder that it opens, and a source that is moved must stay as it is.
        if not (self.access.is_ours_alone and self.access.write and (folder := self.access.folder)):
            return None
        program = (
            "import chromadb\n"
            "quiet = chromadb.Settings(anonymized_telemetry=False)\n"
            f"client = chromadb.PersistentClient({str(folder)!r}, quiet)\n"
            + "from meanbit.adapters.chroma import wrap\nclient = wrap(client)\n"
            * bool(collection.space)
            + f"search = client.get_collection({collection.name!r}, None).query"
        )
        return Application(program, [folder])

    def line_to_change(self, move: Move) -> str:
        return "client = meanbit.adapters.chroma.wrap(client)"

    def destination(self, to: str, *, write: bool) -> tuple[Store, str]:
        if not to.startswith(SCHEME):
            if not _NAME.fullmatch(to) or is_hidden(to):
                raise InputError(
                    "`to` must be chroma:PATH for a new folder, or a collection's name: 3 to 512 "
                    "letters, digits or any of . _ -, with a letter or digit at each end"
                )
            return self, to
        other = Access.to(to, write=write, must_exist=False)
        here, there = self.access.folder, other.folder
        if other.address == self.address or (here and there and here.resolve() == there.resolve()):
            other.cleanup.close()
            raise InputError("`to` names the source's own store. Give a collection's name instead")
        return ChromaStore(other), ""

    def assess(self, source: Description, to: str | None, *, in_place: bool) -> Assessment:
        in_folder = self.access.keeps_vectors_in_folder
        if to and to.startswith(SCHEME):
            in_folder = "://" not in to and not to.endswith(SERVABLE)
        state = source.details.state if isinstance(source.details, ChromaCollection) else None
        is_in_folder = state is not None and state.origin.in_folder
        options = costs.options(source, is_in_folder=is_in_folder, in_folder=in_folder)
        if self.access.folder is None:
            rights = "Chroma cannot say; we need to create, rename and write collections"
            return Assessment(options, [Check("rights", None, rights)])
        if self.access.obstacle:
            folder = self.access.folder.resolve()
            beside = folder.parent if os.access(folder.parent, os.W_OK) else Path.cwd()
            places = (beside / f"{folder.name}-v{number}" for number in count(2))
            names = (f"{SCHEME}{place}" for place in places if not place.exists())
            return Assessment(options, [Check("folder", False, self.access.obstacle)], names)
        check = Check("folder", True, "no other process is seen to have it open")
        if folders.other_users(self.access.folder) is None:
            check = Check("folder", None, "make sure that no other process has the folder open")
        return Assessment(options, [check])

    def offer(self, source: Description, wanted: Layout, *, in_place: bool) -> Option:
        return costs.offer(source, wanted, in_folder=self.access.keeps_vectors_in_folder)

    def create(self, name: str, source: Description, layout: Layout, space: Space) -> Collection:
        api, own = self.access.api_to_write, source.details
        if not self.exists(name):
            check_metadata(metadata := source.settings.get("metadata") or None)
            usual = Schema(chromadb.Schema().serialize_to_json())
            schema = own.schema() if isinstance(own, ChromaCollection) else usual
            # The same draft each time, so that a killed call leaves nothing behind for long.
            draft = notes_name(name).replace("-notes-", "-draft-")
            servable = self.access.servable
            run_blocking(
                creation.create(api, name, space, schema, metadata, draft, servable=servable)
            )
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
        if move.restored and move.restored.endswith(RESTORED):
            return [
                "Point your applications at the folder beside the source whose name ends in "
                f"-restored-{move.source[:8]}. It has the writes made since the cut-over, in the "
                "format of this Chroma. The source folder is unchanged."
            ]
        return ["Point your applications at the source store again."]

    def _hand_over(self, move: Move, giver: str, taker: str, aside: str) -> None:
        interim = renames.interim_prefix(move.name, move.target)
        api = self.access.api_to_write
        run_blocking(
            renames.hand_over(
                api, move.name, giver=giver, taker=taker, aside=aside, interim=interim
            )
        )


class _Renames(Renames):
    def __init__(self, access: Access) -> None:
        self._access = access

    def set_aside(self, move: Move, *, empty: bool = False) -> list[Collection]:
        access, prefix = self._access, renames.interim_prefix(move.name, move.target)
        found = (access.collection(m) for m in access.models() if m.name.startswith(prefix))
        return [collection for collection in found if empty or collection.count()]
