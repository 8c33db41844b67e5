"""An index at one moment. Writes make a new snapshot, so searches need no lock."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from meanbit.core.checks import Codes, Floats, Ids, chunks, for_kernel
from meanbit.core.index.id_map import IdMap, are_set, with_set
from meanbit.core.index.partitions import Partitions
from meanbit.core.index.scoring import scoring_for, takes_raw_queries
from meanbit.core.index.vector_file import Rescore, VectorFile
from meanbit.core.kernels.scan import Scoring
from meanbit.core.kernels.search import BLIND, DOUBTFUL, UNCHECKED, Bundle, bundle, mark, search
from meanbit.core.kernels.shortlisting import shortlist
from meanbit.core.recall.effort import Effort, generous_candidates, scaled_candidates
from meanbit.core.recall.guard import Watch
from meanbit.core.space.space import Space


@dataclass(frozen=True)
class Tuning:
    """What `Index.tune` chose, and the recall@k that it measured with `rows` in the index."""

    candidates: int
    probed_share: float
    recall: float
    target: float
    k: int
    rows: int
    real_queries: bool
    foreseen_misses: float | None = None
    """What the guard's probes missed, and may miss among new rows."""
    raised: bool = False
    """Whether new rows have since needed more effort, which the first two fields include."""

    @cached_property
    def effort(self) -> Effort:
        return Effort(self.candidates, self.probed_share).guarded(self.target)


class Shortlist(NamedTuple):
    positions: Ids  # -1 pads the end of a row.
    blind: NDArray[np.bool_]  # The queries that the codes cannot serve.
    estimates: Floats


