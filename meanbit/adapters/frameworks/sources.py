"""How an upgraded index stands to the plain store, and to the migrations that made and used it."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from meanbit.adapters import signposts
from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.faiss.migration.store import FileStore
from meanbit.adapters.faiss.migration.upgraded_collection import UpgradedCollection
from meanbit.adapters.faiss.plain.contents import contents_of_file
from meanbit.adapters.faiss.stored import documents
from meanbit.adapters.faiss.stored.documents import INDEX_SUFFIX, documents_of, first_index
from meanbit.adapters.faiss.stored.saving import is_upgraded, read_index
from meanbit.adapters.faiss.wrapper.index import UpgradedIndex
from meanbit.core.arrays.sketch import close_rows
from meanbit.core.checks import chunks
from meanbit.core.errors import InputError
from meanbit.core.storage import parsing


class _Migration(NamedTuple):
    source: Path | None = None
    cut_over: bool = False
    undone: bool = False
    updated: str = ""


def _migration_to(target: Path) -> _Migration:
    store, now = FileStore(str(target), target), str(target.resolve())
    if (note := run_blocking(store.notes.of(now).read(["state"])).get("state")) is None:
        return _Migration()
    with parsing(f"migration to {target}"):
        state = json.loads(note)
        source, phase = (
            Path(store.folders.relocate(state["source"], state["to"], now)),
            state["phase"],
        )
        return _Migration(
            source, phase.startswith("cut"), phase.startswith("roll"), state["updated"]
        )


def _switched_from(source: Path) -> list[Path]:
    """The targets that applications have been sent to."""
    source = source.resolve()
    store, name = FileStore(str(source), source), str(source)
    targets = map(Path, [*store.notes.targets(name), *signposts.follow(store, name)])
    found = {target: _migration_to(target) for target in targets if target.exists()}
    return [to for to, m in found.items() if m.source == source and (m.cut_over or m.undone)]


def find_index(asked: Path) -> Path:
    """The upgraded index for a plain index's path, or for its own."""

    def rank(index: Path) -> tuple[bool, bool, str]:
        made = _migration_to(index)
        return not made.undone, made.cut_over or bool(documents_of(index)), made.updated

    usual = asked.with_suffix(INDEX_SUFFIX)
    named = [each for each in (asked, asked.with_suffix("")) if _migration_to(each).source]
    upgrades = [] if asked == usual or asked in named else _switched_from(asked)
    return max(filter(Path.exists, [usual, *upgrades, *named]), key=rank, default=usual)


def source_of(index: Path, asked: Path, suffix: str) -> Path:
    """The plain index that this one began as, or the name that a plain save would take."""
    first = first_index(index)
    source = _migration_to(first).source
    if source == asked.resolve() and not documents_of(source):
        return asked  # It may be a link, with the documents beside it.
    return source if source and not documents_of(source) else first.with_suffix(suffix)


def is_not_upgraded_yet(asked: Path) -> bool:
    """Whether the plain store is the live one, as nothing has taken over from it."""
    if not asked.is_file() or is_upgraded(asked):
        return False
    if not (index := find_index(asked)).exists():
        return True
    made = _migration_to(index)
    if made.source is None or made.cut_over or documents_of(index):
        return False
    return made.undone or not (
        is_upgraded(index) and holds_source(read_index(index), asked, whole=True)
    )


def refuse_if_retired(index: Path) -> None:
    if (made := _migration_to(index)).undone:
        back = (
            " To bring along what was saved here, load this with check_source=False, and make a "
            "plain store with LangChain's to_plain() or LlamaIndex's embedded_nodes(index)."
        )
        raise InputError(
            f"the migration to {index} was rolled back, so it is no longer the live store. Load "
            f"{made.source} as you did before that migration.{back if documents_of(index) else ''}"
        )
    for refit in _switched_from(index):
        if _migration_to(refit).cut_over and documents_of(refit):
            raise InputError(f"{index} was refitted, and {refit} has taken over. Load that")


def live_after_rollback(asked: Path, suffix: str) -> Path | None:
    """After a rollback to a plain store: the index with the latest writes, if that is known."""
    index = find_index(asked)
    source = source_of(index, asked, asked.suffix)
    if not _migration_to(index).undone or first_index(index) != index or not source.is_file():
        return None
    if not documents_of(index):
        return source
    if (seen := documents.read_seen(index)) is None:
        return None
    return index if documents.unchanged(documents.marks_of(source, suffix, seen), seen) else source


def holds_source(index: UpgradedIndex, source: Path, *, whole: bool) -> bool:
    """Whether it has the plain index's vectors: those alone, or else after adds and deletes."""
    plain, _ = contents_of_file(source)
    view, shared = UpgradedCollection(str(source), index, None), index.contains(plain.ids)
    if whole and not shared.sum() == len(shared) == index.ntotal:
        return False

    def same(part: slice) -> bool:
        rows = part.start + np.flatnonzero(shared[part])
        expected, held = (
            view.rounding.coarsen(plain.read(rows)),
            index.reconstruct_batch(plain.ids[rows]),
        )
        return bool(close_rows(expected, held, *view.rounding[:2]).all())

    parts = (part for part in chunks(len(shared), plain.dim) if shared[part].any())
    return bool((plain.ids < index.next_id).all()) and all(map(same, parts))
