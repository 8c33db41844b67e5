"""An index on disk: a manifest that is replaced atomically, and the vector file that it names."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meanbit.core import storage
from meanbit.core.checks import Ids, check_count
from meanbit.core.errors import SpaceError
from meanbit.core.index.saves import SavePlace
from meanbit.core.index.vector_file import VectorFile
from meanbit.core.space.space import Space
from meanbit.core.storage import Arrays, StrPath, take

MANIFEST = "index.meanbit"

_VECTORS = re.compile(r"vectors-[0-9a-f]{32}\.bin")
_DRAFT = re.compile(rf"\.({MANIFEST}|{_VECTORS.pattern})\.[0-9a-f]{{32}}\.tmp")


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

    Call it within `Saves.save`. Returns the vectors, mapped from their new file.
    """
    path, vectors, about = Path(folder), saved.vectors, None
    if vectors is not None:
        file, count = vectors.save(path, slots), len(vectors if slots is None else slots)
        vectors = VectorFile.open(saved.space, vectors.kind, file, count)
        about = {"file": file.name, "kind": vectors.kind, "count": count}
    arrays = {**saved.arrays, "space": np.frombuffer(saved.space.to_bytes(), np.uint8)}
    content = storage.pack(kind, version, {**saved.settings, "vectors": about}, arrays)
    storage.write_atomically(path / MANIFEST, content)
    for old in path.iterdir():
        ours = _VECTORS.fullmatch(old.name) or _DRAFT.fullmatch(old.name)
        if ours and old.name != (about and about["file"]):
            old.unlink()
    return vectors


def load_folder(folder: StrPath, kind: str, version: int) -> Saved:
    """Needs no lock and no right to write."""
    path = Path(folder).expanduser()
    manifest = path / MANIFEST
    if not manifest.is_file():
        raise SpaceError(f"there is no saved index in {folder}. Check the path")
    missing = None
    while True:
        settings, arrays = storage.unpack(kind, version, manifest.read_bytes())
        with storage.parsing(kind):
            space = Space.from_bytes(take(arrays, "space", np.uint8, None).tobytes())
            if (about := settings.pop("vectors")) is None:
                return Saved(space, settings, arrays, None)
            if not _VECTORS.fullmatch(about["file"]):
                raise ValueError("the vector file's name is not one of ours")
            file, count = path / about["file"], check_count("count", about["count"], 0, 2**62)
            try:
                vectors = VectorFile.open(space, about["kind"], file, count)
                return Saved(space, settings, arrays, vectors)
            except FileNotFoundError as error:
                # A save has just replaced it, unless the manifest still names it.
                if missing == file:
                    raise storage.damaged(kind, f"{file.name} is missing") from error
                missing = file
