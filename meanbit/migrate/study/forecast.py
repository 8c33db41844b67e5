"""Fitting a Space to a collection's sample, and forecasting what a layout would give."""

from functools import cached_property
from typing import Any

from meanbit.adapters.contract import Batch, Collection, Layout, Option
from meanbit.core.analysis.diagnosis import Diagnosis, diagnose
from meanbit.core.analysis.forecast import Forecast, forecast, forecast_rows, split_queries
from meanbit.core.analysis.thresholds import Cutoffs, cutoffs
from meanbit.core.checks import Floats
from meanbit.core.space.fit import fit
from meanbit.core.space.space import Space
from meanbit.migrate.reports import Recall
from meanbit.migrate.runtime.pace import Pace
from meanbit.migrate.study.queries import load_queries
from meanbit.migrate.study.sample import Sample, checked_vectors, sample
from meanbit.migrate.study.trial import Exam, RecallForecast

STAND_INS = (
    "Stored documents and blends of them stood in for queries, so the number of candidates has a "
    "margin. Give --queries for a true figure and fewer candidates."
)


class SampleStudy:
    """A collection's sample, drawn on first use, and the user's queries."""

    def __init__(self, source: Collection, queries: Any, pace: Pace) -> None:
        self.source, self.pace = source, pace
        self.queries: Floats | None = load_queries(queries, source)
        self._known, self.scored = split_queries(self.queries)
        self._spaces: dict[tuple[object, ...], Space] = {}
        self._exams: dict[int, Exam] = {}

    @cached_property
    def sample(self) -> Sample:
        return sample(self.source, forecast_rows(self.source.dim), self.pace)

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return diagnose(self.sample.vectors, metric=self.source.metric)

    def fit(self, layout: Layout, *, query_mean: bool = True, like: Space | None = None) -> Space:
        """`like` is the Space being replaced, whose blocks and projection are kept."""
        key = (layout.scores, layout.codec, layout.code_bytes, layout.whiten, query_mean, like)
        if key not in self._spaces:
            if layout.scores == "centred":
                # `fit` would name a row of the shuffled sample, and the operator needs the id.
                drawn = Batch(self.sample.ids, self.sample.vectors)
                checked_vectors(self.source, drawn, nonzero=True)
            self._spaces[key] = fit(
                self.sample.vectors,
                scores=layout.scores,
                metric=self.source.metric,
                codec=None if layout.codec == "none" else layout.codec,
                code_bytes=layout.code_bytes,
                queries=self._known if query_mean or layout.whiten else None,
                blocks=like.blocks if like else None,
                projection=like.projection if like else None,
                whiten=bool(layout.whiten),
            )
        return self._spaces[key]

    def outlook(
        self, space: Space | None, option: Option, recall: float, k: int
    ) -> RecallForecast | None:
        """None where there are no codes, or too few rows to search."""
        lopsided = option.layout and space and space.shortlist_share
        if option.trial and len(self.sample.ids) > 10 * k and not lopsided:
            exam = self._exam(k)
            with option.trial(space if option.layout else None, exam.rows) as search:
                return exam.taken(search, recall, option.max_candidates, self.sample.total)
        if space is None or space.codec is None or len(self.sample.ids) < 2:
            return None
        found: Forecast = forecast(
            space,
            self.sample.vectors,
            total=self.sample.total,
            queries=self.scored,
            k=k,
            recall=recall,
            hamming=option.scan == "hamming",
            most_candidates=option.max_candidates,
        )
        if option.layout is not None and option.layout.rescore == "none":
            estimate, candidates = found.codes_alone, None
            meets = estimate.value >= recall
        else:
            estimate, candidates = found.rescored, found.candidates or found.most_candidates
            meets = found.candidates is not None
        figures = (estimate.value, estimate.low, estimate.high)
        expected = Recall(*figures, found.k, candidates, found.queries, found.stand_ins)
        return RecallForecast(expected, meets, list(found.curve))

    def tried_rows(self, k: int) -> int:
        return len(self._exam(k).rows)

    def _exam(self, k: int) -> Exam:
        if k not in self._exams:
            space = self.fit(Layout("original", "rotated"))
            given = self.sample.vectors, self.source.metric, self.scored
            self._exams[k] = Exam(*given, space, k)
        return self._exams[k]

    def cutoffs(self, space: Space, old: float | None) -> Cutoffs | None:
        """Thresholds for centred scores, taken and given as the backend reports its scores."""
        if space.scores != "centred" or len(self.sample.ids) < 2:
            return None
        source = self.source
        score = None if old is None else source.scale.to_score(old)
        found = cutoffs(space, self.sample.vectors, self.queries, score)
        rises = source.scale.from_score(-0.25) > source.scale.from_score(-0.5)
        return found.restated(source.scale.from_score, "score" if rises else "distance")

    def notices(self, layout: Layout) -> list[str]:
        """What the operator should know about this source under this layout."""
        notices = [self.source.lossy] if self.source.lossy else []
        if layout.scores == "centred":
            notices.append("Centred scores change the ranking and every threshold.")
            if self.source.metric != "cosine" and self.diagnosis.lengths_vary:
                notices.append(
                    f"These vectors vary in length, which {self.source.metric} uses and centred "
                    "scores ignore. Use --scores original if the lengths carry meaning."
                )
        if self.queries is None and layout.codec != "none":
            notices.append(STAND_INS)
        return notices


def footprint(option: Option, space: Space | None) -> tuple[dict[str, int], dict[str, int]]:
    """RAM and disk by part, with the Space's own matrices."""
    shared = {"shared matrix": space.nbytes} if space and option.layout else {}
    return {**option.ram, **shared}, {**option.disk, **shared}
