"""A compact collection's effort, as the store contract sees it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.chroma.layouts.base import Upgraded
from meanbit.adapters.chroma.layouts.compact.in_records.layout import InRecords
from meanbit.adapters.contract import Tunable, TunedByCandidates, TunesItself
from meanbit.core.checks import Floats

if TYPE_CHECKING:
    from meanbit.adapters.chroma.layouts.compact.in_folder.layout import InFolder


def tuning_of(state: Upgraded, check_writable: Callable[[], None]) -> Tunable | None:
    if state.origin.in_folder:
        return _OfIndex(cast("InFolder", state), check_writable)
    return _OfCandidates(state, check_writable) if isinstance(state, InRecords) else None


class _OfIndex(TunesItself):
    def __init__(self, state: "InFolder", check_writable: Callable[[], None]) -> None:
        self._state, self._check_writable = state, check_writable

    def candidates(self, k: int) -> int | None:
        return self._state.candidates(k)

    def tune(self, queries: Floats | None, recall: float, k: int) -> None:
        self._check_writable()
        self._state.keeper.tune(queries, recall, k)


class _OfCandidates(TunedByCandidates):
    def __init__(self, state: InRecords, check_writable: Callable[[], None]) -> None:
        self._state, self._check_writable = state, check_writable

    def candidates(self, k: int) -> int | None:
        self._state.follower.tuning = run_blocking(self._state.companion.tuning())
        return self._state.candidates(k, run_blocking(self._state.raw.count()))

    def set_candidates(self, candidates: int, k: int) -> None:
        self._check_writable()
        run_blocking(self._state.set_candidates(candidates, k))
