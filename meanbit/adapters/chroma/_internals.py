"""What we use of Chroma that it does not promise to keep. `api.py` has its engine's methods."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar
from uuid import UUID

import httpx
from chromadb.api.shared_system_client import SharedSystemClient

T = TypeVar("T")

DATABASE = "chroma.sqlite3"
COMMITS_A_WRITE = 2
"""The least for one request: it is queued, and then applied."""


def engine_of_client(client: Any) -> Any:
    return client._server


def engine_of_collection(collection: Any) -> Any:
    return collection._client


def imitate(handle: Any, collection: Any, engine: Any) -> None:
    """Set up a subclass of Chroma's `Collection` like `collection`, but over this `engine`."""
    handle._client = engine
    handle._embedding_function = collection._embedding_function
    handle._data_loader = collection._data_loader


def kept_with(engine: Any, kind: type[T]) -> T:
    """The engine's one value of this class. A weak map would never let go of one that uses it."""
    kept: dict[str, T] = vars(engine)
    key = f"_meanbit_{kind.__name__}"
    return kept[key] if key in kept else kept.setdefault(key, kind())


def server_url(client: Any) -> str:
    return str(client._server._api_url)


def http_session(client: Any) -> httpx.Client:
    session: httpx.Client = client._server._session
    return session


def running_systems() -> dict[str, Any]:
    """This process's engines, by the path that each was opened with."""
    return SharedSystemClient._identifier_to_system


def connect(folder: Path, mode: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{(folder / DATABASE).resolve().as_uri()}?{mode}", 60, uri=True)


def stored_format(folder: Path) -> tuple[int, int]:
    """How many of Chroma's schema changes the store has had, and how many collections it holds."""
    with closing(connect(folder, "immutable=1")) as database:
        query = "select (select count(*) from migrations), (select count(*) from collections)"
        changes, collections = database.execute(query).fetchone()
    return changes, collections


def graph_folder(folder: Path, collection: UUID) -> Path:
    with closing(connect(folder, "immutable=1")) as database:
        query = "select id from segments where collection = ? and scope = 'VECTOR'"
        (segment,) = database.execute(query, [str(collection)]).fetchone()
    return folder / str(UUID(segment))


def is_graph_failure(error: Exception) -> bool:
    return "hnsw" in str(error).lower()


def is_missing_from_graph(error: Exception) -> bool:
    return "Error finding id" in str(error) or "Error getting embedding" in str(error)


def is_storage_failure(error: Exception) -> bool:
    """As on a full disk. The engine may be left inside a transaction that it never ends."""
    return any(sign in str(error) for sign in ("Error in compaction", "Database error"))


def segment_ids(folder: Path, collection: str) -> list[str]:
    """A collection's graph is in a folder that has one of these names."""
    with closing(connect(folder, "mode=ro")) as database:
        found = database.execute("select id from segments where collection = ?", (collection,))
        return [str(UUID(each)) for (each,) in found]
