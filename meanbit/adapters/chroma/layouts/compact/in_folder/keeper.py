"""Keep a collection's files and Chroma's records in agreement, through any failure.

A vector is in our log before Chroma gets its record, whose placeholder is the vector's seal.
Chroma writes a request whole or not at all, so the seals tell afterwards whether it did.
A failed write is settled as a crash is: by opening the files again.
"""

import errno
import logging
import math
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from chromadb.errors import InternalError
from numpy.typing import NDArray

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.chroma._internals import is_missing_from_graph, kept_with
from meanbit.adapters.chroma.api import RawCollection, Reply, Write, only
from meanbit.adapters.chroma.layouts.compact.in_folder import graph
from meanbit.adapters.chroma.layouts.compact.in_folder.commits import Commits
from meanbit.adapters.chroma.layouts.compact.in_folder.files import VectorFiles
from meanbit.adapters.chroma.layouts.compact.in_folder.matches import Matches
from meanbit.adapters.chroma.layouts.compact.memory import return_freed_memory
from meanbit.adapters.chroma.layouts.compact.search import Reported
from meanbit.adapters.chroma.stored.records import SealedForm
from meanbit.adapters.chroma.stored.vector_folders import locked
from meanbit.adapters.shared_lock import SharedLock
from meanbit.core.checks import Floats
from meanbit.core.errors import CheckFailed
from meanbit.core.space.space import Space

TUNED_FROM_VALUES = 25_000_000
"""Rows times dimensions. Fewer are scanned whole sooner than Chroma reads the hits."""
BULK_ROWS, _MOST_GROWTH = 1000, 3
SPARE_BYTES = 2 << 20
LOOK_SECONDS = 1.0
_RECALL = 0.95
_OVERTAKEN = (
    "another process, or a client that was given another spelling of its path, has written to "
    "{}. An embedded Chroma store is unsafe that way: close the client and open it again, and let "
    "only one process write"
)
_log = logging.getLogger("meanbit")


