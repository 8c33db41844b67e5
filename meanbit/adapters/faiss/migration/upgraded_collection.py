"""An upgraded index, as a collection of the store contract."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from meanbit.adapters.contract import Batch, Id, Rounding, TunesItself
from meanbit.adapters.faiss.engines import choice
from meanbit.adapters.faiss.engines.centred import fits_one_file
from meanbit.adapters.faiss.migration.plain_collection import FaissCollection, page
from meanbit.adapters.faiss.stored.documents import documents_of
from meanbit.adapters.faiss.stored.saving import write_index
from meanbit.adapters.faiss.wrapper.index import UpgradedIndex
from meanbit.core.checks import Floats, Ids, slices
from meanbit.core.errors import InputError
from meanbit.core.index.vector_file import VectorFile
from meanbit.core.space.space import Space

_ROWS_AT_ONCE, _QUERIES_AT_ONCE = 256, 4


def _rounding(space: Space, kind: Any) -> Rounding:
    if fits_one_file(space):
        return Rounding(1e-6, np.float32(1e-6) * np.abs(space.mean))
    if kind != "none":
        return Rounding(coarsen=VectorFile.empty(space, kind).rounded)
    # A rotation's rounding depends on the batch, and can flip a few signs.
    noise = 8 / space.dim if space.codec == "rotated" else 1e-6
    return Rounding(0, noise, lambda rows: space.decode(space.encode(rows)) if len(rows) else rows)


class UpgradedCollection(FaissCollection, TunesItself):
    """Writes are held in the index until `flush`. Deleting never renumbers."""

    def __init__(self, identity: str, index: UpgradedIndex, path: Path | None) -> None:
        self.name = self.identity = identity
        self.index, self._path, self._changed = index, path, False
        self.dim, self.metric = index.d, index.space.metric
        self.metric_type, self.renumbers = index.metric_type, index.numbering.renumbers
        self._by_label = {label: number for number, label in index.labels.items()}
        if isinstance(index.space, Space):
            self.space, self.layout = index.space, choice.layout_of(index.engine)
            self.rounding = _rounding(self.space, self.layout.rescore)
            self.tuning = None if self.layout.rescore == "none" else self
            if self.layout.rescore != "float32":
                self.lossy = (
                    f"This index was written with `rescore={self.layout.rescore}`, so the vectors "
                    "read from it are lossy."
                )

    def count(self) -> int:
        return self.index.ntotal

    def _named(self, numbers: Ids) -> list[Id]:
        labels, plain = self.index.labels, numbers.tolist()
        return [labels.get(number, number) for number in plain] if labels else list(plain)

    def _numbers(self, ids: Sequence[Id]) -> Ids:
        """The index's ids for those that exist."""
        if self._by_label:
            labels = self.index.labels
            ids = [self._by_label.get(each, each) for each in ids if each not in labels]  # type: ignore[arg-type]
        numbers = np.array([each for each in ids if not isinstance(each, str)], np.int64)
        return numbers[self.index.contains(numbers)]

    def list_ids(self, cursor: Any, limit: int) -> tuple[list[Id], Any]:
        numbers, cursor = page(cursor or (self.index.ids, 0), limit)
        return self._named(numbers), cursor

    def read(self, ids: Sequence[Id], *, check: bool = False) -> Batch:
        numbers = self._numbers(ids)
        vectors = np.empty((len(numbers), self.dim), np.float32)
        for part in self._in_parts(len(numbers), _ROWS_AT_ONCE):
            vectors[part] = self.index.reconstruct_batch(numbers[part])
        stale = None
        if check and len(numbers):
            stale = self.index.engine.stale(self.index.numbering.keys(numbers), vectors)
        return Batch(self._named(numbers), vectors, stale=stale)

    def _refuse_if_a_frameworks(self) -> None:
        if self._path and (documents := documents_of(self._path)):
            raise InputError(
                f"{self.name} was saved with the documents in {documents.name}, and meanbit "
                "carries only vectors, so it was left as it is. Repeat the source's changes "
                "through the framework. After a cut-over, `changes=discard` then settles them"
            )

    def write(self, encoded: Batch) -> None:
        self._refuse_if_a_frameworks()
        fresh = [i for i in encoded.ids if isinstance(i, str) and i not in self._by_label]
        first = self.index.next_id
        given = dict(zip(fresh, range(first, first + len(fresh)), strict=True))
        numbers = [
            given.get(i, self._by_label.get(i)) if isinstance(i, str) else i for i in encoded.ids
        ]
        self.index.upsert(encoded.vectors, np.array(numbers, np.int64))
        self._by_label.update(given)
        self.index.labels.update({number: label for label, number in given.items()})
        self._changed = True

    def delete(self, ids: Sequence[Id]) -> None:
        self._refuse_if_a_frameworks()
        self.index.discard(self._numbers(ids))
        for each in ids:
            if isinstance(each, str):
                self._by_label.pop(each, None)
        if self.renumbers:
            # `add` goes on from the last position, as it does in the source.
            self.index.next_key = int(self.index.engine.ids.max(initial=-1)) + 1
        self._changed = True

    def flush(self, *, index: bool = False) -> None:
        if self._changed and self._path is not None:
            write_index(self.index, self._path)
        self._changed = False

    def search(self, queries: Floats, k: int, candidates: int | None = None) -> list[list[Id]]:
        return [
            self._named(row[row >= 0])
            for part in self._in_parts(len(queries), _QUERIES_AT_ONCE)
            for row in self.index.search(queries[part], k, candidates=candidates)[1]
        ]

    def _in_parts(self, count: int, size: int) -> Iterator[slice]:
        """Lets go of the mapped vectors after each part, so that a pass leaves no footprint."""
        for part in slices(count, size):
            yield part
            if self._path:
                self.index.engine.release()

    def candidates(self, k: int) -> int | None:
        return self.index.engine.tuned_candidates(k)

    def tune(self, queries: Floats | None, recall: float, k: int) -> None:
        if self.index.ntotal and self.index.tune(recall, queries, k) is not None:
            self._changed = True
            self.flush()
