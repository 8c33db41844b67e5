"""`verify` and `status`. Neither writes."""

from typing import Any

from meanbit.adapters.contract import Collection
from meanbit.core.errors import CheckFailed, InputError
from meanbit.core.storage import StrPath
from meanbit.core.tuning import check_recall
from meanbit.migrate import checking
from meanbit.migrate.inspection import refit_command
from meanbit.migrate.lock import is_held
from meanbit.migrate.merging import merge
from meanbit.migrate.reports import OnProgress, Status, Verification
from meanbit.migrate.session import Session, open_session
from meanbit.migrate.state import BEFORE_SWITCH, UNDOING, Phase, kept_queries

DEFAULT_RECALL = 0.95


def verify(
    store: Any,
    collection: str | None = None,
    *,
    to: StrPath | None = None,
    vector: str | None = None,
    queries: Any = None,
    recall: float | None = None,
    max_rate: float | None = None,
    progress: OnProgress = None,
) -> Verification:
    """Compare every record and setting, recompute our encoding, and measure recall.

    After a switch the sides may rightly differ, so it looks for writes left on the idle side.
    `recall` defaults to the migration's own target.
    """
    with open_session(
        store, collection, vector, to, queries=queries, progress=progress, max_rate=max_rate
    ) as session:
        state = session.saved
        goal = check_recall(
            (state.recall if state else DEFAULT_RECALL) if recall is None else recall
        )
        if state is not None and queries is None:
            queries = kept_queries(session.notes)
        if state is None or (state.in_place and state.phase == Phase.ROLLED_BACK):
            alone = session.named()
            if to is not None or alone.space is None:
                raise InputError(
                    f"{session.state.name} is not upgraded, so there is nothing to verify"
                )
            names = (alone.name, alone.name)
            outcome = _alone(session, alone, queries, goal)
        else:
            names = (state.name, session.shown_target)
            outcome = _migration(session, queries, goal)
        return Verification(
            *names,
            ok=not outcome.differences,
            rows=outcome.rows,
            differences=outcome.differences,
            recall=outcome.recall,
            recall_target=goal,
            notices=outcome.notices,
            next_step=_after(session, outcome),
        )


def _alone(session: Session, upgraded: Collection, queries: Any, goal: float) -> checking.Outcome:
    examiner = checking.examiner_for(upgraded, upgraded, queries, session.pace)
    outcome = checking.check_upgraded(upgraded, session.pace, examiner)
    checking.check_recall_met(outcome, examiner, goal, queries, session.command("tune"))
    return outcome


def _migration(session: Session, queries: Any, goal: float) -> checking.Outcome:
    state, pace = session.state, session.pace
    if not state.target or (state.in_place and state.phase == Phase.ROLLING_BACK):
        raise CheckFailed(f"this migration is still {state.phase}. {session.next_step()}")
    if state.in_place:
        return _alone(session, session.target(), queries, goal)
    if state.phase in BEFORE_SWITCH:
        source, target = session.source(), session.target()
        examiner = checking.examiner_for(target, source, queries, pace)
        outcome = checking.check_copy(source, target, pace, examiner)
        checking.check_recall_met(outcome, examiner, goal, queries, session.command("tune"))
        return outcome
    back = state.phase in UNDOING
    if back:
        outcome = checking.Outcome(pace.retry(session.source().count))
    elif (target := session.target_as_it_is()).space is None:
        outcome = checking.Outcome(pace.retry(target.count))
        outcome.notices.append("The target is no longer upgraded, so recall was not measured.")
    else:
        outcome = _alone(session, target, queries, goal)
        outcome.notices += checking.lossy_notices(session.if_present(session.source))
    merged = merge(session, back=back, write=False)
    outcome.differences += merged.differences
    outcome.notices += merged.notices
    return outcome


def _after(session: Session, outcome: checking.Outcome) -> str:
    state, kinds = session.saved, {difference.kind for difference in outcome.differences}
    phase = state.phase if state else None
    if not kinds:
        if phase == Phase.COPIED:
            return f"Switch: {session.command('cutover')}"
        return session.next_step() if state else "Nothing is left to do."
    if kinds == {"recall"}:
        return f"Raise the recall: {session.command('tune')}"
    if state is None:
        alone = session.named()
        assert alone.layout is not None
        return f"Rebuild our encoding: {refit_command(session.home, alone, alone.layout)}"
    if state.in_place or phase in BEFORE_SWITCH:
        return f"Repair it: {session.command('migrate')}"
    if kinds.isdisjoint({"late write", "conflict"}):
        return "Rebuild our encoding by migrating the live collection to a new target."
    verb = "rollback" if phase in UNDOING else "cutover"
    return f"Settle any conflicts, and recover the late writes: {session.command(verb)}"


def _has_lost_our_vector(session: Session) -> bool:
    state = session.state
    if not state.in_place or not state.target or state.phase in UNDOING:
        return False
    source = session.if_present(session.source)
    return source is not None and not source.carries(state.fingerprint)


def status(
    store: Any,
    collection: str | None = None,
    *,
    to: StrPath | None = None,
    vector: str | None = None,
    progress: OnProgress = None,
) -> Status:
    """Where a migration stands, and what comes next."""
    with open_session(store, collection, vector, to, progress=progress) as session:

        def rows(found: Collection | None) -> int | None:
            return None if found is None else session.pace.retry(found.count)

        state = session.saved
        if state is None:
            source = session.named()
            return Status(
                source=source.name,
                target=None,
                phase="not started",
                running=bool(session.to) and is_held(session.notes),
                source_rows=rows(source),
                target_rows=None,
                layout=source.layout,
                fingerprint=source.space.fingerprint if source.space else None,
                updated=None,
                next_step=session.next_step(),
            )
        running = is_held(session.notes)
        copied = state.target and not state.in_place
        source_rows = rows(session.if_present(session.source))
        target = session.target if state.is_idle_copy else session.target_as_it_is
        target_rows = rows(session.if_present(target)) if copied else None
        next_step = "Wait for the run to end." if running else session.next_step()
        if copied and target_rows is None:
            next_step = f"The target has been deleted. To start again: {session.command('migrate')}"
        elif _has_lost_our_vector(session):
            next_step = f"Our vector is gone from it. To start again: {session.command('migrate')}"
        elif source_rows is None and state.phase == Phase.CUT_OVER:
            next_step = "The source has been deleted, so nothing is left to do."
        return Status(
            source=state.name,
            target=session.shown_target,
            phase=state.phase.value,
            running=running,
            source_rows=source_rows,
            target_rows=target_rows,
            layout=state.layout,
            fingerprint=state.fingerprint,
            updated=state.updated,
            next_step=next_step,
        )
