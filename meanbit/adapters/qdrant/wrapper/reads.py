"""Reads through the wrapper. Each function is the client method of its name."""

import math
from typing import Any

import numpy as np
from qdrant_client import models

from meanbit.adapters.qdrant.stored.points import hide
from meanbit.adapters.qdrant.stored.schema import as_list, as_model
from meanbit.adapters.qdrant.stored.state import Context, Setup
from meanbit.adapters.qdrant.wrapper import one_stage
from meanbit.adapters.qdrant.wrapper.admin import Arguments, Method
from meanbit.adapters.qdrant.wrapper.one_stage import OneStage
from meanbit.adapters.qdrant.wrapper.query_inputs import nearest
from meanbit.adapters.qdrant.wrapper.rewrite import Rewriter, Stage, rewritten
from meanbit.adapters.qdrant.wrapper.strays import Strays
from meanbit.core.errors import InputError, SpaceError

_GROUP_SIZE = 3
_AS_FIELD = {"query_filter": "filter", "search_params": "params"}
_AS_ARGUMENT = {field: argument for argument, field in _AS_FIELD.items()}


async def query_points(context: Context, name: str, arguments: Arguments) -> Any:
    async def job(setup: Setup) -> Any:
        given, strays = arguments.get, _strays(context, setup, arguments)
        if strays and not (given("prefetch") or given("with_prefetch_scores")):
            asked = given("query"), given("using"), given("limit"), given("offset")
            if stage := await one_stage.planned(strays, *asked, given("search_params")):
                sent = _on_ours(strays, stage, "search_params")
                reply = await context.api.query_points(name, **arguments | sent)
                place = given("query_filter"), given("shard_key_selector")
                if await _restated(strays, stage, reply.points, given("score_threshold"), *place):
                    return reply
        rewriter, sent = await _rewritten(strays, arguments, grouped=False)
        reply = await context.api.query_points(name, **sent)
        _finish(rewriter, reply.points, given("prefetch"))
        return reply

    return await context.attempt(name, job)


async def query_points_groups(context: Context, name: str, arguments: Arguments) -> Any:
    async def job(setup: Setup) -> Any:
        strays = _strays(context, setup, arguments)
        rewriter, sent = await _rewritten(strays, arguments, grouped=True)
        reply = await context.api.query_points_groups(name, **sent)
        # Local mode puts one object in each group that its point belongs to.
        hits = {id(hit): hit for group in reply.groups for hit in group.hits}
        _finish(rewriter, list(hits.values()), None)
        hide(group.lookup for group in reply.groups if group.lookup is not None)
        return reply

    return await context.attempt(name, job)


async def query_batch_points(context: Context, name: str, arguments: Arguments) -> Any:
    given = list(arguments["requests"])

    async def send(setup: Setup, requests: list[Any]) -> list[Any]:
        replies = await context.api.query_batch_points(name, **arguments | {"requests": requests})
        failed = any(reply.error for reply in replies)
        if failed and (await context.setup(name, fresh=True)).record != setup.record:
            raise SpaceError(f"the Space of {name!r} changed during the search. Send it again")
        return list(replies)

    async def answered(strays: Strays, requests: list[Any], *, at_once: bool) -> list[Any]:
        """None in place of each reply that one stage could not give after all."""
        plans = [await _planned(strays, each, at_once) for each in requests]
        replies = await send(strays.setup, [sent for sent, _ in plans])
        for row, (each, (_, plan)) in enumerate(zip(requests, plans, strict=True)):
            hits, place = replies[row].points, (each.filter, each.shard_key)
            if isinstance(plan, Rewriter):
                _finish(plan, hits, each.prefetch)
            elif not await _restated(strays, plan, hits, each.score_threshold, *place):
                replies[row] = None
        return replies

    async def job(setup: Setup) -> Any:
        if (strays := _strays(context, setup, arguments)) is None:
            replies = await send(setup, given)
            hide(hit for reply in replies for hit in reply.points)
            return replies
        requests = [as_model(models.QueryRequest, each) for each in given]
        strays.searches = sum(each.filter is None for each in requests)
        replies = await answered(strays, requests, at_once=True)
        left = [each for each, reply in zip(requests, replies, strict=True) if reply is None]
        later = iter(left and await answered(strays, left, at_once=False))
        return [next(later) if reply is None else reply for reply in replies]

    return await context.attempt(name, job)


