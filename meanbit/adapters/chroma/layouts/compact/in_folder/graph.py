"""Rebuild Chroma's graph of placeholders, which a crash can tear.

Chroma rewrites those files in place every 1,000 writes, and cannot open the collection if it was
stopped meanwhile. A plain collection is then lost. Ours has nothing there that we cannot restore.
"""

import logging
import shutil
from pathlib import Path

from chromadb.errors import InternalError

from meanbit.adapters.chroma._internals import graph_folder, is_graph_failure
from meanbit.adapters.chroma.api import RawCollection, Write
from meanbit.adapters.chroma.layouts.compact.in_folder.files import VectorFiles
from meanbit.adapters.chroma.stored.records import SealedForm
from meanbit.core.checks import slices
from meanbit.core.errors import CheckFailed
from meanbit.core.storage import write_atomically

_UNFINISHED = "rebuilding-graph"
_log = logging.getLogger("meanbit")


def needs_rebuilding(path: Path) -> bool:
    return (path / _UNFINISHED).exists()


async def discard_if_torn(raw: RawCollection, path: Path) -> None:
    if await _opens(raw):
        return
    _log.warning("Chroma was stopped while it saved collection %s. Repairing it", raw.id)
    write_atomically(path / _UNFINISHED, b"")
    shutil.rmtree(graph_folder(path.parents[1], raw.id), ignore_errors=True)
    if not await _opens(raw):
        raise CheckFailed(
            "Chroma was stopped while it saved this collection. Nothing is lost: make sure that "
            "the disk has room, and start the program again to finish the repair"
        )


async def rebuild(raw: RawCollection, files: VectorFiles) -> None:
    names, form = await raw.ids(), SealedForm(files.index.space.dim, None)
    for part in slices(len(names), await raw.api.write_limit()):
        seals = form.encode(names[part], files.vectors(names[part]))[0]
        await raw.send(Write.UPSERT, ids=names[part], embeddings=list(seals))
    (files.path / _UNFINISHED).unlink()


async def _opens(raw: RawCollection) -> bool:
    try:
        await raw.get(limit=0)
    except InternalError as error:
        if not is_graph_failure(error):
            raise
        return False
    return True
