"""An upgraded index whose vectors go by a framework's names, and are saved with a row each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np
from filelock import FileLock

from meanbit.adapters.faiss.stored import documents, saving
from meanbit.adapters.faiss.wrapper.index import UpgradedIndex
from meanbit.adapters.faiss.wrapper.wrap import wrap
from meanbit.adapters.frameworks import sources
from meanbit.adapters.frameworks.rows import read_rows, same_ids, write_rows, written_since
from meanbit.core.checks import Floats
from meanbit.core.command_line import command
from meanbit.core.errors import InputError
from meanbit.core.index import Index

_PLAIN_SUFFIXES = {documents.LANGCHAIN: ".faiss", documents.LLAMAINDEX: ".json"}


class Loaded(NamedTuple):
    held: "LabelledIndex"
    rows: dict[int, Any] | None
    """None until a framework has saved it."""
    path: Path
    source: Path


class LabelledIndex:
    """Its ids never change and are never used again. Hold `index.lock` to write."""

    def __init__(self, index: Any, suffix: str, space: Any = None, scores: Any = None) -> None:
        self.index: UpgradedIndex = wrap(index, space, scores=scores)
        if not isinstance(self.index, UpgradedIndex):
            raise InputError(
                'this is a plain FAISS index. Give scores="original" or "centred" to upgrade it, '
                "or open an upgraded one with meanbit.adapters.faiss.read_index"
            )
        self.index.keep_ids()
        self.names: dict[int, str] = {}
        self.numbers: dict[str, int] = {}
        self._suffix = suffix
        self._loaded: Path | None = None
        # The plain store beside each path, when this was last loaded from there or saved there.
        self._seen: dict[Path, documents.Marks] = {}

    def label(self, names: dict[int, str]) -> None:
        """Name every id. `names` is kept, and follows later writes."""
        if not same_ids(self.index, names):
            raise InputError(
                f"the index's {self.index.ntotal} ids are not those of the {len(names)} documents. "
                "Take both from one save"
            )
        self.names, self.numbers = names, {names[number]: number for number in sorted(names)}
        # Plain LlamaIndex keeps the older vector of a node that was added again.
        if len(self.numbers) < len(names):
            self._drop(list(names.keys() - self.numbers.values()))

    def put(self, names: Sequence[str], vectors: Floats) -> None:
        """Add or replace. The vectors must have passed the Space's check."""
        self.remove(names)
        numbers = (self.index.next_id + np.arange(len(names))).tolist()
        # A search in another thread must find the name of every vector.
        self.names.update(zip(numbers, names, strict=True))
        self.numbers.update(zip(names, numbers, strict=True))
        self.index.upsert(vectors, numbers)

    def remove(self, names: Iterable[str]) -> list[str]:
        """Returns the names that were held."""
        return self._drop([self.numbers.pop(name) for name in names if name in self.numbers])

    def _drop(self, numbers: list[int]) -> list[str]:
        if numbers:
            self.index.remove_ids(numbers)
        return [self.names.pop(number) for number in numbers]

    def vectors(self) -> Floats:
        """In the order of `names`."""
        return self.index.reconstruct_batch(np.array(list(self.names), np.int64))

    @staticmethod
    def is_plain(index: Any, space: Any, scores: Any) -> bool:
        ours = isinstance(index, LabelledIndex | UpgradedIndex | Index)
        return space is None and scores is None and not ours and isinstance(index, faiss.Index)

    @classmethod
    def load(cls, asked: Path, suffix: str, check_source: bool) -> Loaded:
        """Open the upgrade of a plain index, unless the plain store is now the later of the two."""
        if not (path := sources.find_index(asked)).exists():
            raise InputError(
                f"there is no upgraded index at {path}. Run: "
                f"{command('migrate', str(asked), scores='original', to=path)} && "
                f"{command('cutover', str(asked))}"
            )
        if check_source:
            sources.refuse_if_retired(path)
        source = sources.source_of(path, asked, _PLAIN_SUFFIXES[suffix])
        seen = documents.read_seen(path)
        marks, rows_path = documents.marks_of(source, suffix, seen), documents.beside(path, suffix)
        while True:
            index = saving.read_index(path)
            rows = read_rows(rows_path, index, path)
            if not saving.is_stale(index, path):
                break
        if rows is None:
            if source.exists() and not sources.holds_source(index, source, whole=True):
                raise InputError(
                    f"{source} has changed since it was migrated. Run meanbit migrate again or, "
                    "after a cut-over, meanbit cutover"
                )
        elif check_source and seen is None:  # Version 0.2.0 noted nothing.
            if written_since(source, rows_path) and not sources.holds_source(
                index, source, whole=False
            ):
                raise saved_plainly(source, path, suffix)
            with suppress(OSError):
                documents.write_seen(path, marks)
        elif check_source and not documents.unchanged(marks, seen):
            raise saved_plainly(source, path, suffix)
        held = cls(index, suffix)
        held._loaded = path.resolve()
        held._seen[held._loaded] = marks
        return Loaded(held, rows, path, source)

    @contextmanager
    def saving(self, asked: Path) -> Iterator[Path]:
        """Take a turn to save, or refuse if that would undo another save. It gives the path."""
        path = sources.find_index(asked).resolve()
        # An application still asks for the name that it had before a refit.
        names = {path, asked.with_suffix(documents.INDEX_SUFFIX).resolve()}
        if self._loaded and not names.isdisjoint(documents.replaced_by(self._loaded)):
            path = self._loaded
        path.parent.mkdir(parents=True, exist_ok=True)
        source = sources.source_of(path, asked, _PLAIN_SUFFIXES[self._suffix])
        # Saves at the same time could pair one's index with the other's documents.
        with self.index.lock, FileLock(path.with_name(f".{path.name}.lock"), is_singleton=True):
            sources.refuse_if_retired(path)
            if saving.is_stale(self.index, path):
                raise InputError(
                    f"{path} has changed since this store was read from it, so nothing was saved. "
                    "Read it again and repeat your changes, or save under another path"
                )
            ours, noted = self._seen.get(path), documents.read_seen(path)
            marks = documents.marks_of(source, self._suffix, ours or noted)
            if ours is not None and not any(documents.unchanged(marks, m) for m in (ours, noted)):
                raise saved_plainly(source, path, self._suffix)
            yield path
            documents.write_seen(path, marks)
            self._seen[path] = marks

    def save(self, asked: Path, row_of: Callable[[str], list[Any]]) -> None:
        with self.saving(asked) as path:
            write_rows(
                documents.beside(path, self._suffix),
                {number: row_of(name) for number, name in self.names.items()},
                lambda: saving.save(self.index, path, documents=True),
            )


def saved_plainly(source: Path, index: Path, suffix: str) -> InputError:
    old = [*documents.replaced_by(index), index]
    files = " ".join(f"{each.name}* {documents.beside(each, suffix).name}" for each in old)
    restore = "restore LlamaIndex's own files, " if suffix == documents.LLAMAINDEX else ""
    return InputError(
        f"{source} has changed since it was migrated, and {index} lacks that change. To serve the "
        f"plain store's contents, move away {files}, and migrate it again. To leave the change "
        f"behind, {restore}load with check_source=False and save"
    )
