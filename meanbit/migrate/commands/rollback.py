"""`rollback`: go back to the source, with the writes made since the cut-over."""

from typing import Any

from meanbit.core.checks import check_choice
from meanbit.core.errors import InputError
from meanbit.core.storage import StrPath
from meanbit.migrate.commands.cutover import POLICIES, switch_report
from meanbit.migrate.history import rules
from meanbit.migrate.records import transfer
from meanbit.migrate.records.merge import Merged, Policy, Suspicious, merge
from meanbit.migrate.reports import Changes, OnProgress, SwitchReport
from meanbit.migrate.state.saved import Phase, load_space
from meanbit.migrate.state.session import Session, extended, if_present, open_session


def rollback(
    store: Any,
    collection: str | None = None,
    *,
    to: StrPath | None = None,
    vector: str | None = None,
    changes: Policy = None,
    max_rate: float | None = None,
    progress: OnProgress = None,
) -> SwitchReport:
    """Go back to the source, with the writes made since the cut-over. The target is kept.

    Run it again to finish after a kill, or to recover writes that still reached the target.
    If most records have changed it stops, in case the target was emptied by mistake. Then give
    `changes="carry"`, or `"discard"` to leave all of the changes behind, conflicts included.
    """
    check_choice("changes", changes, POLICIES)
    with open_session(
        store,
        collection,
        vector,
        to,
        write=True,
        write_source=True,
        undoing=True,
        progress=progress,
        max_rate=max_rate,
    ) as session:
        state = session.state
        session.refuse_if_finished()
        if state.shape is not None:
            raise InputError(
                f"a move to another backend is one way. {state.name} is as it was, so point "
                "applications back at it. Writes made to the target since are not carried back"
            )
        if state.is_idle_copy:
            notice = (
                "Nothing was switched and the source is unchanged, so there is nothing to undo. "
                f"Delete {state.to} if you do not want it."
            )
            notices = [notice, *rules.notice_of_other_cutover(session.lineage(), session.link)]
            return switch_report(session, Changes(), Merged(), None, notices)
        caught_up, merged, told = Changes(), Merged(), []
        with session.locked():
            session.signpost()
            if state.phase != Phase.ROLLED_BACK:
                rules.before_rollback(session.lineage(), session.link)
                if not state.in_place and if_present(session.source) is None:
                    raise InputError("the source has been deleted, so there is no way back to it")
                session.update(phase=Phase.ROLLING_BACK)
                if state.in_place:
                    caught_up = _bring_back_previous(session)
                else:
                    try:
                        carried = merge(session, back=True, policy=changes)
                    except Suspicious:
                        session.update(phase=state.phase)  # Nothing has been written.
                        raise
                    caught_up, told = carried.changes, carried.notices
                told = [*session.target_store.switch_back(session.state.move), *told]
                session.update(phase=Phase.ROLLED_BACK)
            if not state.in_place:
                merged = merge(session, back=True, policy=changes)
                if session.state.restored not in (state.restored, state.source) and not told:
                    told = [f"The late writes are in {session.state.restored}. Use it from now on."]
        return switch_report(session, caught_up, merged, None, told)


def _bring_back_previous(session: Session) -> Changes:
    """A refit's cut-over dropped the older vector, so it is encoded again from the originals."""
    state, pace = session.state, session.pace
    if state.previous_fingerprint is None:
        return Changes()
    space = load_space(session.notes, state.previous_fingerprint)
    view = extended(session.source(), space, state.previous.index if state.previous else None)
    changes = transfer.fill(view, pace)
    view.flush(index=True)
    return changes
