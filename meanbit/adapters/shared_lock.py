"""A lock that allows many readers at once, but nothing beside a write."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from meanbit.core.index.forks import now_and_after_forks


class SharedLock:
    """`with lock` is exclusive and re-entrant. `with lock.shared()` must not nest in itself."""

    def __init__(self) -> None:
        now_and_after_forks(self, SharedLock._unlock)

    def _unlock(self) -> None:
        self._turn = threading.RLock()
        self._idle = threading.Condition(threading.Lock())
        self._readers = 0

    def __enter__(self) -> None:
        self._turn.acquire()
        try:
            with self._idle:
                self._idle.wait_for(lambda: not self._readers)
        except BaseException:
            self._turn.release()
            raise

    def __exit__(self, *_: object) -> None:
        self._turn.release()

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._turn, self._idle:
            self._readers += 1
        try:
            yield
        finally:
            with self._idle:
                self._readers -= 1
                self._idle.notify_all()
