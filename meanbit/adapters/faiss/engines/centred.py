"""Centred floats: one IndexPreTransform file that plain FAISS reads, and lengths beside it."""

import os
from collections.abc import Callable
from copy import copy
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np
from numpy.typing import NDArray

from meanbit.adapters.faiss.engines.first_pass import write_native
from meanbit.adapters.faiss.engines.protocol import Engine, from_score, refuse_unknown, to_score
from meanbit.adapters.faiss.plain.contents import (
    Contents,
    contents_of,
    load_plain,
    map_afresh,
    transforms_of,
)
from meanbit.adapters.faiss.plain.parts import copy_apart
from meanbit.adapters.faiss.stored.side_folder import side_folder
from meanbit.adapters.faiss.wrapper.numbering import selector_of
from meanbit.core import storage
from meanbit.core.arrays.ranges import Hits, Ranges
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats, Ids, check_k, chunks
from meanbit.core.errors import SpaceError
from meanbit.core.index import Tuning
from meanbit.core.index.saves import Saves
from meanbit.core.index.tuner import answered_sets
from meanbit.core.index.vector_file import VectorFile, no_hits
from meanbit.core.recall.effort import check_recall, least_effort, steps
from meanbit.core.recall.query_set import QuerySet, all_meet, tuning_queries
from meanbit.core.space.space import Space

_KIND, _VERSION = "centred FAISS index", 1
_STATE, _NEXT_STATE = "state", "state.next"
_BOOKKEEPING_BYTES = 160  # a row, roughly: its id and lengths, in two hash tables
_CORES = (faiss.IndexFlat, faiss.IndexHNSWFlat, faiss.IndexIVFFlat)
_HASH_WEIGHTS = np.uint64(0x9E3779B97F4A7C15) ** np.arange(1, 33, dtype=np.uint64)


class _Goal(NamedTuple):
    """What `tune` was asked for, and how many more rows may be written before it runs again."""

    recall: float
    queries: Floats | None
    k: int
    writes_left: int


def fits_one_file(space: Space) -> bool:
    """Whether plain FAISS can apply this Space: one mean for both sides, and nothing else."""
    return space.codec is None and space.invertible and space.query_mean is None


def has_state(path: Path) -> bool:
    return any((side_folder(path) / name).is_file() for name in (_STATE, _NEXT_STATE))


def _hashes(prepared: Floats) -> NDArray[np.uint64]:
    """Knows a row again after plain FAISS has moved it. Normalising mixes in every coordinate."""
    words = prepared[:, : len(_HASH_WEIGHTS)].view(np.uint32).astype(np.uint64)
    return np.asarray(words @ _HASH_WEIGHTS[: words.shape[1]])


def empty_like(source: Contents | None, space: Space, metric_type: int) -> Any:
    """An empty index of the source's kind and search effort, for centred vectors."""
    core = source.core if source else None
    if isinstance(core, faiss.IndexHNSW):
        graph = faiss.IndexHNSWFlat(space.dim, core.hnsw.nb_neighbors(1), metric_type)
        graph.hnsw.efConstruction = core.hnsw.efConstruction
        graph.hnsw.efSearch = core.hnsw.efSearch
        return graph
    if source and isinstance(core, faiss.IndexIVF) and len(source.ids) >= core.nlist:
        quantizer = faiss.IndexFlat(space.dim, metric_type)
        lists = faiss.IndexIVFFlat(quantizer, space.dim, core.nlist, metric_type)
        lists.nprobe, lists.cp.min_points_per_centroid = core.nprobe, 1
        lists.train(space.prepare(source.read(sample_rows(len(source.ids), 64 * core.nlist))))
        return lists
    return faiss.IndexFlat(space.dim, metric_type)


