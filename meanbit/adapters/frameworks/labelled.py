"""An upgraded index whose vectors go by a framework's names, and are saved with a row each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock

from meanbit.adapters.faiss import saving
from meanbit.adapters.faiss.contents import contents_of_file
from meanbit.adapters.faiss.documents import INDEX_SUFFIX, replaced_by
from meanbit.adapters.faiss.upgraded import UpgradedCollection
from meanbit.adapters.faiss.wrapper import UpgradedIndex
from meanbit.adapters.faiss.wrapping import wrap
from meanbit.adapters.frameworks.rows import read_rows, same_ids, write_rows
from meanbit.core.checks import Floats, chunks
from meanbit.core.content import close_rows
from meanbit.core.errors import InputError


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

    def label(self, names: dict[int, str]) -> None:
        """Name every id. `names` is kept, and follows later writes."""
        if not same_ids(self.index, names):
            raise InputError(
                f"the index's {self.index.ntotal} ids are not those of the {len(names)} documents. "
                "Take both from one save"
            )
        self.names, self.numbers = names, {name: number for number, name in names.items()}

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
        if gone := [self.numbers.pop(name) for name in names if name in self.numbers]:
            self.index.remove_ids(gone)
        return [self.names.pop(number) for number in gone]

    def vectors(self) -> Floats:
        """In the order of `names`."""
        return self.index.reconstruct_batch(np.array(list(self.names), np.int64))

    @classmethod
    def load(cls, plain: Path, suffix: str) -> tuple[Self, dict[int, Any] | None]:
        """The upgrade of a plain index file, and its rows if it has been saved with any."""
        path = plain.with_suffix(INDEX_SUFFIX)
        if not path.exists():
            raise InputError(
                f"there is no upgraded index at {path}. Run: meanbit migrate "
                f"{plain} --scores original --to {path}"
            )
        held = cls(saving.read_index(path), suffix)
        held._loaded = path.absolute()
        if (rows := read_rows(path.with_suffix(suffix), held.index)) is None:
            _check_source(held.index, plain)
        return held, rows

    @contextmanager
    def saving(self, plain: Path) -> Iterator[Path]:
        """Where to save. An application still asks for the name that it had before a refit."""
        path = plain.with_suffix(INDEX_SUFFIX)
        if self._loaded and path.resolve() in replaced_by(self._loaded):
            path = self._loaded
        path.parent.mkdir(parents=True, exist_ok=True)
        # Saves at the same time could pair one's index with the other's documents.
        with self.index.lock, FileLock(path.with_name(f".{path.name}.lock")):
            yield path

    def save(self, path: Path, row_of: Callable[[str], list[Any]], overwrite: bool = False) -> None:
        write_rows(
            path.with_suffix(self._suffix),
            {number: row_of(name) for number, name in self.names.items()},
            lambda: saving.save(self.index, path, documents=True, overwrite=overwrite),
        )


def _check_source(index: UpgradedIndex, source: Path) -> None:
    """Refuse an index that lags its plain source, whose documents it is about to be paired with."""
    if not source.exists():
        return
    plain, _ = contents_of_file(source)
    view = UpgradedCollection(str(source), index, None)

    def same(part: slice) -> bool:
        rows = np.arange(part.start, part.stop)
        expected, held = view.as_stored(plain.read(rows)), index.reconstruct_batch(plain.ids[rows])
        return bool(close_rows(expected, held, view.tolerance, view.noise).all())

    if not (same_ids(index, plain.ids) and all(map(same, chunks(len(plain.ids), plain.dim)))):
        raise InputError(
            f"{source} has changed since it was migrated. Run meanbit migrate again or, after a "
            "cut-over, meanbit cutover"
        )
