"""An engine that shortlists in a native FAISS index, then rescores from a mapped file."""

import hashlib
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import faiss
import numpy as np
from numpy.typing import ArrayLike, NDArray

from meanbit.adapters.faiss.engines import first_pass
from meanbit.core import storage
from meanbit.core.arrays.ranges import Hits, Ranges, range_by_search
from meanbit.core.checks import Floats, Ids, as_ids, check_count, check_k, chunks
from meanbit.core.index import Tuning, tuner
from meanbit.core.index.folder import Saved, load_folder, save_folder
from meanbit.core.index.format import read_tuning
from meanbit.core.index.id_map import MAX_ROWS, IdMap
from meanbit.core.index.vector_file import Rescore, VectorFile, no_hits
from meanbit.core.recall.effort import (
    Effort,
    check_recall,
    meets,
    scaled_candidates,
    smallest_setting,
)
from meanbit.core.recall.guard import Watch
from meanbit.core.recall.query_set import QuerySet, trial_queries, trials
from meanbit.core.space.space import Space

KIND, VERSION = "rescored FAISS index", 1
NATIVE_FILE = re.compile(r"codes-[0-9a-f]{32}\.faiss")

_SHARES = np.geomspace(0.004, 1, 20)


class Rescored:
    """`kind` is a binary index of sign codes, or a flat one of `space.documents`.

    A removed row stays in the native index, and is skipped, until a third of the rows are dead.
    """

    def __init__(self, space: Space, kind: str, rescore: Rescore = "float32") -> None:
        self.space, self.kind, self.attachment = space, kind, b""
        self.tuning: Tuning | None = None
        self.file_name, self._watch = "", Watch()
        self._floats = kind == first_pass.FLOAT_FLAT
        empty = np.empty((0, space.width if self._floats else space.code_bytes), np.uint8)
        self._native = first_pass.filled(kind, empty)
        self._id_map, self._vectors = IdMap(), VectorFile.empty(space, rescore)
        # Slots far outside the sample. Every search scores them, whatever their codes say.
        self._outliers: Ids = np.zeros(0, np.int64)

    def __len__(self) -> int:
        return self._id_map.live

    @property
    def rescore(self) -> Rescore:
        return self._vectors.kind

    @property
    def ids(self) -> Ids:
        id_map = self._id_map
        return id_map.ids_of(id_map.live_slots())

    @property
    def nbytes(self) -> int:
        native = self._native
        links = 4 * native.hnsw.neighbors.size() if self.kind == "binary-hnsw" else 0
        beside = {"binary-ivf": 8, "binary-hnsw": 12}.get(self.kind, 0)
        return int(native.ntotal * (native.code_size + beside) + links + self._id_map.nbytes)

    def contains(self, ids: Ids) -> NDArray[np.bool_]:
        return self._id_map.find(ids) >= 0

    def upsert(self, vectors: Floats, ids: Ids) -> None:
        rows = self.space.documents(vectors) if self._floats else self.space.encode(vectors)
        stored, old = self._vectors.appended(vectors), self._id_map.find(ids)
        far = [self.space.transform.outliers(vectors[part]) for part in chunks(*vectors.shape)]
        self._native.add(rows)
        self._outliers = np.append(
            self._outliers, self._id_map.count + np.flatnonzero(np.hstack(far))
        )
        self._id_map, self._vectors = self._id_map.without(old[old >= 0]).appended(ids), stored
        self._tidy()
        self._keep_in_tune(len(ids))

    def remove(self, ids: Ids) -> int:
        slots = self._id_map.present(ids)
        self._id_map = self._id_map.without(slots)
        self._tidy()
        return len(slots)

    def _tidy(self) -> None:
        id_map = self._id_map
        outgrown = (
            self.kind == "binary-ivf"
            and first_pass.lists_for(id_map.live) >= 2 * self._native.nlist
        )
        if outgrown or 2 * id_map.count > 3 * id_map.live + 256:
            live = id_map.live_slots()
            native = first_pass.filled(self.kind, first_pass.rows_of(self._native, live))
            vectors = self._vectors if id_map.live == id_map.count else self._vectors.only(live)
            self._native, self._vectors = native, vectors
            self._outliers = np.flatnonzero(np.isin(live, self._outliers))
            self._id_map = IdMap.of(id_map.ids_of(live), 0)

    def _keep_in_tune(self, written: int) -> None:
        old = self.tuning
        # Real queries are not kept. Then the guard alone follows growth.
        if old and not old.real_queries and len(self) >= 2 * old.rows:
            usual, new = self.effort(old.k), self.tune(old.target, None, old.k)
            self.tuning = new and tuner.not_lowered(new, old, usual)
        tuning = self.tuning
        if tuning and (
            runs := tuner.new_rows(self._watch, self._vectors, self._id_map, written, tuning)
        ):
            usual = self.effort(tuning.k)
            self.tuning = tuner.raised(self.space, runs, tuning, usual, self._search, len(self))

    def take_tuning(self, other: "Rescored") -> None:
        """It may not have seen all of these rows."""
        self.tuning = other.tuning
        self._keep_in_tune(self._id_map.count)

    def reconstruct(self, ids: Ids) -> Floats:
        return self._vectors.read(self._id_map.find(ids))

    def codes(self, ids: Ids) -> Any:
        return first_pass.rows_of(self._native, self._id_map.find(ids))

    def release(self) -> None:
        self._vectors.release()

    def effort(self, k: int) -> Effort:
        """Candidates to rescore, and the share of lists to probe."""
        if self._floats:
            return Effort(k + 4)  # only to make up for rounding
        tuning = self.tuning
        lopsided = self.space.shortlist_share > 0  # Hamming distances then say next to nothing.
        if tuning is None:
            return Effort(max(2000, 50 * k, len(self) // (1 if lopsided else 25)))
        wider, growth = k / tuning.k, len(self) / tuning.rows
        candidates = scaled_candidates(tuning.candidates, wider, growth, 1 if lopsided else 0.7)
        return Effort(max(k, candidates), min(1.0, tuning.probed_share * max(1, wider**0.4)))

    def search(
        self, queries: Floats, k: int, *, allow: Ids | None = None, candidates: int | None = None
    ) -> Hits:
        effort = self.effort(k)
        if candidates is not None:
            count = check_count("candidates", candidates, 1, MAX_ROWS)
            effort = Effort(max(k, count), effort.share)
        among = None if allow is None else self._id_map.present(allow)
        scores, slots = self._search(queries, k, effort, among)
        return scores, self._id_map.ids_of(slots)

    def _search(self, queries: Floats, k: int, effort: Effort, among: Ids | None = None) -> Hits:
        count, share = effort.candidates, effort.share
        id_map, vectors, prepared = self._id_map, self._vectors, self.space.prepare_queries(queries)
        wanted = None
        if among is not None:
            wanted = np.zeros(id_map.count, np.bool_)
            wanted[among] = True
        elif id_map.live < id_map.count or len(self._outliers):
            wanted = id_map.alive()
        outliers = self._outliers
        if wanted is not None:
            outliers = outliers[wanted[outliers]]
            wanted[outliers] = False

        def exactly(some: Floats) -> Hits:
            return vectors.search_exactly(some, id_map.live_slots() if among is None else among, k)

        if (id_map.live if among is None else len(among) // 2) - len(outliers) <= count:
            return exactly(prepared)
        asked = self.space.queries(queries) if self._floats else self.space.query_bits(queries)
        scores, slots = no_hits(len(queries), k)
        for part in chunks(len(queries), count + len(outliers)):
            listed = first_pass.shortlist(self._native, asked[part], count, share, wanted)
            every = (
                np.hstack([listed, np.tile(outliers, (len(listed), 1))])
                if len(outliers)
                else listed
            )
            scores[part], slots[part] = vectors.rescore(prepared[part], every, k)
            # The allowed rows may all lie far from the lists or nodes that were visited.
            least = k if among is None else max(k, count // 4)
            if len(short := part.start + np.flatnonzero((listed >= 0).sum(1) < least)):
                scores[short], slots[short] = exactly(prepared[short])
        return scores, slots

    def range_search(
        self, queries: Floats, threshold: float, *, allow: Ids | None = None
    ) -> Ranges:
        return range_by_search(
            lambda some, k: self.search(some, k, allow=allow), queries, threshold, len(self)
        )

    def tune(
        self, recall: float = 0.95, queries: ArrayLike | None = None, k: int = 10
    ) -> Tuning | None:
        if self._floats:
            return None
        recall, k = check_recall(recall), check_k(k)
        asked = trial_queries(self.space, queries)
        live = self._id_map.live_slots()
        tests = trials(self._vectors, live, asked, recall, k)
        counts, shares, reached = zip(*map(self._effort_for, tests), strict=True)
        count, share, real = max(counts), max(shares), asked is not None
        misses = tuner.foreseen(self._vectors, live, k, Effort(count, share), self._search)
        self.release()
        self.tuning = Tuning(count, share, reached[0], recall, k, len(self), real, misses)
        return self.tuning

    def _effort_for(self, trial: QuerySet) -> tuple[int, float, float]:
        """The least candidates and share that pass, and the recall that they give."""

        def recalls(count: int, share: float = 1.0) -> NDArray[np.float64]:
            found = self._search(trial.queries, trial.k, Effort(count, share))
            self.release()
            return trial.recalls(*found)

        rows = max(len(self), trial.k)
        counts = np.unique(np.geomspace(trial.k, rows, 48).round().astype(int)).tolist()
        # Large counts are slow to try, so the search stays under the first bound that passes.
        for bound in [*counts[16:-1:6], rows]:
            if meets(recalls(bound), trial.target):
                break
        count, measured = smallest_setting([n for n in counts if n <= bound], recalls, trial.target)
        if self.kind != "binary-ivf":
            return count, 1.0, measured
        count = 3 * count // 2
        # Only shares that mean whole lists, or they would mean fewer rows once the lists multiply.
        lists = self._native.nlist
        shares = (np.unique(np.ceil(_SHARES * lists)) / lists).tolist()
        return count, *smallest_setting(shares, lambda share: recalls(count, share), trial.target)

    def save(self, folder: Path, attachment: bytes = b"") -> None:
        if self.kind == "binary-ivf":
            self._native.make_direct_map(False)
        serialize = faiss.serialize_index if self._floats else faiss.serialize_index_binary
        content, id_map = serialize(self._native), self._id_map
        name = _file_name(content)
        folder.mkdir(parents=True, exist_ok=True)
        with storage.replacing(folder / name) as file:
            file.write(content)
        settings = {
            "index": self.kind,
            "file": name,
            "tuning": self.tuning and asdict(self.tuning),
        }
        arrays: storage.Arrays = {
            "ids": id_map.ids_of(np.arange(id_map.count)),
            "dead": np.flatnonzero(~id_map.alive()),
            "strays": self._outliers,
            "attachment": np.frombuffer(attachment, np.uint8),
        }
        saved = save_folder(
            folder, KIND, VERSION, Saved(self.space, settings, arrays, self._vectors)
        )
        self._vectors, self.file_name = self._vectors if saved is None else saved, name

    @classmethod
    def load(cls, folder: Path) -> "Rescored":
        space, settings, arrays, vectors = load_folder(folder, KIND, VERSION)
        with storage.parsing(KIND):
            if vectors is None or not NATIVE_FILE.fullmatch(settings["file"]):
                raise ValueError("it does not name its files")
            expected = first_pass.CLASSES[settings["index"]]
            engine = cls(space, settings["index"], vectors.kind)
            file = folder / settings["file"]
            try:
                content = np.fromfile(file, np.uint8)
            except FileNotFoundError as error:
                raise storage.damaged(KIND, f"{file.name} is missing") from error
            if _file_name(content) != file.name:
                raise ValueError(f"the checksum of {file.name} does not match")
            read = faiss.deserialize_index if engine._floats else faiss.deserialize_index_binary
            try:
                native = read(content)
            except RuntimeError as error:
                raise ValueError(f"FAISS cannot read {file.name}") from error
            shape = (type(native), native.d, native.ntotal)
            if shape != (expected, engine._native.d, len(vectors)):
                raise ValueError(f"{file.name} does not fit the vectors")
            ids = as_ids(storage.take(arrays, "ids", np.int64, len(vectors)))
            dead = as_ids(storage.take(arrays, "dead", np.int64, None), unique=True)
            as_ids(np.delete(ids, dead), unique=True)
            if "strays" in arrays:
                engine._outliers = as_ids(
                    storage.take(arrays, "strays", np.int64, None), unique=True
                )
                if engine._outliers.max(initial=-1) >= len(vectors):
                    raise ValueError("an outlier's slot does not exist")
            engine._native, engine._vectors = native, vectors
            engine._id_map = IdMap.of(ids, 0).without(dead)
            engine.tuning = read_tuning(settings["tuning"])
            engine.attachment = storage.take(arrays, "attachment", np.uint8, None).tobytes()
        return engine


def _file_name(content: Any) -> str:
    return f"codes-{hashlib.sha256(content).hexdigest()[:32]}.faiss"
