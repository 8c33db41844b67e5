"""Notice when new rows are harder to find than tuning foresaw, as those on a new topic are."""

from collections.abc import Callable

import numpy as np

from meanbit.core.checks import Floats, Ids
from meanbit.core.index.roster import Roster
from meanbit.core.index.snapshot import Tuning
from meanbit.core.ranges import Hits
from meanbit.core.sampling import sample_rows
from meanbit.core.trial import trial_of
from meanbit.core.tuning import Effort
from meanbit.core.vectors import VectorFile

_AUDITED = 96


def due(roster: Roster, written: int, tuning: Tuning) -> Ids | None:
    """The newest slots, whenever a write completes a run of a 32nd of the index."""
    run = max(256, tuning.rows >> 5)
    start = (roster.count - written) // run * run
    return None if roster.count < start + run else start + np.flatnonzero(roster.alive()[start:])


def hard_to_find(
    vectors: VectorFile,
    slots: Ids,
    tuning: Tuning,
    usual: Effort,
    search: Callable[[Floats, int, Effort], Hits],
) -> bool:
    """Whether these rows, as queries, miss the target. Those that tuning foresaw pass with ease.

    A far wider search gives the answers, since an exact one would read every vector.
    """
    own, k = slots[sample_rows(len(slots), _AUDITED)], tuning.k + 1
    rows = vectors.read(own)
    scores, found = search(rows, k, Effort(16 * usual.candidates))
    trial = trial_of(rows, own, tuning.target, scores, found, int((found[0] >= 0).sum()))
    each = trial.recalls(*search(rows, k, usual._replace(candidates=usual.candidates + 1)))
    return bool(each.mean() + each.std() / len(each) ** 0.5 < tuning.target)
