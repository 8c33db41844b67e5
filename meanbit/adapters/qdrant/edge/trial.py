"""Trying a quantization on Qdrant's own engine, in a temporary shard."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import qdrant_edge as qe

from meanbit.adapters.contract.layout import TrialSearch
from meanbit.adapters.qdrant.edge.as_edge import to_edge
from meanbit.adapters.qdrant.stored.record import graph_width
from meanbit.adapters.qdrant.stored.schema import METRICS, quantization_config
from meanbit.core.arrays.exact import unit
from meanbit.core.checks import Floats, Ids, Metric, slices
from meanbit.core.space.space import Space

# With no links the graph costs nothing to build, and every search is a scan of the codes.
NO_GRAPH = qe.HnswIndexConfig(m=0, ef_construct=4, full_scan_threshold=10)


@contextlib.contextmanager
def trial(
    kind: str, metric: Metric, graph: Any, space: Space | None, vectors: Floats
) -> Iterator[TrialSearch]:
    """Of our vector in this Space, or without one of the user's own."""
    if space is not None:
        metric, vectors = "dot", space.documents(vectors) / space.transform.geometry.radius
    distance = next(name for name, each in METRICS.items() if each == metric)
    codes = to_edge(quantization_config(kind))
    config = qe.EdgeConfig(
        qe.EdgeVectorParams(vectors.shape[1], to_edge(distance), quantization_config=codes),
        hnsw_config=to_edge(graph),
        optimizers=qe.EdgeOptimizersConfig(indexing_threshold=1, default_segment_number=1),
    )

    def search(queries: Floats, k: int, candidates: int) -> tuple[Ids, float]:
        effort = qe.QuantizationSearchParams(rescore=True, oversampling=(candidates + 0.5) / k)
        params = qe.SearchParams(hnsw_ef=graph_width(kind, candidates), quantization=effort)
        asked = (queries if space is None else unit(space.queries(queries))).tolist()
        requests = [qe.QueryRequest(k, query=qe.Query.Nearest(e), params=params) for e in asked]
        began = time.perf_counter()
        replies = [shard.query(each) for each in requests]
        seconds, rows = time.perf_counter() - began, np.full((len(queries), k), -1)
        for row, hits in zip(rows, replies, strict=True):
            row[: len(hits)] = [hit.id for hit in hits]
        return rows, seconds

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(qe.EdgeShard.create(folder, config)) as shard,
    ):
        for part in slices(len(vectors), 1000):
            listed = [qe.Point(*each) for each in enumerate(vectors[part].tolist(), part.start)]
            shard.update(qe.UpdateOperation.upsert_points(listed))
        shard.optimize()
        yield search
