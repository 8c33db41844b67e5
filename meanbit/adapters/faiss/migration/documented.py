"""An index with a framework's documents, for a move to or from a database."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from meanbit.adapters.contract import Batch, Collection, Id, Relabelled
from meanbit.adapters.contract.portable import Dialect, NotCarried, Portable, Shape, is_whole
from meanbit.adapters.faiss.migration import framework_folder as frameworks
from meanbit.adapters.faiss.migration.framework_folder import Rows
from meanbit.adapters.faiss.migration.plain_collection import page
from meanbit.adapters.faiss.migration.upgraded_collection import UpgradedCollection
from meanbit.adapters.faiss.stored import documents, saving
from meanbit.adapters.frameworks.rows import read_rows, write_rows
from meanbit.adapters.frameworks.values import is_json
from meanbit.core.errors import InputError


class FileDialect(Dialect):
    name = "FAISS"

    def portable(self, key: Id, extras: dict[str, Any]) -> Portable:
        metadata = extras.get("payload") or {}
        for name, value in metadata.items():
            if not is_json({name: value}):
                raise NotCarried(f"its key {name!r} holds {value!r:.40}, which is not a JSON value")
        return Portable(key, extras.get("document"), metadata)

    def own(self, record: Portable, shape: Shape | None) -> tuple[Id, dict[str, Any]]:
        key, text, metadata = record
        if shape is None or shape.documents:
            return str(key), {"document": text or "", "payload": metadata}
        if text is not None or metadata or (shape.whole_ids and not is_whole(key)):
            raise NotCarried("this target was made for bare vectors. Move to a new one")
        return key if shape.whole_ids else str(key), {}


class Documented(Relabelled):
    """Its ids are the documents' names. It writes the files that our LangChain store reads."""

    def __init__(self, inner: Collection, *, allow_pickle: bool) -> None:
        super().__init__(inner)
        self._path, self._allow_pickle, self._changed = Path(inner.identity), allow_pickle, False
        self._file = documents.beside(self._path, documents.LANGCHAIN)

    @cached_property
    def _rows(self) -> Rows:
        inner, path = self.inner, self._path
        of_llamaindex = frameworks.framework_of(path) is frameworks.LLAMA_INDEX
        if isinstance(inner, UpgradedCollection):
            rows = read_rows(documents.documents_of(path) or self._file, inner.index, path) or {}
            if of_llamaindex:
                rows = frameworks.llamaindex_rows(path.parent, {n: r[0] for n, r in rows.items()})
        elif of_llamaindex:
            rows = frameworks.llamaindex_rows(path.parent, None)
        else:
            rows = frameworks.plain_langchain_rows(path, allow_pickle=self._allow_pickle)
        if not inner.count() == len(rows) == len({row[0] for row in rows.values()}):
            raise InputError(
                f"{path} has {inner.count():,} vectors, which do not match its documents one to "
                "one. Build the store again, and save it"
            )
        return rows

    @cached_property
    def _numbers(self) -> dict[Id, int]:
        return {row[0]: number for number, row in self._rows.items()}

    def list_ids(self, cursor: Any, limit: int) -> tuple[list[Id], Any]:
        return page(cursor or (list(self._numbers), 0), limit)

    def read(self, ids: Sequence[Id], *, check: bool = False) -> Batch:
        if not (numbers := self._known(ids)):
            return Batch.joined([], self.dim)
        batch = self.inner.read(numbers, check=check)
        rows = [self._rows[int(number)] for number in batch.ids]
        extras = [{"document": text, "payload": metadata} for _, text, metadata in rows]
        return replace(batch, ids=[row[0] for row in rows], extras=extras)

    def outer_id(self, key: Id) -> Id:
        name: Id = self._rows[int(key)][0]
        return name

    def write(self, encoded: Batch) -> None:
        assert isinstance(self.inner, UpgradedCollection) and encoded.extras is not None
        index, numbers = self.inner.index, self._numbers
        fresh = [name for name in encoded.ids if name not in numbers]
        given = dict(zip(fresh, range(index.next_id, index.next_id + len(fresh)), strict=True))
        index.upsert(encoded.vectors, [given[n] if n in given else numbers[n] for n in encoded.ids])
        numbers.update(given)
        for name, extras in zip(encoded.ids, encoded.extras, strict=True):
            self._rows[numbers[name]] = [name, extras["document"], extras["payload"]]
        self._changed = True

    def delete(self, ids: Sequence[Id]) -> None:
        assert isinstance(self.inner, UpgradedCollection)
        self.inner.index.discard(numbers := self._known(ids))
        for number in numbers:
            del self._numbers[self._rows.pop(number)[0]]
        self._changed = True

    def flush(self, *, index: bool = False) -> None:
        if self._changed and isinstance(inner := self.inner, UpgradedCollection):
            write_rows(
                self._file, self._rows, lambda: saving.save(inner.index, self._path, documents=True)
            )
        self._changed = False

    def _known(self, ids: Sequence[Id]) -> list[int]:
        return [self._numbers[name] for name in ids if name in self._numbers]
