"""Forecast a Space's recall on a whole collection from a uniform sample of it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meanbit.core.arrays.exact import less_rounding, recall_interval, top_k
from meanbit.core.arrays.moments import Doubles
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Codes, Floats, Ids, check_count, chunks, slices
from meanbit.core.errors import InputError
from meanbit.core.recall.effort import check_recall, least_effort, meets, steps
from meanbit.core.recall.query_set import QuerySet, stand_in_sets
from meanbit.core.space.space import Space

MAX_QUERIES = 1000
MAX_FORECAST_K = 1000
MOST_CANDIDATES = 2000

_STAND_INS, _BLENDS = 500, 300
_OVERSAMPLING = 4
_THINNING = 7
_SCORES_AT_ONCE = 25_000_000


@dataclass(frozen=True)
class Estimate:
    """A mean over queries, and its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Forecast:
    """Recall@k from the `codes_alone`, and `rescored` with the fewest `candidates` that will do."""

    k: int
    total: int  # the rows that the figures hold for
    sampled: int
    queries: int
    stand_ins: bool  # whether documents stood in for queries
    extrapolated: bool
    top1: float  # how often the first hit is the true one, on the sample
    top1_rescored: float  # the same, when `usual_candidates` are rescored
    score_error: float  # the mean absolute error over all pairs; NaN for Hamming distances
    hit_score_error: float  # the same over the first k hits
    most_candidates: int
    target: float  # stricter than the one asked for, if documents stood in
    # (queries, k): how many candidates it takes to reach each true neighbour.
    _depths: Doubles = field(repr=False, compare=False)
    # The forecast for blends of documents, which the candidates must serve too.
    _blends: "Forecast | None" = field(default=None, repr=False, compare=False)
    codes_alone: Estimate = field(init=False)
    candidates: int | None = field(init=False)  # None if no number up to the most will do
    rescored: Estimate = field(init=False)  # at `candidates`, or else at the most
    curve: tuple[tuple[int, float], ...] = field(init=False)  # (candidates, recall)

    def __post_init__(self) -> None:
        settings = steps(self.k, self.most_candidates, 40)
        least = least_effort(settings, lambda count: meets(self._recalls(count), self.target))
        enough = bool(self._recalls(least).mean() >= self.target)
        if self._blends is not None:
            least = max(least, self._blends.candidates or self.most_candidates)
            enough &= self._blends.candidates is not None
        for name, value in (
            ("codes_alone", self.recall_at(self.k)),
            ("candidates", least if enough else None),
            ("rescored", self.recall_at(least)),
            ("curve", tuple((count, float(self._recalls(count).mean())) for count in settings)),
        ):
            object.__setattr__(self, name, value)

    @property
    def usual_candidates(self) -> int:
        return min(_OVERSAMPLING * self.k, self.most_candidates)

    def recall_at(self, candidates: int) -> Estimate:
        """Recall@k when this many candidates are rescored exactly."""
        each = self._recalls(min(candidates, self.most_candidates))
        value, (low, high) = float(each.mean()), recall_interval(each)
        # Extrapolating adds an error of its own, which is largest for middling recalls.
        slack = 0.04 * math.log(self.total / self.sampled) * value * (1 - value)
        return Estimate(value, max(0.0, low - slack), min(1.0, high + slack))

    def _recalls(self, candidates: int) -> Doubles:
        result: Doubles = (self._depths <= candidates).mean(1)
        return result


