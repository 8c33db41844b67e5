"""Vectors from files of arrays: NumPy's, safetensors, and those of search benchmarks."""

import math
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy
from safetensors import SafetensorError, deserialize, safe_open

from meanbit.adapters.files.columns import (
    VECTOR_NAMES,
    choose_one,
    listed,
    plain,
    refuse_counting_columns,
    speaks_of_vectors,
)
from meanbit.adapters.files.table import Array, VectorTable, check_width, typed_ids
from meanbit.core.errors import InputError

_ARRAY_NAMES = {
    "documents": (
        *VECTOR_NAMES,
        "values",
        "corpus",
        "documents",
        "docs",
        "base",
        "train",
        "xb",
        "x",
    ),
    "queries": ("queries", "query", "queryembeddings", "queryvectors", "test", "xq", "q"),
}
_FLOATS = ("F16", "BF16", "F32", "F64", "I8")
_ID_NAMES = {
    "documents": ("ids", "id", "docids", "documentids", "corpusids"),
    "queries": ("queryids", "qids"),
}


def _header(file: IO[bytes], size: int) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    version = npy.read_magic(file)
    read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    try:
        shape, fortran, dtype = read(file)
    except (SyntaxError, TokenError, TypeError) as error:
        raise InputError("its header is damaged") from error
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > size - file.tell():
        raise InputError(f"it is cut short: an array of shape {shape} does not fit in it")
    return shape, fortran, dtype


def _map(file: IO[bytes], size: int) -> Array:
    shape, fortran, dtype = _header(file, size)
    if dtype.hasobject:
        raise InputError(
            "it holds pickled Python objects, which are unsafe to load. "
            "Save np.stack(vectors) for vectors, and np.array(ids, dtype=str) for ids"
        )
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.memmap(file, dtype, "r", file.tell(), shape, "F" if fortran else "C")


def _table(array: Array, ids: Array | None = None) -> VectorTable:
    if array.dtype.kind not in "fiub":
        raise InputError(f"it holds {array.dtype} values. Save a plain array of floats")
    if array.ndim == 1 or (array.ndim == 3 and array.shape[1] == 1):
        array = array[None] if array.ndim == 1 else array[:, 0]
    if array.ndim != 2:
        raise InputError(f"its array has shape {array.shape}. Save one vector to a row")
    table = VectorTable(array, ids)
    if array.dtype.kind != "f" or len(array) < 16:
        return table
    return refuse_counting_columns(
        table, "Save an .npz with the arrays 'ids' and 'vectors', or leave that column out"
    )


def read_npy(path: Path) -> VectorTable:
    with path.open("rb") as file:
        return _table(_map(file, path.stat().st_size))


def npz_array(archive: ZipFile, name: str) -> Array:
    """Unpack one array to a temporary file and map it. This also checks its checksum."""
    member = archive.getinfo(f"{name}.npy")
    if member.file_size > shutil.disk_usage(tempfile.gettempdir()).free:
        raise InputError(
            f"{name!r} unpacks to {member.file_size} bytes, more than the temporary folder has "
            "free. Point TMPDIR at a larger disk, or save it as .npy"
        )
    with archive.open(member) as packed, tempfile.TemporaryFile() as file:
        shutil.copyfileobj(packed, file)
        file.seek(0)
        return _map(file, member.file_size)


def npz_names(archive: ZipFile) -> list[str]:
    return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_npz(path: Path, column: str | None, role: str) -> VectorTable:
    with ZipFile(path) as archive:
        forms: dict[str, tuple[int, str]] = {}
        for name in npz_names(archive):
            with archive.open(f"{name}.npy") as file:
                shape, _, dtype = _header(file, archive.getinfo(f"{name}.npy").file_size)
            forms[name] = len(shape), "f" if dtype == np.int8 else dtype.kind
        return _chosen(forms, lambda name: npz_array(archive, name), column, role)


def read_safetensors(path: Path, column: str | None, role: str) -> VectorTable:
    def read(name: str) -> Array:
        if slices[name].get_dtype() != "BF16":
            return np.asarray(file.get_tensor(name))
        # NumPy has no such type. It is the upper half of a float32.
        tensors = dict(deserialize(path.read_bytes()))  # type: ignore[no-untyped-call]
        words = np.frombuffer(tensors[name]["data"], "<u2").astype("<u4") << 16
        return np.reshape(words.view("<f4"), slices[name].get_shape())

    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            forms = {
                name: (len(each.get_shape()), "f" if each.get_dtype() in _FLOATS else "i")
                for name, each in slices.items()
            }
            return _chosen(forms, read, column, role)
    except SafetensorError as error:
        raise InputError(f"it is not a whole safetensors file ({error})") from error


def _chosen(
    forms: dict[str, tuple[int, str]], read: Callable[[str], Array], column: str | None, role: str
) -> VectorTable:
    """The vectors among named arrays, given each one's number of axes and kind of value."""
    names, matrices = list(forms), []
    for name, (axes, kind) in forms.items():
        usual_matrix = kind in "iu" and plain(name) in _ARRAY_NAMES[role]
        matrix = axes > 1 and (kind == "f" or usual_matrix)
        if matrix or name == column or speaks_of_vectors(name, words=1):
            matrices.append(name)
    if not names:
        raise InputError("it holds no arrays")
    if not matrices and len(names) > 1:
        raise InputError(f"none of its arrays ({listed(names)}) is a matrix of floats")
    matrices = matrices or names
    chosen = matrices[choose_one(matrices, column, _ARRAY_NAMES[role])]
    side = "queries" if plain(chosen) in _ARRAY_NAMES["queries"] else "documents"
    usual = [plain(chosen) + "ids", *_ID_NAMES[side]]
    if len(matrices) == 1:
        usual += _ID_NAMES["documents"] + _ID_NAMES["queries"]
    id_name = next((n for wanted in usual for n in names if plain(n) == wanted), None)
    ids = None if id_name is None else _ids(read(id_name))
    try:
        return _table(read(chosen), ids)
    except InputError as error:
        raise InputError(f"array {chosen!r}: {error}") from error


def _ids(array: Array) -> Array:
    if array.dtype.kind == "i":
        return np.array(array.ravel(), dtype=np.int64)
    return typed_ids(array.ravel().tolist())


def read_vecs(path: Path, kind: str) -> VectorTable:
    """Each row is its width as an int32, then that many values."""
    size = path.stat().st_size
    if size < 5:
        raise InputError("it holds no vectors")
    dim = int(np.fromfile(path, dtype="<i4", count=1)[0])
    if dim < 1 or size % (4 + dim * np.dtype(kind).itemsize):
        raise InputError(
            f"it is cut short or is not {path.suffix.lower()}: {size} bytes are not rows of {dim}"
        )
    check_width(dim)
    rows = np.memmap(path, [("width", "<i4"), ("values", kind, (dim,))], "r")
    if (odd := np.flatnonzero(rows["width"] != dim)).size:
        raise InputError(f"row {odd[0]} has width {rows['width'][odd[0]]}, and the first has {dim}")
    return VectorTable(rows["values"])


def read_fbin(path: Path) -> VectorTable:
    """The number of rows and their width as uint32, then the rows."""
    count, dim = map(int, np.append(np.fromfile(path, dtype="<u4", count=2), [0, 0])[:2])
    if not count * dim or path.stat().st_size != 8 + 4 * count * dim:
        raise InputError(f"it is cut short or is not .fbin: it does not hold {count} rows of {dim}")
    return VectorTable(np.memmap(path, "<f4", "r", 8, (count, dim)))
