"""The search parameters of each stage, with rescoring and oversampling always spelt out."""

import functools
import math
from typing import Any

from qdrant_client import models

from meanbit.adapters.qdrant.stored.record import graph_width
from meanbit.adapters.qdrant.stored.schema import as_model
from meanbit.adapters.qdrant.stored.state import AddedVector, Setup

DEFAULT_LIMIT = 10
SPARE = 10
"""Rounding to float16 can swap close neighbours, so a second stage gets a few to spare."""
NO_PARAMS = models.SearchParams()
_IGNORE_CODES = models.QuantizationSearchParams(ignore=True, rescore=False, oversampling=1.0)
_BY_FLOATS = models.SearchParams(quantization=_IGNORE_CODES)
_EXACTLY = models.SearchParams(quantization=_IGNORE_CODES, exact=True)


def as_params(given: Any) -> models.SearchParams:
    return NO_PARAMS if given is None else as_model(models.SearchParams, given)


def skips_codes(params: models.SearchParams) -> bool:
    return bool(params.exact or (params.quantization and params.quantization.ignore))


def by_floats(params: models.SearchParams) -> models.SearchParams:
    """Without `ignore`, a stage over a quantized vector picks its hits by the codes."""
    if params is NO_PARAMS:
        return _BY_FLOATS
    return params.model_copy(update={"quantization": _IGNORE_CODES})


def for_listed(setup: Setup, params: models.SearchParams) -> models.SearchParams:
    """Unless told to be exact, Qdrant looks for many listed points by a walk that misses most."""
    if setup.limits.search_allow_exact is False:
        return by_floats(params)
    if params is NO_PARAMS:
        return _EXACTLY
    return params.model_copy(update={"quantization": _IGNORE_CODES, "exact": True})


def at_once(setup: Setup, ours: AddedVector, k: int, given: Any) -> models.SearchParams | None:
    """For a scan of our codes whose `k` hits are the reply. None if that cannot be."""
    params = as_params(given)
    if skips_codes(params) or not _rescores(params):
        return None
    candidates = _candidates(ours, k, params)
    oversampling = _oversampling(candidates, k)
    allowed = oversampling <= (setup.limits.search_max_oversampling or math.inf)
    return _scan(params, True, oversampling, _width(setup, ours, candidates)) if allowed else None


def first_of_two(
    setup: Setup, ours: AddedVector, k: int, params: models.SearchParams
) -> tuple[int, models.SearchParams]:
    """The limit and the parameters of a scan of our codes whose hits a second stage ranks."""
    if not _rescores(params):
        return k, _scan(params, False, 1.0, None)
    candidates, limits = _candidates(ours, k, params), setup.limits
    # After a projection our floats no longer rank as the originals do.
    rough = ours.space.projection is not None and ours.entry.scores == "original"
    most = limits.search_max_oversampling or math.inf
    limit = max(candidates if rough else min(candidates, k + SPARE), math.ceil(candidates / most))
    limit = max(k, min(limit, limits.max_query_limit or limit))
    oversampling = min(most, _oversampling(candidates, limit))
    return limit, _scan(params, True, oversampling, _width(setup, ours, candidates))


def _rescores(params: models.SearchParams) -> bool:
    return params.quantization is None or params.quantization.rescore is not False


def _candidates(ours: AddedVector, k: int, params: models.SearchParams) -> int:
    if params.quantization is not None and params.quantization.oversampling is not None:
        return max(k, round(k * params.quantization.oversampling))
    return ours.entry.candidates_for(k)


def _oversampling(candidates: int, limit: int) -> float:
    """Qdrant rounds the product down."""
    return (candidates + 0.5) / limit if candidates > limit else 1.0


def _width(setup: Setup, ours: AddedVector, candidates: int) -> int | None:
    width = graph_width(ours.entry.quantization, candidates)
    return width and min(width, setup.limits.search_max_hnsw_ef or width)


def _scan(
    params: models.SearchParams, rescore: bool, oversampling: float, width: int | None
) -> models.SearchParams:
    usual = _usual_scan(rescore, oversampling, width)
    if params is NO_PARAMS:
        return usual
    changes = {"quantization": usual.quantization, "hnsw_ef": params.hnsw_ef or width}
    return params.model_copy(update=changes)


@functools.lru_cache(maxsize=256)
def _usual_scan(rescore: bool, oversampling: float, width: int | None) -> models.SearchParams:
    codes = models.QuantizationSearchParams(
        ignore=False, rescore=rescore, oversampling=oversampling
    )
    return models.SearchParams(quantization=codes, hnsw_ef=width)
