"""`migrate`: create the target and fill it, resume, catch up, or repair."""

import math
import time
from dataclasses import replace
from typing import Any

from meanbit.adapters.contract import Collection, Layout, Option, TunedByCandidates, TunesItself
from meanbit.core.analysis.forecast import split_queries
from meanbit.core.checks import Scores, check_choice
from meanbit.core.errors import CheckFailed, InputError
from meanbit.core.recall.effort import check_recall
from meanbit.core.space.space import Space, load
from meanbit.core.storage import StrPath
from meanbit.migrate.commands.plan import usual_target
from meanbit.migrate.history import rules
from meanbit.migrate.history.discover import place_of
from meanbit.migrate.records import baseline, transfer
from meanbit.migrate.records.checks import K
from meanbit.migrate.records.compare import stale_ids
from meanbit.migrate.records.merge import merge
from meanbit.migrate.records.moved import Moved
from meanbit.migrate.reports import Changes, MigrationReport, OnProgress
from meanbit.migrate.runtime.batches import walk
from meanbit.migrate.state.commands import Step
from meanbit.migrate.state.saved import (
    AT_REST,
    BEFORE_SWITCH,
    Phase,
    State,
    drop_space,
    keep_queries,
    kept_queries,
    load_space,
    note_creation,
    save_space,
    save_state,
)
from meanbit.migrate.state.session import Session, extended, if_present, open_session
from meanbit.migrate.study.forecast import SampleStudy, footprint
from meanbit.migrate.study.preflight import Request, layout_clash, layout_of, prepare
from meanbit.migrate.study.queries import load_queries
from meanbit.migrate.study.questions import Embed, as_queries
from meanbit.migrate.study.recall import RecallMeter
from meanbit.migrate.study.tuning import store_least_candidates

# Fewer rows say little about those to come, so such a target keeps its generous default.
FEWEST_TO_TUNE = 1000


def migrate(
    store: Any,
    collection: str | None = None,
    *,
    scores: Scores,
    to: StrPath | None = None,
    in_place: bool = False,
    queries: Any = None,
    model: str | None = None,
    embed: str | Embed | None = None,
    recall: float = 0.95,
    vector: str | None = None,
    codec: str | None = None,
    code_bytes: int | None = None,
    rescore: str | None = None,
    index: str | None = None,
    whiten: bool = False,
    copies: int | None = None,
    space: Space | StrPath | None = None,
    threshold: float | None = None,
    allow_pickle: bool = False,
    max_rate: float | None = None,
    workers: int = 1,
    refit: bool = False,
    progress: OnProgress = None,
) -> MigrationReport:
    """Copy a collection to the upgraded target `to`, or add our vector to it `in_place`.

    `store` is a client or a STORE address. Applications keep using the source until `cutover`.
    A `to` in another backend, such as "qdrant:URL", moves the collection there. With `model` or
    `embed`, `queries` are texts.

    Run it again to resume after a kill, or to catch up with the source's writes.

    In place on an upgraded collection, it repairs stale vectors if there are any, and otherwise
    fits a new Space. With `refit` it always does the latter.
    """
    started = time.monotonic()
    check_choice("scores", scores, ("original", "centred"))
    if to is None and not in_place:
        to = usual_target(store, collection, vector)
    if (to is None) != in_place:
        raise InputError("give either a target with --to, or --in-place")
    if threshold is not None and not math.isfinite(threshold):
        raise InputError(f"the threshold must be a finite number, got {threshold!r}")
    queries = as_queries(queries, model, embed)
    layout = Layout(scores, codec, code_bytes, rescore, index, whiten or None, copies)
    if space is not None:
        space = space if isinstance(space, Space) else load(space)
        layout = layout_of(space, layout)
    request = Request(layout, space, in_place, queries, check_recall(recall), threshold)
    with open_session(
        store,
        collection,
        vector,
        to,
        write=True,
        search=False,
        queries=queries,
        allow_pickle=allow_pickle,
        progress=progress,
        max_rate=max_rate,
        workers=workers,
    ) as session:
        source = session.named()
        if in_place:
            if source.in_place is None:
                raise InputError(
                    f"{source.name} cannot be migrated in place. Give a target with --to"
                )
            session.aim(source.identity, in_place=True)
        if _continues(session, source, request):
            report = _resume(session, request)
        elif in_place and not refit and _needs_repair(session, source, request):
            report = _repair(session, source)
        else:
            report = _begin(session, source, request)
        return replace(report, seconds=time.monotonic() - started)


