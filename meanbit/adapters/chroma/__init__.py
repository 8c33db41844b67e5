"""Centred scores and 1-bit search for Chroma. See docs/chroma.md."""

from typing import Any

from meanbit.core.errors import InputError, require

require("chromadb", extra="chroma")

from chromadb.api import AsyncClientAPI, ClientAPI  # noqa: E402
from chromadb.api.models.CollectionCommon import CollectionCommon  # noqa: E402

from meanbit.adapters.blocking import run_blocking  # noqa: E402
from meanbit.adapters.chroma.wrapper.client import WrappedClient  # noqa: E402
from meanbit.adapters.chroma.wrapper.gateway import WrapOptions  # noqa: E402
from meanbit.adapters.chroma.wrapper.handles import (  # noqa: E402
    AsyncWrappedCollection,
    WrappedCollection,
    handle_for,
)
from meanbit.core.analysis.drift import DriftMonitor  # noqa: E402

__all__ = ["AsyncWrappedCollection", "WrappedClient", "WrappedCollection", "wrap"]


def wrap(
    client: Any,
    *,
    refresh: float = 1.0,
    monitor: DriftMonitor | None = None,
    servable: bool = False,
) -> Any:
    """Wrap a Chroma client or collection, blocking or async. The result has the same methods.

    On a server, other clients' writes to a compact collection show within `refresh` seconds.
    In a folder, `servable` keeps new collections' vectors in their records, as `chroma run` needs.
    Wrapping a wrapper returns it as it is.
    """
    if isinstance(refresh, bool) or not isinstance(refresh, int | float) or not refresh >= 0:
        raise InputError(f"refresh must be a number of seconds, 0 or more; got {refresh!r}")
    options = WrapOptions(refresh, monitor, bool(servable))
    if isinstance(client, WrappedClient | WrappedCollection | AsyncWrappedCollection):
        if options != WrapOptions():
            raise InputError("this is wrapped already. Give the options to the first call of wrap")
        return client
    if isinstance(client, ClientAPI | AsyncClientAPI):
        return WrappedClient(client, options)
    if not isinstance(client, CollectionCommon):
        raise InputError(
            f"wrap takes a Chroma client or collection, not a {type(client).__name__}. "
            "An AsyncHttpClient must be awaited first"
        )
    handle = handle_for(client, options)
    if isinstance(handle, WrappedCollection):
        run_blocking(handle._gateway.current())
    return handle
