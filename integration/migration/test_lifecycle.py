"""Each step on each backend, with the backend's own client as the witness."""

import dataclasses
import json

import pytest

import meanbit.migrate as steps
from integration.migration.faults import ROWS, mismatches, record, run_step
from meanbit.adapters.contract import Store
from meanbit.core.errors import CheckFailed, InputError
from meanbit.migrate.records import merge
from meanbit.migrate.reports import Changes


def put(harness, side, number, version):
    new = record(number, version, harness.payloads)
    harness.upsert(side, harness.make_id(number), new)
    return {harness.make_id(number): new}


def change_three(harness, side, first):
    """One insert, one update and one delete."""
    put(harness, side, ROWS + first, 1)
    put(harness, side, first, 1)
    harness.delete(side, harness.make_id(first + 1))


def kinds(report):
    return {difference.kind: difference.ids for difference in report.differences}


def needs_two_collections(harness):
    if not harness.to:
        pytest.skip("in place there is one collection")


def phase(harness):
    """Found without the target's name."""
    return steps.status(harness.store, harness.collection).phase


def test_from_plan_to_rollback(harness):
    before = harness.contents("source")
    plan = steps.plan(harness.store, harness.collection)
    assert (plan.rows, plan.stand_ins, plan.should_migrate) == (ROWS, True, False)
    assert plan.advice.startswith("Do not migrate") and plan.command in " ".join(plan.steps)
    assert phase(harness) == "not started"

    seen = []
    report = run_step(harness, "migrate", progress=seen.append)
    assert (report.action, report.rows, report.changes.total) == ("copied", ROWS, ROWS)
    assert any(step.stage in ("copying", "encoding") and step.done == ROWS for step in seen)
    assert (report.thresholds is None) == (harness.scores == "original")
    assert json.dumps(dataclasses.asdict(report)) and phase(harness) == "copied"
    assert not mismatches(harness.contents("target"), before)
    assert not mismatches(harness.contents("source"), before)

    change_three(harness, "source", 0)
    again = run_step(harness, "migrate")
    assert (again.action, again.fingerprint) == ("caught up", report.fingerprint)
    assert again.changes == (Changes(1, 1, 1) if harness.to else Changes())
    checked = run_step(harness, "verify")
    assert checked.ok and checked.rows == ROWS and checked.recall.value >= 0.95

    change_three(harness, "source", 10)
    expected = harness.contents("source")
    assert run_step(harness, "cutover").ok and phase(harness) == "cut over"
    assert not mismatches(harness.contents("target"), expected)

    change_three(harness, "target", 20)
    expected = harness.contents("target")
    assert run_step(harness, "verify").ok
    if harness.to:
        assert harness.serving() in (None, "target")
        with pytest.raises(InputError, match="would delete live data"):
            run_step(harness, "migrate")
    assert run_step(harness, "rollback").ok and phase(harness) == "rolled back"
    assert harness.serving() in (None, "source")
    assert not mismatches(harness.contents("source"), expected)


def test_verify_names_each_difference(harness):
    needs_two_collections(harness)
    run_step(harness, "migrate")
    key = harness.make_id
    harness.upsert(
        "target", key(1), record(1, 0, harness.payloads)._replace(vector=record(1, 1)[0])
    )
    harness.delete("target", key(2))
    put(harness, "target", ROWS, 0)
    expected = {"vector": [key(1)], "missing": [key(2)], "extra": [key(ROWS)]}
    if harness.payloads:
        harness.upsert("target", key(3), record(3, 0)._replace(payload=record(3, 1).payload))
    report = run_step(harness, "verify")
    found = kinds(report)
    if harness.payloads:
        assert (found.pop("payload", None) or found.pop("metadata")) == [key(3)]
    assert not report.ok and found == expected
    run_step(harness, "migrate")
    assert run_step(harness, "verify").ok


def test_verify_notices_a_dropped_index(harness):
    needs_two_collections(harness)
    run_step(harness, "migrate")
    if not harness.drop_index():
        pytest.skip("this backend has no index or setting to drop")
    assert "setting" in kinds(run_step(harness, "verify"))
    run_step(harness, "migrate")
    assert run_step(harness, "verify").ok


def test_cutover_is_refused_while_a_writer_keeps_the_sides_apart(harness):
    needs_two_collections(harness)
    run_step(harness, "migrate")
    versions = iter(range(1, 100))

    def write_behind_the_catch_up(step):
        if step.stage == "looking for deletes" and not step.done:
            put(harness, "source", 5, next(versions))

    with pytest.raises(steps.Refused, match="not switched") as refusal:
        run_step(harness, "cutover", progress=write_behind_the_catch_up)
    assert refusal.value.differences[0].ids == [harness.make_id(5)]
    assert phase(harness) == "copied" and harness.serving() in (None, "source")


def test_late_writes_are_recovered_and_conflicts_are_left_alone(harness):
    needs_two_collections(harness)
    run_step(harness, "migrate")
    run_step(harness, "cutover")
    change_three(harness, "source", 0)
    old, new = put(harness, "source", 7, 1), put(harness, "target", 7, 2)
    live = put(harness, "target", 8, 1)
    found = kinds(run_step(harness, "verify"))
    assert len(found["late write"]) == 3 and found["conflict"] == list(old)

    report = run_step(harness, "cutover")
    assert not report.ok and report.recovered == Changes(1, 1, 1)
    assert report.conflicts.ids == list(old)
    expected = harness.contents("source") | live
    assert not mismatches(harness.contents("target"), expected | new)

    # A recovered insert that is then deleted must stay deleted.
    harness.delete("target", harness.make_id(ROWS))
    del expected[harness.make_id(ROWS)]
    assert run_step(harness, "cutover").recovered == Changes()
    assert run_step(harness, "rollback").conflicts.ids == list(old)
    assert not mismatches(harness.contents("source"), expected | old)
    assert not mismatches(harness.contents("target"), expected | new)


