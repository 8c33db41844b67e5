"""The guard of a tuned recall: it asks for more effort when new rows are harder to find.

Tuning notes what share of their neighbours some probes miss, which are made from the rows that it
saw. Probes made from new rows are held to the same share. Real queries may be easier or harder
than any probe, but that cancels, so rows like the old ones ask for nothing.

A measurement is a generator, so that a backend may answer it by blocking or by awaiting. It yields
queries and a multiple of the usual effort, and is sent each query's best scores, padded with -inf.
"""

import math
import zlib
from collections.abc import Awaitable, Callable, Generator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meanbit.core.arrays.exact import less_rounding
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats, slices
from meanbit.core.recall.stand_ins import pairs, usual_rows
from meanbit.core.space.space import Space

T = TypeVar("T")
Measurement: TypeAlias = Generator[tuple[Floats, float], Floats, T]

RUN = 256
"""How many rows are judged together."""
FEWEST_ROWS = 48
"""Fewer do not show a topic, so the stored rows that are nearest to them stand in."""
MOST_ROWS = 64 * RUN
"""A sample of this size stands for a larger write."""
_ROWS_A_LOOK = 128
_RUNS_A_WRITE = 4
_TOPICS = 15
_PROBES, _PROBES_A_ROUND = 192, 32
_WIDE = 6  # This much more effort gives the answers, since an exact search would read every row.
_STEP = 1.4
_SLACK, _HOPELESS = 0.002, 0.03  # Shares of neighbours missed.
_USUAL_MISSES = 0.02  # Of probes, at a recall of 0.95. For an effort that was never measured.


def foreseen_misses(space: Space, sample: Floats) -> Measurement[float]:
    """For tuning to store. `sample` is drawn from all the rows."""
    probes = pairs(space, usual_rows(space, sample), 2 * _PROBES)
    return float((yield from _misses(probes, 1.0)).mean())


def needed_effort(
    space: Space,
    runs: list[Floats],
    foreseen: float | None,
    *,
    raised: bool,
    most: float,
    neighbours: bool = False,
) -> Measurement[float]:
    """How many times the usual effort these runs of rows need, or infinity if `most` will not do.

    Only plain evidence raises a tuning for the first time. Once `raised`, it keeps up closely.
    The `neighbours` of a new row lie to one side even in an old topic, so that is no evidence.
    """
    scale, foreseen = 1.0, _USUAL_MISSES if foreseen is None else foreseen
    for run in runs:
        moved = not neighbours and _has_moved(space, run)
        topic = _newest_topic(space, run) if moved else run
        probes, handicap = pairs(space, topic, _PROBES), _handicap(space, topic)
        alarm = (1.3 if moved else 2.5) * foreseen + 2 * _SLACK
        keeping_up = (moved or neighbours) and (raised or scale > 1)
        first = scale / handicap**0.5 if moved else scale
        if not keeping_up and not (yield from _miss_more(probes, first, alarm)):
            continue
        while scale < most and (yield from _miss_more(probes, scale / handicap, foreseen + _SLACK)):
            scale = min(scale * _STEP, most)
        if scale >= most and (yield from _miss_more(probes, scale / handicap, alarm + _HOPELESS)):
            return math.inf
    return scale


def measured(measurement: Measurement[T], search: Callable[[Floats, float], Floats]) -> T:
    """Answer a measurement with a search that blocks."""
    try:
        asked = next(measurement)
        while True:
            asked = measurement.send(search(*asked))
    except StopIteration as stop:
        result: T = stop.value
        return result


async def awaited(
    measurement: Measurement[T], search: Callable[[Floats, float], Awaitable[Floats]]
) -> T:
    """Answer a measurement with a coroutine."""
    try:
        asked = next(measurement)
        while True:
            asked = measurement.send(await search(*asked))
    except StopIteration as stop:
        result: T = stop.value
        return result


def most_effort(candidates_for_ten: int, k: int, usual: int) -> float:
    """How many times the `usual` candidates a store with this limit can bear."""
    return candidates_for_ten * max(1, k / 10) / usual


def padded(scores: Sequence[ArrayLike], k: int) -> Floats:
    """Lists of at most `k` scores, as a measurement takes them."""
    matrix = np.full((len(scores), k), -np.inf, np.float32)
    for row, found in zip(matrix, scores, strict=True):
        row[: np.size(found)] = found
    return matrix


class _Topic(NamedTuple):
    outline: Floats
    since: int
    until: int  # Rows written. A topic grows harder as it grows, so it is measured again.


