"""Share rows among threads. The kernels release the GIL, so threads are enough."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from meanbit.core.checks import slices

Result = TypeVar("Result")


class Background(threading.Thread):
    """For work that can wait: it keeps to one core, and gives up when the program ends."""


def _in_background() -> bool:
    return isinstance(threading.current_thread(), Background)


def stop_if_exiting() -> None:
    if _in_background() and not threading.main_thread().is_alive():
        raise SystemExit  # Which ends a thread in silence.


def _until_exit(parts: list[slice]) -> Iterator[slice]:
    for part in parts:
        stop_if_exiting()
        yield part


def cores() -> int:
    """The cores that this process may use. OMP_NUM_THREADS lowers it, as it does for NumPy."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(allowed or 1, int(wanted) if wanted.isdecimal() else 1024))


def in_parallel(
    work: Callable[[slice], Result], count: int, size: int, threads: int | None = None
) -> list[Result]:
    """`work` on each run of `size` rows, in order."""
    parts = list(slices(count, size))
    workers = min(len(parts), threads or cores()) if len(parts) > 1 else 1
    if workers == 1:
        return [work(part) for part in parts]
    if _in_background():
        return [work(part) for part in _until_exit(parts)]
    # A pool for each call costs little beside a batch, and leaves nothing behind to break a fork.
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(work, parts))
