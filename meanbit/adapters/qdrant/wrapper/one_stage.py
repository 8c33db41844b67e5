"""A plain search for one vector's neighbours, as one stage on our vector alone.

Qdrant rescores by our floats, whose dot products give the user's own scores up to a gain and an
offset. Whatever this cannot serve to within `TOLERANCE` is left to `rewrite`.
"""

import logging
import math
import time
from typing import Any, NamedTuple

import numpy as np
from qdrant_client import models

from meanbit.adapters.qdrant.stored import points, schema
from meanbit.adapters.qdrant.wrapper import effort
from meanbit.adapters.qdrant.wrapper.query_inputs import nearest
from meanbit.adapters.qdrant.wrapper.strays import Strays, lookout_of
from meanbit.core.checks import MAX_K

_log = logging.getLogger("meanbit")
TOLERANCE = 1e-4
# Float16 moves a dot product of unit vectors by about 3e-4 / sqrt(width). This leaves five times
# that within the tolerance.
_MOST_GAIN = TOLERANCE / 1.7e-3
_DOUBT_SECONDS = 600


class OneStage(NamedTuple):
    asked: list[float]
    params: models.SearchParams
    gain: float
    offset: float
    given: Any
    """The user's own vector."""

    def scores(self, hits: list[Any], threshold: float | None) -> list[float] | None:
        """Of the hits that pass the threshold. None if rounding could decide whether one does."""
        scores = [hit.score * self.gain + self.offset for hit in hits]
        if threshold is None:
            return scores
        if any(abs(score - threshold) <= TOLERANCE for score in scores):
            return None
        return [score for score in scores if score > threshold]


async def planned(
    strays: Strays, query: Any, using: str | None, limit: Any, offset: Any, params: Any
) -> OneStage | None:
    """For a request without prefetches. Bad input gives None, and `rewrite` then names it."""
    context, setup, ours = strays.context, strays.setup, strays.ours
    space = ours.space
    if type(query) is models.NearestQuery and query.mmr is None:
        query = query.nearest
    if not isinstance(query, list | np.ndarray) or (using or "") != ours.user_vector:
        return None
    if space.coder is None or space.metric == "euclid" or not ours.ranks or context.api.is_local:
        return None
    limit = effort.DEFAULT_LIMIT if limit is None else limit
    if type(limit) is not int or limit < 1 or not 1 <= (k := limit + (offset or 0)) <= MAX_K:
        return None
    if (scan := effort.at_once(setup, ours, k, params)) is None:
        return None
    if (row := _row(query, space.dim)) is None or not 1e-12 < (size := math.sqrt(row @ row)) < 1e12:
        return None
    if space.scores == "centred":
        asked, gain, shift = space.queries(row)[0], 1.0, 0.0
    else:
        transform, row = space.transform, row / np.float32(size)
        scale, radius = 1.0 if space.metric == "cosine" else size, transform.geometry.radius
        widest = radius if space.metric == "cosine" else max(radius, transform.reach)
        # Without a rotation, a few large columns would carry all of the rounding.
        if (
            space.codec != "rotated"
            or space.projection
            or scale * widest > _MOST_GAIN * space.dim**0.5
        ):
            return None
        if time.monotonic() < lookout_of(context, setup, ours).doubted_until:
            return None
        asked, gain = space.coder.queries(row[None])[0], scale * radius
        shift = scale * float(row @ transform.origin)
    if await strays.filter() is not None:
        return None
    asked = asked if context.sole_user else points.briefly(asked)
    return OneStage(asked.tolist(), scan, gain, shift, query)


async def is_sound(
    strays: Strays, stage: OneStage, hits: list[Any], only: Any = None, shard_key: Any = None
) -> bool:
    """Whether these hits' scores may be given, though an unwrapped `update_vectors` leaves our
    vector stale.

    They are checked against the user's vector now and then, and whenever one was written later
    than any that has been checked. A fault sends the collection's searches through two stages.
    """
    context, setup, ours = strays.context, strays.setup, strays.ours
    if not hits or ours.entry.scores == "centred":
        return True
    lookout, now = lookout_of(context, setup, ours), time.monotonic()
    newest = max([hit.version for hit in hits])
    if newest <= lookout.audited_version and now < lookout.next_audit:
        return True
    listed = models.Filter(must=[models.HasIdCondition(has_id=[hit.id for hit in hits])])
    request = models.QueryRequest().model_copy(
        update={
            "query": nearest(points.as_lists(stage.given)),
            "using": ours.user_vector,
            "filter": schema.all_of(only, listed),
            "params": effort.for_listed(setup, effort.NO_PARAMS),
            "limit": len(hits),
            "shard_key": shard_key,
        }
    )
    (reply,) = await context.api.query_batch_points(setup.name, [request])
    true = {str(hit.id): hit for hit in reply.points}
    for hit, score in zip(hits, stage.scores(hits, None) or (), strict=True):
        twin = true.get(str(hit.id))
        if twin is None or abs(twin.score - score) > TOLERANCE:
            if twin is not None and twin.version == hit.version:
                _warn(setup.name, hit.id)
            # Another version is only a write between the two requests.
            if twin is None or twin.version == hit.version:
                lookout.doubted_until = now + _DOUBT_SECONDS
            return False
    lookout.audited_version = max(newest, lookout.audited_version)
    lookout.next_audit = now + context.refresh
    return True


def _row(query: Any, dim: int) -> Any:
    rows = query[None] if isinstance(query, np.ndarray) else points.stack([query], dim)
    fits = isinstance(rows, np.ndarray) and rows.shape == (1, dim) and rows.dtype.kind == "f"
    return rows[0].astype(np.float32, copy=False) if fits else None


def _warn(name: str, point_id: Any) -> None:
    _log.warning(
        "our vector gives point %s of %r another score than its own vector does, so searches now "
        "take two stages. After an unwrapped update_vectors, run repair(everything=True)",
        point_id,
        name,
    )
