"""Our vector beside the user's: what a live or unwrapped write leaves stale is repaired."""

import pytest

from integration.migration.faults import mismatches, record, run_step

models = pytest.importorskip("qdrant_client.models")
pytestmark = pytest.mark.parametrize("label", ["qdrant-in-place"])


def test_a_write_between_our_read_and_our_write_is_repaired(harness, monkeypatch):
    from meanbit.adapters.qdrant.migration.collection import InPlaceView

    write, key, calls = InPlaceView.write, harness.make_id(4), []

    def overtaken(self, encoded):
        if not calls:
            harness.upsert("source", key, record(4, 1))
        calls.append(encoded[0])
        write(self, encoded)

    monkeypatch.setattr(InPlaceView, "write", overtaken)
    run_step(harness, "migrate")
    assert calls[-1] == [key] and run_step(harness, "verify").ok
    assert not mismatches({key: harness.contents("source")[key]}, {key: record(4, 1)})


def test_what_an_unwrapped_client_leaves_stale_is_found_and_repaired(harness):
    first = run_step(harness, "migrate")
    run_step(harness, "cutover")
    moved = models.PointVectors(id=4, vector={"": record(4, 1).vector.tolist()})
    harness.store.update_vectors("docs", [moved])
    (found,) = run_step(harness, "verify").differences
    assert (found.kind, found.ids) == ("our vector", [4])
    report = run_step(harness, "migrate")
    assert (report.action, report.changes.total) == ("repaired", 1)
    assert report.fingerprint == first.fingerprint and run_step(harness, "verify").ok
