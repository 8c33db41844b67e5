"""All that the adapter uses of qdrant-client and qdrant-edge beyond their public interfaces."""

import re
from typing import Any

from pydantic_core import from_json
from qdrant_client.local.async_qdrant_local import AsyncQdrantLocal
from qdrant_client.local.qdrant_local import QdrantLocal

_DENSE = "Query.Nearest(query=["


def is_local_mode(client: Any) -> bool:
    return isinstance(getattr(client, "_client", None), QdrantLocal | AsyncQdrantLocal)


def server_url(client: Any) -> str | None:
    return getattr(client._client, "rest_uri", None)


def embedded(client: Any, queries: list[Any], *, is_query: bool) -> list[Any]:
    """The same queries, with vectors from the client's own models in place of documents."""
    return list(client._embed_models(raw_models=queries, is_query=is_query))


def is_locked_out(error: Exception) -> bool:
    """Whether an edge shard failed to load because it is open elsewhere."""
    return "WouldBlock" in str(error)


def read_query(query: Any) -> tuple[str, Any, str | None]:
    """The kind, the JSON content and the vector's name of a `qdrant_edge.Query`.

    One taken from a request has no fields, but its repr holds every number exactly.
    """
    body, _, name = repr(query)[:-1].partition(", using=")
    using = None
    if name != "None":
        using = from_json(re.sub(r"\\\\|\\u\{(\w+)\}", _unescaped, name))
    body = body.replace("inf", "Infinity")
    if body.startswith(_DENSE):
        return "Nearest", from_json(body[len(_DENSE) - 1 :]), using
    kind, _, value = body.removeprefix("Query.").partition("(query=")
    value = re.sub(r"\w+\(", "{", value).replace(")", "}")
    return kind, from_json(re.sub(r"([a-z]+)=", r'"\1":', value)), using


def _unescaped(found: re.Match[str]) -> str:
    code = found[1] and int(found[1], 16)
    return found[0] if not code else f"\\u{code:04x}" if code <= 0xFFFF else chr(code)
