"""A plain FAISS index or a file of vectors, as a collection of the store contract."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import faiss
import numpy as np

from meanbit.adapters.contract import Batch, Collection, Description, Id, Rounding, ScoreScale
from meanbit.adapters.faiss.engines.first_pass import write_native
from meanbit.adapters.faiss.engines.protocol import from_score, to_score
from meanbit.adapters.faiss.migration.framework_folder import framework_of, starts_as_faiss
from meanbit.adapters.faiss.plain.contents import (
    Contents,
    contents_of,
    contents_of_file,
    map_afresh,
)
from meanbit.adapters.faiss.plain.parts import copy_apart
from meanbit.adapters.files import SUFFIXES, VectorTable, open_vectors
from meanbit.adapters.files.text import suffix_of
from meanbit.core.arrays.exact import ExactSearch, similarity
from meanbit.core.checks import Floats, Ids, as_matrix, chunks, refuse_packed_bits
from meanbit.core.errors import InputError
from meanbit.core.storage import replacing


class FaissCollection(Collection):
    """What plain and upgraded indexes share."""

    fast_reads = True
    metric_type: int
    renumbers: bool

    @property
    def scale(self) -> ScoreScale:  # type: ignore[override]
        units = self.metric, self.metric_type
        own = ScoreScale(
            lambda x: float(to_score(x, *units)), lambda x: float(from_score(x, *units))
        )
        framework = framework_of(Path(self.identity))
        return framework.scale(own, self.metric_type) if framework else own

    def describe(self) -> Description:
        return replace(super().describe(), details=self)


class PlainCollection(FaissCollection):
    """Read only. `labels` holds the ids when they are text; `contents.ids` are then rows."""

    def __init__(self, identity: str, contents: Contents, index: Any = None, labels: Any = None):
        self.name = self.identity = identity
        self._hold(contents, index, labels)

    def _hold(self, contents: Contents, index: Any, labels: Any) -> None:
        self.contents, self.index = contents, index
        self.dim, self.metric, self.lossy = contents.dim, contents.metric, contents.lossy
        self.metric_type, self.renumbers = contents.metric_type, contents.renumbers
        # Undoing a transform rounds differently in each batch.
        transformed = any(
            isinstance(faiss.downcast_index(each), faiss.IndexPreTransform)
            for each in contents.owners
        )
        self.rounding = Rounding(noise=2e-6 * transformed)
        self._ids = contents.ids if labels is None else labels
        rising = labels is None and (self._ids[1:] > self._ids[:-1]).all()
        self._order = None if rising else np.argsort(self._ids, kind="stable")
        self._sorted = self._ids if rising else self._ids[self._order]
        if self._order is not None and (twice := self._sorted[1:] == self._sorted[:-1]).any():
            row = self._order[1:][twice].min()
            twin = self._ids[row : row + 1].tolist()[0]
            raise InputError(
                f"row {row} of {self.name} is a duplicate of id {twin!r}. Give each id once"
            )
        self._by_label: dict[Id, int] | None = None
        self.is_exact = index is None or isinstance(contents.core, faiss.IndexFlat)

    def count(self) -> int:
        return len(self._ids)

    def list_ids(self, cursor: int | None, limit: int) -> tuple[list[Id], int | None]:
        start = cursor or 0
        stop = start + limit
        return self._ids[start:stop].tolist(), stop if stop < len(self._ids) else None

    def scan(self, cursor: int | None, limit: int, *, check: bool = False) -> tuple[Batch, Any]:
        ids, after = self.list_ids(cursor, limit)
        return Batch(ids, self.contents.read(np.arange(len(ids)) + (cursor or 0))), after

    def read(self, ids: Sequence[Id], *, check: bool = False) -> Batch:
        rows = np.sort(self._rows(ids))
        return Batch(self._ids[rows].tolist(), self.contents.read(rows))

    def _rows(self, ids: Sequence[Id]) -> Ids:
        if self._ids.dtype != np.int64:
            if self._by_label is None:
                self._by_label = {label: row for row, label in enumerate(self._ids.tolist())}
            return np.array([self._by_label[i] for i in ids if i in self._by_label], np.int64)
        wanted = np.array([i for i in ids if not isinstance(i, str)], np.int64)
        places: Ids = np.searchsorted(self._sorted, wanted)
        inside = places < len(self._sorted)
        places = places[inside][self._sorted[places[inside]] == wanted[inside]]
        return np.asarray(places if self._order is None else self._order[places])

    def write(self, encoded: Any) -> None:
        raise InputError(f"meanbit never changes the source file {self.name}")

    def delete(self, ids: Sequence[Id]) -> None:
        self.write(ids)

    def search(self, queries: Floats, k: int, candidates: int | None = None) -> list[list[Id]]:
        if self.index is not None and (len(queries) == 1 or not self.is_exact):
            self.contents.check()
            return [row[row >= 0].tolist() for row in self.index.search(queries, k)[1]]
        exact = ExactSearch(queries, k, lambda q, x: similarity(q, x, self.metric))
        for part in chunks(self.count(), self.dim):
            exact.add(self.contents.read(np.arange(part.start, part.stop)))
        return [self._ids[rows].tolist() for rows in exact.rows]


def is_array_file(path: Path) -> bool:
    """LlamaIndex saves a FAISS index as .json, so the suffix alone does not tell."""
    if path.suffix.lower() == ".json" and path.is_file():
        return not starts_as_faiss(path)
    return path.is_dir() or suffix_of(path) in SUFFIXES


def of_table(identity: str, table: VectorTable) -> PlainCollection:
    """Vectors carry no metric, so they are compared by cosine."""
    dim = as_matrix(table.vectors, name=identity).shape[1]
    refuse_packed_bits(np.asarray(table.vectors[:256], np.float32), identity)

    def read(rows: Ids) -> Floats:
        with np.errstate(over="ignore"):
            return table.take(rows).astype(np.float32, copy=False)

    ids, labels = np.arange(len(table)), table.ids
    if labels is not None and labels.dtype == np.int64:
        ids, labels = (labels, None) if labels.min() >= 0 else (ids, np.array(table.labels()))
    contents = Contents(dim, ids, read, "cosine", faiss.METRIC_INNER_PRODUCT, table.ids is None)
    return PlainCollection(identity, contents, labels=labels)


def of_index(identity: str, index: Any) -> PlainCollection:
    return PlainCollection(identity, contents_of(index), index)


def of_file(path: Path, vector: str | None) -> PlainCollection:
    if is_array_file(path):
        collection = of_table(str(path), open_vectors(path, column=vector))
        collection.vector = vector
        return collection
    if vector is not None:
        raise InputError("a FAISS index has one vector for each id. Leave `vector` out")
    return PlainCollection(str(path), *contents_of_file(path))


class RestoredCollection(FaissCollection):
    """A copy of a plain source that a rollback can write to. It is held in memory until `flush`."""

    def __init__(self, source: PlainCollection, path: Path) -> None:
        self.name = self.identity = str(path)
        self.dim, self.metric, self.lossy = source.dim, source.metric, source.lossy
        self.metric_type, self.renumbers = source.metric_type, source.renumbers
        self._path, self.rounding = path, source.rounding
        start = of_file(path, None) if path.exists() else source
        held = start.scan(None, start.count())[0]
        self._records = dict(zip(held.ids, held.vectors, strict=True))
        # An earlier copy of a positional source may have needed an id map.
        model = (source if self.renumbers else start).index
        source.contents.check()
        self._index = None if model is None else copy_apart(model)
        self._changed: set[Id] = set()
        if start is source:
            self._save()

    def count(self) -> int:
        return len(self._records)

    def list_ids(self, cursor: Any, limit: int) -> tuple[list[Id], Any]:
        return page(cursor or (list(self._records), 0), limit)

    def read(self, ids: Sequence[Id], *, check: bool = False) -> Batch:
        found = [i for i in ids if i in self._records]
        vectors = np.array([self._records[i] for i in found], np.float32)
        return Batch(found, vectors.reshape(len(found), self.dim))

    def write(self, encoded: Batch) -> None:
        self._records.update(zip(encoded.ids, encoded.vectors, strict=True))
        self._changed.update(encoded.ids)

    def delete(self, ids: Sequence[Id]) -> None:
        for each in ids:
            self._records.pop(each, None)
        self._changed.update(ids)

    def flush(self, *, index: bool = False) -> None:
        if self._changed:
            self._save()

    def _save(self) -> None:
        ids = list(self._records)
        if not any(isinstance(each, str) for each in ids):
            ids.sort()
        positional = self.renumbers and ids == list(range(len(ids)))
        if self._index is None:
            named: dict[str, Any] = {} if positional else {"ids": np.array(ids)}
            with replacing(self._path) as file:
                np.savez(file, vectors=self.read(ids).vectors, **named)
        else:
            write_native(self._refilled(ids, positional), self._path)
        self._changed.clear()

    def _refilled(self, ids: list[Id], positional: bool) -> Any:
        index: Any = self._index
        if (lists := faiss.try_extract_index_ivf(index)) is not None:
            lists.set_direct_map_type(faiss.DirectMap.NoMap)  # which takes any ids
        inner = (
            faiss.downcast_index(index.index)
            if isinstance(index, faiss.IndexPreTransform)
            else index
        )
        if isinstance(inner, faiss.IndexIVF):
            # Other rows keep their codes. Encoded again, some would change lists and lose more.
            ids = sorted(self._changed)
            index.remove_ids(np.array(ids, np.int64))
        else:
            index.reset()
        batch = self.read(ids)
        if positional:
            index.add(batch.vectors)
        else:
            index = faiss.IndexIDMap2(index) if self.renumbers else index
            index.add_with_ids(batch.vectors, np.array(batch.ids, np.int64))
        if lists is not None:
            map_afresh(lists)
        return index

    def search(self, queries: Floats, k: int, candidates: int | None = None) -> list[list[Id]]:
        self.flush()
        return of_file(self._path, None).search(queries, k)


def page(cursor: tuple[Any, int], limit: int) -> tuple[Any, tuple[Any, int] | None]:
    """Walk a snapshot of the ids. A cursor is that snapshot and a place in it."""
    ids, start = cursor
    stop = start + limit
    return ids[start:stop], (ids, stop) if stop < len(ids) else None
