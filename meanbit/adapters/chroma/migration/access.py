"""The way in to a store: a client, or a folder that is opened on first use."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from chromadb.types import Collection as Model

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.chroma._internals import DATABASE, server_url
from meanbit.adapters.chroma.api import Api
from meanbit.adapters.chroma.migration import folders, servers
from meanbit.adapters.chroma.migration.collection import ChromaCollection
from meanbit.adapters.chroma.stored.vector_folders import SERVABLE
from meanbit.adapters.contract import NotFound
from meanbit.core.errors import InputError

SCHEME = "chroma:"


class Access:
    def __init__(
        self,
        client: Any,
        cleanup: ExitStack,
        folder: Path | None = None,
        *,
        write: bool = True,
        servable: bool = False,
    ) -> None:
        self._client, self.cleanup, self.write = client, cleanup, write
        settings = client and client.get_settings()
        if folder is None and settings.chroma_server_host:
            url = servers.shown_url(server_url(client), client.tenant, client.database)
            self.address = SCHEME + url
        else:
            folder = folder or (
                Path(settings.persist_directory) if settings.is_persistent else None
            )
            self.address = f"{SCHEME}{folder}{SERVABLE * servable}" if folder else ""
        self.folder, self.servable = folder, servable
        self.obstacle = None if folder is None else folders.obstacle(folder)
        self.is_ours_alone = bool(client is None and folder and folders.is_unused(folder))
        self._refusal = self.obstacle or (None if write else "this store was opened only to read")

    @classmethod
    def to(cls, address: str, *, write: bool, must_exist: bool = True) -> "Access":
        place, cleanup = address.removeprefix(SCHEME), ExitStack()
        if "://" in place:
            return cls(servers.connect(place, cleanup), cleanup)
        folder = Path(place.removesuffix(SERVABLE)).expanduser()
        if folder.name == DATABASE:
            folder = folder.parent
        is_store = folders.is_store(folder)
        if not place or (must_exist and not is_store):
            # What follows an "@" is safe to show; what comes before it may be a password.
            raise NotFound(
                f"there is no Chroma store at {place.rpartition('@')[2]!r}. Give the folder that "
                f"holds {DATABASE}, or a server as chroma:http://HOST:PORT"
            )
        if not is_store and folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise InputError(f"{folder} is not a Chroma store, and not empty. Give a new folder")
        return cls(None, cleanup, folder, write=write, servable=place.endswith(SERVABLE))

    @property
    def keeps_vectors_in_folder(self) -> bool:
        """Of the compact collections that are created here."""
        return self.folder is not None and not self.servable

    @property
    def unborn(self) -> bool:
        """Whether this is a new folder that nothing has been written to."""
        return self._client is None and not (self.folder and folders.is_store(self.folder))

    @property
    def api(self) -> Api:
        if self._client is None:
            assert self.folder is not None
            if self.unborn and self._refusal:
                raise NotFound(f"there is no Chroma store at {self.folder}")
            opener = folders.open_to_read if self._refusal else folders.open_folder
            self._client = opener(self.folder, self.cleanup)
        return Api.of(self._client)

    @property
    def api_to_write(self) -> Api:
        if self._refusal:
            raise InputError(self._refusal)
        return self.api

    def models(self) -> list[Model]:
        return [] if self.unborn else run_blocking(self.api.models())

    def collection(self, model: Model) -> ChromaCollection:
        return ChromaCollection(self.api, model, self._refusal)
