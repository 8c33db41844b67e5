"""Which collection holds the live writes, among those that migrations link.

Each cut-over and rollback hands the writes on. A collection is live if none has taken them from it.
"""

from collections.abc import Iterator
from enum import Enum, auto
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from meanbit.adapters.contract import NotFound, Store
from meanbit.migrate.history.discover import Migration, Place
from meanbit.migrate.records import baseline
from meanbit.migrate.state.saved import SWITCHED, UNDOING, created_at


class How(Enum):
    CUT_OVER = auto()
    """From a source to its target."""
    RESTORED = auto()
    """From a source that is never changed to the copy that a rollback wrote to."""
    ROLLED_BACK = auto()
    """From a target to its source, or to that copy."""


class Handover(NamedTuple):
    how: How
    by: Migration

    @property
    def taker(self) -> Place:
        return self.by.target if self.how is How.CUT_OVER else self.by.restored


class Lineage:
    def __init__(self, migrations: list[Migration]) -> None:
        copies = (each for each in migrations if each.state.target and not each.state.in_place)
        self._copies = sorted(copies, key=lambda each: each.state.updated, reverse=True)

    def handover(self, place: Place) -> Handover | None:
        """What took the writes from this collection. None if it is live."""
        return next(self._handovers(place), None)

    def onward(self, source: Place, target: Place) -> list[Handover]:
        """How later migrations have handed on the writes that went from `source` to `target`."""
        trail, seen = [], {target}
        while (step := self.handover(target)) and step.how is not How.ROLLED_BACK:
            if step.taker == source or step.taker in seen:
                return []  # A circle: a deleted collection's name has been used again.
            trail.append(step)
            seen.add(target := step.taker)
        return trail

    def stand_in(self, source: Place, target: Place) -> Place:
        """The target, or the restored copy that took its place when its refit was rolled back."""
        copies = takewhile(lambda step: step.how is How.RESTORED, self.onward(source, target))
        return [target, *(step.taker for step in copies)][-1]

    def _handovers(self, place: Place) -> Iterator[Handover]:
        leaving = self._leaving(place)
        for each in leaving:
            if each.state.phase in SWITCHED and self._has_target(each):
                yield Handover(How.CUT_OVER, each)
        for each in leaving:
            if each.restored != place and self._has_way_back(each):
                yield Handover(How.RESTORED, each)
        originals = self._originals(place)
        for each in self._copies:
            if each.target in originals and _was_undone(each) and self._has_way_back(each):
                yield Handover(How.ROLLED_BACK, each)

    def _leaving(self, place: Place) -> list[Migration]:
        """The migrations from this collection, and not from a deleted one that had its name."""
        makers = (each for each in self._copies if each.target == place)
        made = max((created_at(each.notes) for each in makers), default="")
        return [
            each
            for each in self._copies
            if place in (each.source, each.restored) and each.state.updated >= made
        ]

    def _originals(self, place: Place) -> set[Place]:
        """The collection, and those that it is a restored copy of."""
        found = {place}
        while more := {each.source for each in self._copies if each.restored in found} - found:
            found |= more
        return found

    def _has_target(self, migration: Migration, *passed: Migration) -> bool:
        """False once the operator has deleted what the cut-over sent applications to."""
        there = migration.there
        # By name first, since an application may have the target open.
        named = migration.notes.pace.retry(partial(there.exists, migration.notes.to))
        return named or self._leads_somewhere(migration, there, migration.target, *passed)

    def _has_way_back(self, migration: Migration) -> bool:
        """The same for a rollback."""
        home = migration.home
        return home is None or self._leads_somewhere(migration, home, migration.restored)

    def _leads_somewhere(
        self, migration: Migration, store: Store, place: Place, *passed: Migration
    ) -> bool:
        passed = (*passed, migration)  # Names that are used again can make a circle.
        later = (each for each in self._leaving(place) if each not in passed)
        if any(each.state.phase in SWITCHED and self._has_target(each, *passed) for each in later):
            return True
        try:
            migration.notes.pace.retry(
                partial(store.reopen, place.identity, migration.state.vector)
            )
        except NotFound:
            return False
        return True


def _was_undone(migration: Migration) -> bool:
    # A target that was never cut over may be in use, as a file is loaded without any switch.
    if migration.state.is_idle_copy:
        return baseline.is_saved(migration.notes)
    return migration.state.phase in UNDOING
