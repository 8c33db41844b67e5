"""From a STORE address or a user's client to a blocking, unwrapped client."""

import contextlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from qdrant_client import AsyncQdrantClient, QdrantClient
from qdrant_client.http.exceptions import ResponseHandlingException, UnexpectedResponse

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.qdrant._internals import server_url
from meanbit.adapters.qdrant.api import Api, BlockingClient
from meanbit.adapters.qdrant.failures import is_forbidden
from meanbit.adapters.qdrant.stored import barriers, fence
from meanbit.adapters.qdrant.wrapper.client import Wrapper, unwrap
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
    default: str | None = None
    """The collection that an address points at."""
    is_ours_alone: bool = False

    @cached_property
    def api(self) -> Api:
        return Api(self.client)

    @cached_property
    def _fences(self) -> fence.Fences:
        return fence.Fences(self.api)

    def holding_writers(self, name: str) -> contextlib.AbstractContextManager[Callable[[], bool]]:
        """Gives a function that tells whether there is still time to write."""
        return self._fences.raised(name)

    def await_queue(self, name: str) -> None:
        """Wait for the acknowledged writes that reads would miss, if our key may."""
        if not barriers.is_server(self.api):
            return
        info = self.client.get_collection(name)
        if (queue := info.update_queue) and (queue.length or queue.deferred_points):
            try:
                run_blocking(barriers.await_writes(self.api, name, info))
            except Exception as error:
                if not is_forbidden(error):
                    raise

    def flush(self, name: str, *, index: bool) -> None:
        """A server makes each write durable, and builds its indexes in the background."""
        if index:
            run_blocking(self._fences.finish(name))
            run_blocking(barriers.await_settings(self.api, name))
            run_blocking(barriers.await_index(self.api, name))


def connect(address: str, *, may_be_new: bool = False) -> Connection:
    place = address.partition(":")[2]
    return _to_server(place) if "://" in place else _to_local_mode(folder_in(address), may_be_new)


def folder_in(address: str) -> Path:
    scheme, _, place = address.partition(":")
    if "://" in place or "@" in place.partition(os.sep)[0] or not place:
        # The address is not repeated, since it may hold a password.
        raise InputError(f"give edge:FOLDER, qdrant:FOLDER or qdrant:https://HOST after {scheme}:")
    return Path(place).expanduser().resolve()


def borrow(given: Any) -> Connection:
    """Closing it leaves the user's client open, and makes their wrapper look afresh."""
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

    path = raw.init_options.get("path")
    server = server_url(raw)
    address = f"qdrant:{path or server}" if path or server else ""
    return Connection(blocking or raw, address, close, path and Path(path))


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


def _to_local_mode(folder: Path, may_be_new: bool) -> Connection:
    is_new = may_be_new and not (folder.exists() and (folder.is_file() or any(folder.iterdir())))
    if not (is_new or (folder / "meta.json").is_file()):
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

    def close() -> None:
        is_unused = is_new and not client.get_collections().collections
        client.close()
        if is_unused:  # Opening has made it, and a refused move leaves no trace.
            shutil.rmtree(folder)

    return Connection(client, f"qdrant:{folder}", close, folder, is_ours_alone=True)
