"""`cutover`: catch up, verify, and send applications to the target."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from meanbit.adapters.contract import Move, Store
from meanbit.core.checks import check_choice
from meanbit.core.errors import CheckFailed, InputError
from meanbit.core.recall.effort import check_recall
from meanbit.core.storage import StrPath
from meanbit.migrate.history import rules
from meanbit.migrate.records import checks, transfer
from meanbit.migrate.records.baseline import Baseline
from meanbit.migrate.records.merge import Merged, Policy, merge
from meanbit.migrate.reports import Changes, OnProgress, Recall, Refused, SwitchReport
from meanbit.migrate.state.saved import Phase, kept_queries
from meanbit.migrate.state.session import Session, open_session
from meanbit.migrate.study.questions import Embed, as_queries

ROUNDS = 3
POLICIES = (None, "carry", "discard")


def cutover(
    store: Any,
    collection: str | None = None,
    *,
    to: StrPath | None = None,
    vector: str | None = None,
    alias: str | None = None,
    queries: Any = None,
    model: str | None = None,
    embed: str | Embed | None = None,
    recall: float | None = None,
    changes: Policy = None,
    allow_pickle: bool = False,
    max_rate: float | None = None,
    workers: int = 1,
    progress: OnProgress = None,
) -> SwitchReport:
    """Catch up, verify, and switch to the target. Raises `Refused` while anything differs.

    Run it again to finish after a kill, or to recover writes that still reached the source.
    `alias` names the alias to switch, where the backend has aliases. For `changes`, see `rollback`.
    """
    check_choice("changes", changes, POLICIES)
    queries = as_queries(queries, model, embed)
    with open_session(
        store,
        collection,
        vector,
        to,
        write=True,
        queries=queries,
        allow_pickle=allow_pickle,
        progress=progress,
        max_rate=max_rate,
        workers=workers,
    ) as session:
        state = session.state
        session.refuse_if_finished()
        goal = check_recall(state.recall if recall is None else recall)
        if state.phase not in (Phase.COPIED, Phase.CUTTING_OVER, Phase.CUT_OVER):
            raise CheckFailed(f"this migration is {state.phase}. {session.commands.next_step()}")
        if alias is not None and state.phase != Phase.COPIED and alias != state.alias:
            raise InputError("the switch has been made under another name. Leave --alias out")
        caught_up, outcome, told = Changes(), checks.Outcome(), []
        with session.locked():
            later = []
            if state.phase == Phase.CUT_OVER:
                later = list(map(session.of, rules.later_cutovers(session.lineage(), session.link)))
            unposted = session.signpost()
            if state.phase == Phase.COPIED:
                guard = partial(
                    rules.before_cutover, own=session.link, discard=changes == "discard"
                )
                guard(session.lineage())
                move = replace(state.move, alias=alias or state.alias)
                _check_alias(session.target_store, move)
                queries = kept_queries(session.notes) if queries is None else queries
                caught_up, outcome = _make_equal(session, queries, goal)
                guard(session.lineage(afresh=True))  # Catching up may have taken hours.
                session.update(phase=Phase.CUTTING_OVER, alias=move.alias)
            elif state.phase == Phase.CUTTING_OVER and not state.in_place:
                # The switch may not have happened, and the source may have run on for hours.
                session.target()  # Refuses a target that has lost its Space.
                caught_up = merge(session, back=False, policy=changes).changes
            elif state.in_place:
                session.target()  # Refuses a collection that has lost our vector.
            if state.phase != Phase.CUT_OVER:
                told = session.target_store.switch(session.state.move)
                session.update(phase=Phase.CUT_OVER)
            merged = Merged() if state.in_place else merge(session, back=False, policy=changes)
            if changes == "discard" and session.target_store.folders:
                session.target_store.folders.discarded(session.state.move)
        for each in later:
            merged = _pass_on(each, merged, changes)
        notices = [*told, *unposted, *outcome.notices]
        return switch_report(session, caught_up, merged, outcome.recall, notices)


def _check_alias(store: Store, move: Move) -> None:
    if store.aliases and not move.in_place:
        store.aliases.check(move)
    elif move.alias is not None:
        raise InputError("this migration switches no aliases. Leave --alias out")


def _pass_on(later: Session, merged: Merged, changes: Policy) -> Merged:
    """Take late writes through a later cut-over. Only what gets through counts as recovered."""
    with later.locked():
        # The operator chose to discard the first source's changes, not this one's.
        passed = merge(later, back=False, policy=None if changes == "discard" else changes)
    notices = [*merged.notices, *passed.notices]
    if passed.changes.total:
        notices.append(f"The late writes were carried on to {later.shown_target}.")
    return Merged(passed.changes, [*merged.differences, *passed.differences], notices)


def _make_equal(session: Session, queries: Any, goal: float) -> tuple[Changes, checks.Outcome]:
    """Catch up and compare until a whole pass finds nothing, then save the baseline."""
    pace, in_place = session.pace, session.state.in_place
    changes, measured = Changes(), checks.Outcome()
    for attempt in range(ROUNDS):
        target = session.target()
        if in_place:
            source = target
            changes += transfer.fill(target, pace)
        else:
            source = session.source()
            changes += transfer.catch_up(source, target, pace)
        target.flush(index=True)
        # Searching takes time in which the source may change, so it comes before the last pass.
        if attempt == 0 and (
            recall_meter := checks.recall_meter_for(target, source, queries, pace)
        ):
            tune = session.commands("tune")
            checks.check_recall_met(measured, recall_meter.read_all(), goal, queries, tune)
            if measured.differences:
                raise Refused(
                    f"not switched: {measured.differences[0].detail}", measured.differences
                )
        if in_place:
            found = checks.check_upgraded(target, pace, None).differences
        else:
            with closing(Baseline(session.notes)) as baseline:
                found = checks.check_copy(
                    session.source(), target, pace, None, baseline
                ).differences
                if not found:
                    baseline.save()
        if not found:
            return changes, measured
        if any(difference.kind == "setting" for difference in found):
            break
    advice = "Wrap every client that writes." if in_place else session.source_store.pause
    if all(difference.kind == "setting" for difference in found):
        advice = "Make these settings agree."
    listed = "; ".join(map(str, found))
    raise Refused(
        f"not switched, as differences remain after catching up. {listed}. "
        f"{advice} Then run this again",
        found,
    )


def switch_report(
    session: Session, caught_up: Changes, merged: Merged, recall: Recall | None, notices: list[str]
) -> SwitchReport:
    state = session.state
    return SwitchReport(
        source=state.name,
        target=session.shown_target,
        ok=merged.conflicts is None,
        phase=state.phase.value,
        caught_up=caught_up,
        recovered=merged.changes,
        conflicts=merged.conflicts,
        recall=recall,
        notices=[*notices, *merged.notices],
        next_step=session.commands.next_step(),
    )
