"""Tuning, compacting and sorting a large index in the background, while it is in use."""

import logging
import time
import weakref
from typing import TYPE_CHECKING

from meanbit.core.arrays.parallel import Background
from meanbit.core.index.tuner import keeping_raise, tidied

if TYPE_CHECKING:
    from meanbit.core.index.index import Index

LARGE_VALUES = 20_000_000
"""Rows times dimensions. With fewer, either job takes about a second."""
_FEW_ROWS, _ROUNDS = 2048, 8
_RETRY_SECONDS = 60.0
_log = logging.getLogger("meanbit")


class Upkeep:
    """Call its methods with the index's lock held, except `wait`."""

    def __init__(self, index: "Index") -> None:
        self._index = weakref.ref(index)
        self._thread: Background | None = None
        self._is_wanted, self._not_before = False, 0.0

    def begin(self) -> None:
        if not (self._thread and self._thread.is_alive()) and time.monotonic() >= self._not_before:
            self._thread = Background(target=self._run, args=[self._index()], name="meanbit upkeep")
            self._thread.start()

    def abandon(self) -> None:
        """The index has changed by more than writes, so work under way no longer fits it."""
        self._is_wanted = False

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _run(self, index: "Index") -> None:
        try:
            self._tidy(index)
        except Exception as error:
            self._not_before = time.monotonic() + _RETRY_SECONDS
            _log.warning("the index is sound, but could not be tuned or compacted: %s", error)

    def _tidy(self, index: "Index") -> None:
        with index._writing:
            began, self._is_wanted = index._state, True
        done, renumbered = tidied(began).settled(), began.wasteful
        for turns_left in reversed(range(_ROUNDS)):
            with index._writing:
                if not self._is_wanted:
                    return
                now = index._state
                if now.id_map.count - began.id_map.count <= _FEW_ROWS or not turns_left:
                    done = done.caught_up(began, now, renumbered=renumbered)
                    index._state = keeping_raise(done, now)
                    return
            done, began = done.caught_up(began, now, renumbered=renumbered).settled(), now
