"""Reading and writing upgraded indexes, whichever engine holds them."""

import copyreg
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec.structs import astuple
from safetensors import SafetensorError, safe_open

from meanbit.adapters.faiss.engines import centred, pending, rescored
from meanbit.adapters.faiss.engines.protocol import Engine
from meanbit.adapters.faiss.stored.side_folder import side_folder
from meanbit.adapters.faiss.wrapper.index import UpgradedIndex, over_index
from meanbit.adapters.faiss.wrapper.numbering import Numbering
from meanbit.core import storage
from meanbit.core.analysis.drift import DriftMonitor
from meanbit.core.checks import as_ids
from meanbit.core.errors import InputError, SpaceError
from meanbit.core.index import Index
from meanbit.core.index.folder import MANIFEST, folder_place
from meanbit.core.index.pickling import reduced
from meanbit.core.index.saves import TUNED, SavePlace
from meanbit.core.storage import StrPath

_KIND, _VERSION = "FAISS wrapper", 1
_LOADERS: dict[str, Any] = {rescored.KIND: rescored.Rescored, pending.KIND: pending.PendingEngine}
# What a first save leaves in a folder if it is killed before the manifest.
_LEFTOVER = re.compile(r"\..*\.(tmp|lock)|(vectors|part|codes)-[0-9a-f]{32}\.(bin|faiss)")


def is_upgraded(path: Path) -> bool:
    return (path / MANIFEST).is_file() or (path.is_file() and centred.has_state(path))


def is_vacant(path: Path) -> bool:
    if not path.is_dir():
        return not path.exists()
    return all(_LEFTOVER.fullmatch(each.name) for each in path.iterdir())


def remove_folder(path: Path) -> None:
    """Only our own files, the manifest last. The folder stays if it holds others."""
    for file in path.iterdir():
        if _LEFTOVER.fullmatch(file.name) or file.name == TUNED:
            file.unlink()
    (path / MANIFEST).unlink(missing_ok=True)
    with suppress(OSError):
        path.rmdir()


def _place(path: Path, *, one_file: bool) -> SavePlace:
    return SavePlace(path, path, side_folder(path)) if one_file else folder_place(path)


def _edits(index: UpgradedIndex) -> object:
    # A wrapped `Index` can also be written to directly.
    writes = index._writes, index.engine.edits
    return writes, index.next_key, index.numbering.renumbers, hash(tuple(index.labels.items()))


def is_stale(index: UpgradedIndex, path: Path) -> bool:
    """Whether another save has changed more than the tuning since `index` was read from `path`."""
    return index.saves.is_stale(_place(path.resolve(), one_file=path.is_file()))


def _take_tuning(engine: Engine, saved: Engine) -> None:
    if type(saved) is type(engine):
        engine.take_tuning(saved)


def read_index(
    path: StrPath, io_flags: int = 0, *, monitor: DriftMonitor | None = None
) -> UpgradedIndex:
    """Open what `meanbit migrate` or `write_index` wrote.

    Rescoring vectors always stay on disk, so FAISS's `io_flags` have no effect. A path that holds
    no upgraded index raises `InputError`.
    """
    place = Path(path).expanduser().resolve()
    if not place.exists():
        raise InputError(f"there is no index at {path}. Check the path")
    if not is_upgraded(place):
        raise SpaceError(
            f"{path} has no Space: neither {MANIFEST} in it nor {side_folder(place).name} beside "
            "it. Copy that too; or, if this is a plain index, upgrade it with meanbit migrate"
        )
    home = _place(place, one_file=place.is_file())
    while True:
        version = home.version()
        try:
            engine = _engine_class(place).load(place)
            break
        except InputError:
            if version == home.version():  # else a save has just replaced a file
                raise
    index = _restored(engine) if engine.attachment else over_index(engine)
    index.monitor, index.name = monitor, place.name
    index.saves.note(home, version, _edits(index))
    return index


