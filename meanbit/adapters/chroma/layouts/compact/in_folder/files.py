"""One collection's vectors under their ids: a saved `Index`, and the log of the writes since."""

import errno
import os
import shutil
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from meanbit.adapters.chroma.layouts.compact.in_folder.log import KIND, Intent, Log, Outcome
from meanbit.adapters.chroma.layouts.compact.names import NameTable
from meanbit.adapters.chroma.stored.vector_folders import COPIES
from meanbit.core import storage
from meanbit.core.checks import Codes, Floats, Ids, chunks
from meanbit.core.index import Index
from meanbit.core.index.folder import MANIFEST
from meanbit.core.space.fit import fit
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.space import Space

# A checkpoint is due when the log or the dead rows pass this share of the vectors. The first
# bounds the time to open and the second the disk, and either pays for rewriting the rest.
_SHARE = 1 / 16
LEAST_LOG_BYTES = 32 << 20
LEAST_DEAD_BYTES = 1 << 20
_ENTRY_BYTES = 2048  # As many take as long to read as one more entry.
_NO_KEYS: Ids = np.empty(0, np.int64)


class _Checkpoint(msgspec.Struct, array_like=True):
    """The index's attachment."""

    log: int
    next_key: int
    names: list[str]  # Of `index.ids`.