@dataclass(frozen=True, eq=False)
class Snapshot:
    space: Space
    scoring: Scoring
    exact_estimates: bool
    partitions: Partitions
    id_map: IdMap
    vectors: VectorFile | None
    tuning: Tuning | None = None
    tuning_queries: Floats | None = None
    watch: Watch = field(default_factory=Watch)
    # Slots far outside the sample. Every search scores them exactly, whatever their codes say.
    outliers: Ids = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def empty(cls, space: Space, rescore: Rescore | None) -> Self:
        coder = space.need_coder()
        form = coder.scan_form()
        row_bytes = coder.scan_rows(np.zeros((1, space.code_bytes), np.uint8)).shape[1]
        partitions = Partitions.empty(form.cells, space.transform.geometry.euclid, row_bytes)
        vectors = None if rescore is None else VectorFile.empty(space, rescore)
        return cls(
            space,
            scoring_for(space, form, len(form.trellis.edges)),
            form.exact,
            partitions,
            IdMap(),
            vectors,
        )

    @cached_property
    def unsettled(self) -> bool:
        """Whether the tail and the dead rows cost a search more than sorting them would."""
        waste = self.partitions.tail + (self.partitions.count - self.id_map.live) // 4
        return waste > max(256, self.partitions.count >> 6)

    def appended(self, rows: Floats | None, codes: Codes, ids: Ids) -> Self:
        partitions, vectors, outliers, first = (
            self.partitions,
            self.vectors,
            self.outliers,
            self.id_map.count,
        )
        parts = list(chunks(len(codes), self.space.dim))
        for part in parts:
            partitions = partitions.appended(
                self.space.need_coder().scan_rows(codes[part]), first + part.start
            )
        if vectors is not None and rows is not None:
            far = np.concatenate([self.space.transform.outliers(rows[part]) for part in parts])
            outliers = (
                np.concatenate([outliers, first + np.flatnonzero(far)]) if far.any() else outliers
            )
            vectors = vectors.appended(rows)
        id_map = self.id_map.appended(ids)
        return replace(
            self, partitions=partitions, id_map=id_map, vectors=vectors, outliers=outliers
        )

    def settled(self) -> Self:
        if not self.partitions.tail and self.partitions.count == self.id_map.live:
            return self
        return replace(self, partitions=self.partitions.settled(self.id_map.alive(), self.points))

    def renumbered(self) -> Self:
        """Without dead slots. The caller gives it the vectors of `id_map.live_slots()`."""
        partitions, alive = self.settled().partitions, self.id_map.alive()
        numbers = np.cumsum(alive, dtype=np.uint32) - np.uint32(1)
        partitions = replace(partitions, slots=numbers[partitions.slots[: partitions.count]])
        id_map = IdMap.of(self.id_map.ids_of(np.flatnonzero(alive)), self.id_map.next_id)
        outliers = numbers[self.outliers[alive[self.outliers]]].astype(np.int64)
        return replace(self, partitions=partitions, id_map=id_map, outliers=outliers)

    def points(self, slots: Ids) -> Floats:
        assert self.vectors is not None, "only an index with vectors splits its cells"
        return self.space.transform.points(self.space.transform.prepare(self.vectors.read(slots)))

    def codes(self, slots: Ids) -> Codes:
        held = self.partitions.slots[: self.partitions.count]
        positions = np.flatnonzero(np.isin(held, slots))
        positions = positions[np.argsort(held[positions])]
        return self._codes_at(positions[np.searchsorted(held[positions], slots)])

    def effort(self, k: int) -> Effort:
        """The tuned effort, adjusted to `k` and to growth; or a generous one."""
        tuning = self.tuning
        if self.vectors is None:
            return Effort(2 * k + 12)  # Only to make up for the tables' rounding.
        if tuning is None:
            least = self.space.least_candidates(self.id_map.live)
            return Effort(max(least, generous_candidates(self.space, k))).guarded()
        if k == tuning.k and self.id_map.live == tuning.rows:
            return tuning.effort
        wider, growth = k / tuning.k, max(self.id_map.live, 1) / tuning.rows
        share = tuning.probed_share * max(1, wider**0.55) * max(1, growth**-0.5)
        power = 1 if self.space.shortlist_share else 0.3
        candidates = max(k, scaled_candidates(tuning.candidates, wider, growth, power))
        return Effort(candidates, share).guarded(tuning.target)

    def search(self, queries: Floats, k: int, effort: Effort, skip: Codes) -> tuple[Floats, Ids]:
        """Scores and slots. `queries` are float32 rows of the right width, but may be unchecked."""
        if self.vectors is None or not len(self.outliers):
            return self._by_codes(queries, k, effort, skip)
        outliers = self.outliers[~are_set(skip, self.outliers)]
        exact = self.vectors.search_exactly(self.space.prepare_queries(queries), outliers, k)
        coded = self._by_codes(queries, k, effort, with_set(skip, self.outliers))
        return _best(np.hstack([exact[0], coded[0]]), np.hstack([exact[1], coded[1]]), k)

    def shortlist(
        self, prepared: Floats, effort: Effort, skip: Codes, *, refine: bool = False
    ) -> Shortlist:
        asked = prepared if takes_raw_queries(self.space) else self.space.transform.asked(prepared)
        found = Shortlist(
            np.empty((len(asked), effort.candidates), np.int64),
            np.empty(len(asked), np.bool_),
            np.empty((len(asked), effort.candidates), np.float32),
        )
        asked = for_kernel(asked, np.float32)
        shortlist(asked, self.scoring, self.partitions.rows, skip, effort.share, *found, refine)
        return found

    def _by_codes(self, queries: Floats, k: int, effort: Effort, skip: Codes) -> tuple[Floats, Ids]:
        if not k <= effort.candidates < self.partitions.count:
            effort = Effort(max(k, min(effort.candidates, self.partitions.count)), effort.share)
        most_misses = effort.most_misses(k)
        if self._bundle is not None:
            given = (
                queries if self.space.scores == "original" else self.space.prepare_queries(queries)
            )
            shape = len(queries), k
            scores, slots = np.empty(shape, np.float32), np.empty(shape, np.int64)
            marked = search(
                given,
                self._bundle,
                skip,
                effort.share,
                effort.candidates,
                most_misses,
                scores,
                slots,
            )
            if marked == 0:
                return scores, slots
            if marked != UNCHECKED:
                return self._mended(queries, effort, skip, scores, slots)
        prepared = self.space.prepare_queries(queries)
        if self.vectors is None:
            return self._without_vectors(prepared, k, effort, skip)
        positions, blind, estimates = self.shortlist(prepared, effort, skip)
        scores, slots, exact = self.vectors.rescore_all(prepared, self.slots_at(positions), k)
        mark(blind, estimates, exact, most_misses, scores, slots)
        return self._mended(queries, effort, skip, scores, slots)

    def _without_vectors(
        self, prepared: Floats, k: int, effort: Effort, skip: Codes
    ) -> tuple[Floats, Ids]:
        transform = self.space.transform
        positions, _, scores = self.shortlist(prepared, effort, skip, refine=True)
        if self.exact_estimates:
            scores = transform.scores_from(prepared, scores)
        else:
            for row, listed in enumerate(positions):
                if len(listed := listed[listed >= 0]):
                    decoded = self.space.decode(self._codes_at(listed))
                    scores[row, : len(listed)] = transform.compare(prepared[row : row + 1], decoded)
        scores, slots = _best(scores, self.slots_at(positions), k)
        # An estimate may pass zero, which no distance does.
        return np.minimum(scores, 0) if transform.geometry.euclid else scores, slots

    def slots_at(self, positions: Ids) -> Ids:
        if not self.partitions.count:
            return positions
        return np.where(positions < 0, -1, self.partitions.slots[positions].astype(np.int64))

    @cached_property
    def _bundle(self) -> Bundle | None:
        """What one compiled call needs, if it can do the whole search."""
        if self.vectors is None or self.space.projection or self.space.blocks:
            return None
        made: Bundle = bundle(self.scoring, self.partitions.rows, self.vectors.stored)
        return made

    def _codes_at(self, positions: Ids) -> Codes:
        return self.partitions.read(positions)[:, : self.space.code_bytes]

    def _mended(
        self, queries: Floats, effort: Effort, skip: Codes, scores: Floats, slots: Ids
    ) -> tuple[Floats, Ids]:
        """Answer the marked queries again. A blind one points where the sample never varied."""
        assert self.vectors is not None
        blind, doubtful, k = slots[:, 0] == BLIND, slots[:, 0] == DOUBTFUL, slots.shape[1]
        if blind.any():
            among = replace(self.id_map, dead=skip).live_slots()
            prepared = self.space.prepare_queries(queries[blind])
            scores[blind], slots[blind] = self.vectors.search_exactly(prepared, among, k)
        if doubtful.any():
            again, wider = np.flatnonzero(doubtful), effort.wider()
            for part in chunks(len(again), wider.candidates):
                rows = again[part]
                scores[rows], slots[rows] = self._by_codes(queries[rows], k, wider, skip)
        return scores, slots


def _best(scores: Floats, slots: Ids, k: int) -> tuple[Floats, Ids]:
    """Ties go to the lower slot, as they do in rescoring."""
    rows, best = np.arange(len(scores))[:, None], np.lexsort((slots, -scores))[:, :k]
    return scores[rows, best], slots[rows, best]
