"""Qdrant: `wrap` a client or an edge shard, and use it as before."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, overload

from meanbit.core.errors import InputError, require

require("qdrant_client", extra="qdrant-server")

# ruff: noqa: E402
from qdrant_client import AsyncQdrantClient, QdrantClient

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.qdrant.api import Api, BlockingClient, is_shard
from meanbit.adapters.qdrant.migration.dialect import point_id
from meanbit.adapters.qdrant.migration.quantization import best_quantization
from meanbit.adapters.qdrant.stored import added_vector
from meanbit.adapters.qdrant.stored.export import as_arrays
from meanbit.adapters.qdrant.stored.state import REFRESH_SECONDS, Context
from meanbit.adapters.qdrant.wrapper import recovery
from meanbit.adapters.qdrant.wrapper.client import WrappedAsyncClient, WrappedClient, unwrap
from meanbit.core.checks import Scores
from meanbit.core.space.space import Space
from meanbit.core.storage import StrPath

if TYPE_CHECKING:
    from qdrant_edge import EdgeShard

    from meanbit.adapters.qdrant.edge.shard import UpdateOperation, WrappedShard, create_shard
    from meanbit.core.analysis.drift import DriftMonitor

__all__ = [
    "UpdateOperation",
    "WrappedAsyncClient",
    "WrappedClient",
    "WrappedShard",
    "best_quantization",
    "create_shard",
    "downgrade",
    "drop_original_graph",
    "export_transform",
    "point_id",
    "rebuild",
    "repair",
    "restore_original_graph",
    "wrap",
]


def __getattr__(name: str) -> Any:
    """Only those who use edge shards need qdrant-edge."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from meanbit.adapters.qdrant.edge import shard

    return getattr(shard, name)


@overload
def wrap(client: QdrantClient | WrappedClient, **options: Any) -> WrappedClient: ...
@overload
def wrap(client: AsyncQdrantClient | WrappedAsyncClient, **options: Any) -> WrappedAsyncClient: ...
@overload
def wrap(client: "EdgeShard", path: StrPath, **options: Any) -> "WrappedShard": ...
def wrap(  # type: ignore[misc]
    client: Any,
    path: StrPath | None = None,
    *,
    monitor: "DriftMonitor | None" = None,
    unwrapped_writers: bool | None = None,
    refresh: float = REFRESH_SECONDS,
) -> Any:
    """The same methods, with every write and search in its collection's Space.

    path: an edge shard's folder, which the shard itself does not tell.
    monitor: sees the vectors written and the scores returned.
    unwrapped_writers: whether each search first checks for points that lack our vector. False
        checks once in `refresh` seconds. By default it does until `drop_original_graph`.
    refresh: the seconds after which a cut-over or tuning made elsewhere is noticed.
    """
    if not refresh >= 0:
        raise InputError(f"refresh must be a number of seconds from 0 up, got {refresh!r}")
    if is_shard(client):
        from meanbit.adapters.qdrant.edge.shard import wrap_shard

        return wrap_shard(
            client, path, monitor=monitor, unwrapped_writers=unwrapped_writers, refresh=refresh
        )
    client = unwrap(client)
    context = Context(Api(client), monitor, unwrapped_writers, refresh)
    if isinstance(client, AsyncQdrantClient):
        return WrappedAsyncClient(context)
    if isinstance(client, QdrantClient):
        return WrappedClient(context)
    raise InputError(
        f"expected a QdrantClient, AsyncQdrantClient or EdgeShard, got {type(client).__name__}"
    )


def repair(client: Any, collection_name: str | None = None, *, everything: bool = False) -> int:
    """Encode the points that unwrapped clients wrote, and return how many there were.

    With `everything`, read every point, which also finds an unwrapped `update_vectors`.
    """
    with _opened(client, collection_name) as (api, name):
        return run_blocking(recovery.repair(Context(api), name, everything=everything))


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
    with _opened(client, collection_name) as (api, name):
        return run_blocking(recovery.rebuild(api, name, space, scores, vector))


def downgrade(client: Any, collection_name: str | None = None, *, on_disk: bool = False) -> None:
    """Remove our vector and metadata, which leaves a plain collection with all of its points.

    The original vector moves back into RAM, unless `on_disk`.
    """
    with _opened(client, collection_name) as (api, name):
        run_blocking(recovery.downgrade(api, name, on_disk=on_disk))
    _optimise(client)


def drop_original_graph(client: Any, collection_name: str | None = None) -> None:
    """Finish a migration: mend every point, and keep only the graph of our vector.

    A search of the original vector, as by an unwrapped client, then reads all of it.
    """
    with _opened(client, collection_name) as (api, name):
        run_blocking(recovery.drop_original_graph(Context(api), name))
    _optimise(client)


def restore_original_graph(client: Any, collection_name: str | None = None) -> None:
    """Undo `drop_original_graph`. A rollback or `downgrade` does so too."""
    with _opened(client, collection_name) as (api, name):
        run_blocking(added_vector.restore_graph(api, name))
    _optimise(client)


def export_transform(client: Any, collection_name: str | None = None) -> dict[str, Any]:
    """What a client in another language needs to write and search, as JSON values."""
    with _opened(client, collection_name) as (api, name):
        return as_arrays(run_blocking(Context(api).setup(name)))


def _optimise(client: Any) -> None:
    """A server rebuilds its segments in the background, and a shard only when told to."""
    if is_shard(client):
        client.optimize()
        client.flush()


@contextlib.contextmanager
def _opened(client: Any, name: str | None) -> Iterator[tuple[Api, str]]:
    context = getattr(client, "_context", None)
    raw = client if context is None else context.api.client
    if context is not None and is_shard(client):
        name = client._name
    if name is None:
        raise InputError("give the collection's name after the client")
    with contextlib.ExitStack() as stack:
        if isinstance(raw, AsyncQdrantClient):
            raw = stack.enter_context(contextlib.closing(BlockingClient(raw)))
        if context is not None:
            stack.callback(context.forget)
            stack.callback(context.lookouts.clear)
        yield Api(raw), name
