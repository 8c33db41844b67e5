"""From a STORE address or a user's client to a blocking, unwrapped client."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from qdrant_client import AsyncQdrantClient, QdrantClient
from qdrant_client.http.exceptions import ResponseHandlingException, UnexpectedResponse

from meanbit.adapters.qdrant.edge.client import EdgeClient
from meanbit.adapters.qdrant.edge.shard import WrappedShard
from meanbit.adapters.qdrant.flow import Flow, T, run
from meanbit.adapters.qdrant.wrapper.client import BlockingClient, Wrapper, is_local_mode, unwrap
from meanbit.core.errors import InputError

KEY_VARIABLE = "QDRANT_API_KEY"
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Connection:
    client: Any
    address: str
    close: Callable[[], None]
    folder: Path | None = None
    """Where it writes, if that is on this machine."""
    is_local: bool = False
    """The client's local mode, which searches exactly and serves one thread."""
    default: str | None = None
    """The shard that an address points at."""

    @property
    def edge(self) -> EdgeClient | None:
        return self.client if isinstance(self.client, EdgeClient) else None

    def run(self, flow: Flow[T]) -> T:
        return run(self.client, flow)


def connect(address: str) -> Connection:
    scheme, _, place = address.partition(":")
    if "://" in place and scheme == "qdrant":
        return _to_server(place)
    if "://" in place or "@" in place.partition(os.sep)[0] or not place:
        # The address is not repeated, since it may hold a password.
        raise InputError(f"give edge:FOLDER, qdrant:FOLDER or qdrant:https://HOST after {scheme}:")
    folder = Path(place).expanduser().resolve()
    return _to_shards(folder) if scheme == "edge" else _to_local_mode(folder)


def to_shard(folder: Path) -> Connection:
    """The shard need not exist yet."""
    engine = EdgeClient(folder.parent)
    return Connection(engine, f"edge:{folder}", engine.close, folder, default=folder.name)


def borrow(given: Any) -> Connection:
    """Closing it leaves the user's client open, and makes their wrapper look afresh."""
    if isinstance(given, WrappedShard):
        folder = given._engine.root / given._name
        engine = given._engine

        def release() -> None:
            engine.close(keep=given._name)
            given._context.forget()

        return Connection(engine, f"edge:{folder}", release, folder, default=given._name)
    raw = unwrap(given)
    if not isinstance(raw, QdrantClient | AsyncQdrantClient):
        raise InputError(
            f"a bare {type(raw).__name__} does not say where it is kept. Give wrap(shard, path), "
            "or the address edge:PATH"
        )
    blocking = BlockingClient(raw) if isinstance(raw, AsyncQdrantClient) else None

    def close() -> None:
        if blocking is not None:
            blocking.close()
        if isinstance(given, Wrapper):
            given._context.forget()

    is_local = is_local_mode(raw)
    path = raw.init_options.get("path")
    server = getattr(raw._client, "rest_uri", None)
    address = f"qdrant:{path or server}" if path or server else ""
    return Connection(blocking or raw, address, close, path and Path(path), is_local)


def _to_server(url: str) -> Connection:
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        sound = False
    if "@" in url or "?" in url or "#" in url or not sound:
        raise InputError(
            f"give the server as qdrant:https://HOST:PORT, and its key in {KEY_VARIABLE}, "
            "not in the URL"
        )
    key = os.environ.get(KEY_VARIABLE, "").strip() or None
    if key and not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} holds characters that no key has. Set it again")
    client = QdrantClient(url=url, api_key=key, timeout=_TIMEOUT_SECONDS, check_compatibility=False)
    try:
        client.get_collections()
    except (ResponseHandlingException, UnexpectedResponse) as error:
        client.close()
        if getattr(error, "status_code", None) in (401, 403):
            raise InputError(f"{url} refused us. Put a valid key in {KEY_VARIABLE}") from None
        raise InputError(f"no Qdrant server answers at {url}. Check the address and port") from None
    return Connection(client, f"qdrant:{url}", client.close)


def _to_local_mode(folder: Path) -> Connection:
    if not (folder / "meta.json").is_file():
        raise InputError(
            f"{folder} is not a folder of the Qdrant client's local mode. For a server give "
            "qdrant:http://HOST:6333, and for an edge shard edge:FOLDER"
        )
    try:
        client = QdrantClient(path=str(folder), force_disable_check_same_thread=True)
    except RuntimeError as error:
        raise InputError(
            f"{folder} is open in another client. Close that, or pass it instead of the address"
        ) from error
    return Connection(client, f"qdrant:{folder}", client.close, folder, is_local=True)


def _to_shards(folder: Path) -> Connection:
    if (folder / "segments").is_dir():
        return to_shard(folder)
    engine = EdgeClient(folder)
    if not folder.is_dir() or not engine.get_collections().collections:
        raise InputError(f"{folder} is neither an edge shard nor a folder of them. Check the path")
    return Connection(engine, f"edge:{folder}", engine.close, folder)
