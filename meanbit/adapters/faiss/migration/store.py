"""The store contract for FAISS indexes and files of vectors. A collection's name is its path."""

import os
from itertools import chain, count
from pathlib import Path
from typing import Any

import faiss
import numpy as np

from meanbit.adapters.contract import (
    Application,
    Assessment,
    Check,
    Collection,
    Description,
    Folders,
    Layout,
    Move,
    NotFound,
    Option,
    Removal,
    Store,
)
from meanbit.adapters.faiss.engines import choice
from meanbit.adapters.faiss.migration import framework_folder as frameworks
from meanbit.adapters.faiss.migration import plain_collection
from meanbit.adapters.faiss.migration.costs import (
    CAPABILITIES,
    PROGRAM,
    Size,
    all_options,
    option_for,
)
from meanbit.adapters.faiss.migration.documented import Documented, FileDialect
from meanbit.adapters.faiss.migration.upgraded_collection import UpgradedCollection
from meanbit.adapters.faiss.plain.contents import Contents, changed_while_read
from meanbit.adapters.faiss.stored import documents
from meanbit.adapters.faiss.stored.saving import (
    is_upgraded,
    is_vacant,
    read_index,
    remove_folder,
    write_index,
)
from meanbit.adapters.faiss.stored.side_folder import SideNotes, resolved, side_folder
from meanbit.adapters.faiss.wrapper.index import UpgradedIndex
from meanbit.adapters.faiss.wrapper.numbering import Numbering
from meanbit.adapters.files import VectorTable
from meanbit.adapters.files.shards import shards_in
from meanbit.core.checks import as_matrix
from meanbit.core.errors import InputError
from meanbit.core.space.space import Space
from meanbit.core.storage import file_version

IN_MEMORY = "the index in memory"

_SCHEME = "faiss:"
_RESTORED = ".restored"
# File systems take 255 bytes, and the longest name made from a target's is a restored copy's draft.
_LONGEST_NAME = 255 - len(f".{_RESTORED}.faiss.{'0' * 32}.tmp")


def open_store(address: str, *, write: bool) -> Store:
    path = resolved(address.removeprefix(_SCHEME))
    if not path.exists():
        raise InputError(
            f"there is no file or folder at {address}. Check the path; "
            "a Chroma or Qdrant store needs its prefix, such as chroma:PATH"
        )
    inner = frameworks.index_in(path) if path.is_dir() and not is_upgraded(path) else None
    return FileStore(address, inner or path)


def open_target(address: str, *, write: bool) -> tuple[Store, str]:
    store = FileStore(address, resolved(address.removeprefix(_SCHEME)))
    return store.destination(address.removeprefix(_SCHEME), write=write)


def store_of(client: Any) -> Store:
    if isinstance(client, FileStore):
        return client
    held: Collection
    if isinstance(client, UpgradedIndex):
        held = UpgradedCollection(IN_MEMORY, client, None)
    elif isinstance(client, np.ndarray):
        held = plain_collection.of_table(IN_MEMORY, VectorTable(as_matrix(client)))
    else:
        held = plain_collection.of_index(IN_MEMORY, client)
    return FileStore("", None, held)


def _check_length(target: Path, way_out: str) -> None:
    if (length := len(os.fsencode(target.name))) > _LONGEST_NAME:
        raise InputError(
            f"the target's name has {length} bytes, and a rollback needs one of at most "
            f"{_LONGEST_NAME}. {way_out}"
        )


