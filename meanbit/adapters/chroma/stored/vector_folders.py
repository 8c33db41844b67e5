"""Where an embedded store keeps compact collections' vectors: in its own folder, by their ids."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import UUID

from meanbit.adapters.chroma._internals import DATABASE
from meanbit.adapters.chroma.api import Api
from meanbit.core.errors import SpaceError

ROOT = "meanbit-vectors"
SERVABLE = "?servable"
"""Ends the address of a folder whose new collections are to keep their vectors in the records."""
COPIES = 2
"""Of each code. The second takes a tenth of the RAM of Chroma's own entry for the record."""


class VectorsElsewhere(SpaceError):
    """The collection's vectors are in files that this client cannot reach."""


def root_of(api: Api) -> Path | None:
    """None for a server, and for a store in memory."""
    settings = api.engine.get_settings()
    if api.remote or not settings.is_persistent:
        return None
    folder = Path(settings.persist_directory).resolve()
    return folder / ROOT if (folder / DATABASE).is_file() else None


def find(api: Api, identity: UUID, name: str, scores: str) -> Path:
    root = root_of(api)
    if root is not None and (root / str(identity)).is_dir():
        return root / str(identity)
    store = f"'chroma:FOLDER{SERVABLE}' -c {name}"
    convert = (
        f"meanbit migrate {store} --scores {scores} --to {name}-v2, then meanbit cutover {store}"
    )
    if root is None:
        raise VectorsElsewhere(
            f"collection {name!r} keeps its vectors in files in the store's folder, which a "
            f"server does not serve. To move them into the records, stop the server and run "
            f"{convert}"
        )
    raise VectorsElsewhere(
        f"the vectors of collection {name!r} belong in {root / str(identity)}, which is missing. "
        f"Copy or restore the store's whole folder. To make a store that needs no such files, "
        f"run on a whole one: {convert}"
    )


def remove(api: Api, identity: UUID | None) -> None:
    """None: those of every collection."""
    if root := root_of(api):
        shutil.rmtree(root / str(identity) if identity else root, ignore_errors=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Held, across processes, to open, change or copy one collection's files."""
    handle = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)
