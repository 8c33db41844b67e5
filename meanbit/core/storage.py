"""Whole-or-nothing files, and named arrays with a version and a checksum."""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from meanbit.core.checks import for_kernel
from meanbit.core.errors import SpaceError

StrPath: TypeAlias = str | os.PathLike[str]
Arrays: TypeAlias = Mapping[str, NDArray[Any]]


@contextmanager
def replacing(path: StrPath, *, once: bool = False) -> Iterator[BinaryIO]:
    """A file to write. After a crash at any point, `path` holds the old content or the new.

    It keeps the old file's permissions, and a link to it stays a link. With `once`, a file that
    exists stays as it is, so that of racing writers exactly one wins.
    """
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "Create this folder first", str(target.parent))
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileExistsError):
            (os.link if once else os.replace)(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(target.parent)


def write_atomically(path: StrPath, content: bytes, *, once: bool = False) -> None:
    with replacing(path, once=once) as file:
        file.write(content)


def sync_folder(folder: StrPath) -> None:
    """Make renames in `folder` survive a power cut."""
    if os.name == "posix":
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def file_version(path: Path | int) -> tuple[int, ...]:
    about = os.stat(path)
    return about.st_ino, about.st_size, about.st_mtime_ns


def digest(header: Mapping[str, Any], arrays: Arrays) -> str:
    """32 hex digits that change with any setting, shape or value."""
    hasher = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        hasher.update(f"{name} {array.dtype.str} {array.shape}".encode())
        hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()[:32]


def pack(kind: str, version: int, header: Mapping[str, Any], arrays: Arrays) -> bytes:
    """A safetensors file whose array "header" holds JSON."""
    about = {"kind": kind, "version": version, "settings": header, "digest": digest(header, arrays)}
    text = np.frombuffer(json.dumps(about, sort_keys=True).encode(), np.uint8)
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    return safetensors.numpy.save({**contiguous, "header": text})


def unpack(kind: str, version: int, content: bytes) -> tuple[dict[str, Any], Arrays]:
    """The settings and arrays that `pack` was given, or a SpaceError. Older versions open too."""
    try:
        arrays = safetensors.numpy.load(content)
        about = json.loads(arrays.pop("header").tobytes())
        found, stored, settings = about["kind"], about["version"], dict(about["settings"])
        intact = about["digest"] == digest(settings, arrays)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise damaged(kind, "it cannot be parsed") from error
    if found != kind:
        raise SpaceError(f"this is a meanbit {found!r:.40}, not a {kind}. Check the path")
    if stored not in range(1, version + 1):
        raise SpaceError(
            f"this {kind} has format version {stored!r:.20}, and this meanbit reads {version}. "
            "Upgrade meanbit"
        )
    if not intact:
        raise damaged(kind, "its checksum does not match")
    return settings, arrays


def damaged(kind: str, cause: str) -> SpaceError:
    return SpaceError(
        f"the stored {kind} is damaged: {cause}. Restore it from a backup, "
        "or build it again from the original vectors"
    )


@contextmanager
def parsing(kind: str) -> Iterator[None]:
    """Report whatever is wrong with stored settings or arrays as damage."""
    try:
        yield
    except SpaceError:
        raise
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise damaged(kind, f"{type(error).__name__}: {error!s:.120}") from error


def take(arrays: Arrays, name: str, dtype: type, *shape: int | None) -> NDArray[Any]:
    """A stored array, once its type, shape (None: any size) and finiteness are proven."""
    array = arrays[name]
    fits = array.ndim == len(shape) and all(
        wanted in (None, size) for wanted, size in zip(shape, array.shape, strict=True)
    )
    if array.dtype != dtype or not fits:
        raise ValueError(f"{name} is {array.dtype} {array.shape}")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"{name} is not finite")
    return for_kernel(array, dtype)
