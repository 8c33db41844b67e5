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
from meanbit.core.index.id_map import MAX_ROWS, are_set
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
# A filter that allows this share of the rows is first tried on a deeper search without it, if that
# reads at most this share of the partitions.
_BROAD, _NARROW_SEARCH, _DEPTH = 0.2, 0.2, 2.0
_QUERIES_TO_NARROW = 24  # Copying a filter's codes costs about as much as this many full scans.


class Index(BaseIndex[Snapshot]):
    """Scans codes in RAM, then scores the best of them exactly against the `rescore` vectors.

    With `rescore=None` it keeps codes alone, and scores are estimates. Ids are whole numbers from
    0 up. Any thread may call any method, and a search sees each write whole or not at all.

    With `copies=2`, `tune` puts each code in two partitions. That takes twice the RAM, and a
    search reads far fewer rows. `threads` defaults to every core.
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
        """Returns the ids. By default they count on from the highest so far."""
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

        Without `queries`, stored vectors and blends of them stand in. The index tunes itself
        again whenever it has doubled or halved, or new rows prove harder to find.
        """
        return self._tune(recall, queries, k)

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
        place = folder_place(folder)
        version = place.version()
        state, attachment = format.load(place.path)
        index = cls(state.space, None, threads)
        index._state, index.attachment, index._folder = state, attachment, place.path
        index.saves.note(place, version, (0, hash(attachment)))
        return index

    def reload(self, folder: StrPath) -> bool:
        """Take up a save that was made since this index was read from `folder`, or saved there.

        Returns whether there was one. Searches go on meanwhile, and see the old rows or the new.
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
            return self._scan(state, queries, k, effort, id_map.dead)
        scores, slots = no_hits(len(queries), k)
        depth = math.ceil(_DEPTH * k * id_map.live / max(among, 1))
        if among >= _BROAD * id_map.live and (deep := state.effort(depth)).share < _NARROW_SEARCH:
            # Most queries find enough allowed rows among their nearest.
            near = self._scan(state, queries, depth, deep, id_map.dead)
            scores, slots = _first_allowed(*near, allowed.skip, k)
        if (short := slots[:, -1] < 0).any():
            # The allowed rows may lie in any partition, and far from the query.
            effort = effort._replace(candidates=2 * effort.candidates, share=1.0)
            state = _narrowed(state, allowed, int(short.sum()))
            scores[short], slots[short] = self._scan(state, queries[short], k, effort, allowed.skip)
        return scores, slots

    def _scan(self, state: Snapshot, queries: Floats, k: int, effort: Effort, skip: Codes) -> Hits:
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

    def _encode(self, rows: Floats) -> Codes:
        return self.space.encode(rows, threads=self.threads)

    def _current(self) -> Snapshot:
        """Rows are sorted in when a search needs it, so a bulk load pays for that only once."""
        self._is_searched = True
        if self._state.unsettled and self._writing.acquire(blocking=False):
            try:
                self._state = self._state.settled()
            finally:
                self._writing.release()
        return self._state

    def _make_lock(self) -> None:
        super()._make_lock()
        self._upkeep = Upkeep(self)

    def _replace(self, state: Snapshot) -> None:
        self._upkeep.abandon()
        super()._replace(state)

    def _tidied(self, state: Snapshot, written: int) -> Snapshot:
        """A small write to a large index does not wait for a pass over its vectors."""
        if state.wasteful or is_outgrown(state):
            live = state.id_map.live
            if live * self.space.dim < LARGE_VALUES or 8 * written > live:
                self._upkeep.abandon()
                return tidied(state)
            self._upkeep.begin()
        if self._is_searched and state.unsettled:
            self._is_searched = False
            return state.settled()  # So that no search has to.
        return state


def _first_allowed(scores: Floats, slots: Ids, skip: Codes, k: int) -> Hits:
    barred = (slots < 0) | are_set(skip, slots.ravel()).reshape(slots.shape)
    rows, first = np.arange(len(slots))[:, None], np.argsort(barred, 1, kind="stable")[:, :k]
    return scores[rows, first], np.where(barred[rows, first], -1, slots[rows, first])


def _narrowed(state: Snapshot, allowed: Allowed, queries: int) -> Snapshot:
    allowed.queries_served += queries
    worth_it = allowed.queries_served >= _QUERIES_TO_NARROW
    if allowed.narrowed is None and worth_it and len(allowed.slots) < 0.6 * state.partitions.count:
        partitions = state.partitions.only(state.id_map.clear_in(allowed.skip))
        allowed.narrowed = replace(state, partitions=partitions)
    return allowed.narrowed or state
