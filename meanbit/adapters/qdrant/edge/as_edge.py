"""The client's models as qdrant-edge's objects. What is already one of those passes as it is."""

import datetime
import enum
import functools
from collections.abc import Callable
from typing import Any

import qdrant_edge as qe
from pydantic import BaseModel
from qdrant_client import models

from meanbit.adapters.qdrant.stored.schema import as_list
from meanbit.core.errors import InputError

_RENAMED = {
    "Range": "RangeFloat",
    "DatetimeRange": "RangeDateTime",
    "Datatype": "VectorStorageDatatype",
    "DisabledStemmerParams": "DisabledStemmer",
    "VectorParams": "EdgeVectorParams",
}
_OPTIMIZER_FIELDS = (
    "deleted_threshold",
    "vacuum_min_vector_number",
    "default_segment_number",
    "max_segment_size",
    "indexing_threshold",
    "prevent_unoptimized",
)
_MOST_RECENT = 64
_recent: dict[int, tuple[Any, Any]] = {}
HNSW_DEFAULTS = {"m": 16, "ef_construct": 100, "full_scan_threshold": 10_000}


def to_edge(value: Any) -> Any:
    """Most models have a twin there, with the same fields."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, BaseModel):
        special = _SPECIAL.get(type(value))
        return special(value) if special else _by_fields(value)
    if isinstance(value, list):
        return [to_edge(each) for each in value]
    if isinstance(value, enum.Enum):
        twin = _twin(type(value).__name__)
        return getattr(twin, _members(twin)[_plain(value.value)])
    if isinstance(value, datetime.date):
        return value.isoformat()
    return value


def from_edge(value: Any) -> Any:
    """An index's parameters as the JSON that the client's models read."""
    if isinstance(value, list | set):
        return sorted(map(from_edge, value))
    kind = type(value)
    if getattr(qe, kind.__name__, None) is not kind:
        return value
    if _members(kind):
        return str(value).rpartition(".")[2].lower()
    fields = {name: getattr(value, name) for name in dir(kind) if not name.startswith("_")}
    stored = {name: from_edge(each) for name, each in fields.items() if each is not None}
    tag = {qe.SnowballParams: "snowball", qe.DisabledStemmer: "none"}.get(kind)
    return {**stored, "type": tag} if tag else stored


def vectors_to_edge(vectors: Any) -> Any:
    if not isinstance(vectors, dict):
        return vectors
    return {name: _example(each) for name, each in vectors.items()}


def vectors_from_edge(vectors: Any) -> Any:
    if not isinstance(vectors, dict):
        return vectors
    return {
        name: models.SparseVector(indices=each.indices, values=each.values)
        if isinstance(each, qe.SparseVector)
        else each
        for name, each in vectors.items()
    }


def request_to_edge(stage: dict[str, Any]) -> qe.QueryRequest:
    return qe.QueryRequest(
        offset=stage.get("offset"),
        with_vector=stage.get("with_vector") or False,
        with_payload=to_edge(stage.get("with_payload") or False),
        **_stage(stage),
    )


def _stage(stage: dict[str, Any]) -> dict[str, Any]:
    limit = 10 if stage.get("limit") is None else stage["limit"]
    return {
        "limit": limit,
        "query": _query(stage.get("query"), stage.get("using"), limit),
        "prefetches": [qe.Prefetch(**_stage(vars(e))) for e in as_list(stage.get("prefetch"))],
        "filter": _remembered(stage.get("filter")),
        "params": _remembered(stage.get("params")),
        "score_threshold": stage.get("score_threshold"),
    }


def _remembered(model: Any) -> Any:
    """Rewriting uses the same few filters and parameters in each request, and never alters one."""
    if model is None:
        return None
    known = _recent.get(id(model))
    if known is None:
        if len(_recent) >= _MOST_RECENT:
            _recent.clear()
        # Holding the model keeps its id from being given to another.
        known = _recent[id(model)] = model, to_edge(model)
    return known[1]


def _query(query: Any, using: str | None, limit: int) -> Any:
    if type(query) is list:
        return qe.Query.Nearest(query, using)
    if isinstance(query, models.NearestQuery):
        vector = _example(query.nearest)
        if query.mmr is None:
            return qe.Query.Nearest(vector, using)
        diversity = 0.5 if query.mmr.diversity is None else query.mmr.diversity
        return qe.Mmr(vector, 1 - diversity, query.mmr.candidates_limit or limit, using)
    if isinstance(query, models.RecommendQuery):
        given = query.recommend
        sides = [[_example(e) for e in side or ()] for side in (given.positive, given.negative)]
        best = given.strategy == models.RecommendStrategy.BEST_SCORE
        make = qe.Query.RecommendBestScore if best else qe.Query.RecommendSumScores
        return make(qe.RecommendQuery(*sides), using)
    if isinstance(query, models.DiscoverQuery):
        target, pairs = _example(query.discover.target), _pairs(query.discover.context)
        return qe.Query.Discover(qe.DiscoverQuery(target, pairs), using)
    if isinstance(query, models.ContextQuery):
        return qe.Query.Context(qe.ContextQuery(_pairs(query.context)), using)
    if isinstance(query, models.RelevanceFeedbackQuery):
        asked = query.relevance_feedback
        items = [qe.FeedbackItem(_example(item.example), item.score) for item in asked.feedback]
        strategy = qe.NaiveFeedbackStrategy(**vars(asked.strategy.naive))
        feedback = qe.FeedbackNaiveQuery(_example(asked.target), items, strategy)
        return qe.Query.FeedbackNaive(feedback, using)
    if isinstance(query, models.FormulaQuery):
        if isinstance(query.formula, qe.Formula):
            return query.formula
        return qe.Formula(_expression(query.formula), query.defaults or {})
    if isinstance(query, models.SampleQuery):
        return qe.Sample.Random
    if isinstance(query, models.FusionQuery):
        return qe.Fusion.Rrf(2) if query.fusion == models.Fusion.RRF else qe.Fusion.Dbsf()
    return to_edge(query)


def _expression(term: Any) -> Any:
    if isinstance(term, models.SumExpression):
        return qe.Expression.Sum([_expression(each) for each in term.sum])
    if isinstance(term, models.MultExpression):
        return qe.Expression.Mult([_expression(each) for each in term.mult])
    if isinstance(term, str):
        return qe.Expression.Variable(term)
    if isinstance(term, int | float):
        return qe.Expression.Constant(term)
    return qe.Expression.Condition(to_edge(term))


def _example(vector: Any) -> Any:
    return vector if type(vector) is list else to_edge(vector)


def _pairs(pairs: Any) -> list[qe.ContextPair]:
    return [qe.ContextPair(_example(p.positive), _example(p.negative)) for p in as_list(pairs)]


def _by_fields(model: BaseModel, skip: str = "") -> Any:
    fields = {name: e for name, e in vars(model).items() if e is not None and name != skip}
    return _twin(type(model).__name__)(**{name: to_edge(e) for name, e in fields.items()})


def _twin(name: str) -> Any:
    twin = getattr(qe, _RENAMED.get(name, name), None)
    if twin is None:
        raise InputError(f"an edge shard has no {name}. Leave it out")
    return twin


@functools.cache
def _members(kind: type) -> dict[str, str]:
    return {_plain(name): name for name in dir(kind) if isinstance(getattr(kind, name), kind)}


def _plain(name: str) -> str:
    return name.lower().replace("_", "")


def _filter(given: models.Filter) -> qe.Filter:
    return qe.Filter(
        must=to_edge(as_list(given.must)) or None,
        should=to_edge(as_list(given.should)) or None,
        must_not=to_edge(as_list(given.must_not)) or None,
        min_should=to_edge(given.min_should),
    )


def _sparse(params: models.SparseVectorParams) -> qe.EdgeSparseVectorParams:
    fields = {**vars(params.index or models.SparseIndexParams()), "modifier": params.modifier}
    return qe.EdgeSparseVectorParams(**{name: to_edge(each) for name, each in fields.items()})


def _hnsw(config: BaseModel) -> qe.HnswIndexConfig:
    fields = {name: to_edge(each) for name, each in vars(config).items() if each is not None}
    return qe.HnswIndexConfig(**{**HNSW_DEFAULTS, **fields})


def _stopwords(words: models.StopwordsSet) -> qe.StopwordsSet:
    languages = words.languages and set(to_edge(words.languages))
    return qe.StopwordsSet(languages or None, set(words.custom or ()) or None)


def _untagged(params: BaseModel) -> Any:
    return _by_fields(params, skip="type")


_SPECIAL: dict[type, Callable[[Any], Any]] = {
    models.Filter: _filter,
    models.HasIdCondition: lambda c: qe.HasIdCondition(set(c.has_id)),
    models.HasVectorCondition: lambda c: qe.HasVectorCondition(c.has_vector),
    models.IsEmptyCondition: lambda c: qe.IsEmptyCondition(c.is_empty.key),
    models.IsNullCondition: lambda c: qe.IsNullCondition(c.is_null.key),
    models.NestedCondition: lambda c: qe.NestedCondition(c.nested.key, _filter(c.nested.filter)),
    models.SparseVector: lambda v: qe.SparseVector(v.indices, v.values),
    models.PayloadSelectorInclude: lambda s: qe.PayloadSelector.Include(s.include),
    models.PayloadSelectorExclude: lambda s: qe.PayloadSelector.Exclude(s.exclude),
    models.BinaryQuantization: lambda q: to_edge(q.binary),
    models.ScalarQuantization: lambda q: to_edge(q.scalar),
    models.ProductQuantization: lambda q: to_edge(q.product),
    models.TurboQuantization: lambda q: to_edge(q.turbo),
    models.SparseVectorParams: _sparse,
    models.HnswConfig: _hnsw,
    models.HnswConfigDiff: _hnsw,
    models.OptimizersConfigDiff: lambda c: qe.EdgeOptimizersConfig(
        **{name: getattr(c, name) for name in _OPTIMIZER_FIELDS}
    ),
    models.StopwordsSet: _stopwords,
    models.SnowballParams: _untagged,
    models.DisabledStemmerParams: _untagged,
    **{
        getattr(models, f"{kind}IndexParams"): _untagged
        for kind in ("Keyword", "Integer", "Float", "Geo", "Text", "Bool", "Datetime", "Uuid")
    },
}
