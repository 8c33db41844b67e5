"""Comparing records, hashing them, sampling them, and the rate limit."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from meanbit.adapters.contract import Batch, Rounding
from meanbit.adapters.registry import open_store
from meanbit.core.errors import InputError
from meanbit.migrate.records.baseline import Baseline
from meanbit.migrate.records.compare import differences
from meanbit.migrate.runtime import pace
from meanbit.migrate.runtime.batches import walk
from meanbit.migrate.runtime.pace import Pace
from meanbit.migrate.state.notebook import Notebook
from meanbit.migrate.study.sample import sample

VECTOR = np.linspace(0.1, 1, 16, dtype=np.float32)[None]
RECORD = Batch(
    [2**64 - 1], VECTOR, extras=[{"payload": {"a": 1, "b": [0.5]}}], others=[{"image": VECTOR[0]}]
)
EXACT, ROUNDING = (SimpleNamespace(rounding=Rounding(share)) for share in (0.0, 1e-6))


@pytest.mark.parametrize(
    ("change", "kinds"),
    [
        ({"vectors": np.nextafter(VECTOR, 2)}, None),
        ({"extras": [{"payload": {"b": [0.5], "a": 1}, "document": None}]}, None),
        ({"vectors": VECTOR + np.float32(1e-3) * np.eye(1, 16, dtype=np.float32)}, ["vector"]),
        ({"vectors": 2 * VECTOR}, ["vector"]),
        ({"vectors": VECTOR * np.nan}, ["vector"]),
        ({"present": np.array([False])}, ["vector"]),
        ({"extras": [{"payload": {"a": True, "b": [0.5]}}]}, ["payload"]),
        ({"extras": [{**RECORD.extras[0], "document": ""}]}, ["document"]),
        ({"others": [{}]}, ["vector 'image'"]),
        ({"others": [{"image": VECTOR[0, ::-1]}]}, ["vector 'image'"]),
    ],
)
def test_comparing_and_hashing_agree_on_what_is_a_change(change, kinds, tmp_path):
    other, key = replace(RECORD, **change), RECORD.ids[0]
    assert differences(RECORD, other, ROUNDING).get(key) == kinds
    store = open_store(VECTOR)
    notes = Notebook(store, str(tmp_path / "target"), Pace(store))
    with closing(Baseline(notes)) as baseline:
        baseline.record("source", RECORD.ids, RECORD)
        baseline.save()
    with closing(Baseline(notes).load()) as baseline:
        assert baseline.changed("source", RECORD.ids, other, ROUNDING) == ([key] if kinds else [])


@pytest.mark.parametrize("large", [1e4, 1e6, 1.7e12])
@pytest.mark.parametrize("collection", [EXACT, ROUNDING])
def test_a_large_column_hides_no_change(large, collection, cone, tmp_path):
    rows = np.c_[np.full(200, large), cone(200, 384)].astype(np.float32)
    noise = np.random.default_rng(0).choice(np.float32([1 - 2e-7, 1, 1 + 2e-7]), rows.shape)
    changed = rows * noise if collection is ROUNDING else rows.copy()
    changed[0], changed[1, 0], changed[2, 5] = rows[9], 1.01 * large, -rows[2, 5]
    if collection is EXACT:
        changed[2, 5] = np.nextafter(rows[2, 5], 2)
    before, after = Batch(list(range(200)), rows), Batch(list(range(200)), changed)
    assert list(differences(before, after, collection)) == [0, 1, 2]
    store = open_store(VECTOR)
    with closing(Baseline(Notebook(store, str(tmp_path / "target"), Pace(store)))) as baseline:
        baseline.record("source", before.ids, before)
        assert baseline.changed("source", after.ids, after, collection) == [0, 1, 2]


@pytest.mark.parametrize(("value", "same"), [(0.5000000000000001, True), (0.5000001, False)])
def test_only_the_last_digit_of_a_float_may_move(value, same):
    other = replace(RECORD, extras=[{"payload": {"a": 1, "b": [value]}}])
    assert (not differences(RECORD, other)) == same


def test_an_id_as_text_is_another_id():
    number, text = Batch([1], VECTOR), Batch(["1"], VECTOR)
    assert differences(number, text) == {1: ["missing"], "1": ["extra"]}


def test_a_sample_is_uniform_and_shuffled():
    store = open_store(np.c_[np.arange(50_000.0), np.full(50_000, 0.5)])
    drawn = sample(store.open(None), 2000, Pace(store))
    assert drawn.total == 50_000 and len(set(drawn.ids)) == 2000
    assert drawn.vectors[:, 0].tolist() == drawn.ids
    for part, least in ((drawn.ids, 330), (drawn.ids[:500], 70)):
        assert np.histogram(part, 5, (0, 50_000))[0].min() > least


def test_batches_recover_from_passing_faults_and_seldom_probe_a_cap():
    flaky, capped, sizes, rejected = pace.BatchSize(1000), pace.BatchSize(1000), [], 0
    for chance in np.random.default_rng(0).random(2000):
        flaky.failed() if chance < 0.05 else flaky.worked()
        sizes.append(flaky.limit)
        rejected += capped.limit > 100
        capped.failed() if capped.limit > 100 else capped.worked()
    assert np.mean(sizes) > 600 and rejected < 20 and capped.limit > 50


def test_the_rate_limit_spaces_the_batches(monkeypatch):
    now = [1000.0]
    clock = type("Clock", (), {})()
    clock.monotonic, clock.sleep = lambda: now[0], lambda wait: now.__setitem__(0, now[0] + wait)
    monkeypatch.setattr(pace, "time", clock)
    store, rows = open_store(np.ones((1000, 4))), 0
    for batch in walk(store.open(None), Pace(store, max_rate=100), "copying"):
        rows += len(batch)
        assert len(batch) <= 100 and rows <= 100 * (now[0] - 1000) + 1e-6
        now[0] += 0.1  # Handling a batch counts towards its time.
    assert now[0] - 1000 == pytest.approx(10.1)


@pytest.mark.parametrize(
    ("store", "match"), [("https://me:secret@host", "qdrant:"), (object(), "is not a store")]
)
def test_what_is_no_store_is_refused_without_repeating_it(store, match):
    with pytest.raises(InputError, match=match) as refusal:
        open_store(store)
    assert "secret" not in str(refusal.value)
