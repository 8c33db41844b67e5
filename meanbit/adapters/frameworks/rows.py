"""The file of rows that is saved beside an index: for each id, a name and two more values."""

import json
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meanbit.adapters.faiss.wrapper import UpgradedIndex
from meanbit.core import storage

_KIND, _VERSION = "list of documents", 1


def same_ids(index: UpgradedIndex, ids: Collection[Any]) -> bool:
    return bool(np.array_equal(np.sort(np.fromiter(ids, np.int64, len(ids))), index.ids))


def _draft(path: Path) -> Path:
    return path.with_name(path.name + ".next")


def write_rows(path: Path, rows: Mapping[int, Any], save_index: Callable[[], None]) -> None:
    """Save rows and index so that, after a crash at any point, one file of rows fits the index."""
    storage.write_atomically(_draft(path), json.dumps({"version": _VERSION, "rows": rows}).encode())
    save_index()
    os.replace(_draft(path), path)


def read_rows(path: Path, index: UpgradedIndex) -> dict[int, Any] | None:
    """None if there are none yet."""
    rows = None
    for file in filter(Path.exists, (path, _draft(path))):
        with storage.parsing(_KIND):
            saved = json.loads(file.read_bytes())
            if saved["version"] != _VERSION:
                raise ValueError(f"it has format version {saved['version']!r}. Upgrade meanbit")
            found = {int(number): [a, b, c] for number, (a, b, c) in dict(saved["rows"]).items()}
        if same_ids(index, found):
            return found
        rows = found if file == path else rows
    return rows
