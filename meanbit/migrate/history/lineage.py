"""Which collection holds the live writes, among those that migrations link. Nothing here reads.

Each cut-over and rollback hands the writes on. A collection is live if none has taken them from it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple

from meanbit.migrate.state.commands import Commands
from meanbit.migrate.state.saved import SWITCHED, UNDOING, State


class Place(NamedTuple):
    """One collection among those of all stores."""

    address: str
    identity: str


@dataclass(frozen=True, eq=False)
class Link:
    """A migration, as it stood when it was read."""

    state: State
    source: Place
    target: Place
    restored: Place
    """Where a rollback sends applications: the restored copy, or else the source."""
    to: str
    """The target, as the operator names it."""
    commands: Commands
    created: str = ""
    """When the target was begun, to compare with `State.updated`. Empty if that was not noted."""
    was_cut_over: bool = False
    target_exists: bool = True
    restored_exists: bool | None = True
    """None if the source's store is not known."""


class How(Enum):
    CUT_OVER = auto()
    """From a source to its target."""
    RESTORED = auto()
    """From a source that is never changed to the copy that a rollback wrote to."""
    ROLLED_BACK = auto()
    """From a target to its source, or to that copy."""


class Handover(NamedTuple):
    how: How
    by: Link

    @property
    def taker(self) -> Place:
        return self.by.target if self.how is How.CUT_OVER else self.by.restored


class Lineage:
    def __init__(self, links: Iterable[Link]) -> None:
        self._links = sorted(links, key=lambda each: each.created or each.state.updated)
        copies = (each for each in self._links if each.state.target and not each.state.in_place)
        self._copies = sorted(copies, key=lambda each: each.state.updated, reverse=True)

    def handover(self, place: Place) -> Handover | None:
        """What took the writes from this collection. None if it is live."""
        return next(self._handovers(place), None)

    def linked_to(self, link: Link) -> list[Link]:
        """Those that share a collection with this one, even through others. Oldest first."""
        places, found = {link.source, link.target}, list[Link]()
        while len(
            more := [e for e in self._links if places & {e.source, e.target, e.restored}]
        ) > len(found):
            found = more
            places.update(
                place for each in found for place in (each.source, each.target, each.restored)
            )
        return found

    def onward(self, link: Link) -> list[Handover]:
        """How later migrations have handed on the writes that went to this one's target."""
        trail, seen, target = [], {link.source, link.target}, link.target
        while (step := self.handover(target)) and step.how is not How.ROLLED_BACK:
            if step.taker in seen:
                return []  # A circle: a deleted collection's name has been used again.
            trail.append(step)
            seen.add(target := step.taker)
        return [] if link.state.in_place else trail

    def successor(self, link: Link) -> Place:
        """The target, or the restored copy that took its place when its refit was rolled back."""
        copies = takewhile(lambda step: step.how is How.RESTORED, self.onward(link))
        return [link.target, *(step.taker for step in copies)][-1]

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

    def _leaving(self, place: Place) -> list[Link]:
        """The migrations from this collection, and not from a deleted one that had its name."""
        made = max((each.created for each in self._copies if each.target == place), default="")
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

    def _has_target(self, link: Link, *passed: Link) -> bool:
        """False once the operator has deleted all that the cut-over sent applications to."""
        return link.target_exists or self._leads_on(link.target, *passed, link)

    def _has_way_back(self, link: Link) -> bool:
        """The same for a rollback."""
        return link.restored_exists is not False or self._leads_on(link.restored, link)

    def _leads_on(self, place: Place, *passed: Link) -> bool:
        # Names that are used again can make a circle.
        later = (each for each in self._leaving(place) if each not in passed)
        return any(e.state.phase in SWITCHED and self._has_target(e, *passed) for e in later)


def _was_undone(link: Link) -> bool:
    # A target that was never cut over may be in use, as a file is loaded without any switch.
    return link.was_cut_over if link.state.is_idle_copy else link.state.phase in UNDOING
