"""Connect to a Chroma server by URL, and keep its secrets out of everything that is shown."""

import base64
import os
from contextlib import ExitStack
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import chromadb
import httpx
from chromadb.config import DEFAULT_DATABASE, DEFAULT_TENANT, Settings
from chromadb.errors import ChromaError

from meanbit.adapters.chroma._internals import http_session
from meanbit.core.errors import InputError

TIMEOUT_SECONDS = 120.0
_FORM = "give the server as chroma:http://HOST:PORT, with ?tenant=NAME&database=NAME if need be"


def shown_url(url: str, tenant: str, database: str) -> str:
    parts = urlsplit(url)
    path = parts.path.rstrip("/").removesuffix("/api/v2")
    chosen = {"tenant": tenant, "database": database}
    query = urlencode(
        {k: v for k, v in chosen.items() if v not in (DEFAULT_TENANT, DEFAULT_DATABASE)}
    )
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}{'?' if query else ''}{query}"


def connect(url: str, cleanup: ExitStack) -> Any:
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port
    except ValueError:
        raise InputError(_FORM) from None
    query = dict(parse_qsl(parts.query, keep_blank_values=True))
    # An "@" after the host means that a password held a "/", "?" or "#", and was cut there.
    odd = "@" in parts.path + parts.query + parts.fragment or query.keys() - {"tenant", "database"}
    if parts.scheme not in ("http", "https") or not host or odd:
        raise InputError(_FORM)
    tenant = query.get("tenant") or os.environ.get("CHROMA_TENANT")
    database = query.get("database") or os.environ.get("CHROMA_DATABASE")
    settings = Settings(anonymized_telemetry=False)
    secure = parts.scheme == "https"
    shown = shown_url(url, DEFAULT_TENANT, DEFAULT_DATABASE)
    headers = {}
    if parts.username is not None:
        pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    try:
        if secure and host.endswith(".trychroma.com"):
            # Only here is CHROMA_API_KEY read: no other host should get the key to the Cloud.
            client: Any = chromadb.CloudClient(tenant, database, settings=settings, cloud_host=host)
        else:
            client = chromadb.HttpClient(
                shown,
                port or (443 if secure else 80),
                secure,
                headers,
                settings,
                tenant or DEFAULT_TENANT,
                database or DEFAULT_DATABASE,
            )
    except (ValueError, ChromaError, httpx.HTTPError) as error:
        raise InputError(f"cannot use the Chroma server at {shown}: {error}") from None
    cleanup.callback(client.close)
    # Chroma's client would wait for ever on a server that has hung.
    http_session(client).timeout = httpx.Timeout(TIMEOUT_SECONDS)
    http_session(client).event_hooks["response"].append(_free_promptly)
    return client


def _free_promptly(response: httpx.Response) -> None:
    """A response and its stream refer to each other, so its megabytes would await the collector."""
    response.read()
    response.stream = httpx.ByteStream(b"")
