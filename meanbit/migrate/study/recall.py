"""A collection's real recall, against an exact search of our own over its original vectors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanbit.adapters.contract import Batch, Collection, Id
from meanbit.core.analysis.forecast import MAX_QUERIES, split_queries
from meanbit.core.arrays.exact import ExactSearch, recall_interval, similarity
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats, slices
from meanbit.core.recall.effort import least_effort
from meanbit.core.recall.query_set import QuerySet, all_meet, stand_in_sets
from meanbit.migrate.reports import Recall
from meanbit.migrate.runtime.batches import fetch, walk
from meanbit.migrate.runtime.pace import Pace
from meanbit.migrate.study.queries import load_queries
from meanbit.migrate.study.sample import sample

STAND_INS = 300
_QUERIES_A_CALL = 32


class RecallMeter:
    """Give it every record of `originals` through `add`; then it marks `searched`'s hits."""

    def __init__(
        self, searched: Collection, originals: Collection, queries: Any, k: int, pace: Pace
    ) -> None:
        self.searched, self.originals, self.k, self.pace = searched, originals, k, pace
        # The other third may have been used to fit the Space.
        asked = split_queries(load_queries(queries, searched))[1]
        self.stand_ins = asked is None
        if asked is None:
            drawn = sample(originals, STAND_INS, pace, seed=1)
            own = np.array(drawn.ids, object)
            self._sets = stand_in_sets(searched.space, drawn.vectors, own, STAND_INS)
        else:
            self._sets = [QuerySet(asked[sample_rows(len(asked), MAX_QUERIES)])]
        self.queries = np.vstack([each.queries for each in self._sets])
        self._exact = ExactSearch(self.queries, k + self.stand_ins, self._score)
        self._ids: dict[int, Id] = {}

    def add(self, batch: Batch) -> None:
        batch = batch.with_vectors()
        if len(batch):
            self._ids.update(enumerate(batch.ids, self._exact.seen))
            self._exact.add(batch.vectors)
            self._ids = {row: self._ids[row] for row in np.unique(self._exact.rows).tolist()}

    def read_all(self) -> "RecallMeter":
        for batch in walk(self.originals, self.pace, "searching exactly"):
            self.add(batch)
        return self

    def measure(self, goal: float, candidates: int | None = None) -> Recall:
        """Blends are harder than real queries, so they count only if they fall far under `goal`."""
        tuning = self.searched.tuning
        used = candidates or (tuning.candidates(self.k) if tuning else None)
        *blended, each = (self._recalls(kind, candidates) for kind in self._sets)
        if blended and blended[0].mean() < min(each.mean(), 1 - 2 * (1 - goal)):
            each = blended[0]
        low, high = recall_interval(each)
        return Recall(float(each.mean()), low, high, self.k, used, len(each), self.stand_ins)

    def least_candidates(self, settings: Sequence[int], recall: float) -> int:
        return least_effort(settings, all_meet(self._sets, self._recalls, recall))

    def _recalls(self, kind: QuerySet, candidates: int | None) -> NDArray[np.float64]:
        count, depth = len(kind.queries), self.k + kind.extra
        ours = np.s_[:count] if kind is self._sets[0] else np.s_[-count:]
        true_scores = self._exact.scores[ours]
        true_ids = np.asarray(np.frompyfunc(self._ids.get, 1, 1)(self._exact.rows[ours]))
        scores, ids = np.full((count, depth), np.nan, np.float32), np.full((count, depth), None)
        meter = self.pace.meter("measuring recall", count)
        for part in slices(count, _QUERIES_A_CALL):
            queries, best = kind.queries[part], zip(true_ids[part], true_scores[part], strict=True)
            known = [dict(zip(*pair, strict=True)) for pair in best]
            found = self.searched.search(queries, depth, candidates)
            self._score_others(queries, found, known)
            for row, (hits, scored) in enumerate(zip(found, known, strict=True), part.start):
                for place, key in enumerate(dict.fromkeys(hits[:depth])):
                    ids[row, place], scores[row, place] = key, scored.get(key, np.nan)
            meter.advance(len(queries))
        return kind.answered(self.k, true_scores, true_ids).recalls(scores, ids)

    def _score(self, queries: Floats, vectors: Floats) -> Floats:
        space = self.searched.space
        if space is None or space.scores == "original":
            return similarity(queries, vectors, self.searched.metric)
        # A damaged record must show as a difference, not stop the check.
        sound = np.isfinite(vectors).all(1) & vectors.any(1)
        scores = np.full((len(queries), len(vectors)), -np.inf, np.float32)
        if sound.any():
            scores[:, sound] = space.score(queries, vectors[sound])
        return scores

    def _score_others(
        self, queries: Floats, found: list[list[Id]], known: list[dict[Id, float]]
    ) -> None:
        """Add each query's other hits to its `known` scores, since they may tie with the best."""
        others = [
            [k for k in hits if k not in best] for hits, best in zip(found, known, strict=True)
        ]
        keys = list(dict.fromkeys(key for each in others for key in each))
        records = fetch(self.originals, keys, self.pace).with_vectors()
        place = {key: row for row, key in enumerate(records.ids)}
        for query, each, scores in zip(queries, others, known, strict=True):
            if held := [key for key in each if key in place]:
                exact = self._score(query[None], records.vectors[[place[key] for key in held]])
                scores.update(zip(held, exact[0], strict=True))
