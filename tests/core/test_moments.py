import numpy as np
import pytest

import meanbit
from meanbit.core.arrays.exact import ExactSearch, recall, similarity, top_k, unit
from meanbit.core.arrays.sampling import Reservoir


def test_chunks_and_workers_give_the_mean_of_the_whole(cone):
    rows = cone(900, 20) * np.arange(1, 901, dtype="f4")[:, None]
    left = meanbit.RunningMean(20).update(rows[:100]).update(rows[100]).update(rows[101:500])
    left.merge(meanbit.RunningMean(20).update(rows[500:])).merge(meanbit.RunningMean(20))
    np.testing.assert_allclose(left.mean, unit(rows).mean(0), atol=1e-6)
    assert left.count == 900
    assert left.spread == pytest.approx(unit(rows).var(0).sum(), rel=1e-4)
    raw = meanbit.RunningMean(20, normalise=False).update(rows)
    np.testing.assert_allclose(raw.mean, rows.mean(0), rtol=1e-4)


def test_a_mean_settles_on_a_steady_stream_but_not_on_a_moving_one(cone):
    rows, steady, moving = cone(2000, 32), meanbit.RunningMean(32), meanbit.RunningMean(32)
    for start in range(0, 2000, 50):
        assert steady.settled == (start >= 400)
        steady.update(rows[start : start + 50])
        moving.update(rows[start : start + 50] + start / 2000)
    assert not moving.settled


def test_a_frozen_or_empty_mean_says_so(cone):
    running = meanbit.RunningMean(8)
    with pytest.raises(meanbit.InputError, match="no vectors"):
        running.freeze()
    running.update(cone(5, 8)).freeze()
    with pytest.raises(meanbit.InputError, match="frozen"):
        running.update(cone(5, 8))


def test_a_pending_space_is_stored_and_fitted_with_its_settings(cone):
    pending = meanbit.PendingSpace(32, scores="centred", min_rows=200, max_rows=600)
    assert meanbit.PendingSpace.from_json(pending.to_json()) == pending
    rows = cone(600, 32)
    assert pending.fit(rows) == meanbit.fit(rows, scores="centred")
    with pytest.raises(meanbit.SpaceError, match="damaged"):
        meanbit.PendingSpace.from_json('{"dim": 32, "scores": "other"}')


def test_a_reservoir_draws_evenly_from_the_whole_stream():
    reservoir = Reservoir(2000)
    for part in np.array_split(np.arange(50_000, dtype="f4")[:, None], 37):
        reservoir.add(part)
    assert len(np.unique(reservoir.rows)) == 2000
    assert np.histogram(reservoir.rows, 5, (0, 50_000))[0] == pytest.approx([400] * 5, abs=70)


def test_exact_search_in_batches_equals_a_full_sort(cone):
    rows, queries = cone(3000, 16), cone(20, 16, 1)
    search = ExactSearch(queries, 7, lambda q, x: similarity(q, x, "euclid"))
    for part in np.array_split(rows, [3, 10, 1500]):
        search.add(part)
    distances = ((queries[:, None].astype("f8") - rows) ** 2).sum(2)
    np.testing.assert_array_equal(search.rows, distances.argsort(1)[:, :7])
    np.testing.assert_array_equal(search.rows, top_k(-distances, 7))
    assert recall([[1, 2], [3, 4]], [[2, 9], [4, 3]]) == 0.75
