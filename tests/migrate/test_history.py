"""The rules that link migrations, on histories that are written out by hand."""

from itertools import count

import pytest

from meanbit.adapters.contract import Layout
from meanbit.core.errors import CheckFailed, InputError
from meanbit.migrate.history import rules
from meanbit.migrate.history.choice import choose
from meanbit.migrate.history.lineage import Lineage, Link, Place
from meanbit.migrate.state.commands import Commands
from meanbit.migrate.state.saved import Phase, State

CLOCK = count()


def link(source, target, phase, restored=None, **facts):
    """Each is later than the one made before it."""
    fields = (source, source, target, target, False, False, None, "f", Layout("original"), 0.95, 9)
    state = State(Phase(phase), *fields, restored=restored, updated=f"{next(CLOCK):06}")
    places = (Place("db", name) for name in (source, target, restored or source))
    return Link(state, *places, target, Commands("db", source, state), **facts)


def cutover(lineage, own):
    rules.before_cutover(lineage, own, discard=False)


@pytest.mark.parametrize(
    ("others", "own", "rule", "refusal"),
    [
        ([("a", "t1", "cut over")], ("a", "u", "copied"), cutover, "rollback db -c a --to t1"),
        ([("a", "t1", "rolled back")], ("a", "u", "copied"), cutover, None),
        ([("b", "t1", "cut over")], ("a", "u", "copied"), cutover, None),
        ([("a", "t1", "rolled back", "a2")], ("a", "u", "copied"), cutover, "writes to a2"),
        ([("a", "t1", "rolled back")], ("t1", "t2", "copied"), cutover, "writes are in a"),
        ([("a", "t1", "copied")], ("t1", "t2", "copied"), cutover, None),
        ([("t1", "t2", "cut over")], ("a", "t1", "copied"), rules.before_overwriting_target, "t2"),
        ([("t1", "t2", "cut over")], ("a", "t1", "cut over"), rules.before_rollback, "--to t2"),
        ([("t1", "t2", "rolled back")], ("a", "t1", "cut over"), rules.before_rollback, None),
        ([("t1", "t2", "cutting over")], ("a", "t1", "cut over"), rules.later_cutovers, "wait"),
        (
            [("a", "u", "cut over")],
            ("a", "t1", "rolled back"),
            rules.before_late_write_back,
            "late",
        ),
        ([], ("a", "t1", "rolled back"), rules.before_late_write_back, None),
    ],
)
def test_a_step_is_refused_if_it_would_leave_the_live_writes_behind(others, own, rule, refusal):
    links = [link(*each) for each in (*others, own)]
    if refusal is None:
        assert not rule(Lineage(links), links[-1])
    else:
        with pytest.raises(CheckFailed, match=refusal):
            rule(Lineage(links), links[-1])


def test_late_writes_pass_through_every_later_cutover():
    chain = [link(*ends, "cut over") for ends in (("a", "b"), ("b", "c"), ("c", "d"))]
    assert rules.later_cutovers(Lineage(chain), chain[0]) == chain[1:]


def test_a_rollback_reads_from_the_copy_that_replaced_its_target():
    own = link("a", "t1", "cut over")
    lineage = Lineage([own, link("t1", "t2", "rolled back", "t2.restored")])
    assert lineage.successor(own).identity == "t2.restored"


def test_a_deleted_target_holds_no_writes_unless_it_handed_them_on():
    first, source = link("a", "t1", "cut over", target_exists=False), Place("db", "a")
    assert Lineage([first]).handover(source) is None
    assert Lineage([first, link("t1", "t2", "cut over")]).handover(source).by is first


def test_a_name_that_is_used_again_has_no_past():
    old = link("t1", "t2", "cut over")
    new = link("a", "t1", "cut over", created=f"{next(CLOCK):06}")
    assert Lineage([old, new]).handover(new.target) is None


def test_the_migration_that_a_command_means():
    idle, live = link("a", "t0", "copied"), link("a", "t1", "cut over")
    assert choose([idle, live], undoing=False) is live
    newer = link("a", "t2", "copied")
    assert choose([live, newer], undoing=False) is newer
    assert choose([live, newer], undoing=True) is live
    with pytest.raises(InputError, match="t0, t2"):
        choose([idle, newer], undoing=False)
