"""qdrant-edge's requests as the client's models, as far as rewriting needs to read them."""

from typing import Any

import qdrant_edge as qe
from qdrant_client import models

from meanbit.adapters.qdrant._internals import read_query
from meanbit.adapters.qdrant.edge.as_edge import from_edge
from meanbit.adapters.qdrant.wrapper.query_inputs import nearest

_STAGE = models.Prefetch()


def stage_of(request: Any, prefetches: list[qe.Prefetch]) -> dict[str, Any]:
    """A request under the field names of `models.Prefetch`. Filters stay as they are."""
    query, using = _query(request.query)
    inner = [_STAGE.model_copy(update=stage_of(each, each.prefetches)) for each in prefetches]
    return {
        "query": query,
        "using": using,
        "prefetch": inner or None,
        "filter": request.filter,
        "params": _params(request.params),
        "limit": request.limit,
        "score_threshold": request.score_threshold,
    }


def _params(params: qe.SearchParams | None) -> models.SearchParams | None:
    if params is None:
        return None
    given = {
        name: getattr(params, name) for name in ("hnsw_ef", "exact", "indexed_only", "acorn", "idf")
    }
    if params.quantization is not None:
        given["quantization"] = models.QuantizationSearchParams(**from_edge(params.quantization))
    return models.SearchParams.model_construct(**given)


def _query(query: Any) -> tuple[Any, str | None]:
    if isinstance(query, qe.Query):
        kind, given, using = read_query(query)
        return _model(kind, given), using
    if isinstance(query, qe.Mmr):
        mmr = models.Mmr(diversity=1 - query.lambda_, candidates_limit=query.candidates_limit)
        return nearest(query.vector).model_copy(update={"mmr": mmr}), query.using
    if isinstance(query, qe.Fusion.Dbsf):
        return models.FusionQuery(fusion=models.Fusion.DBSF), None
    if isinstance(query, qe.Formula):
        return models.FormulaQuery.model_construct(formula=query), None
    return query, None


def _model(kind: str, given: Any) -> Any:
    if isinstance(given, list):
        return given  # The short form of a nearest query.
    if kind == "Nearest":
        return models.NearestQuery.model_validate({"nearest": given})
    if kind == "Context":
        return models.ContextQuery(context=given["pairs"])
    if kind == "Discover":
        discover = models.DiscoverInput(target=given["target"], context=given["pairs"])
        return models.DiscoverQuery(discover=discover)
    if kind == "FeedbackNaive":
        asked = {
            "target": given["target"],
            "feedback": [{"example": e["vector"], "score": e["score"]} for e in given["feedback"]],
            "strategy": {"naive": given["coefficients"]},
        }
        return models.RelevanceFeedbackQuery.model_validate({"relevance_feedback": asked})
    strategy = {"RecommendBestScore": "best_score", "RecommendSumScores": "sum_scores"}[kind]
    sides = {"positive": given["positives"], "negative": given["negatives"], "strategy": strategy}
    return models.RecommendQuery.model_validate({"recommend": sides})