class Watch:
    """Which new rows to measure. What it remembers only spares work: a new one misses nothing."""

    def __init__(self) -> None:
        self._written = 0
        self._topics: list[_Topic] = []
        self._foreseen: float | None = None

    def due(self, count: int, last: Floats) -> bool:
        """After a write of `count` rows. Small ones are picked by a hash, as any process would."""
        self._written += count
        return zlib.crc32(last.tobytes()) % _ROWS_A_LOOK < count

    def unfamiliar(self, space: Space, rows: Floats, foreseen: float | None) -> list[Floats]:
        """The runs of `rows` that are least like those given out lately, under this tuning."""
        if foreseen != self._foreseen:
            self._topics, self._foreseen = [], foreseen
        normal = usual_rows(space, rows[sample_rows(len(rows), MOST_ROWS)])
        runs = np.array_split(normal, max(1, len(normal) // RUN))
        outlines, now = np.array([_outline(run) for run in runs]), self._written

        def gaps(outline: Floats) -> Floats:
            """Positive for the runs that lie further from it than by chance."""
            squares: Floats = ((outlines - outline) ** 2).sum(1)
            return squares - 5 * space.spread / len(runs[0])

        chosen: list[Floats] = []
        while len(chosen) < _RUNS_A_WRITE:
            known = [gaps(topic.outline) for topic in self._topics if topic.until > now]
            least = np.min(known or [gaps(_fitted_outline(space))], axis=0)
            if least[at := int(least.argmax())] <= 0 and known:
                break
            same = (topic.since for topic in self._topics if gaps(topic.outline)[at] <= 0)
            since = min(same, default=now - len(rows))
            age = max(2 * RUN, now - since)
            until = now + (age // 2 if _has_moved(space, runs[at]) else 4 * age)
            self._topics = [*self._topics[-_TOPICS:], _Topic(outlines[at], since, until)]
            chosen.append(runs[at])
        return chosen


class KeepingWatch(Watch):
    """For a store that cannot say which of its rows are the newest."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: list[Floats] = []

    def newest(self, written: Floats) -> Floats | None:
        """The rows to look at after this write, if it is due. They are few in a new process."""
        kept = [*self._kept, written[-RUN:].copy()]
        due = self.due(len(written), written[-1])
        self._kept = [np.concatenate(kept)[-RUN:]] if due or len(kept) > RUN else kept
        if not due:
            return None
        return written if len(written) >= RUN else self._kept[0]

    async def suspects(
        self,
        space: Space,
        rows: Floats,
        foreseen: float | None,
        nearest: Callable[[Floats], Awaitable[Floats]],
    ) -> tuple[list[Floats], bool]:
        """The runs to measure for `newest` rows, and whether they are only their neighbours.

        `nearest(row)` gives the `RUN` stored rows that are nearest to it.
        """
        if few := len(rows) < FEWEST_ROWS:
            rows = await nearest(rows[-1])
        return (self.unfamiliar(space, rows, foreseen) if len(rows) >= FEWEST_ROWS else []), few


def _outline(rows: Floats) -> Floats:
    """Their mean, and then how far they lie from it."""
    return np.append(rows.mean(0), np.sqrt(rows.var(0).sum()))


def _fitted_outline(space: Space) -> Floats:
    return np.append(space.mean, np.float32(space.spread**0.5))


def _has_moved(space: Space, rows: Floats) -> bool:
    """Chance moves a mean more unevenly, the fewer directions the rows vary in."""
    centred = (rows - rows.mean(0)).astype(np.float64)
    products = centred @ centred.T
    np.fill_diagonal(products, 0)
    chance = space.spread + 5 * products.std()
    return _shift(space, rows) > 1.5 * float(chance) / len(rows)  # The fitted mean errs too.


def _shift(space: Space, rows: Floats) -> float:
    return float(((_outline(rows) - _fitted_outline(space)) ** 2).sum())


def _handicap(space: Space, rows: Floats) -> float:
    """Probes must pass with this many times less effort than real queries will get.

    The further a topic lies from the fitted rows, the more its queries lose beyond what probes do.
    """
    shift = _shift(space, rows)
    return 1 + 1.5 * shift / max(shift, space.spread, 1e-30)


def _newest_topic(space: Space, run: Floats) -> Floats:
    """The rows that pull the mean away, lest old topics among them hide a new one."""
    offsets = run - space.mean
    pulls = offsets @ offsets.mean(0)
    leading = int((pulls > np.quantile(pulls, [0.5, 0.97]).mean()).sum())
    return run[np.argsort(pulls)[-max(24, leading) :]]


def _misses(probes: Floats, scale: float) -> Measurement[NDArray[np.float64]]:
    """By score, so that any of several tied rows will do."""
    found, best = (yield probes, scale), (yield probes, _WIDE * scale)
    bars = np.maximum(found, best)[:, -1:]
    misses: NDArray[np.float64] = (found < less_rounding(bars)).mean(1)
    return misses


def _miss_more(probes: Floats, scale: float, share: float) -> Measurement[bool]:
    """Whether the probes miss more than `share`. It stops asking once that is plain."""
    misses = np.empty(0)
    for part in slices(len(probes), _PROBES_A_ROUND):
        more = yield from _misses(probes[part], scale)
        misses = np.concatenate([misses, more])
        spread = max(misses.std(), (share / 6) ** 0.5)  # Misses come in bursts, or not at all.
        if abs(misses.mean() - share) > 2 * spread / len(misses) ** 0.5:
            break
    return bool(misses.mean() > share)
