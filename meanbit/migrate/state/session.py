"""Finding a migration from the names that the operator gives, and holding it open for one step."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from meanbit.adapters import signposts
from meanbit.adapters.contract import Collection, NotFound, Store
from meanbit.adapters.contract.portable import Shape
from meanbit.adapters.registry import as_target, has_scheme, open_store
from meanbit.core.checks import Floats
from meanbit.core.errors import CheckFailed, InputError, SpaceError
from meanbit.core.space.space import Space
from meanbit.core.storage import StrPath
from meanbit.migrate.history.choice import choose
from meanbit.migrate.history.discover import Finder, Migration, place_of
from meanbit.migrate.history.lineage import Lineage, Link
from meanbit.migrate.records.moved import Moved
from meanbit.migrate.reports import OnProgress
from meanbit.migrate.runtime.pace import Pace
from meanbit.migrate.runtime.retrying import bare, retried, retrying
from meanbit.migrate.state.commands import Commands
from meanbit.migrate.state.lock import Lock
from meanbit.migrate.state.notebook import Notebook
from meanbit.migrate.state.saved import (
    BEFORE_SWITCH,
    State,
    kept_queries,
    load_space,
    load_state,
    save_state,
)
from meanbit.migrate.study.questions import Questions


class Session:
    """Most often the source's store and the target's are one. Calls on both are retried."""

    def __init__(
        self, store: Store, name: str | None, vector: str | None, pace: Pace, finder: Finder
    ) -> None:
        self.source_store = self.target_store = store
        self.name, self.vector, self.pace, self._finder = name, vector, pace, finder
        self.given_to: str | None = None
        self.to, self.shown_target, self.in_place = "", "", False
        self.saved: State | None = None
        self.query_flags: dict[str, object] = {}
        self.allow_pickle = False
        self._shown_name: str | None = None
        self._address = store.address
        self._named: Collection | None = None
        self._linked: dict[Link, Migration] | None = None
        self._damage: InputError | None = None

    @property
    def notes(self) -> Notebook:
        return Notebook(self.target_store, self.to, self.pace)

    @property
    def state(self) -> State:
        if self.saved is None:
            if self.given_to:
                raise InputError(f"nothing has been migrated to {self.to}. Run migrate first")
            raise InputError(
                f"no migration of {self.named().name} was found. Run migrate first, "
                "or give its target with --to"
            )
        return self.saved

    @property
    def commands(self) -> Commands:
        name = self.name
        if name is None and self.source_store.names_collections:
            name = (self.saved or self.named()).name
        flags = self.vector, self.query_flags, self.allow_pickle
        return Commands(self._address, name or self._shown_name, self.saved, self.given_to, *flags)

    @property
    def is_move(self) -> bool:
        """Whether the target is in another backend."""
        return self.source_store.dialect is not self.target_store.dialect

    def outgoing(self, source: Collection, shape: Shape | None) -> Collection:
        """The source as the target is to hold it."""
        given, wanted = self.source_store.dialect, self.target_store.dialect
        if given is wanted or given is None or wanted is None:
            return source
        whole = self.source_store.with_documents(
            bare(source), create=False, allow_pickle=self.allow_pickle
        )
        return retried(Moved(bare(whole), given, wanted, shape), self.pace)

    def incoming(self, target: Collection) -> Collection:
        shape = self.state.shape
        if shape is None or not shape.documents:
            return target
        return self.target_store.with_documents(bare(target), create=True, allow_pickle=False)

    @property
    def link(self) -> Link:
        """This migration, as the rules of `history` take it."""
        own = Migration(self.state, self.notes, self.source_store)
        return replace(own.link(), commands=self.commands)

    def update(self, **changes: Any) -> None:
        self.saved = save_state(self.notes, replace(self.state, **changes))
        self._linked = None

    def named(self) -> Collection:
        """The collection that the operator's name means now."""
        if self._named is None:
            self._named = self.source_store.open(self.name, self.vector)
        return self._named

    def source(self) -> Collection:
        """The source, opened afresh. After a rollback it may be a restored copy."""
        state = self.state
        identity = state.restored or state.source
        named, self._named = self._named, None
        if not (named and (named.identity, named.vector) == (identity, state.vector)):
            named = self.source_store.open(identity, state.vector)
        return self.outgoing(named, state.shape)

    def target(self) -> Collection:
        """The target, opened afresh. In place, the source as seen through the new Space."""
        state = self.state
        if state.in_place:
            source, space = self.source(), load_space(self.notes, state.fingerprint)
            if not (source.in_place and source.in_place.carries(state.fingerprint)):
                raise NotFound(
                    f"{source.name} no longer has the vector that this migration added, so it was "
                    f"replaced or rebuilt. To start again: {self.commands('migrate')}"
                )
            return extended(source, space)
        target = self._open_target(state.target)
        ours = target.space is not None and (
            target.space.fingerprint == state.fingerprint
            or (state.phase not in BEFORE_SWITCH and load_state(self.notes, in_place=True))
        )
        if not ours:
            raise SpaceError(
                f"{target.name} no longer has the Space that this migration wrote, so it was "
                "replaced or migrated again. Use its own migration, or migrate to a new target"
            )
        return target

    def target_as_it_is(self) -> Collection:
        """A copy's target after the switch. Its records count, whatever became of its Space."""
        identity = self.lineage(strict=False).successor(self.link).identity
        return self._open_target(identity)

    def _open_target(self, identity: str) -> Collection:
        return self.incoming(
            self.target_store.open(identity, None if self.is_move else self.state.vector)
        )

    def refuse_if_finished(self) -> None:
        if self.state.finished:
            raise InputError(
                f"the migration to {self.to} has been finished, so there is no way back"
            )

    def lineage(self, *, strict: bool = True, afresh: bool = False) -> Lineage:
        """The linked migrations, read once for each state of this one.

        Damaged state stops only a `strict` reader.
        """
        if self._linked is None or afresh:
            source = self.saved.source if self.saved else self.named().identity
            found = self._finder.around(self.source_store, source, self.notes)
            self._linked, self._damage = {each.read(): each for each in found}, self._finder.damage
        if strict and self._damage:
            raise self._damage
        return Lineage(self._linked)

    def of(self, link: Link) -> "Session":
        """A session on a migration that `lineage` has given."""
        assert self._linked is not None
        migration = self._linked[link]
        if (link.state, migration.notes.store) == (self.saved, self.target_store):
            return self
        store = migration.source_store or migration.notes.store
        other = Session(store, None, link.state.vector, self.pace, self._finder)
        other._address = link.commands.store
        other._adopt(migration)
        return other

    def queries_behind(self, upgraded: Collection) -> Floats | None:
        """The real queries that were kept by the migration which made this collection."""
        place = place_of(self.source_store, upgraded.identity)
        linked = self._finder.around(self.source_store, upgraded.identity)
        kept = (kept_queries(each.notes) for each in linked if each.link().target == place)
        return next((queries for queries in kept if queries is not None), None)

    def signpost(self) -> list[str]:
        """Let commands on the source find this migration. Returns a notice if they will not."""
        if self.is_move:
            return []  # Its printed commands all name the target.
        if signposts.post(self.source_store, self.state.source, self.target_store, self.to):
            return []
        return [
            "This migration could not be noted beside the source, so always give --to. A cut-over "
            "of the same source to a target elsewhere will not be refused, and would lack the "
            "writes made to this one."
        ]

    def find(self, *, undoing: bool = False) -> None:
        """Without --to: the migration that the operator means."""
        try:
            identity = self.named().identity
        except InputError:
            # In the gap of a switch, no collection has the name.
            identity = None

        def is_meant(migration: Migration) -> bool:
            state = migration.state
            # A migration from another store is driven from that store.
            store = migration.source_store if state.elsewhere else migration.notes.store
            if store is not self.source_store or self.vector not in (None, state.vector):
                return False
            target = "" if state.elsewhere else state.target
            return (
                identity in (state.source, target, state.restored or "")
                or self.name in (state.name, state.alias or "")
                or (identity is None and self.name is None)
            )

        finder, store = self._finder, self.source_store
        found = finder.around(store, identity) if identity else finder.listed(store)
        if finder.damage:
            raise finder.damage
        meant = {each.link(): each for each in found if is_meant(each)}
        if identity is None and len({link.state.name for link in meant}) != 1:
            self.named()
        if chosen := choose(list(meant), undoing=undoing):
            self._adopt(meant[chosen])

    def _adopt(self, migration: Migration) -> None:
        self.saved, self.target_store = migration.state, migration.notes.store
        self.to, self.in_place = migration.notes.to, migration.state.in_place
        self.shown_target = migration.link().to
        if migration.state.elsewhere:
            self.given_to = self.shown_target

    def aim(self, to: str, *, in_place: bool = False) -> None:
        self.to, self.in_place = to, in_place
        at_home = self.target_store is self.source_store
        self.shown_target = to if at_home else self.target_store.address
        self.saved = load_state(self.notes, in_place=in_place)

    def aim_as_given(self, to: str) -> None:
        scheme, colon, _ = to.partition(":")
        if colon and scheme.isalpha() and not has_scheme(to):
            # The rest is not repeated, since a URL can hold a password.
            raise InputError(
                f"--to {scheme}:... is no kind of store that meanbit knows. Give a collection's "
                "name, a path, or an address that starts with chroma:, qdrant: or edge:"
            )
        self.target_store, name = self._finder.destination(self.source_store, to)
        if not (name or self.source_store.names_collections) and (
            dialect := self.target_store.dialect
        ):
            # A file has no collections, so -c names the one that it becomes.
            self._shown_name, self.name = self.name, None
            stem = self.source_store.name_in_a_move(self.named())
            name = self._shown_name or dialect.collection_name(stem)
        if name := name or self.name or self.named().name:
            name = self.target_store.destination(name, write=False)[1] if self.is_move else name
        self.aim(name)
        # An address is shown as its store gives it, without secrets.
        self.given_to = self.shown_target if has_scheme(to) else to
        state = self.saved
        if state is None or self.name in (state.name, state.alias or ""):
            return
        # By now the store has two collections, so the target alone must say which is meant.
        if self.name is None and if_present(self.named) is None:
            self.name = state.name
        elif self.named().identity not in (state.source, state.target, state.restored):
            raise InputError(
                f"the target {self.to} is taken by the migration of {state.name}. "
                "Choose another with --to"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the migration's lock. What was read before it must still be true."""
        store = self.target_store
        with Lock(Notebook(store, self.to, Pace(bare(store)))) as lock:
            self.pace.guard, self._linked = lock.keep, None
            try:
                if load_state(self.notes, in_place=self.in_place) != self.saved:
                    raise CheckFailed(
                        f"another run has just worked on the migration to {self.to}. "
                        "Check its status, and run this again if it is still needed"
                    )
                yield
            finally:
                self.pace.guard = None


def if_present(opener: Callable[[], Collection]) -> Collection | None:
    """A session's source or target, or None if the operator has deleted it."""
    try:
        return opener()
    except NotFound:
        return None


def extended(source: Collection, space: Space, index: str | None = None) -> Collection:
    assert source.in_place is not None, "`migrate` refuses any other collection"
    return source.in_place.extend(space, index)


@contextmanager
def open_session(
    store: Any,
    name: str | None,
    vector: str | None,
    to: StrPath | None,
    *,
    write: bool = False,
    write_source: bool = False,
    search: bool = True,
    undoing: bool = False,
    queries: Any = None,
    allow_pickle: bool = False,
    progress: OnProgress = None,
    max_rate: float | None = None,
    workers: int = 1,
) -> Iterator[Session]:
    given = None if to is None else as_target(store, os.fsdecode(to))
    if given == "":
        raise InputError("--to is empty. Give the target's name")
    pace = Pace(progress=progress, max_rate=max_rate, workers=workers)
    write_source = write_source or (write and not has_scheme(given or ""))
    try:
        with ExitStack() as stack:
            opened = retrying(stack.enter_context(open_store(store, write=write_source)), pace)
            session = Session(opened, name, vector, pace, Finder(pace, stack, write=write))
            if isinstance(queries, str | os.PathLike):
                session.query_flags = {"queries": os.fsdecode(queries)}
            elif isinstance(queries, Questions):
                session.query_flags = queries.flags
            session.allow_pickle = allow_pickle
            if given is not None:
                session.aim_as_given(given)
            elif search:
                session.find(undoing=undoing)
            yield session
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise CheckFailed(
            "the disk is full. Free some space and run the same command, and it will resume"
        ) from error
