"""The ids that a search may return, and what can be kept of them from one search to the next."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from numpy.typing import ArrayLike

from meanbit.core.checks import Codes, Ids, as_ids
from meanbit.core.index.id_map import IdMap
from meanbit.core.index.rows import Rows

_QUERIES_TO_NARROW = 24  # Copying a filter's codes costs about as much as this many full scans.


@dataclass(eq=False)
class Allowed:
    """A filter's live slots in one state of an index."""

    id_map: IdMap
    slots: Ids
    queries_served: int = 0
    narrowed: Any = None
    """The state with only these slots' codes, once enough queries have made that worth its cost."""

    @cached_property
    def skip(self) -> Codes:
        return self.id_map.all_but(self.slots)

    def is_due(self, queries: int) -> bool:
        """Count queries that `narrowed` would have sped up, and say whether they are enough."""
        self.queries_served += queries
        return self.queries_served >= _QUERIES_TO_NARROW


class Filter:
    """Ids to pass as `allow` to many searches, of any index. Ids that it lacks are ignored.

    What is worked out for one search is kept for the next, until the index is written to.
    """

    def __init__(self, ids: ArrayLike) -> None:
        self._ids = as_ids(ids).copy()
        self._prepared: WeakKeyDictionary[Rows, Allowed] = WeakKeyDictionary()

    def __repr__(self) -> str:
        return f"Filter({len(self._ids):,} ids)"

    def __reduce__(self) -> tuple[Any, ...]:
        return Filter, (self._ids,)

    def _within(self, state: Rows) -> Allowed:
        if (allowed := self._prepared.get(state)) is None:
            allowed = self._prepared[state] = _allowed(state, self._ids)
        return allowed


def allowed_by(allow: ArrayLike | Filter | None, state: Rows) -> Allowed | None:
    if isinstance(allow, Filter):
        return allow._within(state)
    return None if allow is None else _allowed(state, as_ids(allow))


def _allowed(state: Rows, ids: Ids) -> Allowed:
    return Allowed(state.id_map, state.id_map.present(ids))