def forecast_rows(dim: int) -> int:
    """How many rows to sample for a forecast: up to 50,000, in at most 256 MB."""
    return min(50_000, (1 << 26) // dim)


def split_queries(queries: Floats | None) -> tuple[Floats | None, Floats | None]:
    """Every third query for fitting, and the rest for scoring. A handful are only scored."""
    if queries is None or len(queries) < 30:
        return None, queries
    return queries[::3], np.delete(queries, np.s_[::3], 0)


def forecast(
    space: Space,
    sample: ArrayLike,
    *,
    total: int | None = None,
    queries: ArrayLike | None = None,
    k: int = 10,
    recall: float = 0.95,
    hamming: bool = False,
    reference: Space | None = None,
    most_candidates: int = MOST_CANDIDATES,
    seed: int = 0,
) -> Forecast:
    """Recall@k of `space`'s codes, alone and rescored, on `total` rows that are like `sample`.

    The truth is exact search under `reference`, by default `space` itself. With `hamming`, the
    query is reduced to bits too. Without `queries`, documents stand in for them, and the candidates
    must serve blends of documents too. `sample` and `queries` are (rows, dim); bad rows raise
    `InputError`.
    """
    rows = space.check(sample)
    target = check_recall(recall)
    if queries is None and len(rows) < 2:
        raise InputError("measuring recall takes at least 2 vectors, or some queries")
    given = None if queries is None else space.check(queries, "queries")
    k, total = check_count("k", k, 1, MAX_FORECAST_K), max(len(rows), total or 0)
    truth = reference or space
    coded = _CodedSample(space, truth, rows, total, k, target, most_candidates, hamming, seed)
    if given is not None:
        return coded.forecast(QuerySet(given[sample_rows(len(given), MAX_QUERIES, seed)]))
    own = sample_rows(len(rows), _STAND_INS, seed)
    *blended, stored = stand_in_sets(space, rows[own], own, _BLENDS, seed)
    return coded.forecast(stored, *map(coded.forecast, blended))


@dataclass(frozen=True, eq=False)
class _CodedSample:
    """The rows are encoded once, for however many kinds of query."""

    space: Space
    reference: Space
    rows: Floats
    total: int
    k: int
    recall: float
    most_candidates: int
    hamming: bool
    seed: int

    def forecast(self, test: QuerySet, harder: Forecast | None = None) -> Forecast:
        rows, total, asked, own = self.rows, self.total, test.queries, test.own
        k = min(self.k, len(rows) - test.extra)
        most = max(k, min(self.most_candidates, total))
        thin = total > len(rows) >= 4 * _THINNING * k

        measured, depths, thinner = [], [], []
        for number, (exact, rough) in enumerate(self._scores(asked)):
            error = np.where(self.outliers, 0, np.abs(rough - exact))
            if own is not None:
                exact[own[number]] = rough[own[number]] = -np.inf
            if self.outliers.any():
                # A search scores these exactly, beside its shortlist.
                wanted = exact[self.outliers] >= np.partition(exact, -k)[-k]
                rough[self.outliers] = np.where(wanted, np.inf, -np.inf)
            depth, order = _depths(exact, rough, k, 2 * most)
            depths.append(depth)
            best = exact[order[: min(_OVERSAMPLING * k, most)]] >= less_rounding(exact.max())
            measured.append((best[0], best.any(), error.mean(), error[order[:k]].mean()))
            for start in range(3 if thin else 0):
                part = np.s_[start::_THINNING]
                thinner.append(_depths(exact[part], rough[part], k, 2 * most)[0])

        found = np.array(depths)
        if thin:
            found = _extrapolate(found, np.array(thinner), total / len(rows), self.seed)
        alone, rescored, *errors = np.array(measured, np.float64).mean(0)
        everywhere, at_hits = (math.nan, math.nan) if self.hamming else errors
        return Forecast(
            k=k,
            total=total,
            sampled=len(rows),
            queries=len(asked),
            stand_ins=own is not None,
            extrapolated=thin,
            top1=float(alone),
            top1_rescored=float(rescored),
            score_error=float(everywhere),
            hit_score_error=float(at_hits),
            most_candidates=most,
            target=test.target(self.recall),
            _depths=found,
            _blends=harder,
        )

    @cached_property
    def outliers(self) -> NDArray[np.bool_]:
        parts = chunks(len(self.rows), self.space.dim)
        return np.concatenate([self.space.transform.outliers(self.rows[part]) for part in parts])

    @cached_property
    def _codes(self) -> Codes:
        return self.space.encode(self.rows)

    def _scores(self, queries: Floats) -> Iterator[tuple[Floats, Floats]]:
        """For each query, its exact scores with the rows, and those that the search goes by."""
        rows = self.rows
        rounds = min(len(queries), -(-len(queries) * len(rows) // _SCORES_AT_ONCE))
        for asked in np.array_split(queries, rounds):
            exact, rough = np.empty((2, len(asked), len(rows)), np.float32)
            for part in chunks(len(rows), rows.shape[1] // 2 + 1):
                exact[:, part] = self.reference.score(asked, rows[part])
                rough[:, part] = self._rough_scores(asked, part)
            yield from zip(exact, rough, strict=True)

    def _rough_scores(self, asked: Floats, part: slice) -> Floats:
        space, transform = self.space, self.space.transform
        if space.codec is None:
            kept = transform.unpoint(transform.points(space.prepare(self.rows[part])))
            return transform.compare(space.prepare_queries(asked), kept)
        codes = self._codes[part]
        if self.hamming:
            return _signs(space.query_bits(asked)) @ _signs(codes).T
        if transform.geometry.euclid and space.codec == "allocated":
            return _scanned(space, asked, codes)
        return space.score_codes(asked, codes)


def _scanned(space: Space, queries: Floats, codes: Codes) -> Floats:
    """The scan's own scores, for the one codec whose decoded vectors would rank otherwise."""
    from meanbit.core.index import Index  # Its compiler is slow to import.

    index = Index(space, rescore=None)
    index.add_codes(codes)
    in_order = np.empty((len(queries), len(codes)), np.float32)
    for part in slices(len(queries), 16):
        estimates, rows = index.shortlist(queries[part], len(codes))
        np.put_along_axis(in_order[part], rows, estimates, 1)
    return space.transform.scores_from(space.prepare_queries(queries), in_order)


def _signs(codes: Codes) -> Floats:
    """Bits as +1 and -1, whose dot product falls as the Hamming distance grows."""
    return np.unpackbits(codes, axis=1).astype(np.float32) * np.float32(2) - np.float32(1)


def _depths(exact: Floats, rough: Floats, k: int, deepest: int) -> tuple[Doubles, Ids]:
    """Where the first `k` true neighbours come in the rough order, from 1; and that order's start.

    Whatever ties with the k-th true neighbour counts as one, so duplicates cost no recall.
    """
    true = exact >= less_rounding(np.partition(exact, -k)[-k])
    near = np.flatnonzero(rough >= rough[true].min())
    order = near[top_k(rough[near][None], deepest)[0]]
    places = np.flatnonzero(true[order])[:k]
    depths = np.full(k, deepest + 1.0)
    depths[: len(places)] = places + 1
    return depths, order


def _extrapolate(depths: Doubles, thinner: Doubles, growth: float, seed: int) -> Doubles:
    """Carry depths on to a collection `growth` times larger.

    The number of false candidates ahead of a true neighbour grows as a power of the number of
    rows. Each quantile's power is read from the thinner collections.
    """
    random = np.random.default_rng(seed)
    ranks = np.arange(1, depths.shape[1] + 1)

    def logs(whole: Doubles) -> Doubles:
        # Spreading each count over its step lets a small factor move a fair share of them.
        result: Doubles = np.log(whole - ranks + 1 - random.random(whole.shape))
        return result

    here, below = logs(depths), logs(thinner)
    bands = min(12, here.size)
    now, before = (
        np.array([band.mean() for band in np.array_split(np.sort(side, axis=None), bands)])
        for side in (here, below)
    )
    power = np.interp(here, now, np.clip((now - before) / math.log(_THINNING), -0.2, 1))
    result: Doubles = np.ceil(np.exp(here + power * math.log(growth))) + ranks - 1
    return result
