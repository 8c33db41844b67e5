"""Large content as files that never change, so that a save writes only those that differ."""

import ctypes
import hashlib
import mmap
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanbit.core.checks import Codes, slices
from meanbit.core.storage import write_atomically

NAME = re.compile(r"(vectors|part)-[0-9a-f]{32}\.bin")
PART_BYTES = 2 << 20
_MAP_FIXED = 0x10  # The same on Linux, macOS and the BSDs.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]


def path_in(folder: Path, name: str) -> Path:
    if not NAME.fullmatch(name):
        raise ValueError("it names a file that is not one of ours")
    return folder / name


def has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def write_parts(folder: Path, array: NDArray[Any]) -> dict[str, Any]:
    """Returns what `read_parts` takes. A part is named by its content."""
    content, names = np.ascontiguousarray(array).reshape(-1).view(np.uint8), []
    for part in slices(len(content), PART_BYTES):
        names.append(_name_of(piece := content[part]))
        if not has_size(folder / names[-1], len(piece)):
            write_atomically(folder / names[-1], piece.tobytes())
    return {"type": array.dtype.str, "shape": list(array.shape), "files": names}


def read_parts(folder: Path, about: dict[str, Any]) -> NDArray[Any]:
    paths = [path_in(folder, name) for name in about["files"]]
    content, at = np.empty(sum(path.stat().st_size for path in paths), np.uint8), 0
    for path in paths:
        piece = np.fromfile(path, np.uint8)
        if _name_of(piece) != path.name:
            raise ValueError(f"the checksum of {path.name} does not match")
        content[at : (at := at + len(piece))] = piece
    return np.reshape(content.view(about["type"]), about["shape"])


def _name_of(piece: Codes) -> str:
    return f"part-{hashlib.sha256(piece.data).hexdigest()[:32]}.bin"


def mapped_in_a_row(files: Sequence[tuple[Path, int]]) -> mmap.mmap:
    """The first so many bytes of each file, as one range. All but the last are whole pages.

    Python's own `mmap` can neither place a file, nor map one without keeping it open.
    """
    pages = mmap.mmap(-1, sum(size for _, size in files), mmap.MAP_PRIVATE, mmap.PROT_READ)
    address, flags = np.frombuffer(pages, np.uint8).ctypes.data, mmap.MAP_SHARED | _MAP_FIXED
    for path, size in files:
        with path.open("rb") as file:
            if file.seek(0, 2) < size:
                raise ValueError(f"{path.name} is cut short")
            if _libc.mmap(address, size, mmap.PROT_READ, flags, file.fileno(), 0) != address:
                raise OSError(ctypes.get_errno(), "Cannot map this file", str(path))
        address += size
    return pages