def _continues(session: Session, source: Collection, request: Request) -> bool:
    """Whether this run carries on a migration that was begun earlier."""
    state = session.saved
    if state is None or (state.in_place and state.phase in AT_REST):
        return False
    if state.phase in (Phase.CUTTING_OVER, Phase.ROLLING_BACK):
        raise InputError(f"this migration is {state.phase}. {session.commands.next_step()}")
    if state.target and not if_present(session.target):
        return False  # The operator deleted or replaced the target to start again.
    session.refuse_if_finished()
    if state.phase == Phase.CUT_OVER:
        raise InputError(
            f"{state.name} has been cut over to {state.to}, so copying again would delete live "
            f"data. Late writes to the source are recovered by: {session.commands('cutover')}. "
            "To refit, migrate to a new target"
        )
    _refuse_if_restored(state)
    if (source.identity, source.vector) != (state.source, state.vector):
        raise InputError(
            f"{session.to} is being filled from another collection or vector than {source.name} "
            "now means. Choose another target, or roll that migration back"
        )
    clash = layout_clash(request.layout, state.layout)
    if request.space is not None and request.space.fingerprint != state.fingerprint:
        clash = clash or "another Space"
    if clash:
        way_out = session.commands("rollback") if state.in_place else "give a new target with --to"
        raise InputError(f"this migration was begun with {clash}. To start afresh: {way_out}")
    return True


def _refuse_if_restored(state: State) -> None:
    if state.restored not in (None, state.source):
        raise InputError(
            f"the rollback restored later writes to {state.restored}, and the source lacks them. "
            "Migrate that to a new target"
        )


def _begin(session: Session, source: Collection, request: Request) -> MigrationReport:
    _refuse_taken_target(session, request)
    _refuse_superseded_target(session)
    if request.queries is None and source.space is not None:
        request = replace(request, queries=session.queries_behind(source))
    named, source = source, session.outgoing(source, None)
    prepared = prepare(session, source, request)
    shape = source.found if isinstance(source, Moved) else None
    source = session.outgoing(named, shape) if shape else source
    space, forecast = prepared.space, prepared.forecast
    if request.in_place and source.space == space:
        if source.layout and request.layout.index not in (None, source.layout.index):
            raise InputError(
                f"{source.name} is already in this Space, so its --index cannot change in place. "
                "Roll back first, or give a target with --to"
            )
        return _repair(session, source)
    assert prepared.option.layout is not None
    warnings = _warnings(session, source)
    previous = source.space if request.in_place else None
    with session.locked():
        _refuse_taken_target(session, request)
        notes, earlier = session.notes, session.saved
        for each in filter(None, (space, previous)):
            save_space(notes, each)
        if not request.in_place:
            baseline.forget(notes)  # A deleted target of this name may have left one.
            note_creation(notes)
        keep_queries(notes, load_queries(request.queries, source))
        memo = source.in_place.remember() if source.in_place else None
        state = State(
            phase=Phase.COPYING,
            name=session.name or source.name,
            source=source.identity,
            to=session.to,
            target="",
            in_place=request.in_place,
            elsewhere=session.target_store is not session.source_store,
            vector=named.vector,
            fingerprint=space.fingerprint,
            layout=replace(prepared.option.layout, code_bytes=space.code_bytes or None),
            recall=request.recall,
            candidates=forecast.candidates if forecast else None,
            memo=memo,
            shape=shape,
            previous=source.layout if previous else None,
            previous_fingerprint=previous.fingerprint if previous else None,
        )
        session.saved = save_state(notes, state)
        session.signpost()
        if earlier:
            kept = {state.fingerprint, state.previous_fingerprint, None}
            for unused in {earlier.fingerprint, earlier.previous_fingerprint} - kept:
                drop_space(notes, str(unused))
        target = _create(session, source, space)
        if request.in_place:
            changes = transfer.fill(target, session.pace)
        else:
            changes = transfer.copy(source, target, session.pace)
        _finish(session, target, request)
    report = _report(session, target, prepared.option, "copied", changes)
    notices = [*warnings, *prepared.notices, *report.notices]
    report = replace(report, forecast=forecast, thresholds=prepared.thresholds, notices=notices)
    return _in_targets_units(report, source, target, request.threshold) if shape else report


def _in_targets_units(
    report: MigrationReport, source: Collection, target: Collection, old: float | None
) -> MigrationReport:
    def moved(value: float) -> float:
        return target.scale.from_score(source.scale.to_score(value))

    convention = (
        "score" if target.scale.from_score(-0.25) > target.scale.from_score(-0.5) else "distance"
    )
    if (found := report.thresholds) is not None:
        found = found.restated(moved, convention)
        given = found.translation and old is not None and replace(found.translation, old=old)
        return replace(report, thresholds=replace(found, translation=given or None))
    if old is None:
        return report
    notice = f"The threshold {old:g} becomes {moved(old):.6g} in the target, as a {convention}."
    return replace(report, notices=[*report.notices, notice])


def _refuse_taken_target(session: Session, request: Request) -> None:
    if not request.in_place and session.target_store.exists(session.to):
        raise InputError(
            f"the target {session.to} exists, and no migration of this source made it. "
            "Choose another with --to"
        )


def _refuse_superseded_target(session: Session) -> None:
    if session.saved is not None:
        rules.before_overwriting_target(session.lineage(strict=False), session.link)


