"""Tune an index against exact search over its own vectors, and keep it in tune."""

from copy import copy
from dataclasses import replace
from functools import cache
from typing import TypeVar

import numpy as np

from meanbit.core.arrays.moments import Doubles
from meanbit.core.arrays.parallel import stop_if_exiting
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats, Ids, chunks, slices
from meanbit.core.index.id_map import MAX_ROWS, are_set
from meanbit.core.index.rows import Rows, Tuning
from meanbit.core.index.vector_file import VectorFile
from meanbit.core.recall import guard
from meanbit.core.recall.effort import Effort
from meanbit.core.recall.query_set import MOST_QUERIES, QuerySet, all_meet, stand_in_sets

State = TypeVar("State", bound=Rows)

_ENOUGH_QUERIES = 50
# Recall that narrow vectors lose against float32, which no search over them can see.
_HIDDEN_LOSS = {"float32": 0.0, "float16": 0.001, "int8": 0.015}


def answered_sets(vectors: VectorFile, live: Ids, queries: Floats | None, k: int) -> list[QuerySet]:
    """One for the real queries; and one for each kind of stand-in, if the real ones are few."""
    space = vectors.space
    sets = [] if queries is None else [QuerySet(queries)]
    if queries is None or len(queries) < _ENOUGH_QUERIES:
        own = live[sample_rows(len(live), MOST_QUERIES)]
        sets += stand_in_sets(space, vectors.read(own), own, MOST_QUERIES)

    def answered(each: QuerySet) -> QuerySet:
        prepared, depth = space.prepare_queries(each.queries), min(k + each.extra, len(live))
        return each.answered(k, *vectors.search_exactly(prepared, live, depth))

    return list(map(answered, sets))


def tuned(untuned: State, queries: Floats | None, recall: float, k: int) -> State:
    state = untuned.ready_to_tune(queries)
    vectors, live = state.vectors, state.id_map.live_slots()
    assert vectors is not None
    sets = answered_sets(vectors, live, queries, k)

    @cache
    def recalls(each: QuerySet, effort: Effort) -> Doubles:
        # A stored query takes one place in the shortlist for itself.
        effort, found = effort._replace(candidates=effort.candidates + each.extra), []
        for part in slices(len(each.queries), 64):
            stop_if_exiting()
            found.append(
                state.search(each.queries[part], k + each.extra, effort, state.id_map.dead)
            )
            if vectors.row_bytes * len(live) > 1 << 28:
                vectors.release()
        return each.recalls(*map(np.concatenate, zip(*found, strict=True)))

    best = state.cheapest(k, all_meet(sets, recalls, min(1.0, recall + _HIDDEN_LOSS[vectors.kind])))
    reached, real = float(recalls(sets[0], best).mean()), queries is not None
    sample = vectors.read(live[sample_rows(len(live), 2 * guard.RUN)])
    misses = _measured(state, guard.foreseen_misses(state.space, sample), k, best.guarded(recall))
    vectors.release()
    tuning = Tuning(best.candidates, best.share, reached, recall, k, len(live), real, misses)
    return replace(state, tuning=tuning)


def is_outgrown(state: Rows) -> bool:
    """Whether it has doubled or halved since a tuning that can be repeated."""
    tuning, live = state.tuning, state.id_map.live
    if tuning is None or not live:
        return False
    # Where real queries were not kept, the guard alone follows growth.
    repeatable = state.tuning_queries is not None or not tuning.real_queries
    return repeatable and not tuning.rows / 2 < live < 2 * tuning.rows


def tidied(state: State) -> State:
    """Without its waste, and tuned again, as far as those are due."""
    state = state.compacted() if state.wasteful else state
    if not (is_outgrown(state) and (tuning := state.tuning)):
        return state
    return keeping_raise(tuned(state, state.tuning_queries, tuning.target, tuning.k), state)


def keeping_raise(retuned: State, other: Rows) -> State:
    """Tuning again knows nothing of the rows that raised the usual effort, so that is kept."""
    if not (retuned.tuning and other.tuning and other.tuning.raised):
        return retuned
    if retuned.tuning.rows == other.tuning.rows:  # It was not tuned again after all.
        return replace(retuned, tuning=other.tuning)
    return replace(retuned, tuning=_at_least(retuned.tuning, other.effort(other.tuning.k)))


def guarded(state: State, written: int) -> State:
    """After a write: with more effort, if the new rows need it."""
    tuning, live = state.tuning, state.id_map.live
    if tuning is None or not live:
        return state
    state = replace(state, watch=copy(state.watch))  # Copies share the old watch.
    if not (runs := _new_runs(state, written, tuning)):
        return state
    state = state.settled()  # An unsorted tail is always read whole, which hides poor routing.
    usual, foreseen = state.effort(tuning.k), tuning.foreseen_misses
    if (most := max(live / usual.candidates, 1 / usual.share)) <= 1:
        return state
    needed = guard.needed_effort(state.space, runs, foreseen, raised=tuning.raised, most=most)
    if (scale := min(most, _measured(state, needed, tuning.k, usual))) <= 1:
        return state
    return replace(state, tuning=_at_least(tuning, tuning.effort.scaled(scale)))


def _at_least(tuning: Tuning, effort: Effort) -> Tuning:
    count = min(max(effort.candidates, tuning.candidates), MAX_ROWS)
    share = min(max(effort.share, tuning.probed_share), 1.0)
    return replace(tuning, candidates=count, probed_share=share, raised=True)


def _new_runs(state: Rows, written: int, tuning: Tuning) -> list[Floats]:
    """The runs of the newest rows that the guard should measure after this write, if any."""
    vectors, end = state.vectors, state.id_map.count
    assert vectors is not None
    if written < 1 or not state.watch.due(written, vectors.read(np.array([end - 1]))):
        return []
    count = min(end, max(written, guard.RUN))
    slots = end - count + sample_rows(count, guard.MOST_ROWS)
    if not len(newest := vectors.read(slots[~are_set(state.id_map.dead, slots)])):
        return []
    return state.watch.unfamiliar(state.space, newest, tuning.foreseen_misses)


def _measured(state: Rows, measurement: guard.Measurement[float], k: int, usual: Effort) -> float:
    def scores(probes: Floats, scale: float) -> Floats:
        effort, dead = usual.scaled(max(scale, k / usual.candidates)), state.id_map.dead
        # A share cannot rise past 1 to make up for having been lowered here.
        effort = effort._replace(share=max(effort.share, usual.share))
        parts = chunks(len(probes), effort.candidates)
        return np.concatenate([state.search(probes[part], k, effort, dead)[0] for part in parts])

    return guard.measured(measurement, scores)
