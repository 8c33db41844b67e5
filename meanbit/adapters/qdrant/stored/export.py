"""Our transform as plain arrays, for clients in other languages."""

from typing import Any

import numpy as np

from meanbit.adapters.qdrant.stored.record import graph_width
from meanbit.adapters.qdrant.stored.state import Setup
from meanbit.core.errors import InputError
from meanbit.core.space.transform import needs_direction


def as_arrays(setup: Setup) -> dict[str, Any]:
    if (ours := setup.active) is None or len(setup.written) > 1:
        raise InputError(f"{setup.name!r} is not upgraded, or is being migrated. Run cutover first")
    space, transform = ours.space, ours.space.transform
    if space.metric == "euclid" or space.blocks or space.projection or not ours.ranks:
        raise InputError(
            f"{setup.name!r} is searched under Euclid, by blocks, after a projection or without "
            "codes, which two matrices cannot express. Write and search it through wrap(client)"
        )
    coder, identity = space.coder or transform.geometry, np.eye(space.dim, dtype=np.float32)
    centred, radius = space.scores == "centred", transform.geometry.radius
    query_mean = transform.mean if transform.query_mean is None else transform.query_mean
    return {
        "vector": ours.name,
        "scores": space.scores,
        "normalise": needs_direction(space.metric, space.scores),
        "mean": (transform.mean if centred else transform.origin).tolist(),
        "query_mean": query_mean.tolist(),
        "documents": (coder.documents(identity) / np.float32(radius)).tolist(),
        "queries": coder.queries(identity).tolist(),
        "gain": float(radius),
        "oversampling": ours.entry.candidates / ours.entry.k,
        "hnsw_ef": graph_width(ours.entry.quantization, ours.entry.candidates),
    }
