"""Reads through the wrapper. Each function is the client method of its name."""

import math
from itertools import zip_longest
from typing import Any

import numpy as np
from qdrant_client import models

from meanbit.adapters.qdrant.stored.points import hide
from meanbit.adapters.qdrant.stored.schema import as_list, as_model
from meanbit.adapters.qdrant.stored.state import Context, Setup
from meanbit.adapters.qdrant.wrapper.admin import Arguments, Method
from meanbit.adapters.qdrant.wrapper.rewrite import Rewriter, Stage, rewrite_batch
from meanbit.core.errors import InputError, SpaceError

_GROUP_SIZE = 3
_AS_FIELD = {"query_filter": "filter", "search_params": "params"}
_AS_ARGUMENT = {field: argument for argument, field in _AS_FIELD.items()}


async def query_points(context: Context, name: str, arguments: Arguments) -> Any:
    async def job(setup: Setup) -> Any:
        rewriter, sent = await _rewritten(context, setup, arguments, grouped=False)
        reply = await context.api.query_points(name, **sent)
        _finish(rewriter, reply.points, arguments.get("prefetch"))
        return reply

    return await context.attempt(name, job)


async def query_points_groups(context: Context, name: str, arguments: Arguments) -> Any:
    async def job(setup: Setup) -> Any:
        rewriter, sent = await _rewritten(context, setup, arguments, grouped=True)
        reply = await context.api.query_points_groups(name, **sent)
        # Local mode puts one object in each group that its point belongs to.
        hits = {id(hit): hit for group in reply.groups for hit in group.hits}
        _finish(rewriter, list(hits.values()), None)
        hide(group.lookup for group in reply.groups if group.lookup is not None)
        return reply

    return await context.attempt(name, job)


async def query_batch_points(context: Context, name: str, arguments: Arguments) -> Any:
    async def job(setup: Setup) -> Any:
        requests = list(arguments["requests"])
        sent = requests
        rewriters: list[Rewriter] = []
        if setup.active is not None:
            requests = [as_model(models.QueryRequest, each) for each in requests]
            sent, rewriters = await rewrite_batch(
                context, setup, setup.active, requests, arguments.get("consistency")
            )
        replies = await context.api.query_batch_points(name, **{**arguments, "requests": sent})
        failed = any(reply.error for reply in replies)
        if failed and (await context.setup(name, fresh=True)).record != setup.record:
            raise SpaceError(f"the Space of {name!r} changed during the search. Send it again")
        for rewriter, reply, request in zip_longest(rewriters, replies, requests):
            _finish(rewriter, reply.points, rewriter and request.prefetch)
        return replies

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


async def _rewritten(
    context: Context, setup: Setup, arguments: Arguments, *, grouped: bool
) -> tuple[Rewriter | None, Arguments]:
    if setup.active is None:
        return None, arguments
    consistency, shard_key = arguments.get("consistency"), arguments.get("shard_key_selector")
    rewriter = Rewriter(context, setup, setup.active, consistency, shard_key)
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
    monitor, space = rewriter.context.monitor, rewriter.ours.space
    if monitor is not None and rewriter.scores_neighbours and hits:
        scores = np.array([hit.score for hit in hits], np.float32)
        scores = -(scores**2) if space.metric == "euclid" else scores
        monitor.observe_results(space, scores, source=rewriter.setup.name)


def _prune(result: Any, prefetch: Any) -> None:
    """Keep the scores of the user's prefetches, and drop those of ours."""
    given = as_list(prefetch)
    if not given:
        result.prefetch = None
    for inner, stage in zip(result.prefetch or (), given, strict=False):
        if inner is not None:
            _prune(inner, as_model(models.Prefetch, stage).prefetch)
