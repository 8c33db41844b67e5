"""Finding a migration from the names that the operator gives, and holding it open for one step."""

import errno
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from meanbit.adapters.contract import Collection, NotFound, Store
from meanbit.adapters.registry import has_scheme, open_store
from meanbit.core.checks import Floats
from meanbit.core.errors import CheckFailed, InputError, SpaceError
from meanbit.core.storage import StrPath
from meanbit.migrate.history.discover import Finder, Migration, Place, choose
from meanbit.migrate.history.lineage import Handover, Lineage
from meanbit.migrate.reports import OnProgress
from meanbit.migrate.runtime.pace import Pace
from meanbit.migrate.state.lock import Lock
from meanbit.migrate.state.notebook import Notebook
from meanbit.migrate.state.saved import (
    BEFORE_SWITCH,
    Phase,
    State,
    kept_queries,
    load_space,
    load_state,
    save_state,
)


class Session:
    """`home` is the source's store, and `there` the target's. Most often they are one."""

    def __init__(
        self,
        home: Store,
        name: str | None,
        vector: str | None,
        to: str | None,
        pace: Pace,
        finder: Finder,
    ) -> None:
        self.home = self.there = home
        self.address, self.shown_target, self._finder = home.address, "", finder
        self.name, self.vector, self.given_to, self.pace = name, vector, to, pace
        self.to, self.in_place = "", False
        self.saved: State | None = None
        self.queries_file: str | None = None
        self._named: Collection | None = None

    @property
    def notes(self) -> Notebook:
        return Notebook(self.there, self.to, self.pace)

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

    def update(self, **changes: Any) -> None:
        self.saved = save_state(self.notes, replace(self.state, **changes))

    def named(self) -> Collection:
        """The collection that the operator's name means now."""
        if self._named is None:
            self._named = self.pace.retry(partial(self.home.open, self.name, self.vector))
        return self._named

    def source(self) -> Collection:
        """The source, opened afresh. After a rollback it may be a restored copy."""
        state = self.state
        identity = state.restored or state.source
        named, self._named = self._named, None
        if named and (named.identity, named.vector) == (identity, state.vector):
            return named
        return self.pace.retry(partial(self.home.reopen, identity, state.vector))

    def target(self) -> Collection:
        """The target, opened afresh. In place, the source as seen through the new Space."""
        state = self.state
        if state.in_place:
            source, space = self.source(), load_space(self.notes, state.fingerprint)
            if not source.carries(state.fingerprint):
                raise NotFound(
                    f"{source.name} no longer has the vector that this migration added, so it was "
                    f"replaced or rebuilt. To start again: {self.command('migrate')}"
                )
            return self.pace.retry(lambda: self.there.extend(source, state.layout, space))
        target = self.pace.retry(partial(self.there.reopen, state.target, state.vector))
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
        state = self.state
        identity = self.lineage(strict=False).stand_in(*self._ends()).identity
        return self.pace.retry(partial(self.there.reopen, identity, state.vector))

    def if_present(self, opener: Callable[[], Collection]) -> Collection | None:
        """`source` or `target`, or None if the operator has deleted it."""
        try:
            return opener()
        except NotFound:
            return None

    def lineage(self, source: str | None = None, *, strict: bool = True) -> Lineage:
        """The linked migrations, read afresh. Damaged state stops only a `strict` reader."""
        source = source or self.state.source
        return Lineage(self._finder.around(self.home, source, self.there, self.to, strict=strict))

    def handover(self, source: str, *, strict: bool = True) -> Handover | None:
        """What took the writes from this collection of the source's store. None if it is live."""
        return self.lineage(source, strict=strict).handover(Place.of(self.home, source))

    def onward(self, *, strict: bool = True) -> list[Handover]:
        """How later migrations have handed on the target's writes."""
        if self.saved is None or self.saved.in_place:
            return []
        return self.lineage(strict=strict).onward(*self._ends())

    def queries_behind(self, upgraded: Collection) -> Floats | None:
        """The real queries that were kept by the migration which made this collection."""
        place = Place.of(self.home, upgraded.identity)
        linked = self._finder.around(self.home, upgraded.identity, strict=False)
        kept = (kept_queries(each.notes) for each in linked if each.target == place)
        return next((queries for queries in kept if queries is not None), None)

    def _ends(self) -> tuple[Place, Place]:
        return Place.of(self.home, self.state.source), Place.of(self.there, self.state.target)

    def of(self, migration: Migration) -> "Session":
        """A session on a linked migration."""
        state, home = migration.state, migration.home
        other = Session(home or migration.there, None, state.vector, None, self.pace, self._finder)
        other.address = home.locate(state.source) if home else "SOURCE"
        other._adopt(migration)
        return other

    def signpost(self) -> list[str]:
        """Let commands on the source find this migration. Returns a notice if they will not."""
        state = self.state
        if self.pace.retry(partial(self.home.signpost, state.source, self.there, self.to)):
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
            home = migration.home if state.elsewhere else migration.there
            if home is not self.home or self.vector not in (None, state.vector):
                return False
            target = "" if state.elsewhere else state.target
            return (
                identity in (state.source, target, state.restored or "")
                or self.name in (state.name, state.alias or "")
                or (identity is None and self.name is None)
            )

        finder = self._finder
        found = finder.around(self.home, identity) if identity else finder.noted(self.home)
        meant = list(filter(is_meant, found))
        if identity is None and len({each.state.name for each in meant}) != 1:
            self.named()
        if chosen := choose(meant, undoing=undoing):
            self._adopt(chosen)

    def _adopt(self, migration: Migration) -> None:
        self.saved, self.there = migration.state, migration.there
        self.to, self.in_place = migration.notes.to, migration.state.in_place
        self.shown_target = migration.to
        if migration.state.elsewhere:
            self.given_to = migration.to

    def aim(self, to: str, *, in_place: bool = False) -> None:
        self.to, self.in_place = to, in_place
        self.shown_target = to if self.there is self.home else self.there.address
        self.saved = load_state(self.notes, in_place=in_place)

    def check_ownership(self) -> None:
        """Refuse a target that belongs to the migration of another collection."""
        state = self.saved
        if state is None or self.name in (state.name, state.alias or ""):
            return
        # By now the store has two collections, so the target alone must say which is meant.
        if self.name is None and self.if_present(self.named) is None:
            self.name = state.name
            return
        if self.named().identity not in (state.source, state.target, state.restored):
            raise InputError(
                f"the target {self.to} is taken by the migration of {state.name}. "
                "Choose another with --to"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the migration's lock. What was read before it must still be true."""
        with Lock(Notebook(self.there, self.to, Pace(self.there))) as lock:
            self.pace.guard = lock.keep
            try:
                if load_state(self.notes, in_place=self.in_place) != self.saved:
                    raise CheckFailed(
                        f"another run has just worked on the migration to {self.to}. "
                        "Check its status, and run this again if it is still needed"
                    )
                yield
            finally:
                self.pace.guard = None

    def command(self, verb: str, *flags: str) -> str:
        """A command line for this migration."""
        state = self.saved
        words = ["meanbit", verb, self.address]
        # A file's name is its identity and its address. Other collections need naming.
        name = self.name or (state.name if state else self.named().name)
        if self.name or not (os.path.isabs(name) or " " in name):
            words += ["-c", name]
        if self.vector:
            words += ["--vector", self.vector]
        if state and verb == "migrate":
            words += ["--scores", state.layout.scores, *["--in-place"] * state.in_place]
        if state and not state.in_place:
            words += ["--to", self.given_to or state.to]
        if self.queries_file and verb not in ("status", "rollback"):
            flags = (*flags, "--queries", self.queries_file)
        return shlex.join([*words, *flags])

    def next_step(self) -> str:
        if self.saved is None:
            return f"Compare the options: {self.command('plan')}"
        match self.saved.phase:
            case Phase.COPYING:
                return f"Resume the copy: {self.command('migrate')}"
            case Phase.COPIED:
                commands = " && ".join(map(self.command, ("verify", "cutover")))
                return f"Check it, then switch: {commands}"
            case Phase.CUTTING_OVER:
                return f"Finish the switch: {self.command('cutover')}"
            case Phase.CUT_OVER if self.saved.in_place:
                return f"Nothing is left to do. To undo it: {self.command('rollback')}"
            case Phase.CUT_OVER:
                return (
                    "When every application has moved, recover any late writes to the source: "
                    f"{self.command('cutover')}"
                )
            case Phase.ROLLING_BACK:
                return f"Finish the rollback: {self.command('rollback')}"
            case Phase.ROLLED_BACK if self.saved.restored not in (None, self.saved.source):
                return "To try again, migrate the restored copy to a new target."
            case Phase.ROLLED_BACK:
                return f"To try again: {self.command('migrate')}"


def _refuse_other_kind(home: Store, to: str) -> None:
    scheme, colon, _ = to.partition(":")
    if colon and scheme.isalpha() and scheme != home.scheme:
        # The rest is not repeated, since a URL can hold a password.
        raise InputError(
            f"--to {scheme}:... names another store, and meanbit cannot copy this source there. "
            "Give a collection's name in the source's store or, for a file, a path"
        )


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
    progress: OnProgress = None,
    max_rate: float | None = None,
) -> Iterator[Session]:
    given = None if to is None else os.fsdecode(to)
    if given == "":
        raise InputError("--to is empty. Give the target's name")
    pace = Pace(progress=progress, max_rate=max_rate)
    write_home = write_source or (write and not has_scheme(given or ""))
    try:
        with ExitStack() as stack:
            home = stack.enter_context(open_store(store, write=write_home))
            pace.stores.append(home)
            session = Session(home, name, vector, given, pace, Finder(pace, stack, write=write))
            if isinstance(queries, str | os.PathLike):
                session.queries_file = os.fsdecode(queries)
            if given is not None:
                _refuse_other_kind(home, given)
                session.there, there_name = pace.retry(lambda: home.destination(given, write=write))
                if session.there is not home:
                    pace.stores.append(stack.enter_context(session.there))
                # An address is shown as its store gives it, without secrets.
                if has_scheme(given):
                    session.given_to = (
                        there_name if session.there is home else session.there.address
                    )
                session.aim(there_name or name or session.named().name)
                session.check_ownership()
            elif search:
                session.find(undoing=undoing)
            yield session
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise CheckFailed(
            "the disk is full. Free some space and run the same command, and it will resume"
        ) from error
