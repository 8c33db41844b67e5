"""The index that scans codes with our own kernels."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from meanbit.core.arrays.matrix import aligned
from meanbit.core.arrays.parallel import cores, in_parallel
from meanbit.core.arrays.ranges import Hits
from meanbit.core.checks import Codes, Floats, Ids, check_count
from meanbit.core.errors import InputError, SpaceError
from meanbit.core.index import format
from meanbit.core.index.base import BaseIndex
from meanbit.core.index.filters import Allowed, Filter, allowed_by
from meanbit.core.index.folder import folder_place
from meanbit.core.index.id_map import MAX_ROWS
from meanbit.core.index.pickling import reduced, reopened
from meanbit.core.index.rows import Tuning
from meanbit.core.index.snapshot import Snapshot
from meanbit.core.index.tuner import is_outgrown, tidied
from meanbit.core.index.upkeep import LARGE_VALUES, Upkeep
from meanbit.core.index.vector_file import Rescore, no_hits
from meanbit.core.kernels.shortlisting import CACHED_BYTES, MOST_TOGETHER
from meanbit.core.recall.effort import Effort
from meanbit.core.space.space import Space
from meanbit.core.storage import StrPath

_QUERIES_A_TASK = 64
_FEW = 256  # Rows that are as quickly scored exactly.
# A filter is first tried near the query, deep enough for twice the hits, if that reads under a
# fifth of the partitions. It reads them twice, and in whole blocks.
_DEPTH, _FEW_PARTITIONS, _NEAR_COST = 2.0, 0.2, 3.0


class Index(BaseIndex[Snapshot]):
    """Scans codes in RAM, then scores the best of them exactly against vectors in a mapped file.

    rescore: "float16" and "int8" halve and quarter that file, and make scores approximate. None
        keeps codes alone, so that scores are estimates and there is nothing to tune.
    threads: for batches. By default every core, or OMP_NUM_THREADS.
    copies: with 2, `tune` puts each code in two partitions. That takes twice the RAM, and a search
        of a large index reads far fewer rows.

    Vectors are (n, dim) or one row, and ids are whole numbers from 0 to 2**63 - 1. Bad ones raise
    `InputError` before anything is written. Any thread may call any method, and a search sees each
    write whole or not at all.
    """

    def __init__(
        self,
        space: Space,
        rescore: Rescore | None = "float32",
        threads: int | None = None,
        *,
        copies: int = 1,
    ) -> None:
        if not isinstance(space, Space):
            raise InputError(
                "an Index needs a Space. Make one with meanbit.fit(sample, scores=...)"
            )
        self.threads = None if threads is None else check_count("threads", threads, 1, 1024)
        if check_count("copies", copies, 1, 2) > 1 and rescore is None:
            raise InputError("copies=2 needs vectors to place the copies. Give a `rescore` type")
        super().__init__(Snapshot.empty(space, rescore, int(copies)))
        self._is_searched = False
        self._folder: Path | None = None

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
        """An index that is just as it was saved goes by its path, so workers share its files."""
        if self._folder is not None:
            place = folder_place(self._folder)
            if self.saves.is_saved_as(place, (self.edits, hash(self.attachment))):
                return reopened, (type(self).load, place, place.version(), self.threads)
        return *reduced(self, Index.save, type(self).load), {"threads": self.threads}

    @property
    def copies(self) -> int:
        return self._state.copies

    @property
    def nbytes(self) -> int:
        """RAM for codes, ids and partitions. `space.nbytes` is shared, and vectors are mapped."""
        return self._state.partitions.nbytes + self._state.id_map.nbytes

    def add(self, vectors: ArrayLike, ids: ArrayLike | None = None) -> Ids:
        """Returns the ids. By default they count on from the highest so far.

        An id that is present raises `InputError`; `upsert` replaces it.
        """
        rows = self.space.check(vectors)
        return self._write(rows, self._encode(rows), ids, upsert=False)

    def add_codes(self, codes: ArrayLike, ids: ArrayLike | None = None) -> Ids:
        """Add what `space.encode` returned earlier."""
        if self.rescore is not None:
            raise InputError(
                "codes cannot be rescored. Use Index(space, rescore=None), or add vectors"
            )
        return self._write(None, self.space.check_codes(codes), ids, upsert=False)

    def apply(self, removed: Ids, vectors: Floats, codes: Codes, ids: Ids) -> None:
        """Remove and add in one step, for an owner that keeps a log. Call `keep_in_tune` after.

        The vectors are checked, `codes` are theirs, and the ids are new. Any part may be empty.
        """
        with self._writing:
            id_map = self._state.id_map
            state = replace(self._state, id_map=id_map.without(id_map.present(removed)))
            state = state.appended(vectors, codes, ids) if len(ids) else state
            self._state = state
            self.edits += 1

    def shortlist(
        self, queries: ArrayLike, count: int, *, allow: ArrayLike | Filter | None = None
    ) -> tuple[Floats, Ids]:
        """(queries, count) rough scores and ids, in no order, for a caller that rescores them."""
        state, prepared = self._current(), self.space.prepare_queries(queries)
        id_map, allowed = state.id_map, allowed_by(allow, state)
        skip = id_map.dead if allowed is None else allowed.skip
        found = state.shortlist(prepared, Effort(check_count("count", count, 1, MAX_ROWS)), skip)
        return found.estimates, id_map.ids_of(state.slots_at(found.positions))

    def tune(self, recall: float = 0.95, queries: ArrayLike | None = None, k: int = 10) -> Tuning:
        """Measure the least effort that gives this recall@k, and use it from now on.

        It uses up to 512 of `queries` (m, dim). With fewer than 50, stored vectors and blends of
        them must pass too. The index tunes itself again whenever it has doubled or halved, or new
        rows prove harder to find. An empty index, or one without vectors, raises `InputError`.
        """
        return self._tune(recall, queries, k)

    def save(self, folder: StrPath, attachment: bytes | None = None) -> None:
        """After a crash the folder holds the old index or the new. `attachment` is kept with it.

        It refuses to undo a save that was made after this index was read from the folder or saved
        there. A save of only a tuning is no conflict, and that tuning is kept. An index that never
        read the folder replaces it.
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
        self._folder = place.path

    def write_folder(
        self, folder: Path, attachment: bytes, saved_ids: Callable[[Ids], Ids] | None = None
    ) -> None:
        """The part of `save` that runs within `Saves.save`."""
        with self._writing:
            saved = format.save(self._state, folder, attachment, saved_ids)
            if saved.id_map.count != self._state.id_map.count:
                self._upkeep.abandon()
            self._state, self.attachment = saved, attachment

    def take_tuning(self, other: Self) -> None:
        """A tuning holds only for the partitions that it was made on, so it is measured again."""
        if (tuning := other.tuning) and tuning != self.tuning and len(self):
            self.tune(tuning.target, other._state.tuning_queries, tuning.k)
            # Its queries may know nothing of our newest rows.
            self.keep_in_tune(self._state.id_map.count)

    @classmethod
    def load(cls, folder: StrPath, threads: int | None = None) -> Self:
        """Open what `save` wrote. Codes are read, and vectors are mapped.

        A missing or damaged folder raises `InputError`.
        """
        place = folder_place(folder)
        version = place.version()
        state, attachment = format.load(place.path)
        index = cls(state.space, None, threads)
        index._state, index.attachment, index._folder = state, attachment, place.path
        index.saves.note(place, version, (0, hash(attachment)))
        return index

    def reload(self, folder: StrPath) -> bool:
        """Take up a save that was made since this index was read from `folder`, or saved there.

        Returns whether there was one. Searches go on meanwhile, and see the old rows or the new. It
        is cheap enough to poll. Unsaved writes raise `InputError`, and another Space `SpaceError`.
        """
        place = folder_place(folder)
        if self.saves.has_seen(place):
            return False
        saved = Index.load(folder)
        if saved.space != self.space:
            raise SpaceError(f"the index in {folder} has another Space. Open it with Index.load")
        with self._writing:
            if self.saves.edits_at(place) != (self.edits, hash(self.attachment)):
                raise InputError(
                    f"this index has rows that it has not read from {folder} or saved there, and "
                    "reloading would lose them. Save it, or open the folder with Index.load"
                )
            self._replace(saved._state)
            self.attachment, self._folder = saved.attachment, place.path
            self.edits += 1
            self.saves.adopt(place, saved.saves, (self.edits, hash(self.attachment)))
        return True

    def _search(
        self, state: Snapshot, queries: Floats, k: int, effort: Effort, allowed: Allowed | None
    ) -> tuple[Floats, Ids]:
        id_map, vectors = state.id_map, state.vectors
        among = id_map.live if allowed is None else len(allowed.slots)
        if vectors is not None and among <= max(effort.candidates, _FEW, id_map.live >> 7):
            slots = id_map.live_slots() if allowed is None else allowed.slots
            return state.exactly(queries, k, slots)
        if allowed is None:
            return self._shared(state, queries, state.search, k, effort, id_map.dead)
        return self._filtered(state, queries, k, effort, allowed)

    def _filtered(
        self, state: Snapshot, queries: Floats, k: int, effort: Effort, allowed: Allowed
    ) -> Hits:
        """The allowed rows may lie in any partition, and far from the query."""
        among, skip = len(allowed.slots), allowed.skip
        effort = effort._replace(candidates=2 * effort.candidates, share=1.0)
        depth = math.ceil(_DEPTH * k * state.id_map.live / max(among, 1))
        near = effort._replace(share=state.effort(depth).share)
        # Scanning just the allowed rows would be quicker, once there is a copy of their codes.
        is_narrow = among < _NEAR_COST * near.share * state.partitions.count
        if near.share < _FEW_PARTITIONS and not (is_narrow and allowed.is_due(len(queries))):
            scores, slots = self._shared(state, queries, state.search_near, k, near, skip, depth)
        else:
            scores, slots = no_hits(len(queries), k)
        if (short := slots[:, -1] < 0).any():
            state = _narrowed(state, allowed, int(short.sum()))
            found = self._shared(state, queries[short], state.search, k, effort, skip)
            scores[short], slots[short] = found
        return scores, slots

    def _shared(
        self, state: Snapshot, queries: Floats, search: Callable[..., Hits], *options: Any
    ) -> Hits:
        """A batch is shared among the threads."""
        if len(queries) <= _QUERIES_A_TASK:
            return search(queries, *options)
        size = _QUERIES_A_TASK
        if state.partitions.blocks.nbytes > CACHED_BYTES:
            # The more queries share a pass over the codes, the less each waits for RAM.
            threads = self.threads or cores()
            size = -(-len(queries) // (threads * -(-len(queries) // (threads * MOST_TOGETHER))))
        parts = in_parallel(
            lambda part: search(queries[part], *options), len(queries), size, self.threads
        )
        scores, slots = map(np.concatenate, zip(*parts, strict=True))
        return scores, slots

    def _encode(self, rows: Floats) -> Codes:
        return self.space.encode(rows, threads=self.threads)

    def _current(self) -> Snapshot:
        """Rows are sorted in when a search needs it, so a bulk load pays for that only once.

        Finding the centres of many rows takes seconds, in which a short tail can be read whole.
        """
        self._is_searched = True
        if self._state.unsettled and self._writing.acquire(blocking=False):
            try:
                state = self._state
                if state.partitions.centres and self._can_wait(state, state.partitions.tail):
                    self._upkeep.begin()
                else:
                    self._state = state.settled()
            finally:
                self._writing.release()
        return self._state

    def _make_lock(self) -> None:
        super()._make_lock()
        self._upkeep = Upkeep(self)

    def _replace(self, state: Snapshot) -> None:
        self._upkeep.abandon()
        super()._replace(state)

    def _can_wait(self, state: Snapshot, new_rows: int) -> bool:
        """Whether the index is large, and mostly as it was, so that the background may tidy it."""
        live = state.id_map.live
        return live * self.space.dim >= LARGE_VALUES and 8 * new_rows <= live

    def _tidied(self, state: Snapshot, written: int) -> Snapshot:
        """A small write to a large index does not wait for a pass over its vectors."""
        if state.wasteful or is_outgrown(state):
            if not self._can_wait(state, written):
                self._upkeep.abandon()
                return tidied(state)
            self._upkeep.begin()
        if self._is_searched and state.unsettled:
            self._is_searched = False
            return state.settled()  # So that no search has to.
        return state


def _narrowed(state: Snapshot, allowed: Allowed, queries: int) -> Snapshot:
    is_wanted = allowed.narrowed is None and allowed.is_due(queries)
    if is_wanted and len(allowed.slots) < 0.6 * state.partitions.count:
        partitions = state.partitions.only(state.id_map.clear_in(allowed.skip))
        allowed.narrowed = replace(state, partitions=partitions)
    return allowed.narrowed or state
