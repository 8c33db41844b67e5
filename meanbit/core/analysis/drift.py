"""Notice when a Space's mean no longer describes the vectors that go through it."""

import logging
import math
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from meanbit.core.arrays.exact import lengths
from meanbit.core.arrays.moments import Doubles
from meanbit.core.checks import Floats, check_count, chunks
from meanbit.core.errors import InputError
from meanbit.core.space.blocks import block_columns
from meanbit.core.space.space import Space

logger = logging.getLogger("meanbit.drift")

MAX_SHIFT = 0.25
MAX_CLIMB = 0.3
MAX_SOURCES = 1024

_BUCKETS = 8


@dataclass(frozen=True)
class Drift:
    """How far some vectors lie from a Space's mean."""

    rows: int
    shift: float  # from their mean to the stored one, in units of the fitted spread, less chance
    limit: float
    refit: bool


@dataclass(frozen=True)
class DriftAlarm:
    """What `on_drift` is given: the `signal` of collection `source` has passed its `limit`."""

    source: str
    signal: Literal["writes", "results"]
    value: float
    limit: float
    message: str


@dataclass(frozen=True)
class DriftStatus:
    """What a monitor knows of one source. A figure is None until its window has filled."""

    writes: int = 0
    queries: int = 0
    shift: float | None = None
    similarity: float | None = None  # recent queries' mean score with their results
    first_similarity: float | None = None
    drifting: bool = False


def measure_drift(space: Space, vectors: ArrayLike, *, max_shift: float = MAX_SHIFT) -> Drift:
    """Compare the mean of original `vectors` (n, d) with the mean that `space` was fitted on.

    `refit` is true if they lie more than `max_shift` spreads apart. Bad rows raise `InputError`.
    """
    _check_limit("max_shift", max_shift)
    rows = space.check(vectors)
    total = np.zeros(space.dim)
    for part in chunks(len(rows), space.dim):
        total += _offsets(space, rows[part])
    return _drift(space, total / len(rows), len(rows), max_shift)


def _offsets(space: Space, rows: Floats) -> Doubles:
    """The sum of the rows' offsets from the stored mean."""
    normal = space.transform.normalise(rows)
    if space.scores == "original" and space.transform.reach:
        # The stored mean leaves out outliers and zero vectors, so a few must not look like drift.
        offsets = normal - space.mean
        weights = space.transform.farthest / np.maximum(
            lengths(offsets)[:, 0], space.transform.farthest
        )
        if space.metric == "cosine":
            weights *= normal.any(1)
        return np.asarray(weights @ offsets, np.float64)
    total: Doubles = normal.sum(0, dtype=np.float64)
    if not space.blocks:
        return total - len(rows) * space.mean.astype(np.float64)
    # Neither an absent block nor an uncentred one has a stored mean to stray from.
    for block, part in zip(space.blocks, block_columns(space.blocks, space.dim), strict=True):
        total[part] -= normal[:, part].any(1).sum() * space.mean[part]
        total[part] *= block.centre
    return total


def _drift(space: Space, moved: Doubles, rows: int, max_shift: float) -> Drift:
    # Two means of one distribution differ by this much, squared, from sampling alone.
    chance = 1 / rows + 1 / max(space.sample_size, 1)
    energy = float(space.mean @ space.mean)
    spread = sum(block.centre for block in space.blocks) - energy if space.blocks else space.spread
    shift = math.sqrt(max(float(moved @ moved) / max(spread, 1e-10 * energy, 1e-100) - chance, 0))
    limit = max(max_shift, 2 * math.sqrt(chance))
    return Drift(rows, shift, limit, shift > limit)