def test_a_stop_just_before_the_switch_is_finished_with_the_writes_since(harness, monkeypatch):
    run_step(harness, "migrate")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):

        def interrupt(*_):
            raise KeyboardInterrupt

        for kind in Store.__subclasses__():
            patch.setattr(kind, "switch", interrupt)
        run_step(harness, "cutover")
    assert phase(harness) == "cutting over"
    with pytest.raises(InputError, match="Finish the switch"):
        run_step(harness, "migrate")
    change_three(harness, "source", 0)
    expected = harness.contents("source")
    assert run_step(harness, "cutover").ok
    assert not mismatches(harness.contents("target"), expected)


def test_a_rolled_back_migration_can_be_tried_again(harness):
    for step in ("migrate", "cutover", "rollback"):
        run_step(harness, step)
    change_three(harness, "source", 0)
    expected = harness.contents("source")
    run_step(harness, "migrate")
    assert run_step(harness, "cutover").ok and harness.serving() in (
        None,
        "target" if harness.to else "source",
    )
    assert not mismatches(harness.contents("target"), expected)


def test_a_second_run_is_turned_away(harness):
    turned_away = []

    def start_another(step):
        if step.stage in ("copying", "encoding") and not turned_away:
            with pytest.raises(CheckFailed, match="another run is working"):
                run_step(harness, "migrate")
            turned_away.append(run_step(harness, "status").running)

    run_step(harness, "migrate", progress=start_another)
    assert turned_away == [True] and not run_step(harness, "status").running


def test_tune_lowers_the_candidates_and_keeps_the_recall(harness):
    queries = [record(ROWS + n, 9).vector for n in range(90)]
    run_step(harness, "migrate", recall=0.99)
    if harness.scores == "centred":
        with pytest.raises(InputError, match="nothing to tune"):
            run_step(harness, "tune")
        return
    report = run_step(harness, "tune", queries=queries, recall=0.8)
    assert report.ok and report.after.candidates < report.before.candidates
    checked = run_step(harness, "verify", queries=queries)
    assert checked.ok and checked.recall.candidates == report.after.candidates
    if checked.recall.value == 1:
        pytest.skip("this engine searches so few rows exactly, so recall cannot fall short")
    assert list(kinds(run_step(harness, "verify", queries=queries, recall=1.0))) == ["recall"]
    with pytest.raises(steps.Refused, match="under the target"):
        run_step(harness, "cutover", queries=queries, recall=1.0)


def test_a_refit_can_be_cut_over_and_rolled_back(harness):
    first = run_step(harness, "migrate")
    run_step(harness, "cutover")
    change_three(harness, "target", 0)
    expected = harness.contents("target")
    store, name = harness.store, harness.collection
    if name is None:
        store = harness.to
    where = {"to": f"{harness.to}b"} if harness.to else {}
    second = steps.migrate(store, name, scores=harness.scores, in_place=not where, **where)
    assert second.action == "copied" and second.fingerprint != first.fingerprint
    assert steps.cutover(store, name, **where).ok and steps.verify(store, name, **where).ok
    if where:
        with pytest.raises(CheckFailed, match="Roll that migration back first"):
            steps.rollback(harness.store, name, to=harness.to)
    assert steps.rollback(store, name, **where).ok
    assert not mismatches(harness.contents("target"), expected)
    if not where:
        assert steps.verify(store, name).ok


@pytest.mark.parametrize(("step", "emptied"), [("cutover", "source"), ("rollback", "target")])
def test_an_emptied_side_does_not_wipe_the_other(harness, step, emptied, monkeypatch):
    needs_two_collections(harness)
    monkeypatch.setattr(merge, "SUSPICIOUS_SHARE", 0.03)
    expected = harness.contents("source")
    run_step(harness, "migrate")
    run_step(harness, "cutover")
    for number in range(12):
        harness.delete(emptied, harness.make_id(number))
    with pytest.raises(CheckFailed, match="12 of the 300 records"):
        run_step(harness, step)
    assert run_step(harness, step, changes="discard").ok and run_step(harness, step).ok
    assert not mismatches(harness.contents("target" if step == "cutover" else "source"), expected)
    if step == "cutover":
        assert run_step(harness, "rollback", changes="carry").caught_up.inserted == 12
        assert not mismatches(harness.contents("source"), expected)


def test_our_own_writes_before_a_kill_are_not_taken_for_conflicts(harness, monkeypatch):
    needs_two_collections(harness)
    run_step(harness, "migrate")
    run_step(harness, "cutover")
    change_three(harness, "target", 0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(merge.Baseline, "save", lambda _: 1 / 0)
        run_step(harness, "rollback")
    put(harness, "target", 0, 2)
    put(harness, "target", 1, 0)
    harness.delete("target", harness.make_id(ROWS))
    expected = harness.contents("target")
    assert run_step(harness, "rollback", changes="carry").ok
    assert not mismatches(harness.contents("source"), expected)


def test_what_a_killed_merge_carried_stays_deleted(harness, monkeypatch):
    needs_two_collections(harness)
    run_step(harness, "migrate")
    run_step(harness, "cutover")
    (late,) = put(harness, "source", ROWS, 1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(merge.Baseline, "save", lambda _: 1 / 0)
        run_step(harness, "cutover")
    harness.delete("target", late)
    assert run_step(harness, "cutover").ok and late not in harness.contents("target")
