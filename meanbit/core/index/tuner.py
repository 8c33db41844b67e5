"""Find the cheapest candidates and share of blocks that meet a recall target."""

from bisect import bisect_left
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from meanbit.core.arrays.ranges import Hits
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats, Ids, chunks
from meanbit.core.index.id_map import MAX_ROWS, IdMap
from meanbit.core.index.snapshot import Snapshot, Tuning
from meanbit.core.index.vector_file import VectorFile
from meanbit.core.recall import guard
from meanbit.core.recall.effort import Effort, meets
from meanbit.core.recall.query_set import QuerySet, trials
from meanbit.core.space.space import Space

Search: TypeAlias = Callable[[Floats, int, Effort], Hits]

_SHARES = np.geomspace(0.002, 1, 72).tolist()
_FEWEST_TO_PROBE = 4096


def kept_in_tune(state: Snapshot, written: int) -> Snapshot:
    """After a write: tuned again if it has doubled or halved, and raised if new rows need it."""
    tuning, id_map = state.tuning, state.id_map
    if tuning is None or not id_map.live:
        return state
    if not tuning.rows / 2 < id_map.live < 2 * tuning.rows:
        usual = state.effort(tuning.k)
        state = tuned(state, state.tuning_queries, tuning.target, tuning.k)
        assert state.tuning is not None
        tuning = not_lowered(state.tuning, tuning, usual)
    state = replace(state, tuning=tuning, watch=copy(state.watch))  # Copies share the old watch.
    assert state.vectors is not None
    if not (runs := new_rows(state.watch, state.vectors, id_map, written, tuning)):
        return state
    state = state.settled()  # An unsorted tail is always read whole, which hides poor routing.
    search, usual = partial(state.search, skip=id_map.dead), state.effort(tuning.k)
    return replace(state, tuning=raised(state.space, runs, tuning, usual, search, id_map.live))


def not_lowered(new: Tuning, old: Tuning, usual: Effort) -> Tuning:
    """Tuning again knows nothing of the rows that raised the `usual` effort, so that is kept."""
    if not old.raised:
        return new
    count, share = max(usual.candidates, new.candidates), max(usual.share, new.probed_share)
    return replace(new, candidates=count, probed_share=share, raised=True)


def new_rows(
    watch: guard.Watch, vectors: VectorFile, id_map: IdMap, written: int, tuning: Tuning
) -> list[Floats]:
    """The runs of the newest rows that the guard should measure after this write, if any."""
    if written < 1 or not watch.due(written, vectors.read(np.array([id_map.count - 1]))):
        return []
    count = min(id_map.count, max(written, guard.RUN))
    newest = id_map.count - count + sample_rows(count, guard.MOST_ROWS)
    return watch.unfamiliar(vectors.space, vectors.read(newest), tuning.foreseen_misses)


def raised(
    space: Space, runs: list[Floats], tuning: Tuning, usual: Effort, search: Search, rows: int
) -> Tuning:
    """The tuning, with as much more effort as the guard asks for."""
    most = max(rows / usual.candidates, 1 / usual.share)
    if most <= 1:
        return tuning
    needed = guard.needed_effort(
        space, runs, tuning.foreseen_misses, raised=tuning.raised, most=most
    )
    if (scale := min(most, _measured(needed, tuning.k, usual, search))) <= 1:
        return tuning
    more = tuning.effort.scaled(scale)
    candidates = min(more.candidates, MAX_ROWS)
    return replace(tuning, candidates=candidates, probed_share=more.share, raised=True)


def foreseen(vectors: VectorFile, live: Ids, k: int, effort: Effort, search: Search) -> float:
    sample = vectors.read(live[sample_rows(len(live), 2 * guard.RUN)])
    return _measured(guard.foreseen_misses(vectors.space, sample), k, effort, search)


def _measured(
    measurement: guard.Measurement[float], k: int, usual: Effort, search: Search
) -> float:
    def scores(probes: Floats, scale: float) -> Floats:
        effort = usual.scaled(max(scale, k / usual.candidates))
        parts = chunks(len(probes), effort.candidates)
        return np.concatenate([search(probes[part], k, effort)[0] for part in parts])

    return guard.measured(measurement, scores)


def tuned(snapshot: Snapshot, queries: Floats | None, recall: float, k: int) -> Snapshot:
    state = snapshot.settled()
    state = replace(state, partitions=state.partitions.split(state.id_map.alive(), state.points))
    vectors, rows = state.vectors, state.id_map.live
    assert vectors is not None
    live = state.id_map.live_slots()
    tests = trials(vectors, live, queries, recall, k)

    @cache
    def recalls(test: QuerySet, effort: Effort) -> NDArray[np.float64]:
        found = []
        for start in range(0, len(test.queries), 64):
            found.append(
                state.search(test.queries[start : start + 64], test.k, effort, state.id_map.dead)
            )
            if vectors.row_bytes * rows > 1 << 28:
                vectors.release()
        return test.recalls(*map(np.concatenate, zip(*found, strict=True)))

    def passes(effort: Effort) -> bool:
        # A stand-in takes one place in the shortlist for itself.
        efforts = (effort._replace(candidates=effort.candidates + test.k - k) for test in tests)
        return all(meets(recalls(t, e), t.target) for t, e in zip(tests, efforts, strict=True))

    def cost(effort: Effort) -> float:
        """In bytes scanned. A vector is fetched from afar, so its bytes cost several times more."""
        scanned = effort.share * rows * state.partitions.blocks.shape[1]
        return float(scanned + effort.candidates * (5 * vectors.row_bytes + 2500))

    candidates = k
    while candidates < rows and not passes(Effort(candidates)):
        candidates = int(candidates * (1.2 if candidates < 20 * k else 1.6)) + 1
    best = Effort(candidates)
    shares = _SHARES
    while rows >= _FEWEST_TO_PROBE and cost(Effort(candidates, 0)) < cost(best):
        place = bisect_left(shares[:-1], True, key=lambda share: passes(Effort(candidates, share)))
        effort, shares = Effort(candidates, shares[place]), shares[: place + 1]
        if cost(effort) > 1.15 * cost(best):
            break
        best = min(best, effort, key=cost)
        candidates = int(candidates * 1.25) + 1
    first = tests[0]
    measured = float(recalls(first, best._replace(candidates=best.candidates + first.k - k)).mean())
    search = partial(state.search, skip=state.id_map.dead)
    misses = foreseen(vectors, live, k, best.guarded(recall), search)
    vectors.release()
    real = queries is not None
    tuning = Tuning(best.candidates, best.share, measured, recall, k, rows, real, misses)
    return replace(state, tuning=tuning, tuning_queries=queries)
