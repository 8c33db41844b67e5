"""Trying quantizations on Qdrant's own engine, in a temporary shard."""

import tempfile

import qdrant_edge as qe

from meanbit.adapters.qdrant.edge.as_edge import to_edge
from meanbit.adapters.qdrant.stored.schema import quantization_config
from meanbit.core.checks import Floats


def search_codes(documents: Floats, queries: Floats, k: int) -> dict[str, list[list[int]]]:
    kinds = ("binary", "turbo")
    vectors = {
        kind: qe.EdgeVectorParams(
            documents.shape[1],
            qe.Distance.Dot,
            quantization_config=to_edge(quantization_config(kind)),
        )
        for kind in kinds
    }
    # With no links the graph costs nothing to build, and every search is a scan of the codes.
    config = qe.EdgeConfig(
        vectors,
        hnsw_config=qe.HnswIndexConfig(m=0, ef_construct=4, full_scan_threshold=10),
        optimizers=qe.EdgeOptimizersConfig(indexing_threshold=1, default_segment_number=1),
    )
    params = qe.SearchParams(quantization=qe.QuantizationSearchParams(rescore=False))
    with tempfile.TemporaryDirectory() as folder:
        shard = qe.EdgeShard.create(folder, config)

        def search(query: list[float], kind: str) -> list[int]:
            request = qe.QueryRequest(k, query=qe.Query.Nearest(query, kind), params=params)
            return [int(hit.id) for hit in shard.query(request)]

        try:
            points = [
                qe.Point(row, dict.fromkeys(kinds, each.tolist()))
                for row, each in enumerate(documents)
            ]
            shard.update(qe.UpdateOperation.upsert_points(points))
            shard.optimize()
            return {kind: [search(query, kind) for query in queries.tolist()] for kind in kinds}
        finally:
            shard.close()
