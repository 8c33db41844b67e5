"""Measuring an option's recall and time on the backend's own engine, with part of the sample."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from meanbit.adapters.contract.layout import TrialSearch
from meanbit.core.analysis.forecast import MAX_QUERIES
from meanbit.core.arrays.exact import recall_interval, similarity, top_k
from meanbit.core.arrays.moments import Doubles
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats, Metric
from meanbit.core.recall.effort import candidates_for, least_effort, steps
from meanbit.core.recall.query_set import QuerySet, all_meet, stand_in_sets
from meanbit.core.space.space import Space
from meanbit.migrate.reports import Recall

_STAND_INS = 300
_GROWTH_POWER = 0.4  # A graph needs more candidates as it grows than a scan does.


class RecallForecast(NamedTuple):
    recall: Recall
    meets_target: bool
    curve: list[tuple[int, float]]
    milliseconds: float | None = None


class _Tried(NamedTuple):
    candidates: int
    k: int
    rows: int


class Exam:
    """The same rows and queries for every option, so that their figures can be compared."""

    def __init__(
        self,
        sample: Floats,
        metric: Metric,
        queries: Floats | None,
        space: Space,
        k: int,
    ) -> None:
        self.rows = sample[: int(np.clip(8_000_000 // sample.shape[1], 5000, 20_000))]
        if queries is None:
            own = sample_rows(len(self.rows), _STAND_INS)
            sets = stand_in_sets(space, self.rows[own], own, _STAND_INS)
        else:
            sets = [QuerySet(queries[sample_rows(len(queries), MAX_QUERIES)])]
        self.k = k
        self._scores: dict[QuerySet, Floats] = {}
        for each in sets:
            scores = similarity(each.queries, self.rows, metric)
            best = top_k(scores, k + each.extra)
            self._scores[each.answered(k, np.take_along_axis(scores, best, 1), best)] = scores

    def taken(self, search: TrialSearch, recall: float, most: int, total: int) -> RecallForecast:
        """The candidates are those for `total` rows. The time is that on the rows tried."""
        sets, k = list(self._scores), self.k

        @cache
        def marked(asked: QuerySet, candidates: int) -> tuple[Doubles, float]:
            rows, seconds = search(asked.queries, k + asked.extra, candidates)
            scores = np.where(rows < 0, -np.inf, np.take_along_axis(self._scores[asked], rows, 1))
            return asked.recalls(scores, rows), 1000 * seconds / len(rows)

        def grown(candidates: int) -> int:
            tried = _Tried(candidates, k, len(self.rows))
            return candidates_for(tried, k, total, power=_GROWTH_POWER)

        passes: Callable[[int], bool] = all_meet(sets, lambda *given: marked(*given)[0], recall)
        least, last = least_effort(steps(k + 1, most, 64), passes), sets[-1]
        each, milliseconds = marked(last, least)
        enough = all(marked(e, least)[0].mean() >= e.target(recall) for e in sets)
        figures = float(each.mean()), *recall_interval(each)
        found = Recall(*figures, k, grown(least), len(each), last.own is not None)
        curve = [(grown(n), float(marked(last, n)[0].mean())) for n in steps(k, least, 4)]
        return RecallForecast(found, enough, curve, milliseconds)
