"""The store contract for FAISS indexes and files of vectors. A collection's name is its path."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

import faiss
import numpy as np

from meanbit.adapters import signposts
from meanbit.adapters.contract import Check, Collection, Layout, Move, NotFound, Option, Store
from meanbit.adapters.faiss import documents, layouts, plain
from meanbit.adapters.faiss import notes as note_files
from meanbit.adapters.faiss.contents import Contents, changed_while_read
from meanbit.adapters.faiss.numbering import Numbering
from meanbit.adapters.faiss.options import Size, all_options, complete, option_for
from meanbit.adapters.faiss.saving import is_upgraded, is_vacant, read_index, write_index
from meanbit.adapters.faiss.upgraded import UpgradedCollection
from meanbit.adapters.faiss.wrapper import UpgradedIndex
from meanbit.adapters.files import VectorTable
from meanbit.core.checks import as_matrix
from meanbit.core.errors import InputError
from meanbit.core.space import Space
from meanbit.core.storage import file_version

IN_MEMORY = "the index in memory"

_RESTORED = ".restored"
# File systems take 255 bytes, and the longest name made from a target's is a restored copy's draft.
_LONGEST_NAME = 255 - len(f".{_RESTORED}.faiss.{'0' * 32}.tmp")


def open_store(address: str, *, write: bool) -> Store:
    path = _path(address)
    if not path.exists():
        raise InputError(
            f"there is no file or folder at {address}. Check the path; "
            "a Chroma or Qdrant store needs its prefix, such as chroma:PATH"
        )
    return FileStore(address, path)


def store_of(client: Any) -> Store:
    held: Collection
    if isinstance(client, UpgradedIndex):
        held = UpgradedCollection(IN_MEMORY, client, None)
    elif isinstance(client, np.ndarray):
        held = plain.of_table(IN_MEMORY, VectorTable(as_matrix(client)))
    else:
        held = plain.of_index(IN_MEMORY, client)
    return FileStore("STORE", None, held)


def _path(name: str | os.PathLike[str]) -> Path:
    return Path(name).expanduser().resolve()


def _has_notes(target: Path) -> bool:
    return os.path.isdir(note_files.side_folder(target))


def _check_length(target: Path, way_out: str) -> None:
    if (length := len(os.fsencode(target.name))) > _LONGEST_NAME:
        raise InputError(
            f"the target's name has {length} bytes, and a rollback needs one of at most "
            f"{_LONGEST_NAME}. {way_out}"
        )


class FileStore(Store):
    threads = True
    max_note = 4_000_000
    rows_per_second = 60_000
    pause = "Have applications that change the index save it, and stop them until they load anew."

    def __init__(self, address: str, path: Path | None, held: Collection | None = None) -> None:
        self.address, self._source, self._held = address, path, held
        self._disk = path or Path.cwd()
        # A step opens its source several times, and text is slow to parse.
        self._parsed: dict[object, Collection] = {}

    def open(self, name: str | None, vector: str | None = None) -> Collection:
        if name in (None, IN_MEMORY) and self._held is not None:
            return self._held
        path = _path(name) if name else self._source
        if path is None:
            raise NotFound("the source was an index in memory. Give that index as the store")
        if not path.exists():
            raise NotFound(
                f"there is no file or folder at {path}. "
                "A file holds one collection, so it needs no --collection"
            )
        if path.is_dir() and not is_upgraded(path):
            raise NotFound(
                f"{path} is a folder with no upgraded index. Give the file inside it; "
                "a Chroma or Qdrant folder needs its prefix, such as chroma:PATH"
            )
        before = file_version(path)
        try:
            if is_upgraded(path):
                return UpgradedCollection(str(path), read_index(path), path)
            if not plain.is_array_file(path):
                return plain.of_file(path, vector)
            if (key := (path, vector, before)) not in self._parsed:
                self._parsed = {key: plain.of_file(path, vector)}
            return self._parsed[key]
        except InputError as error:
            if file_version(path) != before:
                raise changed_while_read(path) from error
            raise

    def exists(self, name: str) -> bool:
        return not is_vacant(_path(name))

    def destination(self, to: str, *, write: bool) -> tuple[Store, str]:
        self._disk = _path(to)
        if self._disk.name and not _has_notes(self._disk):
            _check_length(self._disk, "Give a shorter one with --to")
        return self, str(self._disk)

    def target_for(self, source: Collection) -> Iterator[str]:
        # The frameworks' stores look for the first of these names.
        stem = os.path.splitext(self.address)[0] if self._source else "index"
        more = (f"-v{number}" for number in count(2))
        return (f"{stem}{each}.upgraded" for each in chain([""], more))

    def options(self, source: Collection) -> list[Option]:
        size = _size(source)
        if isinstance(source, UpgradedCollection) and source.layout:
            now = option_for(source.layout, size)
            alone = Option("leave it alone", None, now.ram, now.disk)
        else:
            core = contents.core if (contents := _contents(source)) else None
            code = getattr(core, "code_size", 0) if source.lossy else 0
            held = {"codes" if code else "originals": size.rows * (code or 4 * source.dim)}
            held |= {"graph": size.graph} if size.graph else {}
            alone = Option("leave it alone", None, held, held)
        return [alone, *all_options(size)]

    def offer(self, source: Collection, wanted: Layout, *, in_place: bool) -> Option:
        if in_place:
            raise InputError("meanbit never changes a source file. Give --to PATH, not --in-place")
        return option_for(complete(wanted), _size(source))

    def _nearest_folder(self) -> Path:
        return next(folder for folder in self._disk.parents if folder.exists())

    def checks(self, source: Collection, *, in_place: bool) -> list[Check]:
        if self._disk == self._source or self._disk == Path.cwd():
            return []
        folder = self._nearest_folder()
        writable = folder.is_dir() and os.access(folder, os.W_OK)
        detail = f"{folder} is {'' if writable else 'not '}a folder that can be written to"
        checks = [Check("the target's folder", writable, detail)]
        # A rollback would merge into that copy, taking it for this migration's.
        for suffix in ("", ".faiss", ".npz"):
            if (copy := Path(f"{self._disk}{_RESTORED}{suffix}")).exists():
                detail = (
                    f"{copy} is left from an earlier rollback. Rename it, or choose another --to"
                )
                checks.append(Check("the target's name", False, detail))
        if left := documents.documents_of(self._disk):
            detail = f"{left} belongs to an earlier index. Remove it, or choose another --to"
            checks.append(Check("the target's name", False, detail))
        return checks

    def free_bytes(self) -> int | None:
        return shutil.disk_usage(self._disk if self._disk.exists() else self._nearest_folder()).free

    def read_notes(self, to: str, keys: Sequence[str]) -> dict[str, str]:
        return note_files.read_notes(_path(to), keys)

    def write_notes(self, to: str, notes: Mapping[str, str], *, replace: bool = True) -> None:
        note_files.write_notes(_path(to), notes, replace=replace)

    def delete_notes(self, to: str, keys: Sequence[str]) -> None:
        note_files.delete_notes(_path(to), keys)

    def noted(self) -> list[str]:
        folders = {Path.cwd(), self._source.parent if self._source else Path.cwd()}
        return [str(target) for folder in sorted(folders) for target in note_files.noted_in(folder)]

    def locate(self, name: str) -> str:
        return "" if name == IN_MEMORY else name

    def signpost(self, source: str, there: Store, to: str) -> bool:
        in_sight = source == IN_MEMORY or Path(source).parent == Path(to).parent
        return in_sight or signposts.post(Path(source), Path(to))

    def leads(self, identity: str) -> list[str]:
        path = Path(identity)
        if not path.is_absolute():
            return []
        beside = note_files.noted_in(path.parent)
        return [str(target) for target in (*beside, *signposts.follow(path, _has_notes))]

    def relocate(self, identity: str, was: str, now: str) -> str:
        if not (os.path.isabs(identity) and os.path.isabs(was)):
            return identity
        if identity == was:
            return now
        moved = _path(Path(now).parent / os.path.relpath(identity, Path(was).parent))
        # A source may have stayed behind. A restored copy is written to, so never one left there.
        stayed = os.path.exists(identity) and not os.path.exists(moved)
        return identity if stayed and not identity.startswith(was + _RESTORED) else str(moved)

    def create(self, name: str, source: Collection, layout: Layout, space: Space) -> Collection:
        assert isinstance(source, plain.FaissCollection)
        path = _path(name)
        if not is_upgraded(path):
            rescore = None if layout.rescore == "none" else layout.rescore
            engine = layouts.engine_for(
                space, layout.index, rescore, source.metric_type, _contents(source)
            )
            write_index(
                UpgradedIndex(engine, source.metric_type, Numbering(source.renumbers)), path
            )
        return self.open(name)

    def switch(self, move: Move) -> list[str]:
        if line := documents.hand_over(Path(move.source), Path(move.to)):
            return [f"Change the line that loads the store to: {line}"]
        return [
            "Change the line that loads the index to: "
            f"index = meanbit.adapters.faiss.read_index({move.to!r})",
            "Save it with meanbit.adapters.faiss.write_index. The source stays as it is.",
        ]

    def switch_back(self, move: Move) -> list[str]:
        if documents.documents_of(Path(move.to)):
            return [
                f"{move.to} was saved by a framework, whose documents a rollback cannot carry. "
                "Load it once more with check_source=False, and make a plain store of it with "
                "LangChain's to_plain() or LlamaIndex's embedded_nodes(index)."
            ]
        if move.restored is None:
            return [f"Load {move.source} again, as before. The target stays as it is."]
        return [
            f"Load {move.restored}: it is the source with the writes made since the cut-over. "
            "The source and the target stay as they are."
        ]

    def discarded(self, move: Move) -> None:
        documents.accept_source(Path(move.source), Path(move.to))

    def restore_point(self, move: Move) -> Collection:
        source = self.reopen(move.source, move.vector)
        if move.restored is None:
            _check_length(Path(move.to), "Rename it and its .meanbit folder, and run this again")
        stem = move.to + _RESTORED
        if isinstance(source, plain.PlainCollection):
            suffix = ".npz" if source.index is None else ".faiss"
            return plain.RestoredCollection(source, Path(move.restored or stem + suffix))
        assert isinstance(source, UpgradedCollection)
        copy = move.restored or stem
        if not is_upgraded(Path(copy)):
            write_index(source.index, copy)
        return self.open(copy)


def _contents(source: Collection) -> Contents | None:
    if isinstance(source, UpgradedCollection):
        index, ids = source.index, source.index.ids
        return Contents(
            index.d,
            ids,
            lambda rows: index.reconstruct_batch(ids[rows]),
            source.metric,
            source.metric_type,
            core=getattr(index.engine, "core", None),
        )
    return source.contents if isinstance(source, plain.PlainCollection) else None


def _size(source: Collection) -> Size:
    assert isinstance(source, plain.FaissCollection)
    core = contents.core if (contents := _contents(source)) else None
    graph = 4 * int(core.hnsw.neighbors.size()) if isinstance(core, faiss.IndexHNSW) else 0
    return Size(source.count(), source.dim, not source.renumbers, graph)
