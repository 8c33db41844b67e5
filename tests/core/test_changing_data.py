"""Recall holds when the rows that come after tuning are unlike those before."""

import faiss
import numpy as np
import pytest

import meanbit
from meanbit.adapters.faiss import read_index, wrap, write_index
from meanbit.core.arrays.exact import recall, top_k, unit
from meanbit.core.kernels.miss_estimate import expected_misses

NARROWER = meanbit.Projection("pca", 64)


def topic(count, which, seed=0):
    """Rows that vary mostly in twelve directions of their topic's own."""
    basis = np.random.default_rng(which).standard_normal((13, 96))
    random = np.random.default_rng([which, seed])
    rows = random.standard_normal((count, 12)) @ basis[1:] + basis[0]
    return unit(rows + 1.2 * random.standard_normal(rows.shape) + 2).astype("f4")


def near(row, count, seed):
    return unit(row + 0.002 * np.random.default_rng(seed).standard_normal((count, 96))).astype("f4")


def tuned_index(rows, **settings):
    index = meanbit.Index(meanbit.fit(rows, **{"scores": "original", **settings}))
    index.add(rows)
    index.tune(0.95, topic(200, 0, seed=1))
    return index


@pytest.mark.parametrize("noise", [0.2, 0.4, 0.6])
def test_expected_misses_are_near_the_true_ones_of_noisy_estimates(noise):
    random, expected, missed = np.random.default_rng(0), [], []
    for _ in range(300):
        estimates = -np.sort(-random.exponential(size=4000)).astype("f4")
        exact = estimates + random.normal(0, noise, 4000).astype("f4")
        bar = np.sort(exact[:160])[-100]
        expected.append(expected_misses(estimates[:160], exact[:160], bar))
        missed.append((exact[160:] > bar).sum())
    assert np.median(expected) == pytest.approx(np.mean(missed), rel=0.15, abs=0.1)


@pytest.mark.parametrize("exact", [[1, 1, 1, 1, 1], [5, 1, 3, 2, -np.inf]])
def test_ties_and_an_unfilled_list_leave_no_doubt(exact):
    assert expected_misses(np.ones(5, "f4"), np.array(exact, "f4"), 1.0) == 0


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"metric": "euclid"},
        {"scores": "centred"},
        {"scores": "centred", "projection": NARROWER},
    ],
)
def test_a_query_among_more_near_copies_than_candidates_looks_further(settings):
    rows = topic(4000, 0)
    index = tuned_index(rows, **settings)
    tuning, copies, queries = index.tuning, near(rows[0], 90, 0), near(rows[0], 20, 1)
    index.add(copies)
    truth = top_k(index.space.score(queries, np.vstack([rows, copies])), 10)
    assert index.tuning is tuning
    assert recall(truth, index.search(queries, candidates=tuning.candidates)[1]) < 0.8
    assert recall(truth, index.search(queries)[1]) >= 0.95


def test_rows_like_the_others_cause_no_tuning():
    index = tuned_index(topic(4000, 0))
    tuning = index.tuning
    for part in np.array_split(topic(3000, 0, seed=2), 30):
        index.add(part)
    assert index.tuning is tuning


@pytest.mark.parametrize("kind", [None, "binary-flat", "binary-ivf"])
def test_a_new_topic_is_tuned_for_now_and_after_doubling(kind):
    old, new, queries = topic(5000, 0), topic(1500, 1), topic(200, 1, seed=1)
    plain = faiss.IndexFlatIP(96)
    plain.add(old)
    codec = "rotated" if kind else "allocated"
    index = wrap(plain, meanbit.fit(old, scores="original", metric="dot", codec=codec), kind=kind)
    assert index.tune(0.95, topic(200, 0, seed=1)).real_queries
    for rows in (new, topic(7000, 0, seed=2)):
        for part in np.array_split(rows, 15):
            index.add(part)
            plain.add(part)
        assert recall(plain.search(queries, 10)[1], index.search(queries, 10)[1]) >= 0.93
        assert kind is None or index.engine.tuning.raised


def test_a_stream_is_tuned_once_it_has_a_space():
    index = wrap(faiss.IndexFlatIP(96), scores="original")
    for part in np.array_split(topic(5000, 0), 10):
        index.add(part)
    assert index.engine.tuning.rows > 2500


def test_a_stream_into_a_binary_index_is_tuned_as_it_grows():
    rows, queries = topic(2400, 0), topic(100, 0, seed=1)
    pending = meanbit.PendingSpace(96, scores="original", min_rows=200)
    index = wrap(faiss.IndexFlatIP(96), pending, kind="binary-ivf")
    for part in np.array_split(rows, 12):
        index.add(part)
    assert index.engine.tuning.rows > 1200
    assert recall(top_k(queries @ rows.T, 10), index.search(queries, 10)[1]) >= 0.95


@pytest.mark.parametrize("kind", ["binary-flat", "binary-ivf", "binary-hnsw"])
def test_a_binary_index_finds_outliers_whatever_their_codes(kind, tmp_path):
    rows, queries = topic(1500, 0), topic(50, 0, seed=1)
    space = meanbit.fit(rows, scores="original", metric="dot", codec="rotated")
    index = wrap(
        faiss.index_factory(96, "IDMap2,Flat", faiss.METRIC_INNER_PRODUCT), space, kind=kind
    )
    rows[[1400, 1450]] *= 50
    index.add_with_ids(rows, np.arange(1500))
    index.remove_ids(np.append(np.arange(900), 1400))
    write_index(index, tmp_path / "index")
    found = read_index(tmp_path / "index").search(queries, 3, candidates=10)[1]
    tops = queries @ rows[1450] > 1
    assert tops.sum() > 40
    assert (found[tops, 0] == 1450).all()
    assert not np.isin(found[:, 1:], [1400, 1450]).any()


def test_writing_the_same_rows_again_does_not_keep_raising_the_effort():
    index, new, efforts = tuned_index(topic(3000, 0)), topic(500, 1), set()
    for _ in range(3):
        index.upsert(new, 3000 + np.arange(500))
        efforts.add(index.tuning.candidates)
    assert index.tuning.raised
    assert len(efforts) == 1
