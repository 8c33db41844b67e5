"""`finish`: end a collection's migrations for good, and remove what only the way back needs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from meanbit.adapters.contract import Collection, Store
from meanbit.core.errors import CheckFailed, InputError
from meanbit.core.storage import StrPath
from meanbit.migrate.history.lineage import Lineage, Link
from meanbit.migrate.records import baseline
from meanbit.migrate.records.merge import merge
from meanbit.migrate.reports import Finish, OnProgress, Refused
from meanbit.migrate.state import lock
from meanbit.migrate.state.commands import Step
from meanbit.migrate.state.saved import AT_REST, Phase, drop_space, drop_state, keep_queries
from meanbit.migrate.state.session import Session, if_present, open_session

_NO_WAY_BACK = "`rollback` will no longer work, and late writes will no longer be recovered."


class _Leftover(NamedTuple):
    what: str
    remove: Callable[[], None]


def finish(
    store: Any,
    collection: str | None = None,
    *,
    yes: bool = False,
    to: StrPath | None = None,
    vector: str | None = None,
    allow_pickle: bool = False,
    progress: OnProgress = None,
) -> Finish:
    """List what can be removed and what that gives up. With `yes`, remove it.

    It raises `Refused` if a collection that no longer serves has writes which the live one lacks.
    A source file or shard is never removed, nor a source in another store.
    """
    options: dict[str, Any] = {"write": yes, "allow_pickle": allow_pickle, "progress": progress}
    with open_session(store, collection, vector, to, **options) as session:
        lineage = session.lineage()
        links = lineage.linked_to(session.link) if session.saved else []
        if session.saved and session.saved.phase not in AT_REST:
            raise CheckFailed(
                f"this migration is {session.saved.phase}. {session.commands.next_step()}"
            )
        for link in links:
            if not (link.state.is_idle_copy or link.state.phase in AT_REST):
                raise CheckFailed(
                    f"the migration to {link.to} is {link.state.phase}. {link.commands.next_step()}"
                )
        name, again = (session.saved or session.named()).name, session.commands("finish", yes=True)
        live, removed, given_up = _live(session), list[str](), list[str]()
        ended = [(link, session.of(link)) for link in links if link.state.phase in AT_REST]
        for link, each in ended:
            if leftovers := _end(each, link, lineage, yes):
                removed, given_up = removed + leftovers, [_NO_WAY_BACK]
        if live and live.spare:
            removed.append(live.spare.what)
            given_up.append(live.spare.given_up)
            if yes:
                live.spare.drop()
        step = (
            Step.of("To remove these", again) if removed and not yes else "Nothing is left to do."
        )
        return Finish(name, yes, removed, given_up, step)


def _live(session: Session) -> Collection | None:
    state = session.saved
    if state is None:
        return session.named()
    back = state.in_place or state.phase == Phase.ROLLED_BACK
    return if_present(session.source if back else session.target_as_it_is)


def _end(session: Session, link: Link, lineage: Lineage, yes: bool) -> list[str]:
    """What one migration has left. The oldest must go first, while its target is still there."""
    state, notes = session.state, session.notes
    if not state.finished:
        leftovers = list(_leftovers(session, link, lineage))
        listed = [
            *(each.what for each in leftovers),
            f"the saved state of the migration to {link.to}",
        ]
        if not yes:
            _refuse_late_writes(session)
            return listed
        with session.locked():
            _refuse_late_writes(session)
            for each in leftovers:
                each.remove()
            session.update(finished=True)
    else:
        listed = []
    if yes:
        baseline.forget(notes)
        keep_queries(notes, None)
        for fingerprint in filter(None, (state.fingerprint, state.previous_fingerprint)):
            drop_space(notes, fingerprint)
        lock.forget(notes)
        if not session.target_store.notes.are_needed(state.move):
            drop_state(notes, state)
    return listed


def _refuse_late_writes(session: Session) -> None:
    back = session.state.phase == Phase.ROLLED_BACK
    if not session.state.in_place and (found := merge(session, back=back, write=False).differences):
        recover = session.commands("rollback" if back else "cutover")
        raise Refused(f"not finished: {found[0].detail}. Recover them with: {recover}", found)


def _leftovers(session: Session, link: Link, lineage: Lineage) -> Iterator[_Leftover]:
    state, store = session.state, session.target_store
    if state.in_place:
        return
    back = state.phase == Phase.ROLLED_BACK
    # A collection that nothing has taken the writes from is live, whatever this migration says.
    if lineage.handover(link.target if back else link.source) and (back or not state.elsewhere):
        yield from _removable(store, state.target if back else state.source, is_target=back)
    elif not back and not state.elsewhere and not link.target_exists:
        raise InputError(
            f"{link.to} has been deleted, so {state.name} is all that is left. Keep it"
        )
    for interim in store.renames.set_aside(state.move, empty=True) if store.renames else ():
        yield from _removable(store, interim.identity, is_target=False)


def _removable(store: Store, identity: str, *, is_target: bool) -> Iterator[_Leftover]:
    if store.removal and (what := store.removal.describe(identity, is_target=is_target)):
        yield _Leftover(what, partial(store.removal.remove, identity))
