"""An index on disk: a manifest that is replaced atomically, and the files that it names."""

import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from meanbit.core import storage
from meanbit.core.checks import Ids, as_ids
from meanbit.core.errors import SpaceError
from meanbit.core.index import segments
from meanbit.core.index.saves import SavePlace
from meanbit.core.index.vector_file import VectorFile
from meanbit.core.space.space import Space
from meanbit.core.storage import Arrays, StrPath, take

MANIFEST = "index.meanbit"

_DRAFT = re.compile(rf"\.({MANIFEST}|{segments.NAME.pattern})\.[0-9a-f]{{32}}\.tmp")
_Files = list[tuple[str, Annotated[int, msgspec.Meta(ge=0, le=2**40)]]]


class Saved(NamedTuple):
    space: Space
    settings: dict[str, Any]
    arrays: Arrays
    vectors: VectorFile | None


def folder_place(folder: StrPath) -> SavePlace:
    path = Path(folder).expanduser().resolve()
    return SavePlace(path, path / MANIFEST, path)


def save_folder(
    folder: StrPath, kind: str, version: int, saved: Saved, slots: Ids | None = None
) -> VectorFile | None:
    """Save all or nothing, keeping only the vectors in `slots` if given.

    Call it within `Saves.save`. Returns the vectors, mapped from the folder.
    """
    path, vectors, about = Path(folder), saved.vectors, None
    if vectors is not None:
        vectors = vectors.save(path, saved.arrays["dead"], slots)
        about = {"files": vectors.files, "kind": vectors.kind}
    arrays = {**saved.arrays, "space": np.frombuffer(saved.space.to_bytes(), np.uint8)}
    large = [name for name, array in arrays.items() if array.nbytes > segments.PART_BYTES]
    parts = {name: segments.write_parts(path, arrays.pop(name)) for name in large}
    settings = {**saved.settings, "vectors": about, "parts": parts}
    storage.write_atomically(path / MANIFEST, storage.pack(kind, version, settings, arrays))
    kept = {name for each in parts.values() for name in each["files"]}
    kept.update(name for name, _ in (vectors.files if vectors is not None else ()))
    for old in path.iterdir():
        ours = segments.NAME.fullmatch(old.name) or _DRAFT.fullmatch(old.name)
        if ours and old.name not in kept:
            old.unlink()
    return vectors


def load_folder(folder: StrPath, kind: str, version: int) -> Saved:
    """Needs no lock and no right to write."""
    path = Path(folder).expanduser()
    manifest = path / MANIFEST
    if not manifest.is_file():
        raise SpaceError(f"there is no saved index in {folder}. Check the path")
    while True:
        content = manifest.read_bytes()
        try:
            with storage.parsing(kind):
                return _opened(path, *storage.unpack(kind, version, content))
        except FileNotFoundError as error:
            if manifest.read_bytes() == content:  # Else a save has just replaced the file.
                raise storage.damaged(kind, f"{Path(error.filename).name} is missing") from error


def _opened(folder: Path, settings: dict[str, Any], held: Arrays) -> Saved:
    parts = dict(settings.pop("parts", {})).items()
    arrays = {"dead": np.zeros(0, np.int64), **held}
    arrays |= {name: segments.read_parts(folder, about) for name, about in parts}
    space = Space.from_bytes(take(arrays, "space", np.uint8, None).tobytes())
    blank = arrays["dead"] = as_ids(take(arrays, "dead", np.int64, None), unique=True)
    if (about := settings.pop("vectors")) is None:
        return Saved(space, settings, arrays, None)
    if "file" in about:  # Version 1 has one file, and leaves removed rows in it.
        about["files"], blank = [(about["file"], about["count"])], blank[:0]
    files = msgspec.convert(about["files"], _Files)
    vectors = VectorFile.open(space, about["kind"], folder, files, blank)
    return Saved(space, settings, arrays, vectors)
