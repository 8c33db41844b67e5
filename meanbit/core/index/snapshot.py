"""An index at one moment. Writes make a new snapshot, so searches need no lock."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from meanbit.core.arrays.ranges import Hits
from meanbit.core.checks import Codes, Floats, Ids, chunks, for_kernel
from meanbit.core.index.id_map import are_set
from meanbit.core.index.partitions import Partitions
from meanbit.core.index.rows import Rows, best_of
from meanbit.core.index.scoring import scoring_for, takes_raw_queries
from meanbit.core.index.vector_file import Rescore, VectorFile, no_hits
from meanbit.core.kernels.scan import Scoring
from meanbit.core.kernels.search import BLIND, DOUBTFUL, UNCHECKED, Bundle, bundle, mark, search
from meanbit.core.kernels.shortlisting import shortlist
from meanbit.core.recall.effort import Effort, candidates_for, generous_candidates, least_effort
from meanbit.core.space.space import Space

_SHARES = np.geomspace(0.0005, 1, 96).tolist()
_FEWEST_TO_PROBE = 4096
_FEWEST_PARTITIONS = 16  # Reading fewer saves next to no time, and can miss even an exact match.
_ROWS_A_HIT = 30


class Scanned(NamedTuple):
    positions: Ids  # -1 pads the end of a row.
    blind: NDArray[np.bool_]  # The queries that the codes cannot serve.
    estimates: Floats


@dataclass(frozen=True, eq=False)
class Snapshot(Rows):
    scoring: Scoring
    exact_estimates: bool
    partitions: Partitions
    copies: int = 1
    """How many partitions tuning is to put each row in."""

    @classmethod
    def empty(cls, space: Space, rescore: Rescore | None, copies: int = 1) -> Self:
        coder = space.need_coder()
        form = coder.scan_form()
        row_bytes = coder.scan_rows(np.zeros((1, space.code_bytes), np.uint8)).shape[1]
        partitions = Partitions.empty(form.cells, space.transform.geometry.euclid, row_bytes)
        vectors = None if rescore is None else VectorFile.for_index(space, rescore)
        scoring = scoring_for(space, form, len(form.trellis.edges))
        return cls(scoring, form.exact, partitions, copies, space=space, vectors=vectors)

    @property
    def wasteful(self) -> bool:
        return self.id_map.count > 2 * self.id_map.live + 1024

    @cached_property
    def unsettled(self) -> bool:
        """Whether the tail and the dead rows cost a search more than sorting them would."""
        waste = self.partitions.tail + (self.partitions.distinct - self.id_map.live) // 4
        return waste > max(256, self.id_map.live >> 8)

    def _with_codes(self, codes: Codes) -> Self:
        partitions, coder = self.partitions, self.space.need_coder()
        for part in chunks(len(codes), self.space.dim):
            slots = self.id_map.count + np.arange(part.start, part.stop)
            partitions = partitions.appended(coder.scan_rows(codes[part]), slots)
        return replace(self, partitions=partitions)

    def settled(self) -> Self:
        if not self.partitions.tail and self.partitions.distinct == self.id_map.live:
            return self
        return replace(self, partitions=self.partitions.settled(self.id_map.alive(), self.points))

    def ready_to_tune(self, queries: Floats | None) -> Self:
        alive, coder = self.id_map.alive(), self.space.need_coder()
        partitions = self.partitions.split(alive, self.points, coder, self.copies)
        return replace(self, partitions=partitions, tuning_queries=queries).settled()

    def _with_live_codes(self) -> Self:
        partitions = self.settled().partitions
        numbers = np.cumsum(self.id_map.alive(), dtype=np.uint32) - np.uint32(1)
        slots = numbers[partitions.slots[: partitions.count]]
        return replace(self, partitions=replace(partitions, slots=slots))

    def caught_up(self, began: Self, now: Self, *, renumbered: bool) -> Self:
        """Work that was done on `began`, with the writes that have since made that `now`."""
        alive, count = now.id_map.alive(), began.id_map.count
        later = count + np.flatnonzero(alive[count:])
        if not renumbered:
            rows = self.space.need_coder().scan_rows(now.codes(later)) if len(later) else None
            partitions = self.partitions if rows is None else self.partitions.appended(rows, later)
            return replace(now, partitions=partitions, tuning=self.tuning)
        gone = began.id_map.ids_of(np.flatnonzero(began.id_map.alive() & ~alive[:count]))
        state = replace(self, id_map=self.id_map.without(self.id_map.present(gone)))
        state = state.with_rows_of(now, later)
        id_map = replace(state.id_map, next_id=now.id_map.next_id)
        return replace(state, id_map=id_map, watch=now.watch)

    def points(self, slots: Ids) -> Floats:
        assert self.vectors is not None, "only an index with vectors splits its cells"
        return self.space.transform.points(self.space.transform.prepare(self.vectors.read(slots)))

    def codes(self, slots: Ids) -> Codes:
        held = self.partitions.slots[: self.partitions.count]
        positions = np.flatnonzero(np.isin(held, slots))
        positions = positions[np.argsort(held[positions])]
        return self._codes_at(positions[np.searchsorted(held[positions], slots)])

    def effort(self, k: int) -> Effort:
        tuning = self.tuning
        if self.vectors is None:
            return Effort(2 * k + 12)  # Only to make up for the tables' rounding.
        if tuning is None:
            least = self.space.least_candidates(self.id_map.live)
            return Effort(max(least, generous_candidates(self.space, k))).guarded()
        if k == tuning.k and self.id_map.live == tuning.rows:
            return tuning.effort
        wider, growth = k / tuning.k, max(self.id_map.live, 1) / tuning.rows
        share = tuning.probed_share * max(1, wider**0.4) * max(1, growth**-0.5)
        # Where rows form tight clusters, more hits lie in clusters that tuning never had to read.
        share += _ROWS_A_HIT * max(0, k - tuning.k) / max(self.id_map.live, 1)
        candidates = candidates_for(tuning, k, self.id_map.live, space=self.space)
        return Effort(candidates, share).guarded(tuning.target)

    def cheapest(self, k: int, passes: Callable[[Effort], bool]) -> Effort:
        """More candidates make up for a smaller share of the blocks, so both are searched."""
        assert self.vectors is not None
        rows, row_bytes = self.id_map.live, self.vectors.row_bytes
        routed = self.partitions.router is not None  # Its partitions are read in whole blocks.

        def cost(effort: Effort) -> float:
            """In bytes scanned. A vector is fetched from afar, so its bytes cost more."""
            scanned = effort.share * self.partitions.blocks.nbytes * (1.5 if routed else 1)
            return float(scanned + effort.candidates * (5 * row_bytes + 2500))

        least = _FEWEST_PARTITIONS / (len(self.partitions.starts) - 1)
        shares, candidates = [share for share in _SHARES if share >= min(least, 1)], k
        while candidates < rows and not passes(Effort(candidates)):
            candidates = int(candidates * (1.2 if candidates < 20 * k else 1.6)) + 1
        best = effort = Effort(candidates)
        while rows >= _FEWEST_TO_PROBE and cost(Effort(candidates, 0)) < cost(best):
            efforts = [Effort(candidates, share) for share in shares if share <= effort.share]
            if cost(effort := least_effort(efforts, passes)) > 1.15 * cost(best):
                break
            best = min(best, effort, key=cost)
            candidates = int(candidates * 1.25) + 1
        return best

    def shortlist(
        self, prepared: Floats, effort: Effort, skip: Codes, *, refine: bool = False
    ) -> Scanned:
        asked = prepared if takes_raw_queries(self.space) else self.space.transform.asked(prepared)
        found = Scanned(
            np.empty((len(asked), effort.candidates), np.int64),
            np.empty(len(asked), np.bool_),
            np.empty((len(asked), effort.candidates), np.float32),
        )
        asked = for_kernel(asked, np.float32)
        rows = self.partitions.rows, self.partitions.router_rows
        shortlist(asked, self.scoring, *rows, skip, effort.share, *found, refine)
        return found

    def search_near(self, queries: Floats, k: int, effort: Effort, skip: Codes, depth: int) -> Hits:
        """As `search`, with no hits for a query that has under `k` among its `depth` nearest rows.

        Only so far does `effort` vouch for the partitions that it leaves out.
        """
        scores, slots = no_hits(len(queries), k)
        prepared, deep = self.space.prepare_queries(queries), Effort(depth, effort.share)
        for part in chunks(len(queries), depth):
            nearest = self.slots_at(
                self.shortlist(prepared[part], deep, self.id_map.dead).positions
            )
            kept = (nearest >= 0) & ~are_set(skip, nearest.ravel()).reshape(nearest.shape)
            if len(rows := part.start + np.flatnonzero(kept.sum(1) >= k)):
                scores[rows], slots[rows] = self.search(queries[rows], k, effort, skip)
        return scores, slots

    def _by_codes(self, queries: Floats, k: int, effort: Effort, skip: Codes) -> Hits:
        if not k <= effort.candidates < self.partitions.count:
            effort = Effort(max(k, min(effort.candidates, self.partitions.count)), effort.share)
        most_misses = effort.most_misses(k)
        if self._bundle is not None:
            given = (
                queries if self.space.scores == "original" else self.space.prepare_queries(queries)
            )
            shape = len(queries), k
            scores, slots = np.empty(shape, np.float32), np.empty(shape, np.int64)
            count, share = effort[:2]
            marked = search(given, self._bundle, skip, share, count, most_misses, scores, slots)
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

    def _without_vectors(self, prepared: Floats, k: int, effort: Effort, skip: Codes) -> Hits:
        transform = self.space.transform
        positions, _, scores = self.shortlist(prepared, effort, skip, refine=True)
        if self.exact_estimates:
            scores = transform.scores_from(prepared, scores)
        else:
            for row, listed in enumerate(positions):
                if len(listed := listed[listed >= 0]):
                    decoded = self.space.decode(self._codes_at(listed))
                    scores[row, : len(listed)] = transform.compare(prepared[row : row + 1], decoded)
        scores, slots = best_of(scores, self.slots_at(positions), k)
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
        rows = self.partitions.rows, self.partitions.router_rows
        made: Bundle = bundle(self.scoring, *rows, self.vectors.stored)
        return made

    def _codes_at(self, positions: Ids) -> Codes:
        return self.partitions.read(positions)[:, : self.space.code_bytes]

    def _mended(
        self, queries: Floats, effort: Effort, skip: Codes, scores: Floats, slots: Ids
    ) -> Hits:
        """Answer the marked queries again. A blind one points where the sample never varied."""
        blind, doubtful, k = slots[:, 0] == BLIND, slots[:, 0] == DOUBTFUL, slots.shape[1]
        if blind.any():
            among = np.flatnonzero(self.id_map.clear_in(skip))
            scores[blind], slots[blind] = self.exactly(queries[blind], k, among)
        if doubtful.any():
            again, wider = np.flatnonzero(doubtful), effort.wider()
            for part in chunks(len(again), wider.candidates):
                rows = again[part]
                scores[rows], slots[rows] = self._by_codes(queries[rows], k, wider, skip)
        return scores, slots
