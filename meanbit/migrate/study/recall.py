"""A collection's real recall, against an exact search of our own over its original vectors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanbit.adapters.contract import Batch, Collection, Id
from meanbit.core.analysis.forecast import MAX_QUERIES, split_queries
from meanbit.core.arrays.exact import ExactSearch, recall_interval, similarity
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats
from meanbit.core.recall.effort import smallest_setting
from meanbit.core.recall.stand_ins import blends, documents_target
from meanbit.migrate.records.compare import fetch
from meanbit.migrate.reports import Recall
from meanbit.migrate.runtime.batches import walk
from meanbit.migrate.runtime.pace import Pace
from meanbit.migrate.study.queries import load_queries
from meanbit.migrate.study.sample import sample

STAND_INS = 300
_QUERIES_A_CALL = 32
_TIE = 2e-6


class RecallMeter:
    """Give it every record of `originals` through `add`; then it marks `searched`'s hits."""

    def __init__(
        self, searched: Collection, originals: Collection, queries: Any, k: int, pace: Pace
    ) -> None:
        self.searched, self.originals, self.k, self.pace = searched, originals, k, pace
        # The other third may have been used to fit the Space.
        asked = split_queries(load_queries(queries, searched))[1]
        self.own: list[Id] = []
        """The ids of the first queries, which are stored documents. Blends follow them."""
        if asked is None:
            drawn = sample(originals, STAND_INS, pace, seed=1)
            self.queries, self.own = drawn.vectors, drawn.ids
            if searched.space is not None:
                blended = blends(searched.space, drawn.vectors, STAND_INS)
                self.queries = np.vstack([drawn.vectors, blended])
        else:
            self.queries = asked[sample_rows(len(asked), MAX_QUERIES)]
        kinds = range(len(self.own)), range(len(self.own), len(self.queries))
        self._kinds = list(filter(None, kinds))
        self._exact = ExactSearch(self.queries, k + self.stand_ins, self._score)
        self._ids: dict[int, Id] = {}

    @property
    def stand_ins(self) -> bool:
        return bool(self.own)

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
        each, *blended = (self._recalls(kind, candidates) for kind in self._kinds)
        if blended and blended[0].mean() < min(each.mean(), 1 - 2 * (1 - goal)):
            each = blended[0]
        low, high = recall_interval(each)
        return Recall(float(each.mean()), low, high, self.k, used, len(each), self.stand_ins)

    def least_candidates(self, settings: Sequence[int], recall: float) -> int:
        """The first of the rising `settings` that every kind of query passes with."""
        for kind in self._kinds:
            target = documents_target(recall) if kind.start < len(self.own) else recall
            least, _ = smallest_setting(settings, partial(self._recalls, kind), target)
            settings = settings[settings.index(least) :]
        return settings[0]

    def _recalls(self, queries: range, candidates: int | None) -> NDArray[np.float64]:
        """Each query's recall. A hit that ties with the k-th true neighbour counts as one."""
        meter = self.pace.meter("measuring recall", len(queries))
        depth = self.k + (queries.start < len(self.own))
        each = []
        for start in queries[::_QUERIES_A_CALL]:
            block = self.queries[start : min(start + _QUERIES_A_CALL, queries.stop)]
            found = self.searched.search(block, depth, candidates)
            each += self._mark(start, found)
            meter.advance(len(block))
        return np.array(each)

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

    def _mark(self, start: int, found: list[list[Id]]) -> list[float]:
        sheets = []
        for query, hits in enumerate(found, start):
            own = self.own[query] if query < len(self.own) else None
            ranked = zip(self._exact.rows[query].tolist(), self._exact.scores[query], strict=True)
            best = [(self._ids[row], score) for row, score in ranked if self._ids[row] != own]
            truth = dict(best[: self.k])
            got = [key for key in dict.fromkeys(hits) if key != own][: self.k]
            sheets.append((query, truth, got, [key for key in got if key not in truth]))
        doubtful = list(dict.fromkeys(key for *_, others in sheets for key in others))
        records = fetch(self.originals, doubtful, self.pace).with_vectors()
        place = {key: row for row, key in enumerate(records.ids)}
        marks = []
        for query, truth, got, others in sheets:
            right = len(got) - len(others)
            if truth and (rows := [place[key] for key in others if key in place]):
                bar = min(truth.values())
                scores = self._score(self.queries[query : query + 1], records.vectors[rows])
                right += int((scores >= bar - _TIE * abs(bar)).sum())
            marks.append(min(1.0, right / len(truth)) if truth else 1.0)
        return marks
