"""`status`: where a migration stands, and what comes next. It writes nothing."""

from typing import Any

from meanbit.adapters.contract import Collection
from meanbit.core.storage import StrPath
from meanbit.migrate.reports import OnProgress, Status
from meanbit.migrate.state.commands import Step
from meanbit.migrate.state.lock import is_held
from meanbit.migrate.state.saved import UNDOING, Phase
from meanbit.migrate.state.session import Session, if_present, open_session


def _has_lost_our_vector(session: Session) -> bool:
    state = session.state
    if not state.in_place or not state.target or state.phase in UNDOING:
        return False
    source = if_present(session.source)
    return source is not None and not (
        source.in_place and source.in_place.carries(state.fingerprint)
    )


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
            return None if found is None else found.count()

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
                next_step=session.commands.next_step(),
            )
        running = is_held(session.notes)
        copied = state.target and not state.in_place
        source_rows = rows(if_present(session.source))
        target = session.target if state.is_idle_copy else session.target_as_it_is
        target_rows = rows(if_present(target)) if copied else None
        next_step = "Wait for the run to end." if running else session.commands.next_step()
        if copied and target_rows is None:
            next_step = Step.of(
                "The target has been deleted. To start again", session.commands("migrate")
            )
        elif _has_lost_our_vector(session):
            next_step = Step.of(
                "Our vector is gone from it. To start again", session.commands("migrate")
            )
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