class FileStore(Store):
    folders: Folders
    threads = True
    names_collections = False
    has_other_users = False  # A switch changes nothing for them.
    dialect = FileDialect()
    rows_per_second = 60_000
    pause = "Have applications that change the index save it, and stop them until they load anew."

    def __init__(self, address: str, path: Path | None, held: Collection | None = None) -> None:
        self.address, self._source, self._held = address, path, held
        self.notes, self.folders = _Notes(path), _Files(self)
        self.removal, self.chooses_target = _Removal(), bool(path and frameworks.framework_of(path))
        # A step opens its source several times, and text is slow to parse.
        self._parsed: dict[object, Collection] = {}

    def open(self, name: str | None, vector: str | None = None) -> Collection:
        if name in (None, IN_MEMORY) and self._held is not None:
            return self._held
        path = resolved(name) if name else self._source
        if path is None:
            raise NotFound("the source was an index in memory. Give that index as the store")
        if not path.exists():
            raise NotFound(
                f"there is no file or folder at {path}. "
                "A file holds one collection, so leave `collection` out"
            )
        if path.is_dir() and not is_upgraded(path) and not shards_in(path):
            raise NotFound(
                f"{path} is a folder with no upgraded index, framework's store or shards. Give "
                "the file inside it; a Chroma or Qdrant folder needs its prefix, as in chroma:PATH"
            )
        before = file_version(path)
        try:
            if is_upgraded(path):
                return UpgradedCollection(str(path), read_index(path), path)
            if not plain_collection.is_array_file(path):
                return plain_collection.of_file(path, vector)
            key = path, vector, *map(file_version, shards_in(path) or [path])
            if key not in self._parsed:
                self._parsed = {key: plain_collection.of_file(path, vector)}
            return self._parsed[key]
        except InputError as error:
            if file_version(path) != before:
                raise changed_while_read(path) from error
            raise

    def exists(self, name: str) -> bool:
        return self._held is not None if name == IN_MEMORY else not is_vacant(resolved(name))

    def with_documents(
        self, collection: Collection, *, create: bool, allow_pickle: bool
    ) -> Collection:
        if create or frameworks.framework_of(Path(collection.identity)):
            return Documented(collection, allow_pickle=allow_pickle)
        return collection

    def name_in_a_move(self, collection: Collection) -> str:
        path = Path(collection.identity)
        if collection.identity == IN_MEMORY:
            return "vectors"
        return path.parent.name if frameworks.framework_of(path) else path.name.partition(".")[0]

    def application(self, collection: Collection) -> Application | None:
        path = Path(collection.identity)
        if collection.identity == IN_MEMORY:
            return None
        if is_upgraded(path):
            opening = (
                f"from meanbit.adapters.faiss import read_index\nindex = read_index({str(path)!r})"
            )
        elif plain_collection.is_array_file(path):
            return None
        else:
            opening = f"import faiss\nindex = faiss.read_index({str(path)!r})"
        return Application(
            f"{opening}\nsearch = lambda query: index.search(query[None], 10)", [path]
        )

    def line_to_change(self, move: Move) -> str:
        source, target = Path(move.source), Path(move.to)
        if framework := frameworks.framework_of(target) or frameworks.framework_of(source):
            return framework.line
        return f"index = meanbit.adapters.faiss.read_index({move.to!r})"

    def destination(self, to: str, *, write: bool) -> tuple[Store, str]:
        path = resolved(to)
        if path.name and not os.path.isdir(side_folder(path)):
            _check_length(path, "Give a shorter one as `to`")
        return self, str(path)

    def assess(self, source: Description, to: str | None, *, in_place: bool) -> Assessment:
        size = _size(source)
        if source.layout:
            now = option_for(source.layout, size)
            alone = Option("leave it alone", None, now.ram, now.disk)
        else:
            contents = _contents(source)
            code = getattr(contents.core, "code_size", 0) if contents and contents.lossy else 0
            held = {"codes" if code else "originals": size.rows * (code or 4 * source.dim)}
            held |= {"graph": size.graph} if size.graph else {}
            alone = Option("leave it alone", None, PROGRAM | held, held)
        # The frameworks' stores look for the first of these names.
        stem = os.path.splitext(source.name)[0] if self._source else "index"
        endings = chain([""], (f"-v{number}" for number in count(2)))
        names = (f"{stem}{ending}{documents.INDEX_SUFFIX}" for ending in endings)
        return Assessment([alone, *all_options(size)], _checks(resolved(to)) if to else [], names)

    def offer(self, source: Description, wanted: Layout, *, in_place: bool) -> Option:
        return option_for(wanted.completed(CAPABILITIES), _size(source))

    def create(self, name: str, source: Description, layout: Layout, space: Space) -> Collection:
        if not is_upgraded(path := resolved(name)):
            usual = faiss.METRIC_L2 if source.metric == "euclid" else faiss.METRIC_INNER_PRODUCT
            metric_type = own.metric_type if (own := _own(source)) else usual
            rescore = None if layout.rescore == "none" else layout.rescore
            kept = metric_type, _contents(source), layout.copies or 1
            engine = choice.engine_for(space, layout.index, rescore, *kept)
            numbering = Numbering(own is not None and own.renumbers)
            write_index(UpgradedIndex(engine, metric_type, numbering), path)
        return self.open(name)

    def switch(self, move: Move) -> list[str]:
        if line := documents.hand_over(Path(move.source), Path(move.to)):
            return [f"Change the line that loads the store to: {line}"]
        line, target = self.line_to_change(move), Path(move.to)
        if move.elsewhere and documents.documents_of(target):
            folder, name = str(target.parent), documents.beside(target, "").name
            return [f"With {line}, load it as: FAISS.load_local({folder!r}, model, {name!r})"]
        if frameworks.framework_of(Path(move.source)):
            return [f"Change the store's import to: {line}"]
        return [
            f"Change the line that loads the index to: {line}",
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


class _Notes(SideNotes):
    def are_needed(self, move: Move) -> bool:
        """The frameworks' stores find their index by it."""
        ends = Path(move.source), Path(move.to)
        return ends[1].exists() and any(map(frameworks.framework_of, ends))


class _Removal(Removal):
    """Never a source, nor a target that holds the only copy of some documents."""

    def describe(self, identity: str, *, is_target: bool) -> str | None:
        path = Path(identity)
        ours = is_target and is_upgraded(path) and not documents.documents_of(path)
        return f"the index {path}" if ours else None

    def remove(self, identity: str) -> None:
        if (path := Path(identity)).is_dir():
            remove_folder(path)
        else:
            path.unlink(missing_ok=True)
            for file in side_folder(path).glob("*"):
                if file.suffix != ".note":
                    file.unlink()


class _Files(Folders):
    def __init__(self, store: FileStore) -> None:
        self._store = store

    def path_of(self, name: str) -> Path | None:
        return None if name in (IN_MEMORY, "") else resolved(name)

    def address_of(self, path: Path) -> str:
        return str(path)

    def is_target(self, path: Path) -> bool:
        return os.path.isdir(side_folder(path))

    def relocate(self, identity: str, was: str, now: str) -> str:
        if not (os.path.isabs(identity) and os.path.isabs(was)):
            return identity
        if identity == was:
            return now
        moved = resolved(Path(now).parent / os.path.relpath(identity, Path(was).parent))
        # A source may have stayed behind. A restored copy is written to, so never one left there.
        stayed = os.path.exists(identity) and not os.path.exists(moved)
        return identity if stayed and not identity.startswith(was + _RESTORED) else str(moved)

    def discarded(self, move: Move) -> None:
        documents.accept_source(Path(move.source), Path(move.to))

    def restore_point(self, move: Move) -> Collection:
        source = self._store.open(move.source, move.vector)
        if move.restored is None:
            _check_length(Path(move.to), "Rename it and its .meanbit folder, and run this again")
        stem = move.to + _RESTORED
        if isinstance(source, plain_collection.PlainCollection):
            suffix = ".npz" if source.index is None else ".faiss"
            return plain_collection.RestoredCollection(source, Path(move.restored or stem + suffix))
        assert isinstance(source, UpgradedCollection)
        copy = move.restored or stem
        if not is_upgraded(Path(copy)):
            write_index(source.index, copy)
        return self._store.open(copy)


def _checks(target: Path) -> list[Check]:
    folder = next(each for each in target.parents if each.exists())
    writable = folder.is_dir() and os.access(folder, os.W_OK)
    detail = f"{folder} is {'' if writable else 'not '}a folder that can be written to"
    checks = [Check("the target's folder", writable, detail)]
    # A rollback would merge into that copy, taking it for this migration's.
    for suffix in ("", ".faiss", ".npz"):
        if (copy := Path(f"{target}{_RESTORED}{suffix}")).exists():
            detail = f"{copy} is left from an earlier rollback. Rename it, or choose another `to`"
            checks.append(Check("the target's name", False, detail))
    if left := documents.documents_of(target):
        detail = f"{left} belongs to an earlier index. Remove it, or choose another `to`"
        checks.append(Check("the target's name", False, detail))
    return checks


def _own(source: Description) -> plain_collection.FaissCollection | None:
    return source.details if isinstance(source.details, plain_collection.FaissCollection) else None


def _contents(source: Description) -> Contents | None:
    if isinstance(own := _own(source), UpgradedCollection):
        index, ids = own.index, own.index.ids
        return Contents(
            index.d,
            ids,
            lambda rows: index.reconstruct_batch(ids[rows]),
            own.metric,
            own.metric_type,
            core=getattr(index.engine, "core", None),
        )
    return own.contents if isinstance(own, plain_collection.PlainCollection) else None


def _size(source: Description) -> Size:
    own, core = _own(source), contents.core if (contents := _contents(source)) else None
    graph = 4 * int(core.hnsw.neighbors.size()) if isinstance(core, faiss.IndexHNSW) else 0
    return Size(source.rows, source.dim, not (own and own.renumbers), graph)
