"""Rewriting a query's tree of stages, so that each search of the user's vector goes by ours."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from qdrant_client import models

from meanbit.adapters.qdrant.stored import fill, points
from meanbit.adapters.qdrant.stored.schema import all_of, as_list, as_model
from meanbit.adapters.qdrant.wrapper import effort, query_inputs
from meanbit.adapters.qdrant.wrapper.strays import Strays, page_size
from meanbit.core.arrays.exact import unit
from meanbit.core.checks import MAX_K, Floats, check_count
from meanbit.core.errors import InputError

Stage = dict[str, Any]
"""A request or prefetch, under the field names of `models.Prefetch`."""

MAX_DEPTH = 60
_BLANK = models.Prefetch()


@dataclass
class Rewriter:
    """Rewrites one request to the collection of `strays`."""

    strays: Strays
    shard_key: Any = None
    group_size: int | None = None
    prefetch_scores: bool = False
    reports_distance: bool = field(default=False, init=False)
    """Whether the reply holds centred cosines, which must be turned into distances."""
    scores_neighbours: bool = field(default=False, init=False)
    """Whether the reply's scores are those of a plain search of the user's vector."""
    _resolved_ids: list[Any] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.context, self.setup, self.ours = (
            self.strays.context,
            self.strays.setup,
            self.strays.ours,
        )

    async def request(self, root: Stage) -> Stage:
        """The fields to change."""
        changes = await self._stage(root, [], 0, read_by="")
        if self.context.api.is_local:
            changes.pop("params", None)  # It would ignore them, with a warning.
        if self._resolved_ids:
            # Qdrant leaves out the points that a query names, but it no longer sees their ids.
            named = models.Filter(must_not=[models.HasIdCondition(has_id=self._resolved_ids)])
            changes["filter"] = all_of(root.get("filter"), named)
        return changes

    async def _stage(self, stage: Stage, filters: list[Any], depth: int, read_by: str) -> Stage:
        """`read_by` names whatever takes the values of the scores, and not just their order."""
        if depth > MAX_DEPTH:
            raise InputError(f"prefetches are nested more than {MAX_DEPTH} deep. Flatten them")
        query = query_inputs.as_query(stage.get("query"))
        if stage.get("filter") is not None:
            filters = [*filters, stage["filter"]]
        changes: Stage = {}
        if given := as_list(stage.get("prefetch")):
            changes["prefetch"] = []
            for each in given:
                prefetch = as_model(models.Prefetch, each)
                reader = "with_prefetch_scores" if self.prefetch_scores else _score_reader(query)
                inner = await self._stage(vars(prefetch), filters, depth + 1, reader)
                changes["prefetch"].append(prefetch.model_copy(update=inner))
        if (stage.get("using") or "") != self.setup.user_vector or not query_inputs.examples_of(
            query
        ):
            return changes
        if depth == 0:
            self.scores_neighbours = isinstance(query, models.NearestQuery) and query.mmr is None
        if self.ours.space.scores == "centred":
            changes |= await self._centred(stage, query, filters, depth, read_by)
        elif not given:
            changes |= await self._original(stage, query, filters)
        return changes

    async def _original(self, stage: Stage, query: Any, filters: list[Any]) -> Stage:
        """Find candidates by our codes, and leave the ranking to the user's own query."""
        params = effort.as_params(stage.get("params"))
        if effort.skips_codes(params):
            return {"params": effort.by_floats(params)}
        if not self.ours.ranks:
            return {}
        given = query_inputs.examples_of(query)
        inferred = any(isinstance(each, points.INFERRED) for each in given)
        if not query_inputs.is_single(query) or (inferred and self.context.cloud_inference):
            # Our scores differ from the user's by a constant, which only a plain search ignores.
            return {}
        vectors = await self._vectors(stage, given)
        if any(each is None for each in vectors):
            return {}
        rows = points.stack(vectors, self.ours.space.dim)
        if inferred or any(isinstance(each, np.ndarray) for each in given):
            sent = [
                old if isinstance(old, query_inputs.POINT_ID) else points.as_lists(new)
                for old, new in zip(given, vectors, strict=True)
            ]
            query = query_inputs.with_examples(query, sent)
        if isinstance(query, models.RecommendQuery):
            rows = query_inputs.average(query, self.ours.space.check(rows, "queries"))
        k = _hits_wanted(stage, query)
        # Only the order matters here, and a unit query is safe in float16.
        prefetch = [self._by_codes(unit(self.ours.space.queries(rows)), k, params, filters)]
        lacking = await self.strays.filter()
        if lacking and self.setup.limits.search_allow_exact is False:
            ids = [each.id for each in (await self._strays(filters, with_vectors=False))]
            if len(ids) == page_size(self.setup):
                return {"query": query}
            prefetch += [self._listed(ids, filters)] if ids else []
        elif lacking:
            nearest = query if _is_plain(query) else _nearest(np.atleast_2d(rows))
            strays = {
                "query": nearest,
                "using": self.setup.user_vector,
                "lookup_from": stage.get("lookup_from"),
                "filter": self._restated(filters, lacking),
                "params": effort.for_listed(self.setup, params),
                "limit": k,
            }
            prefetch.append(_BLANK.model_copy(update=strays))
        return {"query": query, **self._ranking(prefetch, params)}

    def _ranking(self, prefetch: list[models.Prefetch], params: models.SearchParams) -> Stage:
        """Have a stage score all that these prefetch, or do without them if it cannot."""
        listed = sum(each.limit or 0 for each in prefetch) * (self.group_size or 1)
        if self.setup.limits.search_allow_exact is False and listed > self.setup.most_scanned:
            return {}
        return {"prefetch": prefetch, "params": effort.for_listed(self.setup, params)}

    def _listed(self, ids: list[Any], filters: list[Any]) -> models.Prefetch:
        only = models.Filter(must=[models.HasIdCondition(has_id=ids)])
        return models.Prefetch(filter=self._restated(filters, only), limit=len(ids))

    async def _centred(
        self, stage: Stage, query: Any, filters: list[Any], depth: int, read_by: str
    ) -> Stage:
        space, params = self.ours.space, effort.as_params(stage.get("params"))
        given = query_inputs.examples_of(query)
        vectors = await self._vectors(stage, given)
        if missing := [old for old, new in zip(given, vectors, strict=True) if new is None]:
            # Let Qdrant raise its own error, by naming the point that it cannot find.
            return {"query": query_inputs.with_examples(query, missing[:1] * len(given))}
        rows = space.check(points.stack(vectors, space.dim), "queries")
        stored = np.array([isinstance(each, query_inputs.POINT_ID) for each in given])
        prepared = space.prepare_queries(rows)
        if stored.any():
            prepared[stored] = space.prepare(rows[stored])
            if self._place(stage).collection == self.setup.name:
                self._resolved_ids += [
                    each for each in given if isinstance(each, query_inputs.POINT_ID)
                ]
        single = query_inputs.is_single(query)
        if single and isinstance(query, models.RecommendQuery):
            prepared = unit(query_inputs.average(query, prepared)).astype(np.float32)
            query = _nearest(prepared)
        asked = space.queries_of(prepared)
        query = query_inputs.with_examples(query, asked.tolist())
        changes: Stage = {
            "query": query,
            "using": self.ours.name,
            "lookup_from": None,
            "params": effort.by_floats(params),
            "score_threshold": stage.get("score_threshold"),
        }
        if single and space.metric == "euclid":
            changes["score_threshold"] = self._as_cosine(changes["score_threshold"], depth, read_by)
        leaf = not stage.get("prefetch")
        k = _hits_wanted(stage, query)
        if leaf and single and space.codec and self.ours.ranks and not effort.skips_codes(params):
            changes |= self._ranking([self._by_codes(asked, k, params, filters)], params)
        elif leaf and space.codec is None and params.hnsw_ef is None and not params.exact:
            width = self.ours.entry.candidates_for(k)
            width = min(width, self.setup.limits.search_max_hnsw_ef or width)
            changes["params"] = changes["params"].model_copy(update={"hnsw_ef": width})
        if await self.strays.filter() and (strays := (await self._strays(filters))):
            if leaf and _is_plain(query) and len(strays) < page_size(self.setup):
                return self._with_strays(changes, strays, asked[0], k, filters)
            await self._mend_strays()
        return changes

    def _as_cosine(self, distance: float | None, depth: int, read_by: str) -> float | None:
        if depth and read_by:
            raise InputError(
                f"{read_by} would read centred cosines where this Euclid collection reports "
                "distances. Use RRF, or a Cosine collection"
            )
        self.reports_distance |= depth == 0
        return None if distance is None else 1 - math.copysign(distance**2, distance) / 2

    def _by_codes(
        self, asked: Floats, k: int, params: models.SearchParams, filters: list[Any]
    ) -> models.Prefetch:
        limit, params = effort.first_of_two(self.setup, self.ours, k, params)
        scan = {
            "query": _nearest(asked),
            "using": self.ours.name,
            "params": params,
            "limit": limit,
            "filter": self._restated(filters),
        }
        return _BLANK.model_copy(update=scan)

    def _restated(self, filters: list[Any], own: Any = None) -> Any:
        """A stage inherits the filters above it, but strict mode looks for a tenant in its own."""
        return all_of(*filters, own) if filters and self.setup.limits.enabled else own

    async def _strays(self, filters: list[Any], *, with_vectors: bool = True) -> list[Any]:
        """A page of the points that lack our vector."""
        strays, _ = await self.context.api.scroll(
            self.setup.name,
            scroll_filter=all_of(*filters, await self.strays.filter()),
            limit=page_size(self.setup),
            with_payload=False,
            with_vectors=with_vectors and [self.setup.user_vector],
            consistency=self.strays.consistency,
            shard_key_selector=self.shard_key,
        )
        return list(strays)

    def _with_strays(
        self, changes: Stage, strays: list[Any], asked: Floats, k: int, filters: list[Any]
    ) -> Stage:
        """Merge scores that we computed into the stage, so that all else stays Qdrant's work."""
        originals, present = points.stored_matrix(
            strays, self.setup.user_vector, self.ours.space.dim
        )
        encoded, wanted = self.ours.expected(originals, present)
        scores = encoded @ asked
        best = [row for row in np.argsort(-scores) if wanted[row]]
        if self.group_size is None:
            # Ids that the request leaves out are taken from these by its filter.
            best = best[: k + len(self._resolved_ids) + effort.SPARE]
        if not best:
            return changes
        ids = [strays[row].id for row in best]
        ranked = {key: changes.get(key) for key in ("query", "using", "params", "prefetch")}
        terms: list[Any] = [
            models.MultExpression(mult=[models.HasIdCondition(has_id=[each]), float(scores[row])])
            for each, row in zip(ids, best, strict=True)
        ]
        # The first prefetch leaves them out, in case one has been given our vector meanwhile.
        others = self._restated(
            filters, models.Filter(must_not=[models.HasIdCondition(has_id=ids)])
        )
        return {
            **changes,
            "query": models.FormulaQuery(
                formula=models.SumExpression(sum=["$score[0]", *terms]), defaults={"$score[0]": 0.0}
            ),
            "using": None,
            "prefetch": [
                _BLANK.model_copy(update={**ranked, "filter": others, "limit": k}),
                self._listed(ids, filters),
            ],
        }

    async def _mend_strays(self) -> None:
        try:
            await fill.fill(self.context.api, self.setup.name, self.ours, self.ours.lacking)
        except Exception as error:
            raise InputError(
                f"{self.setup.name!r} has points from an unwrapped client that this search cannot "
                "score, and they could not be encoded. With write access, run "
                f"meanbit.adapters.qdrant.repair(client, {self.setup.name!r})"
            ) from error

    async def _vectors(self, stage: Stage, given: list[Any]) -> list[Any]:
        if len(given) == 1 and isinstance(given[0], list | np.ndarray):
            return given
        place = self._place(stage)
        return await query_inputs.resolve(self.context, given, place, self.strays.consistency)

    def _place(self, stage: Stage) -> models.LookupLocation:
        setup = self.setup
        return query_inputs.lookup_place(
            stage.get("lookup_from"), setup.name, setup.user_vector, self.shard_key
        )


