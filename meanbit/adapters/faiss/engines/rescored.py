"""An engine that shortlists in a native FAISS index, then rescores from a mapped file."""

import hashlib
import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import faiss
import numpy as np
from numpy.typing import ArrayLike

from meanbit.adapters.faiss.engines import first_pass
from meanbit.core import storage
from meanbit.core.arrays.ranges import Hits
from meanbit.core.checks import Codes, Floats, Ids, chunks
from meanbit.core.index.base import BaseIndex
from meanbit.core.index.filters import Allowed
from meanbit.core.index.folder import load_folder, save_folder
from meanbit.core.index.rows import Rows, Tuning
from meanbit.core.index.vector_file import Rescore, VectorFile, no_hits
from meanbit.core.recall.effort import Effort, candidates_for, least_effort, steps
from meanbit.core.space.space import Space

KIND, VERSION = "rescored FAISS index", 2
NATIVE_FILE = re.compile(r"codes-[0-9a-f]{32}\.faiss")

_SHARES = np.geomspace(0.004, 1, 20)


@dataclass(frozen=True, eq=False)
class _NativeRows(Rows):
    """`native` grows in place. A removed row stays in it, and is skipped, until a third are."""

    kind: str
    native: Any

    @property
    def floats(self) -> bool:
        return self.kind == first_pass.FLOAT_FLAT

    @property
    def wasteful(self) -> bool:
        live = self.id_map.live
        outgrown = self.kind == "binary-ivf" and first_pass.lists_for(live) >= 2 * self.native.nlist
        return outgrown or 2 * self.id_map.count > 3 * live + 256

    def codes(self, slots: Ids) -> Any:
        return first_pass.rows_of(self.native, slots)

    def _with_codes(self, codes: Any) -> Self:
        self.native.add(codes)
        return self

    def _with_live_codes(self) -> Self:
        codes = self.codes(self.id_map.live_slots())
        return replace(self, native=first_pass.filled(self.kind, codes))

    def effort(self, k: int) -> Effort:
        tuning, rows = self.tuning, self.id_map.live
        if self.floats:
            return Effort(k + 4)  # only to make up for rounding
        if tuning is None:
            # Where codes rank badly, Hamming distances say next to nothing.
            return Effort(max(2000, 50 * k, rows // (1 if self.space.shortlist_share else 25)))
        share = min(1.0, tuning.probed_share * max(1, k / tuning.k) ** 0.4)
        return Effort(candidates_for(tuning, k, rows, power=0.7, space=self.space), share)

    def cheapest(self, k: int, passes: Callable[[Effort], bool]) -> Effort:
        efforts = [Effort(count) for count in steps(k, self.id_map.live, 48)]
        # Large counts are slow to try, so the search stays under the first bound that passes.
        bound = next(filter(passes, efforts[16:-1:6]), efforts[-1])
        least = least_effort(efforts[: efforts.index(bound) + 1], passes)
        if self.kind != "binary-ivf":
            return least
        # Only shares that mean whole lists, or they would mean fewer rows once the lists multiply.
        count, lists = 3 * least.candidates // 2, self.native.nlist
        shares = (np.unique(np.ceil(_SHARES * lists)) / lists).tolist()
        return least_effort([Effort(count, share) for share in shares], passes)

    def _by_codes(self, queries: Floats, k: int, effort: Effort, skip: Codes) -> Hits:
        assert self.vectors is not None
        space, count, rows = self.space, effort.candidates, self.id_map.count
        wanted = self.id_map.clear_in(skip) if len(skip) else None
        among = rows if wanted is None else np.count_nonzero(wanted)
        filtered = among + len(self.outliers) < self.id_map.live

        def exactly(some: Floats) -> Hits:
            return self.exactly(some, k, np.flatnonzero(self.id_map.clear_in(skip)))

        if among // (2 if filtered else 1) <= count:
            return exactly(queries)
        prepared = space.prepare_queries(queries)
        asked = space.queries(queries) if self.floats else space.query_bits(queries)
        scores, slots = no_hits(len(queries), k)
        for part in chunks(len(queries), count):
            listed = first_pass.shortlist(self.native, asked[part], count, effort.share, wanted)
            scores[part], slots[part] = self.vectors.rescore(prepared[part], listed, k)
            # The allowed rows may all lie far from the lists or nodes that were visited.
            least = max(k, count // 4) if filtered else k
            if len(short := part.start + np.flatnonzero((listed >= 0).sum(1) < least)):
                scores[short], slots[short] = exactly(queries[short])
        return scores, slots


class Rescored(BaseIndex[_NativeRows]):
    """`kind` is a binary index of sign codes, or a flat one of `space.documents`."""

    reads_need_lock = True

    def __init__(self, space: Space, kind: str, rescore: Rescore = "float32") -> None:
        width = space.width if kind == first_pass.FLOAT_FLAT else space.code_bytes
        native = first_pass.filled(kind, np.empty((0, width), np.uint8))
        vectors = VectorFile.for_index(space, rescore)
        super().__init__(_NativeRows(kind, native, space=space, vectors=vectors))
        self.kind, self.file_name = kind, ""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        state, twin = self._state, type(self)(self.space, self._state.kind)
        id_map, vectors = deepcopy((state.id_map, state.vectors))
        native = self._deserialised(self._serialised())
        twin._state = replace(state, native=native, id_map=id_map, vectors=vectors)
        return twin

    @property
    def nbytes(self) -> int:
        native, id_map = self._state.native, self._state.id_map
        links = 4 * native.hnsw.neighbors.size() if self.kind == "binary-hnsw" else 0
        beside = {"binary-ivf": 8, "binary-hnsw": 12}.get(self._state.kind, 0)
        return int(native.ntotal * (native.code_size + beside) + links + id_map.nbytes)

    def _encode(self, rows: Floats) -> Any:
        return self.space.documents(rows) if self._state.floats else self.space.encode(rows)

    def _publish(self, state: _NativeRows, written: int) -> None:
        self._state = state  # The native index already has the rows, whatever fails next.
        super()._publish(state, written)

    def _search(
        self, state: _NativeRows, queries: Floats, k: int, effort: Effort, allowed: Allowed | None
    ) -> Hits:
        skip = state.id_map.dead if allowed is None else allowed.skip
        return state.search(queries, k, effort, skip)

    def tune(
        self, recall: float = 0.95, queries: ArrayLike | None = None, k: int = 10
    ) -> Tuning | None:
        return None if self._state.floats else self._tune(recall, queries, k)

    def take_tuning(self, other: Self) -> None:
        """It may not have seen all of these rows."""
        self._state = replace(self._state, tuning=other.tuning)
        self.keep_in_tune(self._state.id_map.count)

    def _serialised(self) -> Any:
        if self.kind == "binary-ivf":
            self._state.native.make_direct_map(False)
        write = faiss.serialize_index if self._state.floats else faiss.serialize_index_binary
        return write(self._state.native)

    def _deserialised(self, content: Any) -> Any:
        read = faiss.deserialize_index if self._state.floats else faiss.deserialize_index_binary
        return read(content)

    def write_folder(self, folder: Path, attachment: bytes) -> None:
        content, state = self._serialised(), self._state
        name, id_map = _file_name(content), state.id_map
        folder.mkdir(parents=True, exist_ok=True)
        storage.write_atomically(folder / name, content)
        arrays = {"ids": id_map.ids_of(np.arange(id_map.count))}
        saved = state.saved({"index": self.kind, "file": name}, arrays, attachment)
        self._state = replace(state, vectors=save_folder(folder, KIND, VERSION, saved))
        self.file_name = name

    @classmethod
    def load(cls, folder: Path) -> Self:
        space, settings, arrays, vectors = saved = load_folder(folder, KIND, VERSION)
        with storage.parsing(KIND):
            if vectors is None or not NATIVE_FILE.fullmatch(settings["file"]):
                raise ValueError("it does not name its files")
            expected, file = first_pass.CLASSES[settings["index"]], folder / settings["file"]
            engine = cls(space, settings["index"])
            try:
                content = np.fromfile(file, np.uint8)
                if _file_name(content) != file.name:
                    raise ValueError(f"the checksum of {file.name} does not match")
                native = engine._deserialised(content)
            except FileNotFoundError as error:
                raise storage.damaged(KIND, f"{file.name} is missing") from error
            except RuntimeError as error:
                raise ValueError(f"FAISS cannot read {file.name}") from error
            shape = (type(native), native.d, native.ntotal)
            if shape != (expected, engine._state.native.d, len(vectors)):
                raise ValueError(f"{file.name} does not fit the vectors")
            ids = storage.take(arrays, "ids", np.int64, len(vectors))
            state = replace(engine._state, native=native)
            engine._state, engine.attachment = state.restored(saved, ids)
        return engine


def _file_name(content: Any) -> str:
    return f"codes-{hashlib.sha256(content).hexdigest()[:32]}.faiss"
