"""The public face of the index: checks, locking, and the choice of how to answer."""

import threading
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meanbit.core.arrays.matrix import aligned
from meanbit.core.arrays.parallel import cores, in_parallel
from meanbit.core.arrays.ranges import range_by_search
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
from meanbit.core.index import format
from meanbit.core.index.folder import folder_place
from meanbit.core.index.forks import now_and_after_forks
from meanbit.core.index.id_map import MAX_ROWS
from meanbit.core.index.pickling import reduced
from meanbit.core.index.saves import Saves
from meanbit.core.index.snapshot import Snapshot, Tuning
from meanbit.core.index.tuner import kept_in_tune, tuned
from meanbit.core.index.vector_file import Rescore
from meanbit.core.kernels.shortlisting import CACHED_BYTES, MOST_TOGETHER
from meanbit.core.recall.effort import Effort, check_recall
from meanbit.core.recall.query_set import trial_queries
from meanbit.core.space.space import Space
from meanbit.core.storage import StrPath

_QUERIES_A_TASK = 64
_FEW = 256  # Rows that are as quickly scored exactly.


class Index:
    """Scans codes in RAM, then scores the best of them exactly against the `rescore` vectors.

    With `rescore=None` it keeps codes alone, and scores are estimates. Ids are whole numbers from
    0 up. Any thread may call any method, and a search sees each write whole or not at all.
    """

    def __init__(
        self, space: Space, rescore: Rescore | None = "float32", threads: int | None = None
    ) -> None:
        if not isinstance(space, Space):
            raise InputError(
                "an Index needs a Space. Make one with meanbit.fit(sample, scores=...)"
            )
        self.space = space
        self.threads = None if threads is None else check_count("threads", threads, 1, 1024)
        self.attachment = b""
        self._state = Snapshot.empty(space, rescore)
        self.saves, self.edits = Saves(), 0
        now_and_after_forks(self, Index._make_lock)

    def _make_lock(self) -> None:
        self._writing = threading.Lock()

    def __len__(self) -> int:
        return self._state.id_map.live

    def __repr__(self) -> str:
        return f"Index({len(self):,} vectors, rescore={self.rescore!r}, space={self.space!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = type(self)(self.space, None, self.threads)
        with self._writing:
            state, twin.attachment = self._state, self.attachment
            twin.saves.inherit(self.saves)
            # Of a snapshot, only the buffers that writes append to are not for sharing.
            blocks = aligned(state.partitions.blocks.shape, np.uint8)
            blocks[:] = state.partitions.blocks
            partitions = replace(
                state.partitions, blocks=blocks, slots=state.partitions.slots.copy()
            )
            id_map, vectors = deepcopy((state.id_map, state.vectors))
        twin._state = replace(state, partitions=partitions, id_map=id_map, vectors=vectors)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return *reduced(self, Index.save, type(self).load), {"threads": self.threads}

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

    @property
    def nbytes(self) -> int:
        """RAM for codes, ids and partitions. `space.nbytes` is shared, and vectors are mapped."""
        return self._state.partitions.nbytes + self._state.id_map.nbytes

    def contains(self, ids: ArrayLike) -> NDArray[np.bool_]:
        return self._state.id_map.find(as_ids(ids)) >= 0

    def add(self, vectors: ArrayLike, ids: ArrayLike | None = None) -> Ids:
        """Returns the ids. By default they count on from the highest so far."""
        rows = self.space.check(vectors)
        return self._write(rows, self.space.encode(rows, threads=self.threads), ids, upsert=False)

    def upsert(self, vectors: ArrayLike, ids: ArrayLike) -> Ids:
        rows = self.space.check(vectors)
        return self._write(rows, self.space.encode(rows, threads=self.threads), ids, upsert=True)

    def add_codes(self, codes: ArrayLike, ids: ArrayLike | None = None) -> Ids:
        """Add what `space.encode` returned earlier."""
        if self.rescore is not None:
            raise InputError(
                "codes cannot be rescored. Use Index(space, rescore=None), or add vectors"
            )
        return self._write(None, self.space.check_codes(codes), ids, upsert=False)

    def remove(self, ids: ArrayLike) -> int:
        """Returns how many of the ids were there."""
        wanted = as_ids(ids)
        with self._writing:
            state = self._state
            slots = state.id_map.present(wanted)
            self._publish(replace(state, id_map=state.id_map.without(slots)))
        return len(slots)

    def reconstruct(self, ids: ArrayLike) -> Floats:
        """The vectors as they were added; with `rescore=None`, what their codes decode to."""
        state = self._state
        slots = _slots(state, ids)
        if state.vectors is not None:
            return state.vectors.read(slots)
        if not len(slots):
            return np.zeros((0, self.space.dim), np.float32)
        return self.space.decode(state.codes(slots))

    def codes(self, ids: ArrayLike) -> Codes:
        state = self._state
        return state.codes(_slots(state, ids))

    def search(
        self,
        queries: ArrayLike,
        k: int = 10,
        *,
        allow: ArrayLike | None = None,
        candidates: int | None = None,
        probed_share: float | None = None,
    ) -> tuple[Floats, Ids]:
        """(queries, k) scores and ids, best first. Short rows end in -inf and -1.

        `allow` lists the only ids that may be returned. `candidates` and `probed_share` override
        what `tune` chose.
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
        allowed = None if allow is None else state.id_map.present(as_ids(allow))
        scores, slots = self._search(state, self._queries(queries), k, effort, allowed)
        return scores, state.id_map.ids_of(slots)

    def range_search(
        self, queries: ArrayLike, threshold: float, *, allow: ArrayLike | None = None
    ) -> tuple[Ids, Floats, Ids]:
        """Hits that score at least `threshold`: query i has those at offsets[i]:offsets[i + 1]."""
        if np.isnan(threshold):
            raise InputError("the threshold is NaN. Give the least score that counts as a hit")
        state, rows = self._current(), self.space.check(queries, "queries")
        allowed = None if allow is None else state.id_map.present(as_ids(allow))
        most = state.id_map.live if allowed is None else len(allowed)
        offsets, scores, slots = range_by_search(
            lambda some, k: self._search(state, some, k, state.effort(k), allowed),
            rows,
            threshold,
            most,
        )
        return offsets, scores, state.id_map.ids_of(slots)

    def shortlist(
        self, queries: ArrayLike, count: int, *, allow: ArrayLike | None = None
    ) -> tuple[Floats, Ids]:
        """(queries, count) rough scores and ids, in no order, for a caller that rescores them."""
        state, prepared = self._current(), self.space.prepare_queries(queries)
        id_map = state.id_map
        skip = id_map.dead if allow is None else id_map.all_but(id_map.present(as_ids(allow)))
        found = state.shortlist(prepared, Effort(check_count("count", count, 1, MAX_ROWS)), skip)
        return found.estimates, id_map.ids_of(state.slots_at(found.positions))

    def tune(self, recall: float = 0.95, queries: ArrayLike | None = None, k: int = 10) -> Tuning:
        """Measure the least effort that gives this recall@k, and use it from now on.

        Without `queries`, stored vectors and blends of them stand in. The index tunes itself
        again whenever it has doubled or halved, or new rows prove harder to find.
        """
        recall, k = check_recall(recall), check_k(k)
        asked = trial_queries(self.space, queries)
        if self.rescore is None:
            raise InputError(
                "recall cannot be measured or raised without vectors. Build the Index with "
                "rescore='float32', 'float16' or 'int8'"
            )
        with self._writing:
            if not len(self):
                raise InputError("the index is empty. Add vectors before tuning")
            self._state = tuned(self._state, asked, recall, k)
            self.saves.note_tuning()
            assert self._state.tuning is not None
            return self._state.tuning

    def release(self) -> None:
        """Hand the mapped vectors' pages back to the system's cache, after a pass over them."""
        if self._state.vectors is not None:
            self._state.vectors.release()

    def save(self, folder: StrPath, attachment: bytes | None = None) -> None:
        """After a crash the folder holds the old index or the new. `attachment` is kept with it.

        It refuses to undo a save that was made after this index was read from the folder or saved
        there. A save of only a tuning is no conflict, and that tuning is kept.
        """
        place, kept = folder_place(folder), self.attachment if attachment is None else attachment
        if place.path.is_file():
            raise InputError(f"{folder} is a file, and an index is a folder. Choose another path")
        self.saves.save(
            place,
            lambda: self.write_folder(place.path, kept),
            lambda: (self.edits, hash(kept)),
            lambda: self.take_tuning(Index.load(place.path)),
        )

    def write_folder(
        self, folder: Path, attachment: bytes, saved_ids: Callable[[Ids], Ids] | None = None
    ) -> None:
        """The part of `save` that runs within `Saves.save`."""
        with self._writing:
            self._state = format.save(self._state, folder, attachment, saved_ids)
            self.attachment = attachment

    def take_tuning(self, other: Self) -> None:
        """A tuning holds only for the partitions that it was made on, so it is measured again."""
        if (tuning := other.tuning) and tuning != self.tuning and len(self):
            self.tune(tuning.target, other._state.tuning_queries, tuning.k)
            with self._writing:  # Its queries may know nothing of our newest rows.
                self._state = kept_in_tune(self._state, self._state.id_map.count)

    @classmethod
    def load(cls, folder: StrPath, threads: int | None = None) -> Self:
        place = folder_place(folder)
        version = place.version()
        state, attachment = format.load(place.path)
        index = cls(state.space, None, threads)
        index._state, index.attachment = state, attachment
        index.saves.note(place, version, (0, hash(attachment)))
        return index

    def _queries(self, queries: ArrayLike) -> Floats:
        """Rows that a kernel can take. A lone row's values are checked there, at less cost."""
        rows = as_matrix(queries, self.space.dim, name="queries")
        if rows.dtype == np.float32 and len(rows) == 1 and rows.flags.carray:
            return rows
        return for_kernel(self.space.check(rows, "queries"), np.float32)

    def _search(
        self, state: Snapshot, queries: Floats, k: int, effort: Effort, allowed: Ids | None
    ) -> tuple[Floats, Ids]:
        id_map, vectors = state.id_map, state.vectors
        among = id_map.live if allowed is None else len(allowed)
        if vectors is not None and among <= max(effort.candidates, _FEW, id_map.live >> 7):
            slots = id_map.live_slots() if allowed is None else allowed
            return vectors.search_exactly(self.space.prepare_queries(queries), slots, k)
        skip = id_map.dead
        if allowed is not None:
            # The allowed rows may lie in any partition, and far from the query.
            skip, effort = (
                id_map.all_but(allowed),
                effort._replace(candidates=2 * effort.candidates, share=1.0),
            )
        if len(queries) <= _QUERIES_A_TASK:
            return state.search(queries, k, effort, skip)
        size = _QUERIES_A_TASK
        if state.partitions.blocks.nbytes > CACHED_BYTES:
            # The more queries share a pass over the codes, the less each waits for RAM.
            threads = self.threads or cores()
            size = -(-len(queries) // (threads * -(-len(queries) // (threads * MOST_TOGETHER))))
        parts = in_parallel(
            lambda part: state.search(queries[part], k, effort, skip),
            len(queries),
            size,
            self.threads,
        )
        scores, slots = map(np.concatenate, zip(*parts, strict=True))
        return scores, slots

    def _current(self) -> Snapshot:
        """Rows are sorted in when a search needs it, so a bulk load pays for that only once."""
        if self._state.unsettled and self._writing.acquire(blocking=False):
            try:
                self._state = self._state.settled()
            finally:
                self._writing.release()
        return self._state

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
                id_map = id_map.without(slots[slots >= 0])
            self._publish(replace(state, id_map=id_map).appended(rows, codes, given))
        return given

    def _publish(self, state: Snapshot) -> None:
        id_map = state.id_map
        written = id_map.count - self._state.id_map.count
        if id_map.count > 2 * id_map.live + 1024:
            vectors = None if state.vectors is None else state.vectors.only(id_map.live_slots())
            state = replace(state.renumbered(), vectors=vectors)
        self.edits += 1
        self._state = kept_in_tune(state, written)


def _slots(state: Snapshot, ids: ArrayLike) -> Ids:
    wanted = as_ids(ids)
    slots = state.id_map.find(wanted)
    if (slots < 0).any():
        row = int(slots.argmin())
        raise InputError(
            f"ids: row {row} is {wanted[row]}, which is not in the index. See Index.ids"
        )
    return slots
