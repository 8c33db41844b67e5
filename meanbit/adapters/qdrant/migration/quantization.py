"""Choosing between Qdrant's two 1-bit quantizations, by trying both on its own engine."""

import tempfile

import numpy as np
import qdrant_edge as qe
from numpy.typing import ArrayLike

from meanbit.adapters.qdrant.edge.as_edge import to_edge
from meanbit.adapters.qdrant.stored.record import Quantization
from meanbit.adapters.qdrant.stored.schema import quantization_config
from meanbit.core.arrays.exact import top_k
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats
from meanbit.core.space.space import Space

TRIAL_ROWS = 5000
_QUERIES = 1000
_LEAST_ROWS = 500
_K = 10


def best_quantization(
    space: Space, sample: ArrayLike, queries: ArrayLike | None = None
) -> Quantization:
    """Either "turbo", if its codes alone find more true neighbours than binary ones, or "binary".

    Draw `sample` from the whole collection: the rotation flatters binary codes on the rows that
    it was fitted on. Without queries, some rows of the sample stand in for them.
    """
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
    truth = top_k(space.score(asked, rows), _K)
    found = _search_codes(space.documents(rows), space.queries(asked))
    recall = {
        kind: np.mean([np.isin(true, hits).mean() for true, hits in zip(truth, lists, strict=True)])
        for kind, lists in found.items()
    }
    return "turbo" if recall["turbo"] > recall["binary"] else "binary"


def _search_codes(documents: Floats, queries: Floats) -> dict[str, list[list[int]]]:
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
            request = qe.QueryRequest(_K, query=qe.Query.Nearest(query, kind), params=params)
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
