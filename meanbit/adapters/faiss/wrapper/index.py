"""An upgraded index with the methods, ids and scores of a FAISS index."""

from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import replace
from typing import Any

import faiss
import numpy as np
from numpy.typing import ArrayLike, NDArray

from meanbit.adapters.faiss.engines.centred import CentredFloats
from meanbit.adapters.faiss.engines.pending import PendingEngine
from meanbit.adapters.faiss.engines.protocol import Engine, from_score, refuse_unknown, to_score
from meanbit.adapters.faiss.plain.contents import contents_of
from meanbit.adapters.faiss.wrapper.numbering import Numbering, SelectorProbe, selector_in
from meanbit.adapters.shared_lock import SharedLock
from meanbit.core.analysis.drift import DriftMonitor
from meanbit.core.checks import Floats, Ids, as_ids, check_k, chunks
from meanbit.core.errors import InputError
from meanbit.core.index import Index, Tuning
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.space import Space

_FLOAT_MAX = np.finfo(np.float32).max
_MAX_KEY = 2**63 - 1


class UpgradedIndex:
    """Made by `wrap` or `read_index`. It takes original vectors and is safe among threads.

    It passes for a `faiss.Index`, but holds no pointer for FAISS's own functions to follow. So
    `faiss.write_index` refuses it, instead of saving an inner index without its Space.
    """

    is_trained = True

    def __init__(
        self, engine: Engine, metric_type: int, numbering: Numbering, next_key: int | None = None
    ) -> None:
        self.engine, self.metric_type, self.numbering = engine, metric_type, numbering
        self.next_key = max(next_key or 0, int(engine.ids.max(initial=-1)) + 1)
        self.labels: dict[int, str] = {}
        """The text id of each id, if the source was a file with text ids."""
        self.monitor: DriftMonitor | None = None
        self.name = "index"
        self.lock = SharedLock()
        self.saves = engine.saves
        self._writes = 0
        self._probe: tuple[int, SelectorProbe] | None = None

    def _reading(self) -> AbstractContextManager[None]:
        return self.lock.shared() if self.engine.reads_need_lock else nullcontext()

    @property
    def space(self) -> Space | PendingSpace:
        space: Space | PendingSpace = self.engine.space
        return space

    @property
    def d(self) -> int:
        return self.space.dim

    @property
    def ntotal(self) -> int:
        return len(self.engine)

    @property
    def ids(self) -> Ids:
        """The ids of all vectors."""
        with self._reading():
            return self._ids()

    def _ids(self) -> Ids:
        return self.numbering.ids(np.sort(self.engine.ids))

    @property
    def next_id(self) -> int:
        """The id that `add` gives next."""
        return int(self.numbering.ids(np.array([self.next_key]))[0])

    @property
    def nbytes(self) -> int:
        """What is held in RAM."""
        return self.engine.nbytes + 2 * self.numbering.removed.nbytes

    def __repr__(self) -> str:
        return f"UpgradedIndex(ntotal={self.ntotal}, space={self.space!r})"

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return faiss.Index

    def __deepcopy__(self, memo: dict[int, Any]) -> "UpgradedIndex":
        with self.lock:
            memo[id(self.space)] = self.space
            engine = deepcopy(self.engine, memo)
            twin = UpgradedIndex(engine, self.metric_type, self.numbering, self.next_key)
            twin.labels, twin.monitor, twin.name = self.labels.copy(), self.monitor, self.name
            twin.saves.inherit(self.saves)
        return twin

    def train(self, x: ArrayLike) -> None:
        """Nothing to do: the Space is the training."""

    def _checked(self, x: ArrayLike, name: str = "vectors") -> Floats:
        if isinstance(x, np.ndarray) and x.shape == (0, self.d):
            return np.empty((0, self.d), np.float32)
        return self.space.check(x, name)

    def add(self, x: ArrayLike) -> None:
        """Append under the next ids: from `ntotal` on, or past every id that was ever kept."""
        vectors = self._checked(x)
        with self.lock:
            if self.next_key + len(vectors) > _MAX_KEY:
                raise InputError("no larger ids are left. Use add_with_ids")
            self._put(vectors, self.next_key + np.arange(len(vectors)))

    def add_with_ids(self, x: ArrayLike, ids: ArrayLike) -> None:
        """Add under new ids. From then on, a removal leaves other ids as they are."""
        with self.lock:
            checked = as_ids(ids)
            if (taken := self.contains(checked)).any():
                row = taken.argmax()
                raise InputError(
                    f"ids: row {row} is a duplicate of id {checked[row]}, which is in the index. "
                    "Call upsert to replace it"
                )
            self.upsert(x, checked)
            self.keep_ids()

    def keep_ids(self) -> None:
        """From now on, a removal leaves other ids as they are."""
        with self.lock:
            if self.numbering.renumbers:
                self.numbering = replace(self.numbering, renumbers=False)

    def make_keys_ids(self) -> None:
        """Before a save to a file that plain FAISS reads, and which so must hold the ids."""
        if len(self.numbering.removed) and isinstance(self.engine, CentredFloats):
            self.engine.relabel(self.numbering.ids)
            self.next_key, self.numbering = self.next_id, Numbering(self.numbering.renumbers)

    def upsert(self, x: ArrayLike, ids: ArrayLike) -> None:
        """Add, or replace the vectors of ids that exist."""
        vectors = self._checked(x)
        with self.lock:
            self._put(vectors, self.numbering.keys(as_ids(ids, len(vectors), unique=True)))

    def _put(self, vectors: Floats, keys: Ids) -> None:
        if not len(keys):
            return
        self.engine.upsert(vectors, keys)
        self.next_key = max(self.next_key, int(keys.max()) + 1)
        self._writes += 1
        if isinstance(self.engine, PendingEngine):
            self.engine = self.engine.frozen_if_ready()
        elif self.monitor is not None:
            self.monitor.observe_writes(self.engine.space, vectors, source=self.name)

    def contains(self, ids: ArrayLike) -> NDArray[np.bool_]:
        """For each id, whether it is there."""
        return self.engine.contains(self.numbering.keys(as_ids(ids)))

    def remove_ids(self, x: Any) -> int:
        """Remove ids, or those of a selector. If the source was flat, later ids close up."""
        with self.lock:
            keys = self.discard(x)
            old, self.numbering = self.numbering, self.numbering.without(keys)
            if self.labels and old.renumbers:
                moved = self.numbering.ids(old.keys(as_ids(list(self.labels))))
                self.labels = dict(zip(moved.tolist(), self.labels.values(), strict=True))
            self._writes += 1
            return len(keys)

    def discard(self, x: Any) -> Ids:
        """Remove without renumbering, and return the engine's keys that went."""
        with self.lock:
            ids = self._members(x) if isinstance(x, faiss.IDSelector) else _without_padding(x)
            keys = self.numbering.keys(np.unique(ids))
            keys = keys[self.engine.contains(keys)]
            if len(keys):
                self.engine.remove(keys)
                self._writes += 1
                for gone in ids.tolist() if self.labels else ():
                    self.labels.pop(gone, None)
            return keys

    def reset(self) -> None:
        """Remove every vector, and keep the Space."""
        with self.lock:
            self.discard(self.ids)
            self.numbering, self.next_key = Numbering(self.numbering.renumbers), 0

    def merge_from(self, other: Any, add_id: int = 0) -> None:
        """Move every vector of a plain or upgraded index into this one."""
        if other is self:
            raise InputError("an index cannot be merged into itself")
        if isinstance(other, UpgradedIndex):
            ids, vectors, labels = other.ids, other.reconstruct_batch(other.ids), other.labels
        else:
            contents, labels = contents_of(other), {}
            ids, vectors = contents.ids, contents.read(np.arange(len(contents.ids)))
        with self.lock:
            if self.numbering.renumbers and not add_id:
                given = self.next_id + np.arange(len(ids))
                self.add(vectors)
            else:
                self.add_with_ids(vectors, given := ids + add_id)
            pairs = zip(ids.tolist(), given.tolist(), strict=True)
            self.labels.update((new, labels[old]) for old, new in pairs if old in labels)
        other.reset()

    def _members(self, selector: Any) -> Ids:
        writes, cached = self._writes, self._probe
        if cached is None or cached[0] != writes:
            cached = self._probe = (writes, SelectorProbe(self._ids()))
        return cached[1].members(selector)

    def _allowed(self, params: Any, allow: ArrayLike | None, numbering: Numbering) -> Ids | None:
        ids = None if allow is None else _without_padding(allow)
        if (selector := selector_in(params)) is not None:
            members = self._members(selector)
            ids = members if ids is None else np.intersect1d(ids, members)
        return None if ids is None else numbering.keys(ids)

    def search(
        self,
        x: ArrayLike,
        k: int,
        *,
        params: Any = None,
        allow: ArrayLike | None = None,
        candidates: int | None = None,
        D: Floats | None = None,
        I: Ids | None = None,  # noqa: E741
    ) -> tuple[Floats, Ids]:
        """FAISS's (D, I), best first, with short rows padded by the id -1.

        Of `params`, only the selector is used. `allow` is a quicker way to give a list of ids.
        """
        queries = self._checked(x, "queries")
        if not len(queries):
            return np.empty((0, check_k(k)), np.float32), np.empty((0, k), np.int64)
        with self._reading():
            engine, numbering = self.engine, self.numbering
            allowed = self._allowed(params, allow, numbering)
            scores, keys = engine.search(queries, check_k(k), allow=allowed, candidates=candidates)
        if self.monitor is not None and isinstance(engine.space, Space):
            for row in scores:
                self.monitor.observe_results(engine.space, row, source=self.name)
        found = from_score(scores, engine.space.metric, self.metric_type)
        found, ids = np.minimum(np.maximum(found, -_FLOAT_MAX), _FLOAT_MAX), numbering.ids(keys)
        if D is not None:
            D[:], found = found, D
        if I is not None:
            I[:], ids = ids, I
        return found, ids

    def range_search(
        self, x: ArrayLike, thresh: float, *, params: Any = None, allow: ArrayLike | None = None
    ) -> tuple[NDArray[np.uint64], Floats, Ids]:
        """FAISS's (lims, D, I): inner products above `thresh`, or squared distances below it."""
        queries = self._checked(x, "queries")
        if np.isnan(thresh):
            raise InputError("the threshold is NaN. Give a score or a squared distance")
        if not len(queries):
            return np.zeros(1, np.uint64), np.empty(0, np.float32), np.empty(0, np.int64)
        least = to_score(float(thresh), self.space.metric, self.metric_type)
        least = min(max(least, -float(_FLOAT_MAX)), float(_FLOAT_MAX))
        with self._reading():
            engine, numbering = self.engine, self.numbering
            allowed = self._allowed(params, allow, numbering)
            offsets, scores, keys = engine.range_search(queries, least, allow=allowed)
        # FAISS leaves out a score that equals the threshold.
        kept = scores > least
        lims = np.concatenate([[0], np.cumsum(kept)])[offsets].astype(np.uint64)
        found = from_score(scores[kept], engine.space.metric, self.metric_type)
        return lims, found, numbering.ids(keys[kept])

    def assign(self, x: ArrayLike, k: int) -> Ids:
        return self.search(x, k)[1]

    def search_and_reconstruct(
        self, x: ArrayLike, k: int, *, params: Any = None
    ) -> tuple[Floats, Ids, Floats]:
        with self.lock:
            found, ids = self.search(x, k, params=params)
            vectors = np.full((*ids.shape, self.d), np.nan, np.float32)
            vectors[ids >= 0] = self.reconstruct_batch(ids[ids >= 0])
        return found, ids, vectors

    def reconstruct(self, key: int) -> Floats:
        """The original vector of one id."""
        vector: Floats = self.reconstruct_batch([key])[0]
        return vector

    def reconstruct_n(self, n0: int = 0, ni: int = -1) -> Floats:
        count = self.ntotal - n0 if ni == -1 else ni
        if count > self.ntotal:
            raise InputError(f"{count} vectors were asked for, and the index has {self.ntotal}")
        return self.reconstruct_batch(n0 + np.arange(count))

    def reconstruct_batch(self, key: ArrayLike) -> Floats:
        ids = as_ids(key)
        vectors = np.empty((len(ids), self.d), np.float32)
        with self._reading():
            keys = self.numbering.keys(ids)
            refuse_unknown(ids, self.engine.contains(keys))
            for part in chunks(len(keys), self.d):
                vectors[part] = self.engine.reconstruct(keys[part])
        return vectors

    def tune(
        self, recall: float = 0.95, queries: ArrayLike | None = None, k: int = 10
    ) -> Tuning | None:
        """Measure the least effort that reaches this recall. None if the search is exact."""
        with self.lock:
            if not self.ntotal:
                raise InputError("the index is empty. Add vectors before tuning")
            tuning = self.engine.tune(recall=recall, queries=queries, k=k)
            self.saves.note_tuning()
            return tuning


def over_index(index: Index) -> UpgradedIndex:
    metric_type = faiss.METRIC_L2 if index.space.metric == "euclid" else faiss.METRIC_INNER_PRODUCT
    return UpgradedIndex(index, metric_type, Numbering(renumbers=False))


def _without_padding(values: ArrayLike) -> Ids:
    """Ids that may come straight from a search, whose padding is -1."""
    ids = np.asarray(list(values) if isinstance(values, set) else values).ravel()
    return as_ids(ids[ids != -1])
