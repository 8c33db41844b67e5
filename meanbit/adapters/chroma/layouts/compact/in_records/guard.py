"""Running the guard of a tuned recall on a compact collection, and storing what it asks for."""

import logging
import math
from typing import TYPE_CHECKING

import numpy as np

from meanbit.adapters.chroma.layouts.base import to_distances
from meanbit.adapters.chroma.stored.companion import StoredTuning
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats
from meanbit.core.recall import guard

if TYPE_CHECKING:
    from meanbit.adapters.chroma.layouts.compact.in_records.layout import InRecords

_log = logging.getLogger("meanbit")
_MOST_CANDIDATES = 2000  # For ten hits. Each is a record to read.


class Guard:
    """Only a tuned collection is measured, since that loads the codes into a writer's RAM."""

    def __init__(self, compact: "InRecords") -> None:
        self._compact, self._watch = compact, guard.KeepingWatch()

    async def after_write(self, written: Floats) -> None:
        """A failure here must not call the write into doubt."""
        try:
            if len(written) and (rows := self._watch.newest(written)) is not None:
                await self._check(rows)
        except Exception as error:
            _log.warning("could not adjust the search to new records. Run meanbit tune: %s", error)

    async def calibrated(self, tuning: StoredTuning) -> StoredTuning:
        """A tuning that is about to be stored, with what the guard needs to know of it."""
        compact, names = self._compact, await self._compact.raw.ids()
        if compact.space is None or len(names) < guard.FEWEST_ROWS:
            return tuning
        drawn = [names[row] for row in sample_rows(len(names), 2 * guard.RUN)]
        vectors, sound = compact.form.originals(await compact.raw.get(drawn, ["metadatas"]))
        await compact.follower.replica(0)
        foreseen = guard.foreseen_misses(compact.space, vectors[sound])
        misses = await self._measured(foreseen, tuning.k, tuning.candidates)
        return tuning._replace(foreseen_misses=misses)

    async def _check(self, rows: Floats) -> None:
        compact = self._compact
        if (space := compact.space) is None or (tuning := await compact.companion.tuning()) is None:
            return
        foreseen = tuning.foreseen_misses
        runs, few = await self._watch.suspects(space, rows, foreseen, self._nearest)
        if not runs:
            return
        usual = compact.candidates(tuning.k, len(await compact.follower.replica(0)))
        most = guard.most_effort(_MOST_CANDIDATES, tuning.k, usual)
        needed = guard.needed_effort(
            space, runs, foreseen, raised=tuning.raised, most=most, neighbours=few
        )
        if (scale := min(most, await self._measured(needed, tuning.k, usual))) > 1:
            more = tuning._replace(candidates=math.ceil(scale * tuning.candidates), raised=True)
            # Meanwhile another writer may have raised it further, or an operator tuned it anew.
            now = await compact.companion.tuning()
            if now and now.candidates < more.candidates and now.rows == tuning.rows:
                await compact.companion.set_tuning(more)
                compact.follower.tuning = more

    async def _nearest(self, row: Floats) -> Floats:
        reply = await self._compact.query(row, guard.RUN, ["embeddings"], 0)
        return np.asarray(reply["embeddings"][0], np.float32)

    async def _measured(self, measurement: guard.Measurement[float], k: int, usual: int) -> float:
        async def search(probes: Floats, scale: float) -> Floats:
            count = math.ceil(scale * usual)
            reply = await self._compact.query(probes, k, ["distances"], math.inf, candidates=count)
            metric = self._compact.plan.metric
            return guard.padded([to_distances(np.array(d), metric) for d in reply["distances"]], k)

        return await guard.awaited(measurement, search)
