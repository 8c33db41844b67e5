"""What LlamaIndex's stores share."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llama_index.core.vector_stores.types import VectorStoreQuery

from meanbit.adapters.frameworks.relevance import bounded, is_centred, score_scale, snapped
from meanbit.core.errors import InputError


def scale_for(space: object, query: Sequence[float] | None) -> float:
    """With no Space, documents are taken to be as long as the query."""
    return score_scale(space, math.hypot(*(query or ())) ** 2)


def similarities(
    scores: Iterable[float], metric: str, space: object, query: Sequence[float] | None
) -> list[float]:
    """From cosines, dot products or, under "euclid", squared distances.

    Original scores keep their sign, since a threshold is applied out of our sight.
    """
    scale = 1.0 if metric == "cosine" else scale_for(space, query)
    scaled = (score / scale for score in scores)
    if metric == "euclid":
        return [snapped(math.exp(-min(squared, 700))) for squared in scaled]
    return list(map(bounded if is_centred(space) else snapped, scaled))


def mmr_settings(query: VectorStoreQuery, options: Mapping[str, Any]) -> tuple[float, int]:
    """The weight of relevance against diversity, and how many hits to choose among."""
    weight = options.get("mmr_threshold", query.mmr_threshold)
    if weight is not None and not 0 <= weight <= 1:
        raise InputError(f"mmr_threshold must be from 0 to 1, got {weight!r}")
    fetched = options.get("mmr_prefetch_k") or query.similarity_top_k * options.get(
        "mmr_prefetch_factor", 4
    )
    return 0.5 if weight is None else weight, max(int(fetched), query.similarity_top_k)
