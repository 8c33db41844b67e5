"""The file of rows that is saved beside an index: for each id, a name, a value and metadata."""

import json
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from meanbit.adapters.faiss.wrapper.index import UpgradedIndex
from meanbit.adapters.frameworks.values import check_metadata, decode, encode, is_json
from meanbit.core import storage
from meanbit.core.index.folder import MANIFEST

_KIND, _VERSION = "list of documents", 1


def same_ids(index: UpgradedIndex, ids: Collection[Any]) -> bool:
    return bool(np.array_equal(np.sort(np.fromiter(ids, np.int64, len(ids))), index.ids))


def _draft(path: Path) -> Path:
    return path.with_name(path.name + ".next")


def _stored(row: list[Any]) -> Any:
    with suppress(RecursionError):
        if is_json(row):
            return row
    check_metadata(row[0], row[2])
    return {"typed": encode(row)}


def write_rows(path: Path, rows: Mapping[int, Any], save_index: Callable[[], None]) -> None:
    """Save rows and index so that, after a crash at any point, one file of rows fits the index."""
    content = {"version": _VERSION, "rows": {number: _stored(row) for number, row in rows.items()}}
    storage.write_atomically(_draft(path), json.dumps(content).encode())
    save_index()
    os.replace(_draft(path), path)


def read_rows(path: Path, index: UpgradedIndex, index_path: Path) -> dict[int, Any] | None:
    """None if there are none yet."""
    # A save that got as far as the index may have kept its ids, so its draft then goes first.
    landed = written_since(
        index_path / MANIFEST if index_path.is_dir() else index_path, _draft(path)
    )
    rows = None
    for file in (_draft(path), path) if landed else (path, _draft(path)):
        with suppress(FileNotFoundError):
            if same_ids(index, found := _parsed(file)):
                return found
            rows = found if file == path else rows
    return rows


def written_since(file: Path, other: Path) -> bool:
    with suppress(FileNotFoundError):
        return file.stat().st_mtime_ns >= other.stat().st_mtime_ns
    return False


def _parsed(file: Path) -> dict[int, Any]:
    with storage.parsing(_KIND):
        saved = json.loads(file.read_bytes())
        if saved["version"] != _VERSION:
            raise ValueError(f"it has format version {saved['version']!r}. Upgrade meanbit")
        rows = {}
        for number, row in dict(saved["rows"]).items():
            name, value, metadata = decode(row["typed"]) if isinstance(row, dict) else row
            rows[int(number)] = [name, value, metadata]
        return rows