class Keeper:
    """One for each collection of an engine. An embedded engine blocks, and so does this."""

    def __init__(self, raw: RawCollection, path: Path, dim: int) -> None:
        self.raw, self.path, self._form = raw, path, SealedForm(dim, None)
        self.space: Space | None = None
        """None until a stream freezes."""
        self.matches, self.reported = Matches(raw), Reported()
        self.commits = kept_with(raw.api.engine, Commits)
        self.commits.watch(path.parents[1])
        # Searches share `_lock`. They go on while a writer only tunes or saves.
        self._writer, self._lock = threading.Lock(), SharedLock()
        self._files: VectorFiles | None = None
        self._unsaved_at: int | None = None  # Set while RAM holds what the disk had no room for.
        self._due, self._next_look = 1.0, -math.inf

    def check(self) -> None:
        """Make sure that Chroma can open the collection, before anything else asks it to."""
        with self._turn(), self._lock:
            if self._files is None:
                run_blocking(graph.discard_if_torn(self.raw, self.path))
                if graph.needs_rebuilding(self.path):
                    self._open(to_write=True)

    @contextmanager
    def reading(self) -> Iterator[VectorFiles]:
        """No write of ours is under way meanwhile. Not to be nested."""
        while True:
            with self._lock.shared():
                if files := self._readable():
                    yield files
                    return
            with self._turn(), self._lock:
                if not self._readable():
                    self._open(to_write=False)

    def with_seals(self, ids: Sequence[str] | None, include: Sequence[str], **more: Any) -> Reply:
        columns, tries = list({*include, "embeddings"}), 5
        while True:
            try:
                return run_blocking(self.raw.get(ids, columns, **more))
            except InternalError as error:
                # Chroma reads a record and then its embedding, and a delete may come between.
                if not is_missing_from_graph(error) or not (tries := tries - 1):
                    raise

    def write(self, method: Write, columns: Reply) -> None:
        """One request's records, with their "vectors", and their "codes" if there is a Space."""
        with self._writing() as files:
            self._check_room(columns)
            with self._lock, self._or_reopen():
                columns = self._effective(files, method, columns)
                vectors, codes, names = columns.pop("vectors"), columns.pop("codes"), columns["ids"]
                if not names:
                    return
                codes = files.index.space.encode(vectors) if codes is None else codes
                files.begin(names, vectors, codes, update=method == Write.UPDATE)
                self._send(method, columns)
                self.reported.difference_update(names if self.reported else ())
                with self._already_done():
                    files.conclude(np.ones(len(names), np.bool_))
            self._maintain(files, len(names))

    def update_records(self, method: Write, columns: Reply) -> None:
        """One request that carries no vector."""
        with self._turn(), self._lock:
            self._check_room(columns)
            self._send(method, columns)

    def delete(self, ids: Sequence[str] | None, limit: int | None, **filters: Any) -> int:
        """Chroma goes first: a vector without a record does no harm."""
        with self._writing() as files:
            self._check_room({"ids": ids or ()})
            with self._lock:
                if ids is None or limit is not None or any(filters.values()):
                    ids = run_blocking(self.raw.get(ids, limit=limit, **filters))["ids"]
                if not ids:
                    return 0
                with self.commits.own():
                    deleted = run_blocking(self.raw.delete(ids))
                with self._already_done():
                    files.remove(ids)
            self._maintain(files, 0)
            return deleted

    def tune(self, queries: Floats | None, recall: float, k: int) -> None:
        with self._writing() as files, self._saving(files):
            self._sweep(files)
            if len(files.index):
                files.index.tune(recall, queries, k)
                files.checkpoint()

    def sweep(self) -> None:
        """Stop searching the vectors of the records that unwrapped clients have deleted."""
        with self._writer:
            if self._files is not None:
                self._sweep(self._files, always=True)

    def _readable(self) -> VectorFiles | None:
        files = self._files
        if files is None or self.space not in (None, files.index.space):
            return None
        if self._unsaved_at is not None:
            return files if self._unsaved_at == self.commits.foreign() else None
        return files

    def size(self) -> int:
        """Opens the files if need be. Once a second it looks whether others have changed them."""
        if (files := self._files) is None or time.monotonic() > self._next_look:
            with self.reading() as files:
                self._next_look = time.monotonic() + LOOK_SECONDS
                self._warn_if_overtaken(files)
        return len(files.index)

    def _warn_if_overtaken(self, files: VectorFiles) -> None:
        # A checkpoint of our own changes the files too.
        if self._writer.acquire(blocking=False):
            if files is self._files and self.path.exists() and not files.is_current():
                self._next_look = math.inf
                _log.warning("searches miss new records: %s", self._overtaken())
            self._writer.release()

    def _overtaken(self) -> str:
        return _OVERTAKEN.format(self.path.parents[1])

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if not self.path.exists():
            run_blocking(self.raw.count())  # Chroma's own error, if the collection was deleted.
        with self._writer, locked(self.path):
            yield

    @contextmanager
    def _writing(self) -> Iterator[VectorFiles]:
        with self._turn():
            self._check_engine()
            if self._unsaved_at is not None or (files := self._readable()) is None:
                with self._lock:
                    files = self._open(to_write=True)
            if not files.is_current():
                raise CheckFailed(self._overtaken())
            yield files

    @contextmanager
    def _or_reopen(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._files = None
            raise

    @contextmanager
    def _already_done(self) -> Iterator[None]:
        """Chroma has the write, and opening will find that out."""
        try:
            yield
        except BaseException as error:
            self._files = None
            if not isinstance(error, OSError):
                raise

    @contextmanager
    def _saving(self, files: VectorFiles) -> Iterator[None]:
        """A checkpoint that fails may have landed all the same."""
        try:
            yield
        finally:
            if not files.is_current():
                self._files = None

    def _send(self, method: Write, columns: Reply) -> None:
        self.matches.note_written(columns["ids"])
        with self.commits.own():
            run_blocking(self.raw.send(method, **columns))

    def _effective(self, files: VectorFiles, method: Write, columns: Reply) -> Reply:
        """Chroma silently skips an add of an id that it has, and an update of one that it lacks."""
        names = asked = columns["ids"]
        if method == Write.ADD:
            asked = list(compress(names, files.names.keys(names) >= 0))
        if method == Write.UPSERT or not asked:
            return dict(columns)
        there = set(run_blocking(self.raw.get(asked))["ids"])
        return only(columns, [(name in there) == (method == Write.UPDATE) for name in names])

    def _open(self, *, to_write: bool) -> VectorFiles:
        """For reading, a full disk is no obstacle: what cannot be saved is done in RAM."""
        self._files, unsaved = None, False
        self.matches.clear()
        files = VectorFiles(self.path)
        try:
            self._settle(files)
        except (CheckFailed, OSError):
            if to_write:
                raise
            files, unsaved = VectorFiles(self.path), True
            if files.in_doubt:
                files.conclude(self._landed(files), durably=False)
            if self.space and self.space != files.index.space:
                files.recode(self.space)
        if run_blocking(self.raw.count()) > len(files.index):
            names = run_blocking(self.raw.ids())
            self.reported.report(list(compress(names, files.names.keys(names) < 0)))
        self._files, self._unsaved_at = files, self.commits.foreign() if unsaved else None
        return_freed_memory()
        return files

    def _settle(self, files: VectorFiles) -> None:
        self._check_engine()
        if files.in_doubt:
            files.conclude(self._landed(files))
        if graph.needs_rebuilding(self.path):
            run_blocking(graph.rebuild(self.raw, files))
        if self.space and self.space != files.index.space:
            files.recode(self.space)
            files.checkpoint()

    def _check_engine(self) -> None:
        if failure := self.commits.failure:
            raise CheckFailed(
                f"Chroma failed in a write ({failure}), and cannot safely make another. Make sure "
                "that the disk has room, then close the client and open it again"
            )

    def _check_room(self, columns: Reply) -> None:
        """Before anything is written, since Chroma does not recover from a full disk."""
        self._check_engine()
        texts = sum(map(len, filter(None, columns.get("documents") or ())))
        each = 1024 + 8 * self._form.packing.dim * ("vectors" in columns)
        if shutil.disk_usage(self.path).free < SPARE_BYTES + 16 * texts + each * len(
            columns["ids"]
        ):
            raise OSError(errno.ENOSPC, "The disk is full. Nothing was written", str(self.path))

    def _landed(self, files: VectorFiles) -> NDArray[np.bool_]:
        intent = files.in_doubt
        assert intent is not None
        torn = graph.needs_rebuilding(self.path)
        if torn and intent.update:
            # A new graph takes no updates from Chroma's queue. This one got as far as its saving.
            return np.ones(len(intent.names), np.bool_)
        try:
            reply = self.with_seals(intent.names, [])
        except InternalError as error:
            if not (torn and is_missing_from_graph(error)):
                raise
            return np.zeros(len(intent.names), np.bool_)
        place = {name: row for row, name in enumerate(intent.names)}
        rows = [place[name] for name in reply["ids"]]
        vectors = np.frombuffer(intent.vectors, "<f4").reshape(len(place), -1)
        landed = np.zeros(len(place), np.bool_)
        landed[rows] = self._form.sound(reply, vectors[rows])
        return landed

    def _sweep(self, files: VectorFiles, *, always: bool = False) -> None:
        if always or run_blocking(self.raw.count()) != len(files.index):
            names = run_blocking(self.raw.ids())
            with self._lock:
                files.keep_only(names)

    def _maintain(self, files: VectorFiles, written: int) -> None:
        """Tune and save when it is due. A failure here must not call the write into doubt."""
        if files is not self._files:
            return
        index, tuning = files.index, files.index.tuning
        try:
            with self._saving(files):
                large = len(index) * index.space.dim >= TUNED_FROM_VALUES
                if tuning is None and self.space and large:
                    index.tune(_RECALL)
                else:
                    # Chroma holds the GIL as it writes, so a load would starve the background.
                    is_late = tuning is not None and len(index) > _MOST_GROWTH * tuning.rows
                    index.keep_in_tune(written, at_once=written >= BULK_ROWS or is_late)
                if index.tuning != tuning or files.backlog >= self._due:
                    self._sweep(files)
                    files.checkpoint()
                    self._due = 1.0
                    return_freed_memory()
        except Exception as error:
            self._due = max(self._due, files.backlog) + 1
            _log.warning("the write is safe, but %s could not be tidied: %s", self.path, error)
