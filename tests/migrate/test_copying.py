"""Refusals, resuming and back-off, on array files and FAISS targets."""

import numpy as np
import pytest

import meanbit
from meanbit.adapters.faiss import read_index
from meanbit.adapters.faiss.migration.store import FileStore
from meanbit.adapters.faiss.migration.upgraded_collection import UpgradedCollection
from meanbit.core.errors import CheckFailed, InputError, SpaceError
from meanbit.migrate import cutover, migrate, plan, rollback, status, verify
from meanbit.migrate.runtime import pace


@pytest.fixture
def source(tmp_path, cone, monkeypatch):
    monkeypatch.setattr(pace, "FIRST_WAIT", 0.0)
    monkeypatch.chdir(tmp_path)
    np.save("docs.npy", cone(600, 32))
    return tmp_path / "docs.npy"


def refused(source, error, match, **flags):
    before = sorted(source.parent.rglob("*"))
    with pytest.raises(error, match=match):
        migrate(source, **{"scores": "original", "to": "new", **flags})
    assert sorted(source.parent.rglob("*")) == before


@pytest.mark.parametrize(
    ("flags", "match"),
    [
        ({"to": None}, "either a target"),
        ({"in_place": True}, "either a target"),
        ({"to": ""}, "empty"),
        ({"to": "docs.npy"}, "exists"),
        ({"scores": "centered"}, "scores must be one of"),
        ({"recall": 95}, "recall must be"),
        ({"max_rate": 0}, "max_rate"),
        ({"threshold": float("nan")}, "finite"),
        ({"queries": np.ones((5, 31))}, "31 dimensions"),
    ],
)
def test_bad_requests_write_nothing(source, flags, match):
    refused(source, InputError, match, **flags)


def test_a_bad_row_is_named_before_the_first_write(source):
    vectors = np.load(source)
    vectors[417, 3] = np.nan
    np.save(source, vectors)
    refused(source, InputError, "417.*NaN")


def test_centred_vectors_are_not_centred_again(source):
    vectors = np.load(source)
    np.save(source, vectors - vectors.mean(0))
    refused(source, InputError, "already centred", scores="centred")


def test_an_unreachable_recall_stops_it(source):
    refused(source, CheckFailed, "short of the target", rescore="none")


def test_a_small_disk_stops_it(source, monkeypatch):
    monkeypatch.setattr("meanbit.migrate.study.preflight.free_bytes", lambda *_: 10_000)
    refused(source, CheckFailed, "10.0 kB is free")


def test_a_given_space_must_fit_the_source_and_the_flags(source, cone):
    metric = plan(source).metric
    space = meanbit.fit(np.load(source), scores="original", metric=metric)
    refused(source, SpaceError, "--scores original, not centred", scores="centred", space=space)
    narrow = meanbit.fit(cone(100, 16), scores="original", metric=metric)
    refused(source, SpaceError, "16 dimensions", space=narrow)
    assert (
        migrate(source, scores="original", to="new", space=space).fingerprint == space.fingerprint
    )


def test_a_target_belongs_to_one_source_and_one_layout(source, cone):
    migrate(source, scores="original", to="new")
    refused(source, InputError, "begun with --codec allocated, not rotated", codec="rotated")
    np.save("other.npy", cone(50, 32, seed=1))
    refused(source.with_name("other.npy"), InputError, "is taken by the migration of")


def test_two_unfinished_migrations_need_naming_and_only_one_can_serve(source):
    for name in ("one", "two"):
        migrate(source, scores="original", to=name)
    with pytest.raises(InputError, match="several migrations"):
        cutover(source)
    cutover(source, to="one")
    with pytest.raises(CheckFailed, match="already been cut over"):
        cutover(source, to="two")
    rollback(source, to="one")
    assert cutover(source, to="two").ok


def test_it_resumes_with_the_same_space_though_the_source_changed(source, cone, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(FileStore, "create", lambda *_: 1 / 0)
        migrate(source, scores="original", to="new")
    begun = status(source)
    assert begun.phase == "copying" and "meanbit migrate" in begun.next_step
    with pytest.raises(CheckFailed, match="Resume the copy"):
        cutover(source)
    np.save(source, cone(500, 32, seed=2))
    report = migrate(source, scores="original", to="new")
    assert (report.action, report.rows, report.fingerprint) == ("resumed", 500, begun.fingerprint)
    assert verify(source).ok


def test_time_outs_and_a_cap_on_batches_end_with_each_record_once(source, monkeypatch):
    write, sizes = UpgradedCollection.write, []

    def flaky(self, batch):
        sizes.append(len(batch))
        if len(batch) > 50 or len(sizes) % 5 == 0:
            raise TimeoutError("before")
        write(self, batch)
        if len(sizes) % 7 == 0:
            raise TimeoutError("after")

    monkeypatch.setattr(UpgradedCollection, "write", flaky)
    report = migrate(source, scores="original", to="new")
    assert sizes[0] == 600 and sum(size > 50 for size in sizes) < 9 < report.retries
    assert read_index("new").ntotal == 600 and verify(source).ok


def test_a_store_that_stays_down_is_given_up_on(source, monkeypatch):
    def down(*_):
        raise ConnectionError("https://user:secret@host")

    monkeypatch.setattr(UpgradedCollection, "write", down)
    with pytest.raises(CheckFailed, match="it will resume") as failure:
        migrate(source, scores="original", to="new")
    assert "secret" not in str(failure.value) and not status(source).running


def test_verify_trusts_neither_a_listing_nor_a_count(source, monkeypatch):
    migrate(source, scores="original", to="new")
    listed = UpgradedCollection.list_ids

    def forgetful(self, cursor, limit):
        ids, cursor = listed(self, cursor, limit)
        return [key for key in ids if key != 7], cursor

    for name, lie in (("list_ids", forgetful), ("count", lambda _: 601)):
        with monkeypatch.context() as patch:
            patch.setattr(UpgradedCollection, name, lie)
            assert [found.kind for found in verify(source).differences] == ["count"]


def test_a_threshold_is_carried_over_to_centred_scores(source):
    vectors = np.load(source)
    report = migrate(source, scores="centred", to="new", threshold=0.87)
    moved, space = report.thresholds.translation, read_index("new").space
    pairs, centred = np.triu_indices(600, 1), space.prepare(vectors)
    old, new = (vectors @ vectors.T)[pairs] >= 0.87, (centred @ centred.T)[pairs] >= moved.new
    assert old.sum() > 100 and new.sum() == pytest.approx(old.sum(), rel=0.05)


def test_duplicates_cost_no_recall(source):
    np.save(source, np.repeat(np.load(source)[:30], 20, 0))
    migrate(source, scores="original", to="new")
    assert verify(source).recall.value == 1


@pytest.mark.parametrize("rows", [1, 2, 11])
@pytest.mark.parametrize("scores", ["original", "centred"])
def test_tiny_collections(source, rows, scores):
    np.save(source, np.load(source)[:rows])
    if rows == 1 and scores == "centred":
        refused(source, InputError, "at least 2 rows", scores=scores)
    else:
        assert migrate(source, scores=scores, to="new").rows == rows and cutover(source).ok
