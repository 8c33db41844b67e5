"""For frameworks, which keep a row of their own for each id of an index."""

import json
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meanbit.adapters.faiss.contents import contents_of_file
from meanbit.adapters.faiss.upgraded import UpgradedCollection
from meanbit.adapters.faiss.wrapper import UpgradedIndex
from meanbit.adapters.faiss.wrapping import wrap
from meanbit.core import storage
from meanbit.core.checks import chunks
from meanbit.core.content import close_rows
from meanbit.core.errors import InputError

_KIND, _VERSION = "list of documents", 1


def upgraded(index: Any, space: Any, scores: Any) -> UpgradedIndex:
    """The index upgraded, with ids that never change and are never used again."""
    wrapped = wrap(index, space, scores=scores)
    if not isinstance(wrapped, UpgradedIndex):
        raise InputError(
            'this is a plain FAISS index. Give scores="original" or "centred" to upgrade it, '
            "or open an upgraded one with meanbit.adapters.faiss.read_index"
        )
    wrapped.keep_ids()
    return wrapped


def _same_ids(index: UpgradedIndex, ids: Collection[Any]) -> bool:
    return bool(np.array_equal(np.sort(np.fromiter(ids, np.int64, len(ids))), index.ids))


def check_ids(index: UpgradedIndex, ids: Collection[int]) -> None:
    if not _same_ids(index, ids):
        raise InputError(
            f"the index's {index.ntotal} ids are not those of the {len(ids)} documents. "
            "Take both from one save"
        )


def check_source(index: UpgradedIndex, source: Path) -> None:
    """Refuse an index that lags its plain source, whose documents it is about to be paired with."""
    if not source.exists():
        return
    plain, _ = contents_of_file(source)
    view = UpgradedCollection(str(source), index, None)

    def same(part: slice) -> bool:
        rows = np.arange(part.start, part.stop)
        expected, held = view.as_stored(plain.read(rows)), index.reconstruct_batch(plain.ids[rows])
        return bool(close_rows(expected, held, view.tolerance, view.noise).all())

    if not (_same_ids(index, plain.ids) and all(map(same, chunks(len(plain.ids), plain.dim)))):
        raise InputError(
            f"{source} has changed since it was migrated. Run meanbit migrate again or, after a "
            "cut-over, meanbit cutover"
        )


def _draft(path: Path) -> Path:
    return path.with_name(path.name + ".next")


def write_rows(path: Path, rows: Mapping[int, Any], save_index: Callable[[], None]) -> None:
    """Save rows and index so that, after a crash at any point, one file of rows fits the index."""
    content = json.dumps({"version": _VERSION, "rows": rows}).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_atomically(_draft(path), content)
    save_index()
    os.replace(_draft(path), path)


def read_rows(path: Path, index: UpgradedIndex) -> dict[int, Any] | None:
    """The saved rows, three values each. None if there are none yet."""
    rows = None
    for file in filter(Path.exists, (path, _draft(path))):
        with storage.parsing(_KIND):
            saved = json.loads(file.read_bytes())
            if saved["version"] != _VERSION:
                raise ValueError(f"it has format version {saved['version']!r}. Upgrade meanbit")
            found = {int(number): [a, b, c] for number, (a, b, c) in dict(saved["rows"]).items()}
        if _same_ids(index, found):
            return found
        rows = found if file == path else rows
    return rows
