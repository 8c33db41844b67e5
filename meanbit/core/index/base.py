"""What every index with a vector file does alike: checks, ids, writes and tuning."""

import threading
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Generic

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meanbit.core.arrays.ranges import Hits, range_by_search
from meanbit.core.checks import (
    Codes,
    Floats,
    Ids,
    as_ids,
    as_matrix,
    check_count,
    check_k,
    for_kernel,
)
from meanbit.core.errors import InputError
from meanbit.core.index.filters import Allowed, Filter, allowed_by
from meanbit.core.index.forks import now_and_after_forks
from meanbit.core.index.id_map import MAX_ROWS
from meanbit.core.index.rows import Rows, Tuning
from meanbit.core.index.saves import Saves
from meanbit.core.index.tuner import State, guarded, tidied, tuned
from meanbit.core.index.vector_file import Rescore
from meanbit.core.recall.effort import Effort, check_recall
from meanbit.core.recall.query_set import tuning_queries


class BaseIndex(ABC, Generic[State]):
    kind: str | None = None
    """What shortlists, if it is not our own scan."""
    reads_need_lock = False

    def __init__(self, state: State) -> None:
        self.space, self._state, self.attachment = state.space, state, b""
        self.saves, self.edits = Saves(), 0
        now_and_after_forks(self, type(self)._make_lock)

    @abstractmethod
    def _encode(self, rows: Floats) -> Any: ...

    @abstractmethod
    def _search(
        self, state: State, queries: Floats, k: int, effort: Effort, allowed: Allowed | None
    ) -> Hits: ...

    def _current(self) -> State:
        return self._state

    def _replace(self, state: State) -> None:
        """For a change that is more than a write. Hold the lock."""
        self._state = state

    def _make_lock(self) -> None:
        self._writing = threading.Lock()

    def __len__(self) -> int:
        return self._state.id_map.live

    @property
    def rescore(self) -> Rescore | None:
        return None if self._state.vectors is None else self._state.vectors.kind

    @property
    def tuning(self) -> Tuning | None:
        return self._state.tuning

    @property
    def ids(self) -> Ids:
        """In the order in which they were last written."""
        id_map = self._state.id_map
        return id_map.ids_of(id_map.live_slots())

    def contains(self, ids: ArrayLike) -> NDArray[np.bool_]:
        """(n,) booleans."""
        return self._state.id_map.find(as_ids(ids)) >= 0

    def upsert(self, vectors: ArrayLike, ids: ArrayLike) -> Ids:
        """Add (n, dim) vectors, in place of any that have these ids. Returns the ids."""
        rows = self.space.check(vectors)
        return self._write(rows, self._encode(rows), ids, upsert=True)

    def remove(self, ids: ArrayLike) -> int:
        """Returns how many of the ids were there."""
        wanted = as_ids(ids)
        with self._writing:
            state = self._state
            slots = state.id_map.present(wanted)
            self._publish(replace(state, id_map=state.id_map.without(slots)), 0)
        return len(slots)

    def reconstruct(self, ids: ArrayLike) -> Floats:
        """(n, dim) vectors as they were added, or with `rescore=None` what their codes decode to.

        An id that is absent raises `InputError`.
        """
        state = self._state
        slots = _slots(state, ids)
        if state.vectors is not None:
            return state.vectors.read(slots)
        if not len(slots):
            return np.zeros((0, self.space.dim), np.float32)
        return self.space.decode(state.codes(slots))

    def codes(self, ids: ArrayLike) -> Codes:
        state = self._state
        codes: Codes = state.codes(_slots(state, ids))
        return codes

    def stale(self, ids: Ids, vectors: Floats) -> NDArray[np.bool_] | None:
        """Where a stored code does not stand for its vector. None if that cannot be told."""
        if self.space.codec is None or self.rescore is None:
            return None
        return self.space.stale_codes(self.codes(ids), vectors)

    def tuned_candidates(self, k: int) -> int | None:
        return None if self.tuning is None else self._state.effort(k).candidates

    def search(
        self,
        queries: ArrayLike,
        k: int = 10,
        *,
        allow: ArrayLike | Filter | None = None,
        candidates: int | None = None,
        probed_share: float | None = None,
    ) -> tuple[Floats, Ids]:
        """(queries, k) scores and ids, best first. Short rows end in -inf and -1.

        `allow` lists the only ids that may be returned; a `Filter` of them is quicker to use again.
        `candidates` and `probed_share` override what `tune` chose.
        """
        state, k = self._current(), check_k(k)
        effort = state.effort(k)
        if candidates is not None:
            candidates = check_count("candidates", candidates, 1, MAX_ROWS)
            effort = Effort(max(k, candidates), effort.share)
        if probed_share is not None:
            if not 0 < probed_share <= 1:
                raise InputError(
                    f"probed_share must be above 0 and at most 1, got {probed_share!r}"
                )
            effort = Effort(effort.candidates, float(probed_share))
        allowed = allowed_by(allow, state)
        scores, slots = self._search(state, self._queries(queries), k, effort, allowed)
        return scores, state.id_map.ids_of(slots)

    def range_search(
        self, queries: ArrayLike, threshold: float, *, allow: ArrayLike | Filter | None = None
    ) -> tuple[Ids, Floats, Ids]:
        """Hits that score at least `threshold`: query i has those at offsets[i]:offsets[i + 1]."""
        if np.isnan(threshold):
            raise InputError("the threshold is NaN. Give the least score that counts as a hit")
        state, rows = self._current(), self.space.check(queries, "queries")
        allowed = allowed_by(allow, state)
        most = state.id_map.live if allowed is None else len(allowed.slots)
        offsets, scores, slots = range_by_search(
            lambda some, k: self._search(state, some, k, state.effort(k), allowed),
            rows,
            threshold,
            most,
        )
        return offsets, scores, state.id_map.ids_of(slots)

    def keep_in_tune(self, written: int, *, at_once: bool = False) -> None:
        """Raise or repeat the tuning, if the last `written` rows call for it.

        `at_once` leaves nothing to the background, as if every row had just been written.
        """
        with self._writing:
            tidy = self._tidied(self._state, len(self) if at_once else written)
            self._state = guarded(tidy, written)

    def release(self) -> None:
        """Hand the mapped vectors' pages back to the system's cache, after a pass over them."""
        if self._state.vectors is not None:
            self._state.vectors.release()

    def _queries(self, queries: ArrayLike) -> Floats:
        """Rows that a kernel can take. A lone row's values are checked there, at less cost."""
        rows = as_matrix(queries, self.space.dim, name="queries")
        if rows.dtype == np.float32 and len(rows) == 1 and rows.flags.carray:
            return rows
        return for_kernel(self.space.check(rows, "queries"), np.float32)

    def _tune(self, recall: float, queries: ArrayLike | None, k: int) -> Tuning:
        recall, k = check_recall(recall), check_k(k)
        asked = tuning_queries(self.space, queries)
        if self.rescore is None:
            raise InputError(
                "recall cannot be measured or raised without vectors. Build the Index with "
                "rescore='float32', 'float16' or 'int8'"
            )
        with self._writing:
            if not len(self):
                raise InputError("the index is empty. Add vectors before tuning")
            self._replace(tuned(self._state, asked, recall, k))
            self.saves.note_tuning()
            assert self._state.tuning is not None
            return self._state.tuning

    def _write(
        self, rows: Floats | None, codes: Codes, ids: ArrayLike | None, *, upsert: bool
    ) -> Ids:
        given = None if ids is None else as_ids(ids, len(codes), unique=True)
        with self._writing:
            state = self._state
            id_map = state.id_map
            if id_map.count + len(codes) > MAX_ROWS:
                raise InputError(f"an Index holds at most {MAX_ROWS:,} vectors. Split the corpus")
            if given is None:
                if id_map.next_id + len(codes) > 2**63:
                    raise InputError("the default ids have run past 2**63 - 1. Give ids")
                given = id_map.next_id + np.arange(len(codes))
            elif given.min() < id_map.next_id:
                slots = id_map.find(given)
                if not upsert and (slots >= 0).any():
                    row = int((slots >= 0).argmax())
                    raise InputError(
                        f"ids: row {row} is a duplicate of id {given[row]}, which is in the index. "
                        "Use upsert to replace it"
                    )
                state = replace(state, id_map=id_map.without(slots[slots >= 0]))
            self._publish(state.appended(rows, codes, given), len(given))
        return given

    def _publish(self, state: State, written: int) -> None:
        self.edits += 1
        self._state = guarded(self._tidied(state, written), written)

    def _tidied(self, state: State, written: int) -> State:
        return tidied(state)


def _slots(state: Rows, ids: ArrayLike) -> Ids:
    wanted = as_ids(ids)
    slots = state.id_map.find(wanted)
    if (slots < 0).any():
        row = int(slots.argmin())
        raise InputError(
            f"ids: row {row} is {wanted[row]}, which is not in the index. See Index.ids"
        )
    return slots