def _check_limit(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise InputError(f"{name} must be a number above 0, got {value!r}")


class _Watch:
    """One source under one Space. Writes are kept only as sums over buckets of many rows."""

    def __init__(self, space: Space, window: int) -> None:
        self.fingerprint = space.fingerprint
        self.writes = self.queries = 0
        self.open_sum = np.zeros(space.dim)
        self.sums: deque[Doubles] = deque(maxlen=_BUCKETS)
        self.shift: float | None = None
        self.scores = np.zeros(window)
        self.first: tuple[float, float] | None = None  # the first window's mean and variance
        self.raised: set[str] = set()

    def raises(self, signal: str, value: float, limit: float) -> bool:
        """True once for each episode, which ends when the value is well under the limit again."""
        if value < 0.8 * limit:
            self.raised.discard(signal)
        elif value > limit and signal not in self.raised:
            self.raised.add(signal)
            return True
        return False


class DriftMonitor:
    """Watches a wrapper's writes and searches: `wrap(client, monitor=DriftMonitor())`.

    An alarm is logged to "meanbit.drift" and passed to `on_drift` when the mean of the last
    `window` writes lies more than `max_shift` spreads from the stored mean, or when the last
    `window` queries' scores have climbed `max_climb` of the way from their first level to the top.
    `on_drift` runs in the thread that wrote or searched, and an error in it is only logged. The
    first level is learnt again after a refit. For each of the last 1,024 collections it keeps nine
    sums of vectors and `window` scores, and is safe to share between threads.
    """

    def __init__(
        self,
        on_drift: Callable[[DriftAlarm], object] | None = None,
        *,
        window: int = 400,
        max_shift: float = MAX_SHIFT,
        max_climb: float = MAX_CLIMB,
    ) -> None:
        _check_limit("max_shift", max_shift)
        _check_limit("max_climb", max_climb)
        if on_drift is not None and not callable(on_drift):
            raise InputError("on_drift must be a function that takes a DriftAlarm")
        self._bucket = -(-check_count("window", window, 80, 1_000_000) // _BUCKETS)
        self.window = self._bucket * _BUCKETS
        self.on_drift, self.max_shift, self.max_climb = on_drift, max_shift, max_climb
        self._watches: OrderedDict[str, _Watch] = OrderedDict()
        self._lock = threading.Lock()

    def observe_writes(self, space: Space, vectors: ArrayLike, *, source: str = "") -> None:
        """Take note of original vectors (n, d) that were written."""
        if not np.size(vectors):
            return
        rows = space.check(vectors)
        alarms = []
        with self._lock:
            watch = self._watch(space, source)
            while len(rows):
                room = self._bucket - watch.writes % self._bucket
                taken, rows = rows[:room], rows[room:]
                watch.open_sum += _offsets(space, taken)
                watch.writes += len(taken)
                if len(taken) == room:
                    alarms.append(self._close_bucket(space, watch, source))
        for alarm in filter(None, alarms):
            self._announce(alarm)

    def observe_results(self, space: Space, scores: ArrayLike, *, source: str = "") -> None:
        """Take note of one query's scores, in the convention of `Space.score`."""
        found = np.asarray(scores, np.float64)
        found = found[np.isfinite(found)]
        if not found.size:
            return
        with self._lock:
            watch = self._watch(space, source)
            watch.scores[watch.queries % self.window] = found.mean()
            watch.queries += 1
            due = watch.queries >= self.window and watch.queries % self._bucket == 0
            alarm = self._judge_scores(space, watch, source) if due else None
        if alarm:
            self._announce(alarm)

    def status(self, source: str | None = None) -> DriftStatus:
        """The figures for a collection's name; by default, for the one seen last."""
        with self._lock:
            name = next(reversed(self._watches), "") if source is None else source
            if (watch := self._watches.get(name)) is None:
                return DriftStatus()
            return DriftStatus(
                watch.writes,
                watch.queries,
                watch.shift,
                float(watch.scores.mean()) if watch.first else None,
                watch.first[0] if watch.first else None,
                bool(watch.raised),
            )

    def _watch(self, space: Space, source: str) -> _Watch:
        watch = self._watches.pop(source, None)
        if watch is None or watch.fingerprint != space.fingerprint:
            watch = _Watch(space, self.window)
        self._watches[source] = watch
        if len(self._watches) > MAX_SOURCES:
            self._watches.popitem(last=False)
        return watch

    def _close_bucket(self, space: Space, watch: _Watch, source: str) -> DriftAlarm | None:
        watch.sums.append(watch.open_sum)
        watch.open_sum = np.zeros(space.dim)
        if len(watch.sums) < _BUCKETS:
            return None
        drift = _drift(space, np.sum(watch.sums, 0) / self.window, self.window, self.max_shift)
        watch.shift = drift.shift
        if not watch.raises("writes", drift.shift, drift.limit):
            return None
        message = (
            f"the mean of the last {self.window} writes has a shift of {drift.shift:.2f} from the "
            f"stored mean (limit {drift.limit:.2f})"
        )
        return DriftAlarm(source, "writes", drift.shift, drift.limit, message)

    def _judge_scores(self, space: Space, watch: _Watch, source: str) -> DriftAlarm | None:
        now, variance = float(watch.scores.mean()), float(watch.scores.var())
        if watch.first is None:
            watch.first = (now, variance)
        first, first_variance = watch.first
        headroom = _top_score(space) - first
        if headroom <= 1e-6 * abs(first):
            return None
        noise = math.sqrt((variance + first_variance) / self.window)
        climb, limit = (now - first) / headroom, max(self.max_climb, 5 * noise / headroom)
        if not watch.raises("results", climb, limit):
            return None
        message = f"the mean score of results has climbed from {first:.3g} to {now:.3g}"
        return DriftAlarm(source, "results", climb, limit, message)

    def _announce(self, alarm: DriftAlarm) -> None:
        logger.warning("drift in %r: %s. Check with `meanbit drift`", alarm.source, alarm.message)
        if self.on_drift is None:
            return
        try:
            self.on_drift(alarm)
        except Exception:
            # The write or search that raised the alarm has succeeded, and must not seem to fail.
            logger.exception("the on_drift callback failed")


def _top_score(space: Space) -> float:
    """The score of a typical vector with itself."""
    if space.metric == "euclid":
        return 0.0
    if space.metric == "cosine" or space.scores == "centred":
        return 1.0
    return float(space.mean @ space.mean) + space.spread
