"""How hard a step leans on the store: retries, batch sizes, the rate limit, and progress."""

import gc
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from meanbit.adapters.contract import Collection, Store
from meanbit.core.checks import check_count
from meanbit.core.errors import CheckFailed, InputError
from meanbit.migrate.reports import OnProgress
from meanbit.migrate.runtime.progress import Meter

T = TypeVar("T")
Item = TypeVar("Item")

ATTEMPTS = 16
FIRST_WAIT = 0.05
LONGEST_WAIT = 15.0
# A batch of this many numbers is a few megabytes as JSON, well under servers' caps on requests.
BATCH_VALUES = 400_000
# Files have no such cap, and larger batches encode faster.
FILE_BATCH_VALUES = 3_200_000
MOST_WORKERS = 64
COLLECT_SECONDS = 3.0
LEAST_PATIENCE, MOST_PATIENCE = 3, 256


class BatchSize:
    """Halves on a failure, and doubles after some successes: soon after a passing fault, but ever
    more rarely if the larger size fails at once, as it does under a store's cap."""

    def __init__(self, most: int) -> None:
        self.limit = self._most = most
        self._patience, self._successes, self._probing = LEAST_PATIENCE, 0, False

    def failed(self) -> None:
        if self._probing:
            self._patience = min(MOST_PATIENCE, 4 * self._patience)
        self.limit, self._successes, self._probing = max(1, self.limit // 2), 0, False

    def worked(self) -> None:
        if self._probing:
            self._patience = LEAST_PATIENCE
        self._successes += 1
        self._probing = self._successes >= self._patience and self.limit < self._most
        if self._probing:
            self.limit, self._successes = min(self._most, 2 * self.limit), 0


class Pace:
    """Makes calls on stores. A transient failure means a wait and a batch of half the size."""

    def __init__(
        self,
        *stores: Store,
        progress: OnProgress = None,
        max_rate: float | None = None,
        workers: int = 1,
    ) -> None:
        if max_rate is not None and not 0 < max_rate < math.inf:
            raise InputError(f"max_rate is rows a second, and must be above 0; got {max_rate!r}")
        self.stores = list(stores)
        self.progress, self.max_rate = progress, max_rate
        self._workers = check_count("workers", workers, 1, MOST_WORKERS)
        self.retries = 0
        self.guard: Callable[[], None] | None = None
        """Runs before every attempt. The lock renews itself through it."""
        self._sizes: dict[tuple[str, bool], BatchSize] = {}
        self._free_at = 0.0
        self._collected = time.monotonic()

    @property
    def workers(self) -> int:
        """Only a server has waits for workers to overlap."""
        return self._workers if all(store.takes_workers for store in self.stores) else 1

    def shared(self, work: Callable[[Item], T], items: Iterable[Item]) -> Generator[T, None, None]:
        """`work` on each item, shared among the workers. Results keep their order."""
        if self.workers == 1:
            yield from map(work, items)
            return
        under_way: deque[Future[T]] = deque()
        with ThreadPoolExecutor(self.workers) as pool:
            for item in items:
                if len(under_way) > self.workers:
                    yield under_way.popleft().result()
                under_way.append(pool.submit(work, item))
            yield from (each.result() for each in under_way)

    def meter(self, stage: str, total: int | None) -> Meter:
        return Meter(stage, total, self.progress)

    def throttle(self, rows: int) -> None:
        """Wait until `rows` more keep the rate under `max_rate`."""
        if self.max_rate is not None:
            now, cost = time.monotonic(), rows / self.max_rate
            # The batch's own handling counts towards its time, but an idle spell earns no burst.
            self._free_at = (max(self._free_at, now - cost) if self._free_at else now) + cost
            time.sleep(max(0.0, self._free_at - now))

    def retry(self, call: Callable[[], T], on_failure: Callable[[], None] | None = None) -> T:
        """The result of `call`, which must be safe to repeat."""
        attempt = 0
        while True:
            if self.guard:
                self.guard()
            try:
                return call()
            except Exception as error:
                if not any(store.is_transient(error) for store in self.stores):
                    raise
                attempt += 1
                if attempt == ATTEMPTS:
                    raise CheckFailed(
                        f"the store failed {ATTEMPTS} times in a row ({type(error).__name__}). "
                        "Run the same command when it is back, and it will resume"
                    ) from error
            self.retries += 1
            if on_failure:
                on_failure()
            time.sleep(min(LONGEST_WAIT, FIRST_WAIT * 2 ** (attempt - 1)))

    def most_records(self, collection: Collection) -> int:
        values = FILE_BATCH_VALUES if collection.fast_reads else BATCH_VALUES
        most = min(collection.max_batch, max(16, values // collection.dim))
        return most if self.max_rate is None else min(most, math.ceil(self.max_rate / 4))

    def sized(self, collection: Collection, call: Callable[[int], T], *, light: bool = False) -> T:
        """`call(limit)` with the batch size that now works. `light` is for ids without records."""
        most = collection.max_batch if light else self.most_records(collection)
        size = self._sizes.setdefault((collection.identity, light), BatchSize(most))
        result = self.retry(lambda: call(size.limit), size.failed)
        size.worked()
        # HTTP replies are few but large cycles, which Python's count of objects lets pile up.
        if time.monotonic() - self._collected > COLLECT_SECONDS:
            gc.collect()
            self._collected = time.monotonic()
        return result

    def in_parts(
        self, collection: Collection, count: int, call: Callable[[slice], T]
    ) -> Iterator[T]:
        """`call` on consecutive slices of `count` rows, each of a size that now works."""

        def attempt(start: int, limit: int) -> tuple[T, int]:
            stop = min(count, start + limit)
            return call(slice(start, stop)), stop

        start = 0
        while start < count:
            result, start = self.sized(collection, partial(attempt, start))
            yield result
