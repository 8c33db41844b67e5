"""Refusing a step that would leave the live writes behind. `Lineage` says where they are."""

from meanbit.adapters.contract import Collection
from meanbit.core.errors import CheckFailed, InputError
from meanbit.migrate.history.lineage import Handover, How
from meanbit.migrate.state.saved import Phase
from meanbit.migrate.state.session import Session


def before_copy(session: Session, source: Collection) -> list[str]:
    """Refuse a copy that no step could make fit for a cut-over, and warn of one that must wait."""
    step = session.handover(source.identity, strict=False)
    # A migration whose target was deleted starts again in place of its old state.
    if step is None or step.by.state == session.saved:
        return []
    if step.how is How.RESTORED:
        raise InputError(_not_live(session, step))
    return [f"This copy cannot be cut over yet: {_not_live(session, step)}"]


def before_overwriting_target(session: Session) -> None:
    if trail := session.onward(strict=False):
        raise CheckFailed(
            f"the writes of {session.to} have since moved on to {_taker(trail[-1])}, and "
            f"{session.state.name} may lack them. Carry on from there, or migrate to a new target"
        )


def before_cutover(session: Session, *, discard: bool) -> None:
    if session.state.in_place:
        return
    step = session.handover(session.state.source)
    # We cannot see whether a source in an unknown store is gone, so the operator may say so.
    if step and not (discard and step.how is How.ROLLED_BACK and step.by.home is None):
        raise CheckFailed(_not_live(session, step))
    before_overwriting_target(session)


def later_cutovers(session: Session) -> list[Session]:
    """The migrations that a late write must pass through to reach the live collection."""
    later = [session.of(step.by) for step in session.onward() if step.how is How.CUT_OVER]
    for each in later:
        if each.state.phase != Phase.CUT_OVER:
            raise CheckFailed(
                f"the later migration to {each.shown_target} is {each.state.phase}, so late "
                f"writes have to wait. {each.next_step()}"
            )
    return later


def before_rollback(session: Session) -> None:
    if later := [step.by for step in session.onward() if step.how is How.CUT_OVER]:
        raise CheckFailed(
            f"{session.to} has itself been cut over to {later[-1].to}, which holds the latest "
            f"writes. Roll that migration back first: {session.of(later[-1]).command('rollback')}"
        )


def before_late_write_back(session: Session) -> None:
    state = session.state
    if session.handover(state.restored or state.source):
        raise CheckFailed(
            f"{session.to} has late writes, but the collection that it was rolled back to no "
            f"longer serves, so they were left where they are. List them with "
            f"{session.command('verify')}, repeat them on the live collection, and then run "
            f"{session.command('rollback', '--changes', 'discard')}"
        )


def notice_of_other_cutover(session: Session) -> list[str]:
    step = session.handover(session.state.source)
    if step is None or step.how is not How.CUT_OVER:
        return []
    undo = session.of(step.by).command("rollback")
    return [f"The source is still cut over to {step.by.to}. To undo that: {undo}"]


def _taker(step: Handover) -> str:
    state = step.by.state
    if step.how is How.CUT_OVER:
        return step.by.to
    return state.name if state.restored in (None, state.source) else str(state.restored)


def _not_live(session: Session, step: Handover) -> str:
    other, taker = session.of(step.by), _taker(step)
    match step.how:
        case How.CUT_OVER:
            return (
                f"the source has already been cut over to {taker}, which may hold later writes. "
                f"Migrate that instead, delete it, or roll that migration back first: "
                f"{other.command('rollback')}"
            )
        case How.RESTORED:
            return (
                f"a rollback restored later writes to {taker}, and the source lacks them. Migrate "
                "that instead, or delete it if you have since brought the source up to date"
            )
        case How.ROLLED_BACK:
            gone = "" if step.by.home else ". If that is gone, cut over with --changes discard"
            return (
                f"the source is the target of a migration that was rolled back, so later writes "
                f"are in {taker}. Migrate that to a new target instead{gone}"
            )
