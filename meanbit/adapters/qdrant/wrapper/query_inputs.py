"""The examples inside a query: vectors, point ids and documents, and turning them into vectors."""

import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
from qdrant_client import grpc, models
from qdrant_client.conversions.conversion import GrpcToRest

from meanbit.adapters.qdrant.stored import points
from meanbit.adapters.qdrant.stored.schema import as_list, as_model
from meanbit.adapters.qdrant.stored.state import Context

_NEAREST = models.NearestQuery(nearest=0)
POINT_ID = (int, str, uuid.UUID)
_BARE = (list, np.ndarray, models.SparseVector, *POINT_ID, *points.INFERRED)


def nearest(example: Any) -> models.NearestQuery:
    """Made without validation, which for a vector costs more than all the rewriting."""
    return _NEAREST.model_copy(update={"nearest": example})


def as_query(query: Any) -> Any:
    """A query's long form."""
    if query is None or type(query) is models.NearestQuery:
        return query
    if isinstance(query, grpc.PointId):
        query = GrpcToRest.convert_point_id(query)
    if isinstance(query, _BARE):
        return nearest(query)
    if isinstance(query, dict):
        return as_query(models.Prefetch(query=query).query)  # type: ignore[arg-type]
    return query


def is_single(query: Any) -> bool:
    """Whether the query is a search for the neighbours of one vector."""
    if isinstance(query, models.RecommendQuery):
        average = query.recommend.strategy in (None, models.RecommendStrategy.AVERAGE_VECTOR)
        return average and bool(query.recommend.positive)
    return isinstance(query, models.NearestQuery)


def examples_of(query: Any) -> list[Any]:
    """Every example, in the order that `with_examples` takes them. Empty for other queries."""
    if isinstance(query, models.NearestQuery):
        return [query.nearest]
    if isinstance(query, models.RecommendQuery):
        return [*(query.recommend.positive or ()), *(query.recommend.negative or ())]
    if isinstance(query, models.DiscoverQuery):
        return [query.discover.target, *_unpaired(query.discover.context)]
    if isinstance(query, models.ContextQuery):
        return _unpaired(query.context)
    if isinstance(query, models.RelevanceFeedbackQuery):
        given = query.relevance_feedback
        return [given.target, *(item.example for item in given.feedback)]
    return []


def with_examples(query: Any, examples: list[Any]) -> Any:
    first, *rest = examples
    if isinstance(query, models.NearestQuery):
        return query.model_copy(update={"nearest": first})
    if isinstance(query, models.ContextQuery):
        return models.ContextQuery(context=_paired(examples))
    if isinstance(query, models.DiscoverQuery):
        discover = models.DiscoverInput(target=first, context=_paired(rest))
        return models.DiscoverQuery(discover=discover)
    if isinstance(query, models.RecommendQuery):
        split = len(query.recommend.positive or ())
        parts = {"positive": examples[:split], "negative": examples[split:]}
        return models.RecommendQuery(recommend=query.recommend.model_copy(update=parts))
    given = query.relevance_feedback
    items = [
        models.FeedbackItem(example=example, score=item.score)
        for example, item in zip(rest, given.feedback, strict=True)
    ]
    changed = given.model_copy(update={"target": first, "feedback": items})
    return models.RelevanceFeedbackQuery(relevance_feedback=changed)


def average(query: models.RecommendQuery, rows: Any) -> Any:
    """The one vector that Qdrant searches with for its average-vector strategy."""
    split = len(query.recommend.positive or ())
    positive = rows[:split].mean(axis=0, keepdims=True)
    return positive if split == len(rows) else 2 * positive - rows[split:].mean(axis=0)


async def resolve(
    context: Context, examples: list[Any], place: models.LookupLocation, consistency: Any
) -> list[Any]:
    """The original vector of each example. None where a point or its vector does not exist."""
    vectors = points.embed(context, examples, is_query=True)
    if ids := [each for each in examples if isinstance(each, POINT_ID)]:
        found = await context.api.retrieve(
            place.collection,
            ids=list(dict.fromkeys(ids)),
            with_payload=False,
            with_vectors=[place.vector],
            consistency=consistency,
            shard_key_selector=place.shard_key,
        )
        stored = {point.id: points.vector_of(point.vector, place.vector or "") for point in found}
        for row, each in enumerate(examples):
            if isinstance(each, POINT_ID):
                vectors[row] = stored.get(canonical_id(each))
    return vectors


def lookup_place(given: Any, collection: str, vector: str, shard_key: Any) -> models.LookupLocation:
    if given is None:
        return models.LookupLocation.model_construct(
            collection=collection, vector=vector, shard_key=shard_key
        )
    place = as_model(models.LookupLocation, given)
    return place if place.vector is not None else place.model_copy(update={"vector": vector})


def canonical_id(point_id: Any) -> int | str:
    """An id as Qdrant returns it, whichever way its UUID was spelt."""
    return point_id if isinstance(point_id, int) else str(uuid.UUID(str(point_id)))


def _unpaired(pairs: Any) -> list[Any]:
    return [side for pair in as_list(pairs) for side in (pair.positive, pair.negative)]


def _paired(examples: list[Any]) -> list[models.ContextPair]:
    sides: Iterator[Any] = iter(examples)
    return [models.ContextPair(positive=each, negative=next(sides)) for each in sides]
