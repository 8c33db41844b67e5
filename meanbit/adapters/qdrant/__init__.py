"""Qdrant: `wrap` a client or an edge shard, and use it as before."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, overload

from meanbit.core.errors import InputError, require

require("qdrant_client", extra="qdrant")
require("qdrant_edge", extra="qdrant")

# ruff: noqa: E402
from qdrant_client import AsyncQdrantClient, QdrantClient
from qdrant_edge import EdgeShard

from meanbit.adapters.qdrant.edge.shard import UpdateOperation, WrappedShard, create_shard
from meanbit.adapters.qdrant.flow import run
from meanbit.adapters.qdrant.migration.quantization import best_quantization
from meanbit.adapters.qdrant.stored.state import REFRESH_SECONDS, Context
from meanbit.adapters.qdrant.wrapper import recovery
from meanbit.adapters.qdrant.wrapper.client import (
    BlockingClient,
    WrappedAsyncClient,
    WrappedClient,
    Wrapper,
    is_local_mode,
    unwrap,
)
from meanbit.core.checks import Scores
from meanbit.core.space.space import Space
from meanbit.core.storage import StrPath

if TYPE_CHECKING:
    from meanbit.core.analysis.drift import DriftMonitor

__all__ = [
    "UpdateOperation",
    "WrappedAsyncClient",
    "WrappedClient",
    "WrappedShard",
    "best_quantization",
    "create_shard",
    "downgrade",
    "rebuild",
    "repair",
    "wrap",
]


@overload
def wrap(client: QdrantClient | WrappedClient, **options: Any) -> WrappedClient: ...
@overload
def wrap(client: AsyncQdrantClient | WrappedAsyncClient, **options: Any) -> WrappedAsyncClient: ...
@overload
def wrap(client: EdgeShard, path: StrPath, **options: Any) -> WrappedShard: ...
def wrap(  # type: ignore[misc]
    client: Any,
    path: StrPath | None = None,
    *,
    monitor: "DriftMonitor | None" = None,
    unwrapped_writers: bool = True,
    refresh: float = REFRESH_SECONDS,
) -> Any:
    """The same methods, with every write and search in its collection's Space.

    path: an edge shard's folder, which the shard itself does not tell.
    monitor: sees the vectors written and the scores returned.
    unwrapped_writers: False skips the look, in each search, for points that lack our vector.
    refresh: the seconds after which a cut-over or tuning made elsewhere is noticed.
    """
    if not refresh >= 0:
        raise InputError(f"refresh must be a number of seconds from 0 up, got {refresh!r}")
    client = unwrap(client)
    cloud_inference = getattr(client, "cloud_inference", False)
    context = Context(monitor, cloud_inference, unwrapped_writers, refresh, is_local_mode(client))
    if isinstance(client, WrappedShard):
        return client.sharing(context)
    if isinstance(client, EdgeShard):
        if path is None:
            raise InputError("an edge shard's Space is kept in its folder. Call wrap(shard, path)")
        return WrappedShard.adopt(client, path, context)
    if isinstance(client, AsyncQdrantClient):
        return WrappedAsyncClient(client, context)
    if isinstance(client, QdrantClient):
        return WrappedClient(client, context)
    raise InputError(
        f"expected a QdrantClient, AsyncQdrantClient or EdgeShard, got {type(client).__name__}"
    )


def repair(client: Any, collection_name: str | None = None, *, everything: bool = False) -> int:
    """Encode the points that unwrapped clients wrote, and return how many there were.

    With `everything`, read every point, which also finds an unwrapped `update_vectors`.
    """
    with _opened(client, collection_name) as (raw, name):
        context = Context(local_mode=is_local_mode(unwrap(client)))
        return run(raw, recovery.repair(context, name, everything=everything))


def rebuild(
    client: Any,
    collection_name: str | None = None,
    *,
    space: Space | None = None,
    scores: Scores | None = None,
    vector: str | None = None,
) -> Space:
    """Restore a collection whose metadata or companion is lost, and return its Space.

    It uses `space` if given, else the stored Space if one survives, else a new one fitted on the
    original vectors. `scores` and `vector` are needed only if no record of them is left.
    """
    with _opened(client, collection_name) as (raw, name):
        return run(raw, recovery.rebuild(name, space, scores, vector))


def downgrade(client: Any, collection_name: str | None = None, *, on_disk: bool = False) -> None:
    """Remove our vector and metadata, which leaves a plain collection with all of its points.

    The original vector moves back into RAM, unless `on_disk`.
    """
    with _opened(client, collection_name) as (raw, name):
        run(raw, recovery.downgrade(name, on_disk=on_disk))


@contextlib.contextmanager
def _opened(client: Any, name: str | None) -> Iterator[tuple[Any, str]]:
    raw = unwrap(client)
    if isinstance(client, WrappedShard):
        raw, name = client._engine, client._name
    if name is None:
        raise InputError("give the collection's name after the client")
    if isinstance(raw, AsyncQdrantClient):
        with contextlib.closing(BlockingClient(raw)) as blocking:
            yield blocking, name
    else:
        yield raw, name
    if isinstance(client, Wrapper | WrappedShard):
        client._context.forget()
