"""Query time and recall as a collection has them now, and as an option would give them."""

import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from meanbit.adapters.contract import Id, Option
from meanbit.core.arrays.exact import less_rounding, similarity
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats
from meanbit.core.space.space import Space
from meanbit.migrate.reports import Choice
from meanbit.migrate.runtime.batches import fetch
from meanbit.migrate.study.forecast import SampleStudy

_QUERIES = 100
_SECONDS = 1.0
# How a search's time grows with the rows: through a graph, and through one or two copies of codes.
_GRAPH_POWER, _SCAN_POWERS = 0.2, {1: 0.55, 2: 0.4}
# What a wrapper adds when the store's engine searches, and when our own index does.
_REWRITING_MS, _WRAPPER_MS = 0.15, 0.015


def median_ms(call: Callable[[Any], object], inputs: Any) -> float:
    call(inputs[0])
    times: list[float] = []
    for each in inputs:
        start = time.perf_counter()
        call(each)
        times.append(time.perf_counter() - start)
        if len(times) >= 3 and sum(times) > _SECONDS:
            break
    return 1000 * float(np.median(times))


class Figuring:
    def __init__(self, study: SampleStudy, k: int) -> None:
        self._study, self._source, self._k = study, study.source, k
        asked = study.sample.vectors if study.scored is None else study.scored
        self._queries: Floats = asked[sample_rows(len(asked), _QUERIES)]

    @cached_property
    def milliseconds_now(self) -> float:
        return median_ms(lambda query: self._source.ask(query, self._k), self._queries)

    def recall_now(self) -> float:
        """Each sampled row that a search should have found stands for those that were not drawn."""
        source, sample, k = self._source, self._study.sample, self._k
        if source.is_exact:
            return 1.0
        place, missed = {key: row for row, key in enumerate(sample.ids)}, 0
        for query, hits in zip(self._queries, source.search(self._queries, k), strict=True):
            found = fetch(source, hits, self._study.pace).with_vectors()
            others = np.delete(
                self._scores(query, sample.vectors), [place[e] for e in hits if e in place]
            )
            own = self._scores(query, found.vectors) if len(found) else others[:0]
            bar = np.sort(np.concatenate([own, others]))[-k:][0]
            missed += max(
                0, min(k, len(own) + len(others)) - int((own >= less_rounding(bar)).sum())
            )
        return max(0.0, 1 - missed * sample.total / len(sample.ids) / (k * len(self._queries)))

    def milliseconds(
        self, option: Option, choice: Choice, space: Space | None, recall: float
    ) -> float:
        """Measured on the sample, and grown to the whole collection."""
        sample, layout = self._study.sample, option.layout
        if choice.milliseconds is not None:
            growth = (sample.total / self._study.tried_rows(self._k)) ** _GRAPH_POWER
            beside = self._look_up(self._k) + _REWRITING_MS * bool(layout)
            return float(choice.milliseconds * growth + beside)
        if not (layout and space and space.codec and option.scans_itself):
            return self.milliseconds_now
        from meanbit.core.index import Index

        index = Index(space, threads=1, copies=layout.copies or 1)
        index.add(sample.vectors)
        index.tune(recall, self._study.scored, self._k)
        own = median_ms(lambda query: index.search(query, self._k), self._queries)
        growth = (sample.total / len(sample.ids)) ** _SCAN_POWERS[index.copies]
        candidates = (choice.recall and choice.recall.candidates) or self._k
        records = candidates if option.looked_up == "candidates" else self._k
        return float(own * growth + self._look_up(records) + _WRAPPER_MS)

    def _look_up(self, count: int) -> float:
        ids: list[Id] = self._study.sample.ids
        groups = [ids[at : at + count] for at in range(0, min(len(ids), 20 * count), count)]
        return median_ms(self._source.look_up, groups)

    def _scores(self, query: Floats, vectors: Floats) -> Floats:
        space = self._source.space
        if space is not None and space.scores == "centred":
            return np.ravel(space.score(query, vectors))
        return np.ravel(similarity(query[None], vectors, self._source.metric))