def _warnings(session: Session, source: Collection) -> list[str]:
    if session.in_place:
        return []
    if session.is_move and (dialect := session.target_store.dialect):
        notices = ["The source's own settings and indexes stay behind.", dialect.advice]
        if dialect.normalises and source.metric == "cosine":
            notices.append(f"{dialect.name} keeps cosine vectors at length 1.")
        return list(filter(None, notices))
    place = place_of(session.source_store, source.identity)
    return rules.before_copy(session.lineage(strict=False), place, session.saved)


def _create(session: Session, source: Collection, space: Space) -> Collection:
    state = session.state
    if state.in_place:
        target = extended(source, space, state.layout.index)
    else:
        target = session.target_store.create(state.to, source.describe(), state.layout, space)
    session.update(target=target.identity)
    if not state.in_place:
        drop_space(session.notes, state.fingerprint)
    return session.incoming(target)


def _resume(session: Session, request: Request) -> MigrationReport:
    state, pace = session.state, session.pace
    source = session.source()
    if (given := load_queries(request.queries, source)) is None:
        request = replace(request, queries=kept_queries(session.notes))
    option = session.target_store.offer(source.describe(), state.layout, in_place=state.in_place)
    warnings = _warnings(session, source)
    with session.locked():
        _refuse_superseded_target(session)
        session.signpost()
        if given is not None:
            keep_queries(session.notes, given)
        if state.phase == Phase.ROLLED_BACK:
            # Mirroring would erase writes that reached the target after the rollback.
            if conflicts := merge(session, back=True).conflicts:
                raise CheckFailed(f"copying again would overwrite one side of a {conflicts}")
            _refuse_if_restored(session.state)
            source = session.source()
        if state.phase not in BEFORE_SWITCH:
            session.update(phase=Phase.COPYING, restored=None)
        if state.target:
            target = session.target()
        else:
            target = _create(session, source, load_space(session.notes, state.fingerprint))
        if state.in_place:
            changes = transfer.fill(target, pace)
        else:
            changes = transfer.catch_up(source, target, pace)
        _finish(session, target, request)
    action = "resumed" if state.phase == Phase.COPYING else "caught up"
    report = _report(session, target, option, action, changes)
    report = replace(report, notices=[*warnings, *report.notices])
    if target.space is not None and (action == "resumed" or request.threshold is not None):
        thresholds = SampleStudy(source, request.queries, pace).cutoffs(
            target.space, request.threshold
        )
        report = replace(report, thresholds=thresholds)
    return _in_targets_units(report, source, target, request.threshold) if state.shape else report


def _finish(session: Session, target: Collection, request: Request) -> None:
    state, pace = session.state, session.pace
    meter = pace.meter("indexing", 1)
    target.flush(index=True)
    meter.advance(1)
    meter = pace.meter("tuning", 1)
    # A catch-up leaves alone what the operator has tuned since.
    if state.phase == Phase.COPYING:
        tuning, queries = target.tuning, load_queries(request.queries, target)
        if isinstance(tuning, TunesItself):
            tuning.tune(split_queries(queries)[1], state.recall, K)
        elif isinstance(tuning, TunedByCandidates) and state.layout.codec != "none":
            if target.count() >= FEWEST_TO_TUNE and not target.is_exact:
                measured = RecallMeter(target, target, queries, K, pace).read_all()
                store_least_candidates(tuning, measured, state.recall)
            elif (tuning.candidates(K) or 0) < (needed := state.candidates or 0):
                tuning.set_candidates(needed, K)
    meter.advance(1)
    session.update(phase=Phase.COPIED)


def _needs_repair(session: Session, source: Collection, request: Request) -> bool:
    if (
        source.layout is None
        or request.space is not None
        or layout_clash(request.layout, source.layout)
    ):
        return False
    return any(stale_ids(batch) for batch in walk(source, session.pace, "checking", check=True))


def _repair(session: Session, source: Collection) -> MigrationReport:
    layout, space, pace = source.layout, source.space, session.pace
    assert layout is not None and space is not None
    option = session.target_store.offer(source.describe(), layout, in_place=True)
    with session.locked():
        view = extended(source, space)
        changes = transfer.fill(view, pace, "repairing")
        view.flush(index=True)
    return replace(
        _report(session, view, option, "repaired", changes),
        notices=["The Space was kept. Use --refit to fit a new one on the vectors of today."],
        next_step=Step.of("Check it", session.commands("verify")),
    )


def _report(
    session: Session, target: Collection, option: Option, action: str, changes: Changes
) -> MigrationReport:
    assert target.space is not None and option.layout is not None
    ram, disk = footprint(option, target.space)
    return MigrationReport(
        source=session.saved.name if session.saved else target.name,
        target=session.shown_target,
        action=action,
        rows=target.count(),
        changes=changes,
        layout=replace(option.layout, code_bytes=target.space.code_bytes or None),
        fingerprint=target.space.fingerprint,
        forecast=None,
        ram=ram,
        disk=disk,
        thresholds=None,
        seconds=0.0,
        retries=session.pace.retries,
        notices=list(option.notices),
        next_step=session.commands.next_step(),
    )
