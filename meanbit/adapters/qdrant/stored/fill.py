"""Computing our vector from the originals that a collection already holds."""

import itertools
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import Any

import numpy as np
from qdrant_client import models

from meanbit.adapters.qdrant.api import Api
from meanbit.adapters.qdrant.stored import schema
from meanbit.adapters.qdrant.stored.points import stored_matrix
from meanbit.adapters.qdrant.stored.state import AddedVector, Setup
from meanbit.core.arrays.exact import lengths
from meanbit.core.arrays.sampling import Reservoir
from meanbit.core.checks import Floats
from meanbit.core.errors import CheckFailed
from meanbit.core.space.transform import needs_direction

PAGE = 256
# A number takes about 21 bytes as JSON, and the server refuses a request over 32 MB.
VALUES_PER_REQUEST = 800_000
_FLOAT16_STEP = float(np.finfo(np.float16).eps)
# Shares of a vector's length: float32 arithmetic, and originals that the collection rounds itself.
_NOISE = 1e-6
_NOISE_IF_ROUNDED = 2e-3
_MAX_ROUNDS = 20


def stale(ours: AddedVector, points: Sequence[Any], originals: Floats, present: Any) -> Any:
    """Which points hold something other than what the Space gives for their original."""
    encoded, wanted = ours.expected(originals, present)
    stored, held = stored_matrix(points, ours.name, ours.space.width)
    space, noise = ours.space, _NOISE_IF_ROUNDED if ours.rounded else _NOISE
    floor = noise * (1 + lengths(encoded))
    if needs_direction(space.metric, space.scores):
        # Centring magnifies the rounding of unit vectors.
        floor += _NOISE / max(space.spread**0.5, _NOISE)
    close = np.abs(stored - encoded) <= _FLOAT16_STEP * np.abs(encoded) + floor
    return (held != wanted) | (wanted & ~close.all(axis=1))


def by_shard_key(keys: Iterable[Any]) -> dict[Any, list[int]]:
    """Row numbers by shard key: a write to a custom-sharded collection must name its shard."""
    groups = defaultdict(list)
    for row, key in enumerate(keys):
        groups[key].append(row)
    return groups


async def put(
    api: Api,
    name: str,
    ours: AddedVector,
    ids: Sequence[Any],
    keys: Sequence[Any],
    encoded: Floats,
    wanted: Any,
) -> None:
    """Set our vector where it is wanted and remove it elsewhere. Points may have been deleted."""
    for key, rows in by_shard_key(keys).items():
        while rows:
            try:
                await _put(api, name, ours, ids, key, rows, encoded, wanted)
                break
            except Exception:
                listed = [ids[row] for row in rows]
                found = await api.retrieve(name, ids=listed, with_payload=False)
                alive = {point.id for point in found}
                if len(alive) == len(rows):
                    raise
                rows = [row for row in rows if ids[row] in alive]


async def _put(
    api: Api,
    name: str,
    ours: AddedVector,
    ids: Any,
    key: Any,
    rows: list[int],
    encoded: Floats,
    wanted: Any,
) -> None:
    points = [
        models.PointVectors.model_construct(id=ids[row], vector={ours.name: encoded[row].tolist()})
        for row in rows
        if wanted[row]
    ]
    if points:
        await api.update_vectors(name, points=points, shard_key_selector=key)
    if bare := [ids[row] for row in rows if not wanted[row]]:
        await api.delete_vectors(name, vectors=[ours.name], points=bare, shard_key_selector=key)


async def drop_outdated(api: Api, setup: Setup, method: str, sent: dict[str, Any]) -> None:
    """After a write: remove our vector where the user's was updated without it."""
    updates = [
        (each.update_vectors.points, each.update_vectors.shard_key)
        for each in sent.get("update_operations", ())
        if isinstance(each, models.UpdateVectorsOperation)
    ]
    if method == "update_vectors":
        updates.append((sent["points"], sent.get("shard_key_selector")))
    user_vector = setup.user_vector
    for ours, (points, shard_key) in itertools.product(setup.our_names, updates):
        if ids := [p.id for p in points if user_vector in p.vector and ours not in p.vector]:
            only = models.Filter(must=[models.HasIdCondition(has_id=ids)])
            await api.delete_vectors(
                setup.name, vectors=[ours], points=only, shard_key_selector=shard_key
            )


def batch_limit(config: models.CollectionConfig, values: int, most: int) -> int:
    """How many points of this many numbers one request may read or write."""
    limits = schema.limits_of(config)
    allowed = limits.max_query_limit or most, limits.upsert_max_batchsize or most
    return min(max(1, VALUES_PER_REQUEST // values), most, *allowed)


async def pages(
    api: Api, name: str, vectors: list[str], only: models.Filter | None = None
) -> AsyncIterator[list[Any]]:
    config = (await api.get_collection(name)).config
    size = batch_limit(config, schema.dense_vectors(config.params.vectors)[vectors[0]].size, PAGE)
    cursor = None
    while True:
        points, cursor = await api.scroll(
            name,
            scroll_filter=only,
            limit=size,
            offset=cursor,
            with_payload=False,
            with_vectors=vectors,
        )
        yield points
        if cursor is None:
            return


async def sample(api: Api, name: str, vector: str, dim: int, most: int) -> Reservoir:
    """A uniform sample of the vectors that are not zero."""
    drawn = Reservoir(most)
    only = models.Filter(must=[models.HasVectorCondition(has_vector=vector)])
    async for points in pages(api, name, [vector], only):
        rows, _ = stored_matrix(points, vector, dim)
        if rows.any():
            drawn.add(rows[rows.any(axis=1)])
    return drawn


async def fill(
    api: Api,
    name: str,
    ours: AddedVector,
    only: models.Filter | None = None,
    then: Callable[[Floats], Awaitable[None]] | None = None,
) -> int:
    """Put our vector right on the points that match, and return how many needed it.

    `then` is given the user's vectors of each group that was encoded.
    """
    vectors = [ours.user_vector, ours.name]

    async def mend(points: list[Any]) -> int:
        mended: set[Any] = set()
        for _ in range(_MAX_ROUNDS):
            originals, present = stored_matrix(points, ours.user_vector, ours.space.dim)
            rows = np.flatnonzero(stale(ours, points, originals, present))
            if not len(rows):
                return len(mended)
            ids, keys = [points[row].id for row in rows], [points[row].shard_key for row in rows]
            encoded, wanted = ours.expected(originals[rows], present[rows])
            await put(api, name, ours, ids, keys, encoded, wanted)
            if then is not None:
                await then(originals[rows[wanted]])
            mended.update(ids)
            # A live write may have landed between our read and our write.
            points = await api.retrieve(name, ids=ids, with_payload=False, with_vectors=vectors)
        raise CheckFailed(f"points of {name!r} change faster than they can be encoded. Try again")

    return sum([await mend(points) async for points in pages(api, name, vectors, only)])