class CentredFloats(Engine):
    """An engine over a flat, HNSW or IVF index of `space.prepare(vectors)`."""

    space: Space
    rescore = "float32"

    def __init__(self, space: Space, core: Any) -> None:
        """`core` is empty, and trained if it needs to be."""
        self.space, self.saves = space, Saves()
        self._goal: _Goal | None = None
        self._owner: Any = None  # a loaded index frees its core when it goes
        self._lengths: dict[int, int] = {}  # by key: two float32 lengths, viewed as one int64
        self._hold(core, np.empty(0, np.int64))

    def _hold(self, core: Any, keys: Ids) -> None:
        self.core = self._index = core
        self._dead = 0
        if isinstance(core, faiss.IndexIVF):
            core.set_direct_map_type(faiss.DirectMap.Hashtable)
            return
        # An id map accepts only an empty index.
        count, core.ntotal = core.ntotal, 0
        self._index = faiss.IndexIDMap2(core)
        core.ntotal = self._index.ntotal = count
        faiss.copy_array_to_vector(keys, self._index.id_map)
        self._index.construct_rev_map()

    def __deepcopy__(self, memo: dict[int, Any]) -> "CentredFloats":
        twin = copy(self)
        twin._owner, twin._lengths, twin.saves = None, self._lengths.copy(), Saves()
        twin.core = twin._index = copy_apart(self.core)
        if self._index is self.core:
            map_afresh(twin.core)
        else:
            twin._hold(twin.core, faiss.vector_to_array(self._index.id_map))
            twin._dead = self._dead
        return twin

    def __len__(self) -> int:
        return len(self._lengths)

    @property
    def ids(self) -> Ids:
        return np.fromiter(self._lengths, np.int64, len(self))

    @property
    def nbytes(self) -> int:
        graph = self.core.hnsw.neighbors.size() if isinstance(self.core, faiss.IndexHNSW) else 0
        return int(self.core.ntotal * (4 * self.space.dim + _BOOKKEEPING_BYTES) + 4 * graph)

    def contains(self, ids: Ids) -> NDArray[np.bool_]:
        return np.array([key in self._lengths for key in ids.tolist()], np.bool_)

    def upsert(self, vectors: Floats, ids: Ids) -> None:
        self.remove(ids)
        for part in chunks(len(vectors), self.space.dim):
            self._index.add_with_ids(self.space.prepare(vectors[part]), ids[part])
            self._note(ids[part], self.space.lengths(vectors[part]))
        if (goal := self._goal) is not None:
            self._goal = goal._replace(writes_left=goal.writes_left - len(ids))
            if self._goal.writes_left <= 0:
                self.tune(goal.recall, goal.queries, goal.k)

    def _note(self, ids: Ids, lengths: Floats) -> None:
        pairs = np.ascontiguousarray(lengths, np.float32).view(np.int64).ravel()
        self._lengths.update(zip(ids.tolist(), pairs.tolist(), strict=True))

    def _lengths_of(self, ids: Ids) -> Floats:
        pairs = np.array([self._lengths[key] for key in ids.tolist()], np.int64)
        return pairs.view(np.float32).reshape(-1, 2)

    def remove(self, ids: Ids) -> int:
        ids = np.unique(ids[self.contains(ids)])
        if not len(ids):
            return 0
        if isinstance(self.core, faiss.IndexHNSW):
            # A graph cannot lose a node. Searches skip these, and saving rebuilds it.
            names = faiss.rev_swig_ptr(self._index.id_map.data(), self._index.ntotal)
            names[np.isin(names, ids)] = -1
            self._dead += len(ids)
        else:
            self._index.remove_ids(ids)
        for key in ids.tolist():
            del self._lengths[key]
        return len(ids)

    def reconstruct(self, ids: Ids) -> Floats:
        refuse_unknown(ids, self.contains(ids))
        return self.space.restore(self._index.reconstruct_batch(ids), self._lengths_of(ids))

    @property
    def effort(self) -> int | None:
        """nprobe or efSearch. None for a flat index, which is exact."""
        if isinstance(self.core, faiss.IndexHNSW):
            return int(self.core.hnsw.efSearch)
        return int(self.core.nprobe) if isinstance(self.core, faiss.IndexIVF) else None

    @effort.setter
    def effort(self, value: int) -> None:
        if isinstance(self.core, faiss.IndexHNSW):
            self.core.hnsw.efSearch = value
        elif isinstance(self.core, faiss.IndexIVF):
            self.core.nprobe = min(value, self.core.nlist)

    def _params(self, allow: Ids | None, effort: int | None) -> Any:
        chosen = {}
        if allow is not None:
            chosen["sel"] = selector_of(allow)
        elif self._dead:
            chosen["sel"] = faiss.IDSelectorNot(faiss.IDSelectorRange(-1, 0))
        # A filter leaves fewer hits among the same nodes or lists.
        share = 1.0 if allow is None else max(len(allow), 1) / max(len(self), len(allow), 1)
        effort = int((effort or self.effort or 1) / share)
        if isinstance(self.core, faiss.IndexHNSW):
            return faiss.SearchParametersHNSW(efSearch=min(effort, self.core.ntotal), **chosen)
        if isinstance(self.core, faiss.IndexIVF):
            return faiss.SearchParametersIVF(nprobe=min(effort, self.core.nlist), **chosen)
        return faiss.SearchParameters(**chosen) if chosen else None

    def search(
        self, queries: Floats, k: int, *, allow: Ids | None = None, candidates: int | None = None
    ) -> Hits:
        """`candidates` stands for `effort`."""
        asked = self.space.prepare_queries(queries)
        if not len(self):
            return no_hits(len(asked), k)
        found, ids = self._index.search(asked, k, params=self._params(allow, candidates))
        found[ids < 0] = 0
        scores = to_score(found, self.space.metric, self.core.metric_type)
        return np.where(ids < 0, np.float32(-np.inf), scores), ids

    def range_search(
        self, queries: Floats, threshold: float, *, allow: Ids | None = None
    ) -> Ranges:
        asked, metric_type = self.space.prepare_queries(queries), self.core.metric_type
        radius = from_score(threshold, self.space.metric, metric_type)
        params = self._params(allow, None) if len(self) else None
        offsets, found, ids = self._index.range_search(asked, radius, params=params)
        return offsets.astype(np.int64), to_score(found, self.space.metric, metric_type), ids

    def tune(self, recall: float = 0.95, queries: Any = None, k: int = 10) -> Tuning | None:
        """Raise nprobe or efSearch until the recall is met. They never fall below the source's."""
        if (least := self.effort) is None:
            return None
        recall, k = check_recall(recall), check_k(k)
        asked = tuning_queries(self.space, queries)
        keys, vectors = np.sort(self.ids), VectorFile.empty(self.space)
        for part in chunks(len(keys), self.space.dim):
            vectors = vectors.appended(self.reconstruct(keys[part]))
        sets = answered_sets(vectors, np.arange(len(keys)), asked, k)

        @cache
        def recalls(each: QuerySet, effort: int) -> Any:
            found = self.search(each.queries, k + each.extra, candidates=effort)[1]
            slots = np.where(found < 0, -1, np.searchsorted(keys, found))
            prepared = self.space.prepare_queries(each.queries)
            return each.recalls(*vectors.rescore(prepared, slots, k + each.extra))

        most = getattr(self.core, "nlist", min(len(keys), 4096))
        least = least_effort(steps(least, most, 24), all_meet(sets, recalls, recall))
        reached = float(recalls(sets[0], least).mean())
        self.effort, self._goal = least, _Goal(recall, asked, k, max(256, len(keys) // 4))
        return Tuning(max(k, least), 1.0, reached, recall, k, len(keys), asked is not None)

    def take_tuning(self, other: "CentredFloats") -> None:
        """It may not have seen all of these rows."""
        if other.effort is not None:
            self.effort = other.effort
        if (goal := other._goal) is not None and len(self):
            self.tune(goal.recall, goal.queries, goal.k)

    def relabel(self, new_ids: Callable[[Ids], Ids]) -> None:
        """Change every key, keeping their order."""
        keys = self.ids
        if isinstance(self.core, faiss.IndexIVF):
            self._rebuild(new_ids)
        elif self.core.ntotal:
            names = faiss.rev_swig_ptr(self._index.id_map.data(), self._index.ntotal)
            names[:] = new_ids(names)
            self._index.construct_rev_map()
        self._lengths = dict(zip(new_ids(keys).tolist(), self._lengths.values(), strict=True))

    def _rebuild(self, new_ids: Callable[[Ids], Ids]) -> None:
        keys = np.sort(self.ids)
        prepared = self._index.reconstruct_batch(keys)
        self._index.reset()
        self._index.add_with_ids(prepared, new_ids(keys))
        self._dead = 0

    def save(self, path: Path, attachment: bytes = b"", *, positional: bool = False) -> None:
        """With `positional`, ids from 0 up are saved with no id map, so that plain `add` works."""
        keys = np.sort(self.ids)
        mapped = self._index is not self.core
        positional &= mapped and keys.max(initial=-1) == len(keys) - 1
        if self._dead or (
            positional and not np.array_equal(faiss.vector_to_array(self._index.id_map), keys)
        ):
            self._rebuild(lambda same: same)
        hashes = [
            _hashes(self._index.reconstruct_batch(keys[part]))
            for part in chunks(len(keys), self.space.dim)
        ]
        arrays: dict[str, Any] = {
            "space": np.frombuffer(self.space.to_bytes(), np.uint8),
            "attachment": np.frombuffer(attachment, np.uint8),
            "ids": keys,
            "hashes": np.concatenate([np.empty(0, np.uint64), *hashes]),
            "lengths": self._lengths_of(keys),
        }
        if (goal := self._goal) is not None:
            arrays["goal"] = np.array([goal.recall, goal.k, max(0, goal.writes_left)], np.float64)
            if goal.queries is not None:
                arrays["tuning_queries"] = goal.queries
        # Until the rename, a reader finds both states and takes the one that fits the file.
        side = side_folder(path)
        side.mkdir(parents=True, exist_ok=True)
        storage.write_atomically(side / _NEXT_STATE, storage.pack(_KIND, _VERSION, {}, arrays))
        write_native(self._behind_chain(self.core if positional else self._index), path)
        os.replace(side / _NEXT_STATE, side / _STATE)
        storage.sync_folder(side)

    def _behind_chain(self, index: Any) -> Any:
        centring = faiss.CenteringTransform(self.space.dim)
        faiss.copy_array_to_vector(np.array(self.space.mean, np.float32), centring.mean)
        centring.is_trained = True
        outer = faiss.IndexPreTransform(faiss.NormalizationTransform(self.space.dim), index)
        outer.prepend_transform(centring)
        outer.prepend_transform(faiss.NormalizationTransform(self.space.dim))
        return outer

    @classmethod
    def load(cls, path: Path) -> "CentredFloats":
        states = _read_states(path)
        outer = load_plain(path)
        chain = transforms_of(outer) if isinstance(outer, faiss.IndexPreTransform) else []
        centred = len(chain) == 3 and isinstance(chain[1], faiss.CenteringTransform)
        mean = faiss.vector_to_array(chain[1].mean) if centred else np.empty(0)
        states = [(space, arrays) for space, arrays in states if np.array_equal(space.mean, mean)]
        if not states:
            raise SpaceError(
                f"{path} was not centred with the Space in {side_folder(path)}. Restore the two "
                "from one backup, or remove that folder if the file is now a plain index"
            )
        contents = contents_of(outer.index, owned=True)
        inner = faiss.downcast_index(outer.index)
        mapped_lists = isinstance(contents.core, faiss.IndexIVF) != isinstance(
            inner, faiss.IndexIVF
        )
        if not isinstance(contents.core, _CORES) or mapped_lists or contents.core.d != len(mean):
            raise storage.damaged(
                _KIND, f"it holds a {type(inner).__name__} that meanbit did not write"
            )
        ids = contents.ids
        parts = [np.arange(p.start, p.stop) for p in chunks(len(ids), contents.dim)]
        hashes = np.concatenate(
            [np.empty(0, np.uint64), *(_hashes(contents.read(p)) for p in parts)]
        )
        order = np.argsort(ids)
        fitting = [
            (space, arrays)
            for space, arrays in states
            if np.array_equal(arrays["ids"], ids[order])
            and np.array_equal(arrays["hashes"], hashes[order])
        ]
        space, arrays = (fitting or states)[0]
        engine = cls(space, faiss.IndexFlat(space.dim))
        engine.attachment = arrays["attachment"].tobytes()
        engine._owner, engine._goal = outer, _read_goal(space, arrays)
        engine._hold(contents.core, ids)
        if fitting:
            engine._note(arrays["ids"], arrays["lengths"])
            return engine
        # Plain FAISS has changed the file. Rows that it added come back with length 1.
        known = dict(zip(arrays["hashes"].tolist(), arrays["lengths"], strict=True))
        for rows in parts:
            lengths = space.lengths(space.restore(contents.read(rows), None))
            for place, row_hash in enumerate(hashes[rows].tolist()):
                lengths[place] = known.get(row_hash, lengths[place])
            engine._note(ids[rows], lengths)
        return engine


def _read_goal(space: Space, arrays: storage.Arrays) -> _Goal | None:
    if "goal" not in arrays:
        return None
    with storage.parsing(_KIND):
        recall, k, writes_left = storage.take(arrays, "goal", np.float64, 3).tolist()
        queries = tuning_queries(space, arrays.get("tuning_queries"))
        return _Goal(check_recall(recall), queries, check_k(int(k)), int(writes_left))


def _read_states(path: Path) -> list[tuple[Space, storage.Arrays]]:
    states = []
    # In this order, a rename between the two reads cannot hide the newer state.
    for name in (_NEXT_STATE, _STATE):
        try:
            content = (side_folder(path) / name).read_bytes()
        except FileNotFoundError:
            continue
        _, arrays = storage.unpack(_KIND, _VERSION, content)
        with storage.parsing(_KIND):
            count = len(storage.take(arrays, "ids", np.int64, None))
            storage.take(arrays, "hashes", np.uint64, count)
            storage.take(arrays, "lengths", np.float32, count, 2)
            storage.take(arrays, "attachment", np.uint8, None)
            states.append((Space.from_bytes(arrays["space"].tobytes()), arrays))
    return states
