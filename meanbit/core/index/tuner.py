"""Find the cheapest candidates and share of blocks that meet a recall target."""

from bisect import bisect_left
from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from meanbit.core.checks import Floats, Ids
from meanbit.core.index import audit
from meanbit.core.index.snapshot import Snapshot, Tuning
from meanbit.core.trial import Trial, stand_in_trials, trials
from meanbit.core.tuning import Effort, meets

_SHARES = np.geomspace(0.002, 1, 72).tolist()
_FEWEST_TO_PROBE = 4096


def kept_in_tune(state: Snapshot, written: int) -> Snapshot:
    """After a write: tuned again if it has doubled or halved, or if its newest rows need it."""
    tuning, roster = state.tuning, state.roster
    if tuning is None or not roster.live:
        return state
    asked = state.tuning_queries, tuning.target, tuning.k
    if not tuning.rows / 2 < roster.live < 2 * tuning.rows:
        state = tuned(state, *asked, everywhere=not tuning.real_queries)
    newest = audit.due(roster, written, tuning)
    if newest is None or state.vectors is None:
        return state
    settled = state.settled()  # An unsorted tail is always read whole, which hides poor routing.
    search = partial(settled.search, skip=roster.dead)
    if audit.hard_to_find(state.vectors, newest, tuning, settled.effort(tuning.k), search):
        return tuned(settled, *asked, everywhere=True, newest=newest)
    return settled


def tuned(
    snapshot: Snapshot,
    queries: Floats | None,
    recall: float,
    k: int,
    *,
    everywhere: bool = False,
    newest: Ids | None = None,
) -> Snapshot:
    """With `everywhere`, stand-ins must pass however many `queries` there are. So must those for
    the `newest` slots.
    """
    state = snapshot.settled()
    state = replace(state, layout=state.layout.split(state.roster.alive(), state.points))
    vectors, rows = state.vectors, state.roster.live
    assert vectors is not None
    live = state.roster.live_slots()
    tests = trials(vectors, live, queries, recall, k, stand_ins=everywhere)
    if newest is not None:
        tests += stand_in_trials(vectors, live, newest, recall, k)

    @cache
    def recalls(test: Trial, effort: Effort) -> NDArray[np.float64]:
        found = []
        for start in range(0, len(test.queries), 64):
            found.append(
                state.search(test.queries[start : start + 64], test.k, effort, state.roster.dead)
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
        scanned = effort.share * rows * state.layout.blocks.shape[1]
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
    vectors.release()
    real = queries is not None and not everywhere
    tuning = Tuning(best.candidates, best.share, measured, recall, k, rows, real)
    return replace(state, tuning=tuning, tuning_queries=queries)
