"""`verify`: compare every record and setting, and measure recall. It writes nothing."""

from typing import Any

from meanbit.adapters.contract import Collection
from meanbit.core.errors import CheckFailed, InputError
from meanbit.core.recall.effort import check_recall
from meanbit.core.storage import StrPath
from meanbit.migrate.commands.drift import refit_command
from meanbit.migrate.records import checks
from meanbit.migrate.records.merge import merge
from meanbit.migrate.reports import OnProgress, Verification
from meanbit.migrate.state.commands import Step
from meanbit.migrate.state.saved import BEFORE_SWITCH, UNDOING, Phase, kept_queries
from meanbit.migrate.state.session import Session, if_present, open_session
from meanbit.migrate.study.questions import Embed, as_queries

DEFAULT_RECALL = 0.95


def verify(
    store: Any,
    collection: str | None = None,
    *,
    to: StrPath | None = None,
    vector: str | None = None,
    queries: Any = None,
    model: str | None = None,
    embed: str | Embed | None = None,
    recall: float | None = None,
    allow_pickle: bool = False,
    max_rate: float | None = None,
    workers: int = 1,
    progress: OnProgress = None,
) -> Verification:
    """Compare every record and setting, recompute our encoding, and measure recall.

    After a switch the sides may rightly differ, so it looks for writes left on the idle side.
    `recall` defaults to the migration's own target. Differences are returned, with `ok` false, and
    not raised.
    """
    queries = as_queries(queries, model, embed)
    with open_session(
        store,
        collection,
        vector,
        to,
        queries=queries,
        allow_pickle=allow_pickle,
        progress=progress,
        max_rate=max_rate,
        workers=workers,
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


def _alone(session: Session, upgraded: Collection, queries: Any, goal: float) -> checks.Outcome:
    recall_meter = checks.recall_meter_for(upgraded, upgraded, queries, session.pace)
    outcome = checks.check_upgraded(upgraded, session.pace, recall_meter)
    checks.check_recall_met(outcome, recall_meter, goal, queries, session.commands("tune"))
    return outcome


def _migration(session: Session, queries: Any, goal: float) -> checks.Outcome:
    state, pace = session.state, session.pace
    if not state.target or (state.in_place and state.phase == Phase.ROLLING_BACK):
        raise CheckFailed(f"this migration is still {state.phase}. {session.commands.next_step()}")
    if state.in_place:
        return _alone(session, session.target(), queries, goal)
    if state.phase in BEFORE_SWITCH:
        source, target = session.source(), session.target()
        recall_meter = checks.recall_meter_for(target, source, queries, pace)
        outcome = checks.check_copy(source, target, pace, recall_meter)
        checks.check_recall_met(outcome, recall_meter, goal, queries, session.commands("tune"))
        return outcome
    if state.finished and state.phase == Phase.CUT_OVER:
        return _alone(session, session.target_as_it_is(), queries, goal)
    session.refuse_if_finished()
    back = state.phase in UNDOING
    if back:
        outcome = checks.Outcome(session.source().count())
    elif (target := session.target_as_it_is()).space is None:
        outcome = checks.Outcome(target.count())
        outcome.notices.append("The target is no longer upgraded, so recall was not measured.")
    else:
        outcome = _alone(session, target, queries, goal)
        outcome.notices += checks.lossy_notices(if_present(session.source))
    merged = merge(session, back=back, write=False)
    outcome.differences += merged.differences
    outcome.notices += merged.notices
    return outcome


def _after(session: Session, outcome: checks.Outcome) -> str:
    state, kinds = session.saved, {difference.kind for difference in outcome.differences}
    phase = state.phase if state else None
    if not kinds:
        if phase == Phase.COPIED:
            return Step.of("Switch", session.commands("cutover"))
        return session.commands.next_step() if state else "Nothing is left to do."
    if kinds == {"recall"}:
        return Step.of("Raise the recall", session.commands("tune"))
    if state is None:
        alone = session.named()
        assert alone.layout is not None
        return Step.of(
            "Rebuild our encoding", refit_command(session.source_store, alone, alone.layout)
        )
    if state.in_place or phase in BEFORE_SWITCH:
        return Step.of("Repair it", session.commands("migrate"))
    if kinds.isdisjoint({"late write", "conflict"}):
        return "Rebuild our encoding by migrating the live collection to a new target."
    verb = "rollback" if phase in UNDOING else "cutover"
    return Step.of("Settle any conflicts, and recover the late writes", session.commands(verb))
