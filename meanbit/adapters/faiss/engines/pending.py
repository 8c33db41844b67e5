"""The first vectors of a stream, searched exactly until there are enough to fit a Space."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanbit.adapters.faiss.engines.choice import folder_engine
from meanbit.adapters.faiss.engines.protocol import Engine
from meanbit.adapters.faiss.migration.costs import BINARY_INDEXES
from meanbit.core import storage
from meanbit.core.arrays.exact import ExactSearch, similarity, unit
from meanbit.core.arrays.ranges import Hits, Ranges, range_by_search
from meanbit.core.checks import Floats, Ids, as_ids, check_choice
from meanbit.core.index.folder import MANIFEST
from meanbit.core.index.id_map import with_room
from meanbit.core.index.saves import Saves
from meanbit.core.index.vector_file import no_hits
from meanbit.core.space.freezing import FreezeSchedule
from meanbit.core.space.pending import PendingSpace

KIND, VERSION = "stream", 1


class PendingEngine(Engine):
    """`kind` and `rescore` are those of the engine that takes over."""

    space: PendingSpace
    rescore: Any = None

    def __init__(self, space: PendingSpace, kind: str | None, rescore: Any) -> None:
        self.space, self.kind, self.rescore, self.saves = space, kind, rescore, Saves()
        self._rows: dict[int, int] = {}
        self._vectors: Floats = np.empty((0, space.dim), np.float32)
        self._used, self._schedule = 0, FreezeSchedule(space)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def ids(self) -> Ids:
        return self._held()[0]

    @property
    def nbytes(self) -> int:
        return self._vectors.nbytes

    def _held(self) -> tuple[Ids, Ids, Floats]:
        ids, rows = (np.fromiter(each, np.int64) for each in (self._rows, self._rows.values()))
        return ids, rows, self._vectors[: self._used]

    def contains(self, ids: Ids) -> NDArray[np.bool_]:
        return np.array([each in self._rows for each in ids.tolist()], np.bool_)

    def upsert(self, vectors: Floats, ids: Ids) -> None:
        if self._used > 2 * len(self._rows) + 256:
            self._vectors = self._vectors[list(self._rows.values())]
            self._rows = {each: row for row, each in enumerate(self._rows)}
            self._used = len(self._rows)
        start, stop = self._used, self._used + len(vectors)
        self._vectors = with_room(self._vectors, start, stop)
        self._vectors[start:stop], self._used = vectors, stop
        self._rows.update(zip(ids.tolist(), range(start, stop), strict=True))

    def remove(self, ids: Ids) -> int:
        return sum(self._rows.pop(each, None) is not None for each in ids.tolist())

    def reconstruct(self, ids: Ids) -> Floats:
        return self._vectors[[self._rows[each] for each in ids.tolist()]]

    def search(
        self, queries: Floats, k: int, *, allow: Ids | None = None, candidates: int | None = None
    ) -> Hits:
        ids, rows, vectors = self._held()
        if allow is not None:
            allowed = np.isin(ids, allow)
            ids, rows = ids[allowed], rows[allowed]
        exact = ExactSearch(queries, k, self._score).add(vectors[rows])
        scores, found = no_hits(len(queries), k)
        held = exact.rows.shape[1]
        scores[:, :held], found[:, :held] = exact.scores, ids[exact.rows]
        return scores, found

    def _score(self, queries: Floats, vectors: Floats) -> Floats:
        """With no mean yet, centred scores are the plain cosine."""
        if self.space.scores == "centred":
            queries, vectors = unit(queries), unit(vectors)
        return similarity(queries, vectors, self.space.metric)

    def range_search(
        self, queries: Floats, threshold: float, *, allow: Ids | None = None
    ) -> Ranges:
        return range_by_search(
            lambda some, k: self.search(some, k, allow=allow), queries, threshold, len(self)
        )

    def tune(self, recall: float = 0.95, queries: Any = None, k: int = 10) -> None:
        """The search is exact."""

    def frozen_if_ready(self) -> Engine:
        """The engine that serves from now on: this one, or its successor with every vector."""
        if len(self) < max(self._schedule.next_attempt(len(self)), self.space.min_rows):
            return self
        ids, rows, vectors = self._held()
        vectors = vectors[rows]
        # The rows are in order, so earlier attempts need not be saved.
        if not self._schedule.attempt(len(self), vectors, vectors):
            return self
        engine = folder_engine(self.space.fit(vectors), self.kind, self.rescore)
        engine.upsert(vectors, ids)
        if self.rescore:
            engine.tune()  # From now on it keeps itself in tune.
        return engine

    def write_folder(self, folder: Path, attachment: bytes) -> None:
        ids, rows, vectors = self._held()
        settings = {"pending": self.space.to_json(), "index": self.kind, "rescore": self.rescore}
        arrays: storage.Arrays = {
            "ids": ids,
            "vectors": vectors[rows],
            "attachment": np.frombuffer(attachment, np.uint8),
        }
        folder.mkdir(parents=True, exist_ok=True)
        storage.write_atomically(folder / MANIFEST, storage.pack(KIND, VERSION, settings, arrays))

    @classmethod
    def load(cls, folder: Path) -> "PendingEngine":
        settings, arrays = storage.unpack(KIND, VERSION, (folder / MANIFEST).read_bytes())
        with storage.parsing(KIND):
            check_choice("index", settings["index"], (None, *BINARY_INDEXES))
            check_choice("rescore", settings["rescore"], (None, "float32", "float16", "int8"))
            engine = cls(
                PendingSpace.from_json(settings["pending"]), settings["index"], settings["rescore"]
            )
            ids = as_ids(storage.take(arrays, "ids", np.int64, None), unique=True)
            vectors = storage.take(arrays, "vectors", np.float32, len(ids), engine.space.dim)
            if len(ids):
                engine.upsert(engine.space.check(vectors), ids)
            engine.attachment = storage.take(arrays, "attachment", np.uint8, None).tobytes()
        return engine
