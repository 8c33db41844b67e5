"""A source as another backend would hold it, so that copying and comparing need no special case."""

from collections.abc import Sequence
from typing import Any

from meanbit.adapters.contract import Batch, Collection, Description, Id, Relabelled
from meanbit.adapters.contract.portable import Dialect, NotCarried, Portable, Shape, is_whole
from meanbit.core.arrays.exact import unit
from meanbit.core.errors import InputError
from meanbit.migrate.records.compare import has_vector, other_vectors


class Moved(Relabelled):
    def __init__(
        self, inner: Collection, given: Dialect, wanted: Dialect, shape: Shape | None
    ) -> None:
        super().__init__(inner)
        self._given, self._wanted, self.shape = given, wanted, shape
        self.vector, self.found = None, Shape(documents=False, whole_ids=True)
        self._normalise = wanted.normalises and inner.metric == "cosine"
        self._inner_ids: dict[Id, Id] = {}
        self._is_relisted = False

    def describe(self) -> Description:
        return Description(self.name, self.dim, self.metric, self.count())

    def outer_id(self, key: Id) -> Id:
        self._inner_ids[outer := self._wanted.own_id(key, self.shape)] = key
        return outer

    def list_ids(self, cursor: Any, limit: int) -> tuple[list[Id], Any]:
        ids, cursor = self.inner.list_ids(cursor, limit)
        self._is_relisted = False
        try:
            return [self.outer_id(key) for key in ids], cursor
        except NotCarried:
            self._converted(self.inner.read(ids))  # Which names the record.
            raise

    def scan(self, cursor: Any, limit: int, *, check: bool = False) -> tuple[Batch, Any]:
        batch, cursor = self.inner.scan(cursor, limit)
        self._is_relisted = False
        return self._converted(batch), cursor

    def read(self, ids: Sequence[Id], *, check: bool = False) -> Batch:
        # A mapped id cannot be turned back, and one listing under a writer may have skipped it.
        if not self._is_relisted and any(key not in self._inner_ids for key in ids):
            _, cursor = self.list_ids(None, self.max_batch)
            while cursor is not None:
                _, cursor = self.list_ids(cursor, self.max_batch)
            self._is_relisted = True
        known = [self._inner_ids[key] for key in ids if key in self._inner_ids]
        return self._converted(self.inner.read(known)) if known else Batch.joined([], self.dim)

    def _converted(self, batch: Batch) -> Batch:
        ids, extras = [], []
        for row, key in enumerate(batch.ids):
            try:
                outer, parts = self._wanted.own(self._portable(batch, row), self.shape)
            except NotCarried as error:
                raise InputError(
                    f"{self.name}: the record {key!r} cannot be moved to {self._wanted.name}, as "
                    f"{error}. Change it in the source, or upgrade the source where it is"
                ) from None
            self._inner_ids[outer] = key
            ids.append(outer)
            extras.append(parts)
        vectors = unit(batch.vectors) if self._normalise and ids else batch.vectors
        return Batch(ids, vectors, extras=extras if any(extras) else None)

    def _portable(self, batch: Batch, row: int) -> Portable:
        if not has_vector(batch, row):
            raise NotCarried("it has no vector")
        if others := other_vectors(batch, row):
            raise NotCarried(f"it has the further vector {min(others)!r}")
        record = self._given.portable(batch.ids[row], batch.extras[row] if batch.extras else {})
        if self.shape is None:
            documents = self.found.documents or record.document is not None or bool(record.metadata)
            whole = self.found.whole_ids and is_whole(record.id)
            self.found = Shape(documents, whole)
        return record
