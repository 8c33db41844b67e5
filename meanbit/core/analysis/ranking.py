"""Do centred scores retrieve better? nDCG on the user's own judgements, with paired intervals."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from meanbit.core.analysis.forecast import Estimate
from meanbit.core.arrays.exact import ExactSearch, recall, similarity, unit
from meanbit.core.arrays.moments import Doubles
from meanbit.core.checks import Floats, Metric, as_vectors, check_k
from meanbit.core.errors import InputError
from meanbit.core.space.fit import fit
from meanbit.core.space.space import Space

Grades: TypeAlias = Mapping[Hashable, float]
Kind: TypeAlias = Literal["original", "corpus mean", "query mean", "query mean, whitened"]

# With fewer judged queries than this, the bootstrap's interval is too narrow to act on.
LEAST_QUERIES = 20
_RESAMPLES = 2000


@dataclass(frozen=True)
class RankingQuality:
    scores: Kind
    ndcg: Estimate
    gain: Estimate  # over the original scores, paired by query
    kept: float  # the share of the original top k that is still there


@dataclass(frozen=True)
class ScoreComparison:
    """nDCG@k for each kind of score, and the kind that is `recommended`."""

    k: int
    queries: int
    rows: tuple[RankingQuality, ...]
    recommended: Kind
    advice: str


def compare_scores(
    vectors: ArrayLike,
    queries: ArrayLike,
    judgements: Sequence[Grades],
    *,
    metric: Metric = "cosine",
    k: int = 10,
) -> ScoreComparison:
    """nDCG@k for original and centred scores, by exact search of `vectors` (n, dim).

    `judgements` holds a {row number: grade} for each of `queries` (m, dim). Bad rows, or judgements
    that do not fit them, raise `InputError`.
    """
    rows = as_vectors(vectors)
    batches = [(range(len(rows)), rows)]
    return compare_scores_in_batches(rows, batches, queries, judgements, metric=metric, k=k)


def compare_scores_in_batches(
    sample: Floats,
    batches: Iterable[tuple[Sequence[Hashable], Floats]],
    queries: ArrayLike,
    judgements: Sequence[Grades],
    *,
    metric: Metric = "cosine",
    k: int = 10,
) -> ScoreComparison:
    """The same over (ids, vectors) batches of a whole collection, of which `sample` is a part."""
    k = check_k(k)
    usable = sample[unit(sample).any(1)]
    space = fit(usable, scores="centred", codec=None)

    def centre(rows: Floats, within: Space = space) -> Floats:
        """A zero vector stays zero, and so scores 0 in every ranking."""
        return within.transform.prepare(rows) * rows.any(1, keepdims=True)

    asked = as_vectors(queries, space.dim, name="queries")
    if len(judgements) != len(asked):
        raise InputError(
            f"judgements: got {len(judgements)} for {len(asked)} queries. Give a mapping for each"
        )
    judged = [row for row, grades in enumerate(judgements) if any(g > 0 for g in grades.values())]
    if not judged:
        raise InputError("judgements: no query has a relevant document. Check the queries' ids")
    searches: dict[Kind, ExactSearch] = {
        "original": ExactSearch(asked[judged], k, partial(similarity, metric=metric)),
        "corpus mean": ExactSearch(centre(asked[judged]), k, lambda q, x: q @ centre(x).T),
    }
    if len(asked) > 1:
        # Each query is centred on the mean of the others, as a later query would be.
        directions = unit(asked)
        others = (directions.sum(0) - directions) / np.float32(len(asked) - 1)
        centred = unit(directions - others)[judged]
        searches["query mean"] = ExactSearch(centred, k, lambda q, x: q @ centre(x).T)
        white = fit(usable, scores="centred", codec=None, queries=asked[asked.any(1)], whiten=True)
        searches["query mean, whitened"] = ExactSearch(
            white.transform.project(centred), k, lambda q, x: q @ centre(x, white).T
        )

    grades = [judgements[row] for row in judged]
    relevant = {name for each in grades for name, grade in each.items() if grade > 0}
    names: dict[int, Hashable] = {}
    for ids, rows in batches:
        seen = searches["original"].seen
        names.update((seen + row, name) for row, name in enumerate(ids) if name in relevant)
        for search in searches.values():
            search.add(rows)
    found = _compare(searches, grades, names, k)
    # Numeric ids match some row numbers by chance, and those rows are then never retrieved.
    if 2 * len(names) < len(relevant) and found.rows[0].ndcg.value < 0.01:
        lacking = relevant.difference(names.values())
        raise InputError(
            f"judgements: {len(lacking):,} of the {len(relevant):,} judged documents, such as "
            f"{min(lacking, key=str)!r}, are not in the collection. Use its ids, or row numbers "
            "if it has none"
        )
    return found


def ndcg(ranked: Sequence[Hashable], grades: Grades, k: int = 10) -> float:
    """nDCG@k with linear gains, as trec_eval computes it."""

    def discounted(gains: Sequence[float]) -> float:
        return sum(max(gain, 0) / math.log2(place + 2) for place, gain in enumerate(gains[:k]))

    ideal = discounted(sorted(grades.values(), reverse=True))
    return discounted([grades.get(name, 0) for name in ranked]) / ideal if ideal else 0.0


def bootstrap(values: Doubles, seed: int = 0) -> Estimate:
    """The mean of one value for each query, with a 95% percentile interval."""
    random = np.random.default_rng(seed)
    means = [random.choice(values, len(values)).mean() for _ in range(_RESAMPLES)]
    low, high = np.quantile(means, [0.025, 0.975])
    return Estimate(float(values.mean()), float(low), float(high))


def _compare(
    searches: Mapping[Kind, ExactSearch],
    grades: Sequence[Grades],
    names: Mapping[int, Hashable],
    k: int,
) -> ScoreComparison:
    each = {
        kind: np.array(
            [
                ndcg([names.get(row) for row in found], wanted, k)
                for found, wanted in zip(search.rows.tolist(), grades, strict=True)
            ]
        )
        for kind, search in searches.items()
    }
    rows = tuple(
        RankingQuality(
            kind,
            bootstrap(each[kind]),
            bootstrap(each[kind] - each["original"]),
            recall(searches["original"].rows, searches[kind].rows),
        )
        for kind in searches
    )
    return ScoreComparison(k, len(grades), rows, *_recommend(rows, len(grades)))


def _recommend(rows: Sequence[RankingQuality], queries: int) -> tuple[Kind, str]:
    if queries < LEAST_QUERIES:
        return "original", (
            f"Keep the original scores: {queries} judged queries are too few to tell. "
            f"Judge at least {LEAST_QUERIES}."
        )
    best = max(rows[1:], key=lambda row: row.gain.value)
    change = f"{best.gain.value:+.3f} ({best.gain.low:+.3f} to {best.gain.high:+.3f})"
    flags = "--scores centred" + " --whiten" * best.scores.endswith("whitened")
    flags += " --queries FILE" * best.scores.startswith("query") or ", without --queries"
    if best.gain.low > 0:
        return best.scores, f"Centre on the {best.scores} ({flags}): nDCG changes by {change}."
    if best.gain.high < 0:
        return "original", f"Keep the original scores: centring changes nDCG by {change} at best."
    return "original", (
        f"Keep the original scores, unless you need scores that spread out: centring on the "
        f"{best.scores} ({flags}) changes nDCG by {change}, which may be chance."
    )