async def retrieve(context: Context, name: str, arguments: Arguments) -> Any:
    points = await context.api.retrieve(name, **arguments)
    hide(points)
    return points


async def scroll(context: Context, name: str, arguments: Arguments) -> Any:
    page = await context.api.scroll(name, **arguments)
    hide(page[0])
    return page


def search_matrix(method: str) -> Method:
    async def call(context: Context, name: str, arguments: Arguments) -> Any:
        ours = (await context.setup(name)).active
        if (
            ours
            and ours.entry.scores == "centred"
            and ours.user_vector == (arguments.get("using") or "")
        ):
            raise InputError(
                f"{method} cannot give centred scores. Query by id with query_batch_points, "
                "or call it on client.unwrapped for the original scores"
            )
        return await getattr(context.api, method)(name, **arguments)

    return call


def _strays(context: Context, setup: Setup, arguments: Arguments) -> Strays | None:
    """None for a collection that is searched as a plain one."""
    ours = setup.active
    return Strays(context, setup, ours, arguments.get("consistency")) if ours else None


async def _planned(strays: Strays, request: Any, at_once: bool) -> tuple[Any, OneStage | Rewriter]:
    if at_once and not (request.prefetch or request.with_prefetch_scores):
        asked = request.query, request.using, request.limit, request.offset, request.params
        if stage := await one_stage.planned(strays, *asked):
            return request.model_copy(update=_on_ours(strays, stage, "params")), stage
    return await rewritten(strays, request)


def _on_ours(strays: Strays, stage: OneStage, params_key: str) -> Arguments:
    return {
        # A client would validate a bare list, number by number.
        "query": stage.asked if strays.context.sole_user else nearest(stage.asked),
        "using": strays.ours.name,
        params_key: stage.params,
        "score_threshold": None,
        "lookup_from": None,
    }


async def _restated(
    strays: Strays, stage: OneStage, hits: list[Any], threshold: float | None, *place: Any
) -> bool:
    """Give the hits the user's scores, if they can be trusted."""
    scores = stage.scores(hits, threshold)
    if scores is None or not await one_stage.is_sound(strays, stage, hits, *place):
        return False
    del hits[len(scores) :]
    for hit, score in zip(hits, scores, strict=True):
        vars(hit)["score"] = score  # Assigning to a model's field takes ten times as long.
    hide(hits)
    _observe(strays, hits)
    return True


async def _rewritten(
    strays: Strays | None, arguments: Arguments, *, grouped: bool
) -> tuple[Rewriter | None, Arguments]:
    if strays is None:
        return None, arguments
    rewriter = Rewriter(strays, arguments.get("shard_key_selector"))
    rewriter.group_size = arguments.get("group_size", _GROUP_SIZE) if grouped else None
    rewriter.prefetch_scores = bool(arguments.get("with_prefetch_scores"))
    root: Stage = {_AS_FIELD.get(key, key): value for key, value in arguments.items()}
    changes = await rewriter.request(root)
    return rewriter, arguments | {_AS_ARGUMENT.get(key, key): new for key, new in changes.items()}


def _finish(rewriter: Rewriter | None, hits: list[Any], prefetch: Any) -> None:
    hide(hits)
    if rewriter is None:
        return
    if rewriter.reports_distance:
        for hit in hits:
            hit.score = math.sqrt(max(0.0, 2 - 2 * hit.score))
    if rewriter.prefetch_scores:
        for hit in hits:
            _prune(hit, prefetch)
    if rewriter.scores_neighbours:
        _observe(rewriter.strays, hits)


def _observe(strays: Strays, hits: list[Any]) -> None:
    monitor, space = strays.context.monitor, strays.ours.space
    if monitor is not None and hits:
        scores = np.array([hit.score for hit in hits], np.float32)
        scores = -(scores**2) if space.metric == "euclid" else scores
        monitor.observe_results(space, scores, source=strays.setup.name)


def _prune(result: Any, prefetch: Any) -> None:
    """Keep the scores of the user's prefetches, and drop those of ours."""
    given = as_list(prefetch)
    if not given:
        result.prefetch = None
    for inner, stage in zip(result.prefetch or (), given, strict=False):
        if inner is not None:
            _prune(inner, as_model(models.Prefetch, stage).prefetch)
