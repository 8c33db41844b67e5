"""Open a file of vectors by its suffix."""

from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Literal

import numpy as np

from meanbit.adapters.files.arrays import read_fbin, read_npy, read_npz, read_safetensors, read_vecs
from meanbit.adapters.files.delimited import read_delimited
from meanbit.adapters.files.parquet import read_parquet
from meanbit.adapters.files.records import read_json, read_json_lines
from meanbit.adapters.files.shards import read_shards
from meanbit.adapters.files.table import VectorTable
from meanbit.adapters.files.text import reading, suffix_of
from meanbit.adapters.files.word2vec import is_word2vec, read_word2vec
from meanbit.core.checks import Floats, as_vectors
from meanbit.core.errors import InputError

Role = Literal["documents", "queries"]

_ONE_ARRAY: dict[str, Callable[[Path], VectorTable]] = {
    ".npy": read_npy,
    ".fvecs": partial(read_vecs, kind="<f4"),
    ".bvecs": partial(read_vecs, kind="u1"),
    ".fbin": read_fbin,
}
_NAMED_ARRAYS = {".npz": read_npz, ".safetensors": read_safetensors}
_WITH_COLUMNS: dict[str, Callable[[Path, str | None], VectorTable]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".txt": read_delimited,
    ".vec": read_delimited,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".parquet": read_parquet,
}
SUFFIXES = (*_NAMED_ARRAYS, *_ONE_ARRAY, *_WITH_COLUMNS)


def open_vectors(
    path: str | PathLike[str], *, column: str | None = None, role: Role = "documents"
) -> VectorTable:
    """Map a file's vectors, with their ids if it has any. A folder's shards count as one file.

    `column` names the array, key or column where there is a choice. Without it, `role` picks
    between arrays with usual names, such as `corpus` and `queries`. A file that is ambiguous or
    broken raises `InputError`, with the line and the cause.
    """
    file = Path(path).expanduser()
    suffix = suffix_of(file)
    with reading(file):
        if file.is_dir():
            return read_shards(file, partial(open_vectors, column=column, role=role))
        if suffix != file.suffix.lower() and suffix in (*_NAMED_ARRAYS, *_ONE_ARRAY, ".parquet"):
            raise InputError("only text is read through gzip. Unpack it first")
        if suffix in _NAMED_ARRAYS:
            return _NAMED_ARRAYS[suffix](file, column, role)
        if suffix in (".txt", ".vec") and is_word2vec(file):
            return read_word2vec(file)
        if suffix in _WITH_COLUMNS:
            return _WITH_COLUMNS[suffix](file, column)
        if suffix not in _ONE_ARRAY:
            raise InputError(f"vectors are read from {', '.join(SUFFIXES)}")
        if column is not None:
            raise InputError(f"it holds one array with no name, so none called {column!r}")
        return _ONE_ARRAY[suffix](file)


def read_vectors(
    path: str | PathLike[str], *, column: str | None = None, role: Role = "documents"
) -> Floats:
    """All of a file's vectors in memory, as checked float32 (n, d). See `open_vectors`."""
    table = open_vectors(path, column=column, role=role)
    with reading(Path(path)):
        return np.array(as_vectors(table.vectors))