def _engine_class(path: Path) -> Any:
    if path.is_file():
        return centred.CentredFloats
    try:
        with safe_open(path / MANIFEST, "numpy") as manifest:
            return _LOADERS.get(json.loads(manifest.get_tensor("header").tobytes())["kind"], Index)
    except (SafetensorError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise storage.damaged("index", f"{MANIFEST} cannot be parsed") from error


class _Settings(msgspec.Struct):
    metric_type: Annotated[int, msgspec.Meta(ge=0, le=1)]  # Inner product, or L2.
    renumbers: bool
    next_key: Annotated[int, msgspec.Meta(ge=0)]


def _attachment(index: UpgradedIndex, *, keys_are_ids: bool) -> bytes:
    next_key = index.next_id if keys_are_ids else index.next_key
    settings = _Settings(int(index.metric_type), index.numbering.renumbers, next_key)
    arrays: storage.Arrays = {
        "removed": np.empty(0, np.int64) if keys_are_ids else index.numbering.removed,
        "labels": np.frombuffer(json.dumps(index.labels).encode(), np.uint8),
    }
    return storage.pack(_KIND, _VERSION, msgspec.to_builtins(settings), arrays)


def _restored(engine: Engine) -> UpgradedIndex:
    settings, arrays = storage.unpack(_KIND, _VERSION, engine.attachment)
    with storage.parsing(_KIND):
        metric_type, renumbers, next_key = astuple(msgspec.convert(settings, _Settings))
        removed = np.sort(as_ids(storage.take(arrays, "removed", np.int64, None), unique=True))
        if renumbers and isinstance(engine, centred.CentredFloats):
            next_key = 0  # Plain FAISS may have removed rows, and `add` goes on from the last.
        index = UpgradedIndex(engine, metric_type, Numbering(renumbers, removed), next_key)
        labels = json.loads(arrays["labels"].tobytes())
        index.labels = msgspec.convert(labels, dict[int, str], str_keys=True)
    return index


def write_index(index: UpgradedIndex, path: StrPath) -> None:
    """Save an upgraded index. After a crash, `path` holds the old index or the new.

    It replaces only an upgraded index, and not one that changed since this one was read from it.
    A tuning that was saved meanwhile is no such change, and is kept.
    """
    save(index, path)


def save(index: UpgradedIndex, path: StrPath, *, documents: bool = False) -> None:
    """`documents` are saved with it, and may have changed even if no vector has."""
    if not isinstance(index, UpgradedIndex):
        raise InputError(f"a {type(index).__name__} is not upgraded. Use faiss.write_index")
    place, engine = Path(path).expanduser().resolve(), index.engine
    one_file = isinstance(engine, centred.CentredFloats)
    if not is_upgraded(place) and not is_vacant(place):
        raise InputError(f"{path} exists and is not an upgraded index. Choose another path")
    if is_upgraded(place) and one_file != place.is_file():
        raise InputError(f"{path} holds an index in another layout. Choose another path")
    with index.lock:
        home = _place(place, one_file=one_file)
        index.saves.save(
            home,
            lambda: _write(index, home),
            lambda: _edits(index),
            lambda: _take_tuning(index.engine, read_index(place).engine),
            changed=documents,
        )


def _write(index: UpgradedIndex, place: SavePlace) -> None:
    engine: Any = index.engine
    path, _, home = place
    if isinstance(engine, centred.CentredFloats):
        if path.is_dir():
            path.rmdir()
        index.make_keys_ids()
        attachment = _attachment(index, keys_are_ids=True)
        engine.save(path, attachment, positional=index.numbering.renumbers)
    elif isinstance(engine, Index) and len(index.numbering.removed):
        # `Index.load` opens this folder too, and must give the same ids.
        engine.write_folder(path, _attachment(index, keys_are_ids=True), index.numbering.ids)
    else:
        engine.write_folder(path, _attachment(index, keys_are_ids=False))
    kept = engine.file_name if isinstance(engine, rescored.Rescored) else None
    drafts = [*home.glob(".codes-*.tmp"), *home.glob(".state*.tmp")]
    for old in [*home.glob("codes-*.faiss"), *drafts, *_drafts_of(path)]:
        if old.name != kept:
            old.unlink(missing_ok=True)


def _drafts_of(path: Path) -> list[Path]:
    """What killed saves left of a single file."""
    draft = re.compile(rf"\.{re.escape(path.name)}\.[0-9a-f]{{32}}\.tmp")
    return [each for each in path.parent.glob(".*.tmp") if draft.fullmatch(each.name)]


copyreg.pickle(UpgradedIndex, lambda index: reduced(index, write_index, read_index))