async def rewritten(strays: Strays, request: models.QueryRequest) -> tuple[Any, Rewriter]:
    rewriter = Rewriter(strays, request.shard_key)
    rewriter.prefetch_scores = bool(request.with_prefetch_scores)
    return request.model_copy(update=await rewriter.request(vars(request))), rewriter


def _is_plain(query: Any) -> bool:
    return isinstance(query, models.NearestQuery) and query.mmr is None


def _hits_wanted(stage: Stage, query: Any) -> int:
    limit = effort.DEFAULT_LIMIT if stage.get("limit") is None else stage["limit"]
    wanted = check_count("limit", limit, 1, MAX_K) + (stage.get("offset") or 0)
    if isinstance(query, models.NearestQuery) and query.mmr is not None:
        wanted = max(wanted, query.mmr.candidates_limit or 0)
    return check_count("limit plus offset", wanted, 1, MAX_K)


def _score_reader(query: Any) -> str:
    if isinstance(query, models.FormulaQuery):
        return "a formula"
    dbsf = isinstance(query, models.FusionQuery) and query.fusion == models.Fusion.DBSF
    return "DBSF" if dbsf or isinstance(query, models.DbsfQuery) else ""


def _nearest(rows: Floats) -> models.NearestQuery:
    return query_inputs.nearest(rows[0].tolist())
