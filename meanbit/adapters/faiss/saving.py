"""Reading and writing upgraded indexes, whichever engine holds them."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np
from filelock import FileLock
from safetensors import SafetensorError, safe_open

from meanbit.adapters.faiss import centred, rescored, warming
from meanbit.adapters.faiss.contents import file_version
from meanbit.adapters.faiss.notes import side_folder
from meanbit.adapters.faiss.numbering import Numbering
from meanbit.adapters.faiss.wrapper import UpgradedIndex, over_index
from meanbit.core import storage
from meanbit.core.checks import as_ids, check_choice, check_count
from meanbit.core.drift import DriftMonitor
from meanbit.core.errors import InputError, SpaceError
from meanbit.core.folder import MANIFEST
from meanbit.core.index import Index
from meanbit.core.storage import StrPath

_KIND, _VERSION = "FAISS wrapper", 1
_LOADERS: dict[str, Any] = {rescored.KIND: rescored.Rescored, warming.KIND: warming.Warming}
# What a first save leaves in a folder if it is killed before the manifest.
_LEFTOVER = re.compile(r"\..*\.(tmp|lock)|(vectors|codes)-[0-9a-f]{32}\.(bin|faiss)")
# Two file versions: of the last save that changed only the tuning, and of the contents it kept.
_TUNED = ".tuned"


class _Seen(NamedTuple):
    """An index when it was last read from a path, or saved there."""

    contents: object
    version: object
    edits: object
    tuning: object


def is_upgraded(path: Path) -> bool:
    return (path / MANIFEST).is_file() or (path.is_file() and centred.has_state(path))


def is_vacant(path: Path) -> bool:
    if not path.is_dir():
        return not path.exists()
    return all(_LEFTOVER.fullmatch(each.name) for each in path.iterdir())


def _version(path: Path) -> object:
    return file_version(path / MANIFEST if path.is_dir() else path) if is_upgraded(path) else None


def _contents_version(path: Path, version: object) -> object:
    """The version that last changed more than the tuning. Any other writer voids the record."""
    home = side_folder(path) if path.is_file() else path
    with suppress(OSError, TypeError, ValueError):
        tuned, kept = map(tuple, json.loads((home / _TUNED).read_bytes()))
        if tuned == version:
            return kept
    return version


def _edits(index: UpgradedIndex) -> object:
    labels = hash(tuple(index.labels.items()))
    return index._writes, index.next_key, index.numbering.renumbers, labels


def _tuning(engine: Any) -> object:
    return getattr(engine, "tuning", None) or getattr(engine, "effort", None)


def _remember(index: UpgradedIndex, path: Path, version: object) -> None:
    contents = _contents_version(path, version)
    index.saved_versions[path] = _Seen(contents, version, _edits(index), _tuning(index.engine))


def is_stale(index: UpgradedIndex, path: Path) -> bool:
    """Whether another save has changed more than the tuning since `index` was read from `path`."""
    place = path.resolve()
    seen, now = index.saved_versions.get(place), _version(place)
    if now is None or not isinstance(seen, _Seen):
        return False
    return now != seen.version and _contents_version(place, now) != seen.contents


def _take_tuning(engine: Any, saved: Any) -> None:
    if isinstance(engine, centred.CentredFloats):
        engine.effort = saved.effort
    elif isinstance(engine, rescored.Rescored):
        engine.tuning = saved.tuning
    elif isinstance(saved, Index) and saved.tuning and len(engine):
        # Its tuning holds only for its own cells, so it is measured again.
        engine.tune(saved.tuning.target, saved._state.tuning_queries, saved.tuning.k)


def read_index(
    path: StrPath, io_flags: int = 0, *, monitor: DriftMonitor | None = None
) -> UpgradedIndex:
    """Open what `meanbit migrate` or `write_index` wrote.

    Rescoring vectors always stay on disk, so FAISS's `io_flags` have no effect.
    """
    place = Path(path).expanduser().resolve()
    if not place.exists():
        raise InputError(f"there is no index at {path}. Check the path")
    if not is_upgraded(place):
        raise SpaceError(
            f"{path} has no Space: neither {MANIFEST} in it nor {side_folder(place).name} beside "
            "it. Copy that too; or, if this is a plain index, upgrade it with meanbit migrate"
        )
    while True:
        version = _version(place)
        try:
            engine = _engine_class(place).load(place)
            break
        except InputError:
            if version == _version(place):  # else a save has just replaced a file
                raise
    index = _restored(engine) if engine.attachment else over_index(engine)
    index.monitor, index.name = monitor, place.name
    _remember(index, place, version)
    return index


def _engine_class(path: Path) -> Any:
    if path.is_file():
        return centred.CentredFloats
    try:
        with safe_open(path / MANIFEST, "numpy") as manifest:
            return _LOADERS.get(json.loads(manifest.get_tensor("header").tobytes())["kind"], Index)
    except (SafetensorError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise storage.damaged("index", f"{MANIFEST} cannot be parsed") from error


def _attachment(index: UpgradedIndex) -> bytes:
    settings = {
        "metric_type": int(index.metric_type),
        "renumbers": index.numbering.renumbers,
        "next_key": index.next_key,
    }
    arrays: storage.Arrays = {
        "removed": index.numbering.removed,
        "labels": np.frombuffer(json.dumps(index.labels).encode(), np.uint8),
    }
    return storage.pack(_KIND, _VERSION, settings, arrays)


def _restored(engine: Any) -> UpgradedIndex:
    settings, arrays = storage.unpack(_KIND, _VERSION, engine.attachment)
    with storage.parsing(_KIND):
        metric_type = settings["metric_type"]
        check_choice("metric_type", metric_type, (faiss.METRIC_INNER_PRODUCT, faiss.METRIC_L2))
        removed = np.sort(as_ids(storage.take(arrays, "removed", np.int64, None), unique=True))
        renumbers = bool(settings["renumbers"])
        next_key = check_count("next_key", settings["next_key"], 0, 2**63)
        if renumbers and isinstance(engine, centred.CentredFloats):
            next_key = 0  # Plain FAISS may have removed rows, and `add` goes on from the last.
        index = UpgradedIndex(engine, metric_type, Numbering(renumbers, removed), next_key)
        labels = dict(json.loads(arrays["labels"].tobytes()))
        index.labels = {int(number): str(label) for number, label in labels.items()}
    return index


def write_index(index: UpgradedIndex, path: StrPath) -> None:
    """Save an upgraded index. After a crash, `path` holds the old index or the new.

    It replaces only an upgraded index, and not one that changed since this one was read from it.
    A tuning that was saved meanwhile is no such change, and is kept.
    """
    save(index, path)


def save(
    index: UpgradedIndex, path: StrPath, *, documents: bool = False, overwrite: bool = False
) -> None:
    """`documents` are saved with it, and may have changed even if no vector has."""
    if not isinstance(index, UpgradedIndex):
        raise InputError(f"a {type(index).__name__} is not upgraded. Use faiss.write_index")
    place, engine = Path(path).expanduser().resolve(), index.engine
    one_file = isinstance(engine, centred.CentredFloats)
    if not is_upgraded(place) and not is_vacant(place):
        raise InputError(f"{path} exists and is not an upgraded index. Choose another path")
    if is_upgraded(place) and one_file != place.is_file():
        raise InputError(f"{path} holds an index in another layout. Choose another path")
    home = side_folder(place) if one_file else place
    home.mkdir(parents=True, exist_ok=True)
    with index.lock, FileLock(home / ".write.lock"):
        now, engine = _version(place), index.engine
        if (stale := is_stale(index, place)) and not overwrite:
            raise InputError(
                f"{path} has changed since this index was read from it, and saving would undo "
                "that. Read it again and repeat your changes, or save under another path"
            )
        same_contents = None
        if now and not stale and isinstance(seen := index.saved_versions.get(place), _Seen):
            if now != seen.version and _tuning(engine) == seen.tuning:
                saved = read_index(place).engine
                if _tuning(saved) != seen.tuning:
                    _take_tuning(engine, saved)
            if not documents and _edits(index) == seen.edits:
                same_contents = seen.contents
        if isinstance(engine, centred.CentredFloats):
            if place.is_dir():
                place.rmdir()
            index.make_keys_ids()
            engine.save(place, _attachment(index), positional=index.numbering.renumbers)
        else:
            engine.save(place, _attachment(index))
        kept = engine.file_name if isinstance(engine, rescored.Rescored) else None
        drafts = [*home.glob(".codes-*.tmp"), *home.glob(".state*.tmp")]
        for old in [*home.glob("codes-*.faiss"), *drafts, *_drafts_of(place)]:
            if old.name != kept:
                old.unlink(missing_ok=True)
        now = _version(place)
        if same_contents:
            storage.write_atomically(home / _TUNED, json.dumps([now, same_contents]).encode())
        _remember(index, place, now)


def _drafts_of(path: Path) -> list[Path]:
    """What killed saves left of a single file."""
    draft = re.compile(rf"\.{re.escape(path.name)}\.[0-9a-f]{{32}}\.tmp")
    return [each for each in path.parent.glob(".*.tmp") if draft.fullmatch(each.name)]
