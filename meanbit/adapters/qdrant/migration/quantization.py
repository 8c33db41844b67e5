"""Choosing between Qdrant's two 1-bit quantizations, by trying both on its own engine."""

from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from qdrant_client import models

from meanbit.adapters.contract.layout import TrialSearch
from meanbit.adapters.qdrant.api import Api
from meanbit.adapters.qdrant.stored import schema
from meanbit.adapters.qdrant.stored.points import stored_matrix
from meanbit.adapters.qdrant.stored.record import Quantization
from meanbit.core.arrays.exact import recall, top_k
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats, Metric
from meanbit.core.space.space import Space

TRIAL_ROWS = 5000
_QUERIES = 1000
_LEAST_ROWS = 500
_K = 10
# Qdrant searches binary codes more slowly, so they must find this much more to be chosen.
_BINARY_HANDICAP = 0.05


def best_quantization(
    space: Space, sample: ArrayLike, queries: ArrayLike | None = None
) -> Quantization:
    """Either "turbo", or "binary" if those codes alone find clearly more true neighbours.

    Draw `sample` from the whole collection: the rotation flatters binary codes on the rows that
    it was fitted on. Without queries, some rows of the sample stand in for them.
    """
    from meanbit.adapters.qdrant.edge.trial import NO_GRAPH, trial

    rows = space.check(sample)
    rows = rows[
        np.random.default_rng(0).permutation(sample_rows(len(rows), TRIAL_ROWS + _QUERIES, 0))
    ]
    if queries is None:
        asked, rows = rows[:_QUERIES], rows[_QUERIES:]
        if space.query_mean is not None:
            # Real queries lie to one side of the documents, and that is where the two differ.
            asked = space.normalise(asked) - space.mean + space.query_mean
    else:
        asked = space.check(queries)[:_QUERIES]
    if space.codec is None or len(rows) < _LEAST_ROWS:
        return "binary"
    truth, found = top_k(space.score(asked, rows), _K), {}
    for kind in "binary", "turbo":
        with trial(kind, space.metric, NO_GRAPH, space, rows) as search:
            found[kind] = recall(truth, search(asked, _K, _K)[0])
    return "binary" if found["binary"] > found["turbo"] + _BINARY_HANDICAP else "turbo"


def can_try() -> bool:
    return find_spec("qdrant_edge") is not None


def tried(
    kind: str | None,
    metric: Metric,
    graph: models.HnswConfigDiff,
    space: Space | None,
    rows: Floats,
) -> AbstractContextManager[TrialSearch]:
    """A `Trial`, once it is given all but the last two. With no `kind`, the one we would choose."""
    from meanbit.adapters.qdrant.edge.trial import trial

    kind = kind or (best_quantization(space, rows) if space else "binary")
    return trial(kind, metric, graph, space, rows)


async def chosen_for(api: Api, name: str, vector: str, space: Space, page: int) -> Quantization:
    """The better 1-bit quantization for this collection's vectors, of those that the server has."""
    if space.codec is None or api.is_local:
        return "binary"
    if (await api.count(name)).count < TRIAL_ROWS or await schema.version_fault(api, schema.TURBO):
        return "binary"
    if not can_try():
        return "turbo"
    drawn: dict[Any, Any] = {}
    request = models.QueryRequest(
        query=models.SampleQuery(sample=models.Sample.RANDOM), limit=page, with_vector=[vector]
    )
    for _ in range(-(-TRIAL_ROWS // page)):
        (reply,) = await api.query_batch_points(name, [request])
        rows, _present = stored_matrix(reply.points, vector, space.dim)
        drawn |= {hit.id: row for hit, row in zip(reply.points, rows, strict=True) if row.any()}
    return best_quantization(space, list(drawn.values())) if drawn else "binary"
