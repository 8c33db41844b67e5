"""Which of a collection's migrations a command means. Nothing here reads."""

from meanbit.core.errors import InputError
from meanbit.migrate.history.lineage import Link
from meanbit.migrate.state.saved import AT_REST, BEFORE_SWITCH, SWITCHED


def choose(links: list[Link], *, undoing: bool) -> Link | None:
    """Without --to: the unfinished migration, or else the latest. Abandoned ones do not count."""
    left = [one for one in links if not any(_hides(m, one, undoing) for m in links)]
    unfinished = [each for each in left if each.state.phase not in AT_REST]
    if len(unfinished) > 1:
        raise _ask("several migrations are under way", unfinished)
    chosen = max(unfinished or left, key=lambda each: each.state.updated, default=None)
    switched = [each for each in left if each.state.phase in SWITCHED]
    if undoing and chosen and switched and chosen.state.is_idle_copy:
        raise _ask("one migration is cut over, and another is not", [chosen, *switched])
    return chosen


def _hides(other: Link, one: Link, undoing: bool) -> bool:
    """Whether `other` has overtaken `one`, a copy of the same source."""
    ours, theirs = one.state, other.state
    if ours.in_place or ours.phase in SWITCHED or other is one or other.source != one.source:
        return False
    if ours.phase not in BEFORE_SWITCH:
        return theirs.phase in SWITCHED and not theirs.in_place
    if undoing:
        return not theirs.is_idle_copy
    return theirs.phase in SWITCHED and theirs.updated > ours.updated


def _ask(problem: str, links: list[Link]) -> InputError:
    targets = ", ".join(sorted({each.to for each in links}))
    return InputError(f"{problem}. Choose one with --to: {targets}")
