"""An engine's commits: whether any did not pass through us, and whether one has failed."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from chromadb.errors import InternalError

from meanbit.adapters.chroma._internals import COMMITS_A_WRITE, DATABASE, is_storage_failure

# In SQLite's file header: the journal mode, and the count of commits, which only mode 1 keeps.
_MODE, _COUNT = 18, slice(24, 28)


class Commits:
    """One for each engine, since closing any handle on the database drops the process's locks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: int | None = None
        self._known: int | None = None
        self._foreign = 0
        self.failure: InternalError | None = None
        """After one, what the engine shows may never reach the disk, and its writes may hang."""

    def watch(self, folder: Path) -> None:
        with self._lock:
            if self._file is None:
                self._file = os.open(folder / DATABASE, os.O_RDONLY)
                weakref.finalize(self, os.close, self._file)

    def foreign(self) -> int:
        """A number that changes whenever anyone else may have written."""
        with self._lock:
            count = self._count()
            self._foreign += count is None or count != self._known
            self._known = count
            return self._foreign

    @contextmanager
    def own(self) -> Iterator[None]:
        """Around one request that writes."""
        foreign = self.foreign()
        try:
            yield
        except InternalError as error:
            self.failure = error if is_storage_failure(error) else self.failure
            raise
        with self._lock:
            if self._known is not None and self._foreign == foreign:
                self._known += COMMITS_A_WRITE * (self._count() == self._known + COMMITS_A_WRITE)

    def _count(self) -> int | None:
        assert self._file is not None
        header = os.pread(self._file, _COUNT.stop, 0)
        return int.from_bytes(header[_COUNT]) if header[_MODE] == 1 else None
