"""One run at a time for each target, on stores that have no compare-and-set.

A run holds the lock by being the one that inserts the note `lock-N`, for the next N. Other
machines respect it until its lease ends. On its own machine a file lock tells at once whether the
holder lives, so a killed run can be resumed without waiting.
"""

import shutil
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

import msgspec
from filelock import FileLock, Timeout

from meanbit.core.errors import CheckFailed
from meanbit.migrate.state.notebook import Notebook

LEASE_SECONDS = 120.0
RENEW_SECONDS = 10.0
HEARTBEAT_SECONDS = 20.0


class _Lease(msgspec.Struct):
    token: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    until: float


class _Hint(msgspec.Struct):
    latest: Annotated[int, msgspec.Meta(ge=0, le=2**53)] = 0


class Lock:
    def __init__(self, notes: Notebook) -> None:
        self._notes = notes
        self._token = uuid.uuid4().hex
        self._mutex = threading.Lock()
        self._number = 0
        self._renewed = 0.0
        self._over = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        number, holder = _latest(self._notes)
        if _alive(holder):
            raise self._busy()
        _folder(self._token).mkdir(mode=0o700)
        self._beacon = FileLock(_folder(self._token) / "alive")
        self._beacon.acquire()
        self._number = number + 1
        try:
            self._write(LEASE_SECONDS, replace=False)
            winner = self._notes.get(f"lock-{self._number}", _Lease)
            if winner is None or winner.token != self._token:
                self._beacon.release()
                shutil.rmtree(_folder(self._token), ignore_errors=True)
                raise self._busy()
            self._notes.put("lock", _Hint(self._number))
        except BaseException:
            self._beacon.release()
            raise
        if holder:
            shutil.rmtree(_folder(holder.token), ignore_errors=True)
        if self._notes.store.threads:
            self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        if self._heart.is_alive():
            self._heart.join()
        # If the store takes no more writes, the folder stays, and shows that this run is over.
        try:
            with suppress(Exception):
                self._write(0)
                self._beacon.release()
                shutil.rmtree(_folder(self._token), ignore_errors=True)
        finally:
            self._beacon.release()

    def keep(self) -> None:
        """Renew the lease when due, and stop a run that stalled for so long that it lost it."""
        with self._mutex:
            if abs(time.time() - self._renewed) < RENEW_SECONDS:
                return
            self._write(LEASE_SECONDS)
            if self._notes.has(f"lock-{self._number + 1}"):
                self._renewed = 0.0
                raise CheckFailed(
                    f"another run took over the migration to {self._notes.to}, so this one stopped"
                )

    def _beat(self) -> None:
        """Renew during long calls, such as a wait for an index. The run meets any error itself."""
        while not self._over.wait(HEARTBEAT_SECONDS):
            with suppress(Exception):
                self.keep()

    def _write(self, lease: float, *, replace: bool = True) -> None:
        now = time.time()
        note = _Lease(self._token, now + lease if lease else 0)
        self._notes.put(f"lock-{self._number}", note, replace=replace)
        self._renewed = now

    def _busy(self) -> CheckFailed:
        return CheckFailed(
            f"another run is working on the migration to {self._notes.to}. Wait for it to end. "
            f"If it died on another machine, its lock lapses within {LEASE_SECONDS:.0f} seconds"
        )


def is_held(notes: Notebook) -> bool:
    return _alive(_latest(notes)[1])


def forget(notes: Notebook) -> None:
    number, holder = _latest(notes)
    if not _alive(holder):
        notes.drop(["lock", *(f"lock-{each}" for each in range(number, 0, -1))])


def _latest(notes: Notebook) -> tuple[int, _Lease | None]:
    number = (notes.get("lock", _Hint) or _Hint()).latest
    holder = notes.get(f"lock-{number}", _Lease) if number else None
    while (later := notes.get(f"lock-{number + 1}", _Lease)) is not None:
        number, holder = number + 1, later
    return number, holder


def _alive(holder: _Lease | None) -> bool:
    if holder is None or not holder.until:
        return False
    if _folder(holder.token).is_dir():
        try:
            with FileLock(_folder(holder.token) / "alive", blocking=False):
                return False
        except Timeout:
            return True
        except OSError:
            pass  # Another user's folder, so the lease decides.
    return time.time() < holder.until


def _folder(token: str) -> Path:
    return Path(tempfile.gettempdir()) / f"meanbit-run-{token}"
