"""Waiting for what a server does in the background. Other engines do it at once."""

import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from qdrant_client import models

from meanbit.adapters.qdrant._internals import server_url
from meanbit.adapters.qdrant.api import Api
from meanbit.core.errors import CheckFailed

_log = logging.getLogger("meanbit")
# A node that does not answer is waited for this long.
_SYNC_SECONDS = 3
_PATIENCE_SECONDS = 10
_STALL_SECONDS = 1800


def is_server(api: Api) -> bool:
    return hasattr(api.client, "init_options") and server_url(api.client) is not None


async def await_settings(api: Api, name: str) -> None:
    """Other nodes apply `update_collection` after it returns, and may answer `get_collection`.

    Creating an alias waits for all of them, so one is created and deleted in a single change.
    """
    if is_server(api):
        alias = {"alias_name": f"meanbit-{uuid.uuid4().hex}"}
        made = models.CreateAlias(collection_name=name, **alias)
        changes = [
            models.CreateAliasOperation(create_alias=made),
            models.DeleteAliasOperation(delete_alias=models.DeleteAlias(**alias)),
        ]
        await api.update_collection_aliases(changes, timeout=_SYNC_SECONDS)


async def await_writes(api: Api, name: str, info: models.CollectionInfo) -> None:
    """Reads miss unawaited writes in the queue, and points that `prevent_unoptimized` defers.

    An awaited write returns after those, so one that changes nothing is sent to every shard.
    """
    if is_server(api):
        nobody = models.Filter(must=[models.HasIdCondition(has_id=[str(uuid.uuid4())])])
        keys = list(await shard_keys(api, name, info)) or None
        await api.delete_payload(name, ["meanbit-none"], nobody, shard_key_selector=keys)


async def await_idle(api: Api, name: str) -> None:
    """Call it before changing a collection's vectors, which cancels running optimisations.

    Qdrant 1.19.0 then forgets the deletes made during those, and the points come back.
    """
    if is_server(api) and not (
        await _await_optimizer(api, name, lambda _: False) and await _await_replicas(api, name)
    ):
        raise CheckFailed(
            f"Qdrant is still optimising {name!r}, and a change to its vectors now could bring "
            "deleted points back. Pause its writers until it is green, then run this again"
        )


async def is_replicated(api: Api, name: str) -> bool:
    """Shard keys and operators add replicas that `replication_factor` does not show."""
    if not is_server(api):
        return False
    layout = await api.collection_cluster_info(name)
    replicas = [each.shard_id for each in (*layout.local_shards, *layout.remote_shards)]
    return len(set(replicas)) < len(replicas)


async def _await_replicas(api: Api, name: str) -> bool:
    """A collection's status comes from one replica of each shard. Only telemetry has them all."""
    began = time.monotonic()
    while await is_replicated(api, name):
        report = await api.cluster_telemetry(details_level=3, timeout=_SYNC_SECONDS)
        shards = (name in report.collections and report.collections[name].shards) or []
        if all(replica.status != "yellow" for shard in shards for replica in shard.replicas):
            break
        if (waited := time.monotonic() - began) > _STALL_SECONDS:
            return False
        await api.pause(min(0.1 + waited / 10, 5))
    return True


async def await_index(api: Api, name: str) -> None:
    info = await _await_optimizer(api, name, _is_indexed)
    if info and info.status == "red":
        raise CheckFailed(f"Qdrant cannot optimise {name!r}: {info.optimizer_status}")
    if not (info and (info.status == "green" or _is_indexed(info))):
        _log.warning("Qdrant has not finished indexing %r; searches may be slow", name)


async def _await_optimizer(
    api: Api, name: str, will_do: Callable[[models.CollectionInfo], bool]
) -> models.CollectionInfo | None:
    """None if it stalls. Under constant writes it may never rest, so something less `will_do`."""
    most, began = -1, time.monotonic()
    advanced = began
    while True:
        info: models.CollectionInfo = await api.get_collection(name)
        now = time.monotonic()
        slow = now - began > _PATIENCE_SECONDS
        paused = info.config.optimizer_config.max_optimization_threads == 0
        if info.status in ("green", "red") or paused or (slow and will_do(info)):
            return info
        if info.status == "grey":
            await await_writes(api, name, info)  # After a restart it starts at the first write.
        if (indexed := info.indexed_vectors_count or 0) > most:
            most, advanced = indexed, now
        elif now - advanced > _STALL_SECONDS:
            return None
        await api.pause(min(0.05 + (now - began) / 10, 1))


def _is_indexed(info: models.CollectionInfo) -> bool:
    """Qdrant's count covers every vector of a point, sparse ones too."""
    dense, sparse = info.config.params.vectors, info.config.params.sparse_vectors
    names = (len(dense) if isinstance(dense, dict) else 1) + len(sparse or ())
    return (info.indexed_vectors_count or 0) >= (names - 0.05) * (info.points_count or 0)


async def shard_keys(api: Api, name: str, info: models.CollectionInfo) -> dict[Any, int]:
    """The number of shards under each key."""
    if info.config.params.sharding_method != models.ShardingMethod.CUSTOM:
        return {}
    cluster = await api.collection_cluster_info(name)
    shards = defaultdict(set)
    for replica in (*cluster.local_shards, *cluster.remote_shards):
        shards[replica.shard_key].add(replica.shard_id)
    return {key: len(ids) for key, ids in shards.items()}
