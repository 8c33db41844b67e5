"""Choose the least effort that meets a recall target."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from meanbit.core.errors import InputError
from meanbit.core.space.space import Space

Setting = TypeVar("Setting")

_WIDER = 4


class Effort(NamedTuple):
    """How hard to search. While `retries` last, a query is searched again with `wider()` if its
    shortlist suggests that it missed more than `tolerance` of its true neighbours.
    """

    candidates: int
    share: float = 1.0
    tolerance: float = 0.0
    retries: int = 0

    def guarded(self, target: float = 0.95) -> "Effort":
        """Few of the queries that tuning foresaw miss three times what its target allows."""
        return Effort(self.candidates, self.share, max(3 * (1 - target), 0.01), 3)

    def wider(self) -> "Effort":
        """A query that has proved hard is also held to more."""
        count, share, tolerance, retries = self
        return Effort(_WIDER * count, _WIDER * share, tolerance / 2, retries - 1)

    def scaled(self, scale: float) -> "Effort":
        count, share, tolerance, retries = self
        return Effort(math.ceil(scale * count), min(1.0, scale * share), tolerance, retries)

    def most_misses(self, k: int) -> float:
        return self.tolerance * k if self.retries else math.inf


def check_recall(recall: float) -> float:
    if not 0 < recall <= 1:
        raise InputError(f"recall must be above 0 and at most 1, such as 0.95; got {recall!r}")
    return float(recall)


def generous_candidates(space: Space, k: int) -> int:
    """How many to rescore before any tuning: more for short codes, and for plain signs."""
    coarse = max(1.0, 32 / space.code_bytes, space.dim / space.code_bytes / 8)
    return int((160 + 8 * k) * coarse * (1 if space.codec == "allocated" else 4))


class Tuned(Protocol):
    """What every backend stores: a search for `k` hits among `rows` rescores `candidates`."""

    @property
    def candidates(self) -> int: ...
    @property
    def k(self) -> int: ...
    @property
    def rows(self) -> int | None: ...


def candidates_for(
    tuned: Tuned, k: int, rows: int = 0, *, power: float = 0.3, space: Space | None = None
) -> int:
    """In proportion to `k`, and to `rows` to this `power`. Fewer of either keep the whole pool.

    Where the codes of the `space` rank badly, a fixed share of the rows is needed.
    """
    growth = max(1, rows / tuned.rows) if tuned.rows else 1
    more = math.pow(growth, 1 if space and space.shortlist_share else power)
    return max(k, round(tuned.candidates * max(1, k / tuned.k) * more))


def meets(per_query: NDArray[np.float64], target: float) -> bool:
    """Whether these recalls leave enough margin for other queries to meet `target` too."""
    return bool(per_query.mean() - 3 * per_query.std() / len(per_query) ** 0.5 >= target)


def steps(least: int, most: int, count: int) -> list[int]:
    """Up to `count` settings that rise by one factor."""
    return sorted(set(np.geomspace(least, max(least, most), count).round().astype(int).tolist()))


def least_effort(settings: Sequence[Setting], passes: Callable[[Setting], bool]) -> Setting:
    """The first of the rising `settings` that passes, or else the last."""
    return settings[bisect_left(settings[:-1], True, key=passes)]
