"""Chroma switches by two renames, and an application can take the name between them."""

import pytest

import meanbit.migrate as steps
from integration.migration.faults import ROWS, mismatches, record, run_step

renames = pytest.importorskip("meanbit.adapters.chroma.stored.renames")


@pytest.mark.parametrize("label", ["chroma-centred"])
def test_writes_to_a_collection_made_in_the_gap_are_kept(harness, monkeypatch):
    run_step(harness, "migrate")
    expected, rename = harness.contents("source"), renames._rename

    async def die_after(*args):
        await rename(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(renames, "_rename", die_after)
        run_step(harness, "cutover")
    assert steps.status(harness.store, "docs").phase == "cutting over"
    new, clash = record(ROWS, 1), record(1, 1)
    stray = harness.store.get_or_create_collection("docs", embedding_function=None)
    stray.add(["new", harness.make_id(1)], [new.vector, clash.vector], [new.payload, clash.payload])

    report = steps.cutover(harness.store, "docs")
    assert report.recovered.inserted == 1 and report.conflicts.ids == [harness.make_id(1)]
    assert harness.serving() == "target"
    assert not mismatches(harness.contents("target"), expected | {"new": new})
    assert steps.cutover(harness.store, "docs", changes="discard").ok
    assert steps.rollback(harness.store, "docs").ok
    assert not mismatches(harness.contents("source"), expected | {"new": new})
