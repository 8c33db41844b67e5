"""A folder of Parquet or .npy files, read as one table."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from meanbit.adapters.files.table import Batch, VectorTable, spool
from meanbit.core.checks import chunks
from meanbit.core.errors import InputError

SHARD_SUFFIXES = (".parquet", ".npy")
_SERIAL = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|\d+")


def shards_in(folder: Path) -> list[Path]:
    """In the order of their numbers. Writers mark their own files with a dot or an underscore."""

    def is_shard(path: Path) -> bool:
        hidden = any(part[0] in "._" for part in path.relative_to(folder).parts)
        return path.suffix.lower() in SHARD_SUFFIXES and not hidden and path.is_file()

    def numbered(path: Path) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))

    return sorted(filter(is_shard, [*folder.glob("*"), *folder.glob("*=*/**/*")]), key=numbered)


def read_shards(folder: Path, read: Callable[[Path], VectorTable]) -> VectorTable:
    if not (files := shards_in(folder)):
        raise InputError(f"it is a folder with no {' or '.join(SHARD_SUFFIXES)} files")
    kinds = list({_SERIAL.sub("", file.name.lower()): file.name for file in files}.values())
    if len(kinds) > 1:
        raise InputError(
            f"{kinds[0]} and {kinds[1]} differ in more than a number, so they may not be parts of "
            "one table. Give one file, or a folder that holds only the shards"
        )
    return spool(_batches(files, read))


def _batches(files: list[Path], read: Callable[[Path], VectorTable]) -> Iterator[Batch]:
    first, count, has_ids = read(files[0]), 0, False
    for number, file in enumerate(files):
        table, width = read(file) if number else first, first.vectors.shape[1]
        if table.vectors.shape[1] != width:
            raise InputError(
                f"{file.name} has {table.vectors.shape[1]} dimensions, and {files[0].name} has "
                f"{width}. Give the shards of one model"
            )
        # pandas stores no index for the slice that starts at 0, so only the first may lack ids.
        if number and (table.ids is not None) != has_ids and (has_ids or number > 1):
            raise InputError(f"only some shards have ids, from {file.name} on. Give all or none")
        has_ids = table.ids is not None
        for part in chunks(len(table), width):
            rows = np.arange(part.start, part.stop)
            ids = count + rows if table.ids is None else table.ids[part]
            yield table.take(rows), ids.tolist()
        count += len(table)
