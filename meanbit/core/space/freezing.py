"""When a stream's mean has settled, so that its Space can be fitted."""

import base64
import json
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from meanbit.core import storage
from meanbit.core.checks import Floats
from meanbit.core.space.transform import normalised

if TYPE_CHECKING:
    from meanbit.core.space.pending import PendingSpace

# Each attempt reads every row, so attempts are spaced out to keep their total cost linear.
_GROWTH = 1.25
_MARKS = 5
_MOST_COLUMNS = 2048  # So that the marks fit in one note of any store.


class _Mark(NamedTuple):
    rows: int
    mean: Floats


class FreezeSchedule:
    """Compares the mean with what it was at about half as many rows.

    Stores list their rows in any order, so each attempt leaves a mark of the count and the mean.
    Writers share the marks by storing `to_json()` and passing it as `stored`.
    """

    def __init__(self, plan: "PendingSpace", stored: str | None = None) -> None:
        self._plan, self._stride = plan, -(-plan.dim // _MOST_COLUMNS)
        width = -(-plan.dim // self._stride)
        with storage.parsing("stream"):
            self._marks = [
                _Mark(int(rows), np.frombuffer(base64.b64decode(mean), "<f4").reshape(width))
                for rows, mean in json.loads(stored or "[]")
            ]

    def to_json(self) -> str:
        packed = [(rows, mean.astype("<f4").tobytes()) for rows, mean in self._marks]
        return json.dumps([(rows, base64.b64encode(mean).decode()) for rows, mean in packed])

    def next_attempt(self, count: int) -> int:
        """At how many rows a stream that now has `count` should next be read."""
        plan, last = self._plan, max((m.rows for m in self._marks if m.rows <= count), default=0)
        limits = (rows for rows in (plan.min_rows, plan.max_rows) if rows > last)
        return min([max(int(last * _GROWTH) + 1, plan.min_rows // 2), *limits])

    def attempt(self, count: int, sample: Floats, newest: Floats) -> bool:
        """Whether to freeze. `sample` is all the rows, or past `max_rows` a uniform sample.

        `newest` are those of the last write, in order. A large write thus needs no earlier mark.
        """
        if not len(sample):
            return False
        rows = self._normal(sample)
        mean = rows.mean(0, np.float64)
        spread = float(rows.var(0, np.float64).sum())
        marks = [mark for mark in self._marks if mark.rows < count]
        self._marks = [*marks, _Mark(count, mean.astype(np.float32))][-_MARKS:]
        if count < self._plan.min_rows or spread <= 1e-9:
            return False
        if count >= self._plan.max_rows:
            return True
        if late := min(len(newest), count // 2):
            rest = count * mean - self._normal(newest[-late:]).sum(0, np.float64)
            marks.append(_Mark(count - late, rest / (count - late)))
        then = min(marks, key=lambda mark: abs(mark.rows - count / 2), default=None)
        if then is None or then.rows * _GROWTH > count:
            return False
        chance = 1 / then.rows - 1 / count
        tolerance = (2 - 2 * then.rows / count) ** 2 / (self._plan.min_rows / 4 + 1)
        return bool(((mean - then.mean) ** 2).sum() <= spread * (chance + tolerance))

    def _normal(self, rows: Floats) -> Floats:
        return normalised(rows, self._plan.metric, self._plan.scores, None)[:, :: self._stride]