class VectorFiles:
    """It knows nothing of Chroma. The caller holds the folder's lock to open or change it."""

    def __init__(self, path: Path) -> None:
        self.path, self.index = path, Index.load(path)
        with storage.parsing(KIND):
            saved = msgspec.msgpack.decode(self.index.attachment, type=_Checkpoint)
            if len(saved.names) != len(self.index):
                raise ValueError("it has more or fewer ids than vectors")
            self.names, self.index.attachment = NameTable(self.index.ids, saved.names), b""
            self._number, self._next_key = saved.log, saved.next_key
            self.log, self._saved_as = Log(_log_path(path, saved.log)), self._manifest()
            del saved
            self.in_doubt = self._replay()
            """The write whose outcome is not in the log."""

    @staticmethod
    def create(path: Path, plan: Space | PendingSpace) -> None:
        path.mkdir(parents=True)
        _log_path(path, 0).touch()
        index = Index(plan if isinstance(plan, Space) else _interim_space(plan), copies=COPIES)
        index.save(path, msgspec.msgpack.encode(_Checkpoint(0, 0, [])))
        for folder in path.parents[0], path.parents[1]:
            storage.sync_folder(folder)

    def is_current(self) -> bool:
        """Whether the folder holds just what this has read and written."""
        try:
            return self._manifest() == self._saved_as and self.log.is_current()
        except FileNotFoundError:
            return False

    def _manifest(self) -> int:
        return os.stat(f"{self.path}/{MANIFEST}").st_ino

    def vectors(self, names: Sequence[str]) -> Floats:
        """Zeros for the names that have none."""
        keys = self.names.keys(names)
        held = keys >= 0
        held[held] = self.index.contains(keys[held])
        vectors = np.zeros((len(names), self.index.space.dim), np.float32)
        vectors[held] = self.index.reconstruct(keys[held])
        return vectors

    def begin(self, names: list[str], vectors: Floats, codes: Codes, *, update: bool) -> None:
        arrays = (np.ascontiguousarray(each).reshape(-1).data for each in (vectors, codes))
        self.in_doubt = Intent(names, next(arrays), next(arrays), update)
        self.log.append(self.in_doubt)

    def conclude(self, landed: NDArray[np.bool_], *, durably: bool = True) -> None:
        """Apply the write in doubt, as far as it `landed`. Unless `durably`, it stays in doubt."""
        intent = self.in_doubt
        assert intent is not None
        names, vectors, codes = self._part(intent, landed)
        removed = self._known(names)
        if durably:
            self.log.append(Outcome(landed.tobytes(), removed.tobytes()))
            self.in_doubt = None
        self._apply(removed, names, vectors, codes)

    def remove(self, names: Sequence[str]) -> None:
        if len(removed := self._known(names)):
            self.log.append(Outcome(b"", removed.tobytes()))
            self._drop(removed)

    def keep_only(self, names: Sequence[str]) -> None:
        """In RAM alone, until the next checkpoint."""
        kept = [self.names.keys(names[part]) for part in chunks(len(names), 16)]
        self._drop(np.setdiff1d(self.index.ids, np.concatenate([_NO_KEYS, *kept])))

    def recode(self, space: Space) -> None:
        """For a stream that has frozen. The log is of no use until the next checkpoint."""
        old, keys, self.index = self.index, self.index.ids, Index(space, copies=COPIES)
        for part in chunks(len(keys), space.dim):
            self.index.add(old.reconstruct(keys[part]), keys[part])

    @property
    def backlog(self) -> float:
        """A checkpoint is due at 1."""
        row = 4 * self.index.space.dim
        allowed, dead = _SHARE * row * len(self.index), row * (len(self.names) - len(self.index))
        logged = self.log.length + _ENTRY_BYTES * self.log.entries
        return max(logged / max(allowed, LEAST_LOG_BYTES), dead / max(allowed, LEAST_DEAD_BYTES))

    def checkpoint(self) -> None:
        """The saved index names its log, so that replacing it changes both at once."""
        for draft in self.path.glob(".*.tmp"):
            draft.unlink()
        keys, space = self.index.ids, self.index.space
        rewritten = 4 * space.dim * len(keys) if len(keys) < len(self.names) else self.log.length
        # Chroma's own files do not all survive a full disk, so we never fill it.
        if shutil.disk_usage(self.path).free < 1.25 * (rewritten + self.index.nbytes):
            raise OSError(errno.ENOSPC, "No room to rewrite the vectors", str(self.path))
        log = Log(_log_path(self.path, self._number + 1))
        log.path.write_bytes(b"")
        saved = _Checkpoint(self._number + 1, self._next_key, self.names.names(keys))
        self.index.save(self.path, msgspec.msgpack.encode(saved))
        self.index.attachment, self.names = b"", self.names.only(keys)
        self.log, self._number, self._saved_as = log, saved.log, self._manifest()
        for old in self.path.glob("log-*.bin"):
            if old != log.path:
                old.unlink()

    def _replay(self) -> Intent | None:
        intent, parts, removed = None, [], []
        for entry in self.log.read():
            if isinstance(entry, Intent):
                intent = entry
                continue
            removed.append(entry.removed)
            if intent is not None:
                parts.append(self._part(intent, np.frombuffer(entry.landed, np.bool_)))
            intent = None
        if parts:
            names, vectors, codes = zip(*parts, strict=True)
            every = [name for each in names for name in each]
            self._apply(_NO_KEYS, every, np.concatenate(vectors), np.concatenate(codes))
        self._drop(np.frombuffer(bytearray().join(removed), "<i8"))
        return intent

    def _part(self, intent: Intent, landed: NDArray[np.bool_]) -> tuple[list[str], Floats, Codes]:
        space, count = self.index.space, len(intent.names)
        vectors = np.frombuffer(intent.vectors, "<f4").reshape(count, space.dim)
        codes = np.frombuffer(intent.codes, np.uint8).reshape(count, space.code_bytes)
        return list(compress(intent.names, landed)), vectors[landed], codes[landed]

    def _known(self, names: Sequence[str]) -> Ids:
        keys = self.names.keys(names)
        return keys[keys >= 0]

    def _apply(self, removed: Ids, names: list[str], vectors: Floats, codes: Codes) -> None:
        keys = self._next_key + np.arange(len(names))
        self.index.apply(removed, vectors, codes, keys)
        self.names.enter(keys, names)
        self._next_key += len(names)

    def _drop(self, keys: Ids) -> None:
        if len(keys):
            self._apply(keys, [], np.empty(0, np.float32), np.empty(0, np.uint8))


def _log_path(folder: Path, number: int) -> Path:
    return folder / f"log-{number}.bin"


def _interim_space(plan: PendingSpace) -> Space:
    """For a stream until it freezes. Only its exact scores are used, which are uncentred."""
    metric = "cosine" if plan.scores == "centred" else plan.with_defaults(metric="cosine").metric
    sample = np.random.default_rng(0).standard_normal((8, plan.dim))
    return fit(sample, scores="original", metric=metric, codec="binary")
