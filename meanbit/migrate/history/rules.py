"""Refusing a step that would leave the live writes behind. Nothing here reads."""

from meanbit.core.errors import CheckFailed, InputError
from meanbit.migrate.history.lineage import Handover, How, Lineage, Link, Place
from meanbit.migrate.state.saved import Phase, State


def before_copy(lineage: Lineage, source: Place, own: State | None) -> list[str]:
    """Refuse a copy that no step could make fit for a cut-over, and warn of one that must wait."""
    step = lineage.handover(source)
    # A migration whose target was deleted starts again in place of its old state.
    if step is None or step.by.state == own:
        return []
    if step.how is How.RESTORED:
        raise InputError(_not_live(step))
    return [f"This copy cannot be cut over yet: {_not_live(step)}"]


def before_overwriting_target(lineage: Lineage, own: Link) -> None:
    if trail := lineage.onward(own):
        raise CheckFailed(
            f"the writes of {own.state.to} have since moved on to {_taker(trail[-1])}, and "
            f"{own.state.name} may lack them. Carry on from there, or migrate to a new target"
        )


def before_cutover(lineage: Lineage, own: Link, *, discard: bool) -> None:
    step = None if own.state.in_place else lineage.handover(own.source)
    # We cannot see whether a source in an unknown store is gone, so the operator may say so.
    if step and not (discard and step.how is How.ROLLED_BACK and step.by.restored_exists is None):
        raise CheckFailed(_not_live(step))
    before_overwriting_target(lineage, own)


def later_cutovers(lineage: Lineage, own: Link) -> list[Link]:
    """The migrations that a late write must pass through to reach the live collection."""
    later = [step.by for step in lineage.onward(own) if step.how is How.CUT_OVER]
    for each in later:
        if each.state.phase != Phase.CUT_OVER:
            raise CheckFailed(
                f"the later migration to {each.to} is {each.state.phase}, so late "
                f"writes have to wait. {each.commands.next_step()}"
            )
    return later


def before_rollback(lineage: Lineage, own: Link) -> None:
    if later := [step.by for step in lineage.onward(own) if step.how is How.CUT_OVER]:
        raise CheckFailed(
            f"{own.state.to} has itself been cut over to {later[-1].to}, which holds the latest "
            f"writes. Roll that migration back first: {later[-1].commands('rollback')}"
        )


def before_late_write_back(lineage: Lineage, own: Link) -> None:
    if lineage.handover(own.restored):
        raise CheckFailed(
            f"{own.state.to} has late writes, but the collection that it was rolled back to no "
            f"longer serves, so they were left where they are. List them with "
            f"{own.commands('verify')}, repeat them on the live collection, and then run "
            f"{own.commands('rollback', changes='discard')}"
        )


def notice_of_other_cutover(lineage: Lineage, own: Link) -> list[str]:
    step = lineage.handover(own.source)
    if step is None or step.how is not How.CUT_OVER:
        return []
    undo = step.by.commands("rollback")
    return [f"The source is still cut over to {step.by.to}. To undo that: {undo}"]


def _taker(step: Handover) -> str:
    state = step.by.state
    if step.how is How.CUT_OVER:
        return step.by.to
    return state.name if state.restored in (None, state.source) else str(state.restored)


def _not_live(step: Handover) -> str:
    taker = _taker(step)
    match step.how:
        case How.CUT_OVER:
            return (
                f"the source has already been cut over to {taker}, which may hold later writes. "
                f"Migrate that instead, delete it, or roll that migration back first: "
                f"{step.by.commands('rollback')}"
            )
        case How.RESTORED:
            return (
                f"a rollback restored later writes to {taker}, and the source lacks them. Migrate "
                "that instead, or delete it if you have since brought the source up to date"
            )
        case How.ROLLED_BACK:
            gone = ". If that is gone, cut over with --changes discard" * (
                step.by.restored_exists is None
            )
            return (
                f"the source is the target of a migration that was rolled back, so later writes "
                f"are in {taker}. Migrate that to a new target instead{gone}"
            )
