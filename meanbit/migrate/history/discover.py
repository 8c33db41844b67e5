"""Reading the migrations that concern a collection, in whichever store their state is kept."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from meanbit.adapters import signposts
from meanbit.adapters.contract import Store
from meanbit.adapters.registry import has_scheme, open_target
from meanbit.core.errors import InputError
from meanbit.migrate.history.lineage import Link, Place
from meanbit.migrate.records import baseline
from meanbit.migrate.runtime.pace import Pace
from meanbit.migrate.runtime.retrying import bare, retrying
from meanbit.migrate.state.commands import Commands
from meanbit.migrate.state.notebook import Notebook
from meanbit.migrate.state.saved import State, created_at, load_state


@dataclass(eq=False)
class Migration:
    """A migration's state, and the stores at its two ends."""

    state: State
    notes: Notebook
    source_store: Store | None
    """None if it is not known, or if the source was only in memory."""

    def link(self) -> Link:
        """Its places and commands, which take no reading."""
        state, home, there = self.state, self.source_store, self.notes.store
        target = place_of(there, state.target)

        def at_home(identity: str) -> Place:
            return place_of(home, identity) if home else Place(f"the source of {target}", identity)

        source = at_home(state.source)
        beside_target = state.restored and not state.elsewhere
        restored = state.restored or state.source
        to = place_of(there, state.to).address if state.elsewhere else state.to
        name = state.name if there.names_collections else None
        commands = Commands(source.address if home else "SOURCE", name, state, to, state.vector)
        back = place_of(there, restored) if beside_target else at_home(restored)
        return Link(state, source, target, back, to, commands)

    def read(self) -> Link:
        """`link`, with what has become of its collections."""
        state, notes, home = self.state, self.notes, self.source_store
        if state.in_place or not state.target:
            return self.link()
        return replace(
            self.link(),
            created=created_at(notes),
            was_cut_over=state.is_idle_copy and baseline.is_saved(notes),
            target_exists=notes.store.exists(notes.to) or notes.store.exists(state.target),
            restored_exists=home.exists(state.restored or state.source) if home else None,
        )


class Finder:
    """Other stores that it has to open stay open until `stack` closes."""

    def __init__(self, pace: Pace, stack: ExitStack, *, write: bool) -> None:
        self._pace, self._stack, self._write = pace, stack, write
        self._stores: list[Store] = []
        self._found: dict[tuple[Store, str], list[Migration]] = {}
        self.damage: InputError | None = None
        """What kept the last search from reading some state, which it then left out."""

    def destination(self, store: Store, to: str) -> tuple[Store, str]:
        """`store.destination`, but an embedded store must not be open twice."""
        if has_scheme(to) and not to.startswith(f"{store.scheme}:"):
            opened, name = open_target(to, write=self._write)
            opened = retrying(opened, self._pace)
        else:
            opened, name = store.destination(to, write=self._write)
        if opened is store:
            return store, name
        self._stack.enter_context(bare(opened))
        address = place_of(opened, name).address
        known = (each for each in (store, *self._stores) if place_of(each, name).address == address)
        if (same := next(known, None)) is None:
            self._stores.append(opened)
        return same or opened, name

    def listed(self, store: Store) -> list[Migration]:
        """Every migration that this store lists."""
        self._found, self.damage = {}, None
        self._stores += [] if store in self._stores else [store]
        return self._load(store, store.notes.targets())

    def around(self, home: Store, source: str, own: Notebook | None = None) -> list[Migration]:
        """Those that either store lists, and all that a chain of migrations links to `source`."""
        self.listed(home)
        seen, queue = set(), [(home, source)]
        if own is not None:
            self._claim(home, source, self._load(own.store, [own.to, *own.store.notes.targets()]))
        while queue:
            store, identity = queue.pop()
            if (place := place_of(store, identity)) in seen:
                continue
            seen.add(place)
            self._load(store, store.notes.targets(identity))
            for address in signposts.follow(store, identity):
                there, to = self.destination(store, address)
                self._claim(
                    store, identity, self._load(there, [to] if to else there.notes.targets())
                )
            for each in self._all():
                link, state = each.link(), each.state
                if place in (link.source, link.target, link.restored):
                    queue += [(each.notes.store, state.target)] if state.target else []
                    ends = filter(None, (state.source, state.restored))
                    queue += [(each.source_store, end) for end in ends] if each.source_store else []
        return self._all()

    def _all(self) -> list[Migration]:
        return [each for found in self._found.values() for each in found]

    def _load(self, store: Store, names: Iterable[str]) -> list[Migration]:
        loaded = []
        for to in names:
            if (store, to) not in self._found:
                notes = Notebook(store, to, self._pace)
                both = (self._read(notes, in_place) for in_place in (False, True))
                self._found[store, to] = list(filter(None, both))
            loaded += self._found[store, to]
        return loaded

    def _read(self, notes: Notebook, in_place: bool) -> Migration | None:
        try:
            state = load_state(notes, in_place=in_place, backups=False)
        except InputError as error:
            self.damage, state = self.damage or error, None
        if state is None:
            return None
        store = notes.store
        # One index in memory cannot be told from another, as collections with names can.
        known = store.names_collections or place_of(store, state.source).address
        return Migration(state, notes, store if known and not state.elsewhere else None)

    def _claim(self, home: Store, source: str, migrations: list[Migration]) -> None:
        """A state does not say which other store it came from, but the way that led to it does."""
        for each in migrations:
            if (
                each.state.elsewhere
                and each.state.source == source
                and each.notes.store is not home
            ):
                each.source_store = each.source_store or home


def place_of(store: Store, identity: str) -> Place:
    """The same wherever it is asked. Its address is empty for a collection in memory."""
    path = store.folders and store.folders.path_of(identity)
    return Place(
        store.folders.address_of(path) if store.folders and path else store.address, identity
    )
