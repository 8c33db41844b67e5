"""Thresholds for a Space's scores. All are in the convention of `Space.score`: higher is closer."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from meanbit.core.arrays.exact import similarity
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats
from meanbit.core.errors import InputError
from meanbit.core.space.space import Space

MAX_PAIRS = 64_000_000
_USUAL_PAIRS = 4_000_000
_ENOUGH_HITS = 20_000
_MOST_QUERIES = 2000


@dataclass(frozen=True)
class Translation:
    """An old threshold, and the new one that passes as many of the sampled pairs."""

    old: float
    new: float | None  # None if no sampled pair passes the old one
    old_hits: int
    new_hits: int
    overlap: float  # the share of the old hits that pass the new threshold too
    pairs: int
    stand_ins: bool  # whether documents stood in for queries


@dataclass(frozen=True)
class Cutoffs:
    translation: Translation | None
    unrelated: tuple[tuple[float, float], ...]  # (share of random pairs, threshold that admits it)
    stand_ins: bool
    convention: str = "score"

    def restated(self, convert: Callable[[float], float], convention: str) -> "Cutoffs":
        """The same thresholds as a backend reports them, such as distances."""
        moved = self.translation
        if moved is not None:
            new = None if moved.new is None else convert(moved.new)
            moved = replace(moved, old=convert(moved.old), new=new)
        unrelated = tuple((share, convert(cutoff)) for share, cutoff in self.unrelated)
        return Cutoffs(moved, unrelated, self.stand_ins, convention)


def cutoffs(
    space: Space, vectors: ArrayLike, queries: ArrayLike | None = None, old: float | None = None
) -> Cutoffs:
    """The translation of `old`, if given, and the thresholds for 1% and 0.1% of random pairs."""
    pairs = _Pairs(space, vectors, queries, 0, _USUAL_PAIRS)
    best = np.sort(_highest(pairs.new_scores(), pairs.count // 100 + 1))
    unrelated = tuple(
        (share, float(best[-round(share * pairs.count)]))
        for share in (0.01, 0.001)
        if share * pairs.count >= 1
    )
    moved = None if old is None else translate_threshold(space, old, vectors, queries)
    return Cutoffs(moved, unrelated, queries is None)


def translate_threshold(
    space: Space,
    old: float,
    vectors: ArrayLike,
    queries: ArrayLike | None = None,
    *,
    seed: int = 0,
) -> Translation:
    """Carry a threshold on the original metric's scores over to `space`'s scores.

    `old` is a cosine, a dot product or minus a squared distance. `vectors` (n, dim) are a sample of
    the documents. Give real `queries` (m, dim) if the threshold is used on searches: they score
    lower than documents do. Bad rows raise `InputError`.
    """
    if not math.isfinite(old):
        raise InputError(f"the threshold must be a finite number, got {old!r}")
    for most in (_USUAL_PAIRS, MAX_PAIRS):
        pairs = _Pairs(space, vectors, queries, seed, most)
        passed = [np.flatnonzero(scores >= old) for scores in pairs.old_scores()]
        hits = sum(map(len, passed))
        if hits >= _ENOUGH_HITS:
            break
    sampled = (pairs.count, queries is None)
    if space.scores == "original":
        return Translation(old, old, hits, hits, 1.0, *sampled)
    if not hits:
        return Translation(old, None, 0, 0, 0.0, *sampled)

    of_old_hits = []

    def noting_old_hits() -> Iterator[Floats]:
        for scores, places in zip(pairs.new_scores(), passed, strict=True):
            of_old_hits.append(scores[places])
            yield scores

    best = _highest(noting_old_hits(), hits)
    overlap = float((np.concatenate(of_old_hits) >= best.min()).mean())
    return Translation(old, float(best.min()), hits, len(best), overlap, *sampled)


def unrelated_threshold(
    space: Space,
    vectors: ArrayLike,
    share: float = 0.01,
    queries: ArrayLike | None = None,
    *,
    seed: int = 0,
) -> float:
    """The threshold on `space`'s scores that admits `share` of random pairs.

    Pairs are drawn from `vectors` (n, dim), or from those and `queries` (m, dim). Bad rows, or a
    `share` outside 0 to 1, raise `InputError`.
    """
    if not 0 < share < 1:
        raise InputError(f"share must lie between 0 and 1, such as 0.01; got {share!r}")
    most = int(min(MAX_PAIRS, max(_USUAL_PAIRS, _ENOUGH_HITS / share)))
    pairs = _Pairs(space, vectors, queries, seed, most)
    if share * pairs.count < 1:
        raise InputError(
            f"{pairs.count:,} pairs are too few to find a share of {share:g}. "
            "Give more vectors or a larger share"
        )
    return float(_highest(pairs.new_scores(), round(share * pairs.count)).min())


def _highest(parts: Iterable[Floats], count: int) -> Floats:
    """The `count` highest scores and their ties, without holding all the others."""
    best, floor = np.empty(0, np.float32), -np.inf
    for scores in parts:
        best = np.concatenate([best, scores[scores >= floor]])
        if len(best) > count:
            floor = np.partition(best, -count)[-count]
            best = best[best >= floor]
    return best


class _Pairs:
    """Up to `most` random pairs, scored part by part.

    Without queries, documents are paired with each other, and never with themselves.
    """

    def __init__(
        self, space: Space, vectors: ArrayLike, queries: ArrayLike | None, seed: int, most: int
    ) -> None:
        self.space, self.stand_ins = space, queries is None
        rows = space.check(vectors)
        if queries is None:
            if len(rows) < 2:
                raise InputError("vectors: comparing pairs takes at least 2 rows")
            self.left = self.right = rows[sample_rows(len(rows), math.isqrt(2 * most), seed)]
            self.count = math.comb(len(self.left), 2)
        else:
            asked = space.check(queries, "queries")
            self.left = asked[sample_rows(len(asked), _MOST_QUERIES, seed)]
            self.right = rows[sample_rows(len(rows), most // len(self.left), seed)]
            self.count = len(self.left) * len(self.right)

    def old_scores(self) -> Iterator[Floats]:
        metric = self.space.metric
        return self._scores(self.left, self.right, lambda a, b: similarity(a, b, metric))

    def new_scores(self) -> Iterator[Floats]:
        right = self.space.prepare(self.right)
        # Where both sides are documents, neither is centred on the queries' mean.
        left = right if self.stand_ins else self.space.prepare_queries(self.left)
        return self._scores(left, right, self.space.transform.compare)

    def _scores(
        self, left: Floats, right: Floats, score: Callable[[Floats, Floats], Floats]
    ) -> Iterator[Floats]:
        step = max(256, (1 << 21) // len(left))
        for start in range(0, len(right), step):
            part = right[start : start + step]
            if self.stand_ins:
                scores = score(part, left[start:])
                yield scores[np.arange(len(scores))[:, None] < np.arange(scores.shape[1])]
            else:
                yield score(left, part).ravel()
