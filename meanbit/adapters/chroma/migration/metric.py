"""The metric of a plain collection, measured on its index."""

import numpy as np
from chromadb.types import Collection as Model

from meanbit.adapters.chroma.api import RawCollection
from meanbit.adapters.chroma.layouts.base import to_distances
from meanbit.adapters.chroma.stored.settings import DISTANCES
from meanbit.core.arrays.exact import similarity
from meanbit.core.checks import Metric


async def true_metric(raw: RawCollection, model: Model) -> Metric:
    """Metadata can be erased, and stores from before Chroma 1.0 always report "l2"."""
    index = model.configuration_json.get("hnsw") or model.configuration_json.get("spann") or {}
    said = {name: metric for metric, name in DISTANCES.items()}[index.get("space") or "l2"]
    if said != "euclid" or not (dim := model.dimension):
        return said
    reply = await raw.get(include=["embeddings"], limit=16)
    vectors = np.asarray(reply["embeddings"], np.float32).reshape(-1, dim)
    usable = vectors[np.abs(vectors).max(axis=1, initial=0) > 0]
    asked = np.outer([1, -3], usable[0] if len(usable) else np.ones(dim)).astype(np.float32)
    hits = await raw.query(asked, 1, ["embeddings", "distances"])
    if not all(hits["ids"]):
        return said
    nearest = np.asarray(hits["embeddings"], np.float32)[:, 0]

    def error(metric: Metric) -> float:
        expected = to_distances(similarity(asked, nearest, metric).diagonal(), metric)
        return float(np.abs(expected - np.ravel(hits["distances"])).max())

    return min(DISTANCES, key=error)
