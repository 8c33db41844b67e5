"""Deleting a retired collection, and getting its room on the disk back."""

import shutil
import sqlite3
from contextlib import closing, suppress
from uuid import UUID

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.chroma._internals import connect, segment_ids
from meanbit.adapters.chroma.migration import folders
from meanbit.adapters.chroma.migration.access import Access
from meanbit.adapters.chroma.stored import creation
from meanbit.adapters.contract import Removal


class ChromaRemoval(Removal):
    def __init__(self, access: Access) -> None:
        self._access, self._has_removed = access, False

    def describe(self, identity: str, *, is_target: bool) -> str | None:
        names = (model.name for model in self._access.models() if str(model.id) == identity)
        return next((f"the collection {name}" for name in names), None)

    def remove(self, identity: str) -> None:
        api, folder = self._access.api_to_write, self._access.folder
        graphs = [folder / each for each in segment_ids(folder, identity)] if folder else []
        if model := run_blocking(api.find_by_id(identity)):
            run_blocking(api.drop(model.name))
        run_blocking(creation.discard_remains(api, UUID(identity)))
        for graph in graphs:  # Chroma leaves these behind.
            shutil.rmtree(graph, ignore_errors=True)
        self._has_removed = True

    def give_room_back(self) -> None:
        """Once the client is closed. SQLite otherwise keeps freed pages for later writes."""
        if self._has_removed and (folder := self._access.folder) and folders.is_unused(folder):
            with (
                suppress(sqlite3.OperationalError),
                closing(connect(folder, "mode=rw")) as database,
            ):
                database.execute("vacuum")
