"""Finding the migrations that concern a collection, in whichever store their state is kept."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

from meanbit.adapters.contract import Store
from meanbit.adapters.registry import has_scheme
from meanbit.core.errors import InputError
from meanbit.migrate.runtime.pace import Pace
from meanbit.migrate.state.notebook import Notebook
from meanbit.migrate.state.saved import AT_REST, BEFORE_SWITCH, SWITCHED, State, load_state


class Place(NamedTuple):
    """One collection among those of all stores."""

    address: str
    identity: str

    @classmethod
    def of(cls, store: Store, identity: str) -> Self:
        return cls(store.locate(identity), identity)


@dataclass(eq=False)
class Migration:
    state: State
    notes: Notebook
    home: Store | None
    """The source's store. None if it is not known, or if the source was only in memory."""

    @property
    def there(self) -> Store:
        return self.notes.store

    @property
    def source(self) -> Place:
        return self._at_home(self.state.source)

    @property
    def restored(self) -> Place:
        """Where a rollback sends applications: the restored copy, or else the source."""
        state = self.state
        if state.restored and not state.elsewhere:
            return Place.of(self.there, state.restored)
        return self._at_home(state.restored or state.source)

    @property
    def target(self) -> Place:
        return Place.of(self.there, self.state.target)

    @property
    def to(self) -> str:
        """As --to takes it."""
        return self.there.locate(self.state.to) if self.state.elsewhere else self.state.to

    def _at_home(self, identity: str) -> Place:
        if self.home is None:
            return Place(f"the source of {self.target}", identity)
        return Place.of(self.home, identity)


class Finder:
    """Other stores that it has to open stay open until `stack` closes."""

    def __init__(self, pace: Pace, stack: ExitStack, *, write: bool) -> None:
        self._pace, self._stack, self._write = pace, stack, write
        self._found: dict[tuple[Store, str], list[Migration]] = {}
        self._strict = True

    def noted(self, store: Store, *, strict: bool = True) -> list[Migration]:
        """Every migration that this store lists. Unless `strict`, damaged ones are left out."""
        self._found, self._strict = {}, strict
        return self._load(store, self._pace.retry(store.noted))

    def around(
        self,
        home: Store,
        source: str,
        there: Store | None = None,
        to: str = "",
        *,
        strict: bool = True,
    ) -> list[Migration]:
        """Those that either store lists, and all that a chain of migrations links to `source`."""
        self.noted(home, strict=strict)
        listed, seen, queue = {home}, set(), [(home, source)]
        if there is not None:
            self._claim(home, source, self._load(there, [to, *self._pace.retry(there.noted)]))
            listed.add(there)
        while queue:
            store, identity = queue.pop()
            if (place := Place.of(store, identity)) in seen:
                continue
            seen.add(place)
            if store not in listed:
                listed.add(store)
                self._load(store, self._pace.retry(store.noted))
            for lead in self._pace.retry(partial(store.leads, identity)):
                self._follow(store, identity, lead)
            for each in self._all():
                if place in (each.source, each.target, each.restored):
                    queue += [(each.there, each.state.target)] if each.state.target else []
                    ends = filter(None, (each.state.source, each.state.restored))
                    queue += [(each.home, end) for end in ends] if each.home else []
        return self._all()

    def _all(self) -> list[Migration]:
        return [each for found in self._found.values() for each in found]

    def _load(self, store: Store, names: Iterable[str]) -> list[Migration]:
        loaded = []
        for to in names:
            if (store, to) not in self._found:
                self._found[store, to] = list(self._read(Notebook(store, to, self._pace)))
            loaded += self._found[store, to]
        return loaded

    def _read(self, notes: Notebook) -> Iterator[Migration]:
        for in_place in (False, True):
            with nullcontext() if self._strict else suppress(InputError):
                if state := load_state(notes, in_place=in_place, backups=False):
                    at_home = not state.elsewhere and notes.store.locate(state.source)
                    yield Migration(state, notes, notes.store if at_home else None)

    def _follow(self, home: Store, source: str, lead: str) -> None:
        if not has_scheme(lead):
            self._load(home, [lead])
            return
        opened, to = self._pace.retry(partial(home.destination, lead, write=self._write))
        # An embedded store must not be open twice.
        there = next((s for s in self._pace.stores if s.locate(to) == opened.locate(to)), opened)
        if opened not in self._pace.stores:
            self._stack.enter_context(opened)
            self._pace.stores += [opened] if there is opened else []
        self._claim(home, source, self._load(there, [to] if to else self._pace.retry(there.noted)))

    def _claim(self, home: Store, source: str, migrations: list[Migration]) -> None:
        """A state does not say which other store it came from, but the way that led to it does."""
        for each in migrations:
            if each.state.elsewhere and each.state.source == source and each.there is not home:
                each.home = each.home or home


def choose(migrations: list[Migration], *, undoing: bool) -> Migration | None:
    """Without --to: the unfinished migration, or else the latest. Abandoned ones do not count."""
    left = [one for one in migrations if not any(_hides(m, one, undoing) for m in migrations)]
    unfinished = [each for each in left if each.state.phase not in AT_REST]
    if len(unfinished) > 1:
        raise _ask("several migrations are under way", unfinished)
    chosen = max(unfinished or left, key=lambda each: each.state.updated, default=None)
    switched = [each for each in left if each.state.phase in SWITCHED]
    if undoing and chosen and switched and chosen.state.is_idle_copy:
        raise _ask("one migration is cut over, and another is not", [chosen, *switched])
    return chosen


def _hides(other: Migration, one: Migration, undoing: bool) -> bool:
    """Whether `other` has overtaken `one`, a copy of the same source."""
    ours, theirs = one.state, other.state
    if ours.in_place or ours.phase in SWITCHED or other is one or other.source != one.source:
        return False
    if ours.phase not in BEFORE_SWITCH:
        return theirs.phase in SWITCHED and not theirs.in_place
    if undoing:
        return not theirs.is_idle_copy
    return theirs.phase in SWITCHED and theirs.updated > ours.updated


def _ask(problem: str, migrations: list[Migration]) -> InputError:
    targets = ", ".join(sorted({each.to for each in migrations}))
    return InputError(f"{problem}. Choose one with --to: {targets}")
