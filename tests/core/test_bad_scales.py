"""Outliers, large columns and uneven lengths cost time, and never recall."""

import numpy as np
import pytest

import meanbit
from meanbit.core.analysis.drift import measure_drift
from meanbit.core.analysis.forecast import forecast
from meanbit.core.arrays.exact import unit

CODECS = ["allocated", "rotated", "binary-centred"]
ROWS, SAMPLE, DIM = 8000, 1500, 64


def embeddings(count, seed=0):
    noise = np.random.default_rng(seed).standard_normal((count, DIM))
    return unit(noise / np.sqrt(8 + np.arange(DIM)) + 0.1).astype("f4")


def one_long_row(rows, queries):
    rows[17] *= 1e4


def some_rows_with_a_huge_column(rows, queries):
    rows[::30, 5] = 1000


def later_rows_large_in_the_small_columns(rows, queries):
    for some in (rows, queries):
        some[:, :32] *= 30
    rows[-800:, 32:] *= 30
    queries[::2, 32:] *= 30


def later_rows_with_a_huge_small_column(rows, queries):
    for some in (rows, queries):
        some[:, :60] *= 1000
    rows[-300:, -1] = queries[::2, -1] = 1000


def later_rows_large_off_the_axes(rows, queries):
    later_rows_large_in_the_small_columns(rows, queries)
    turn = np.linalg.qr(np.random.default_rng(0).standard_normal((DIM, DIM)))[0]
    rows[:], queries[:] = rows @ turn, queries @ turn


def a_flag_that_is_set_later(rows, queries):
    rows[:, 0] = queries[:, 0] = 0
    rows[-800:, 0] = queries[::2, 0] = 0.6


def later_rows_a_little_longer(rows, queries):
    rows[-800:] *= 1.15


def a_large_column(rows, queries):
    for some in (rows, queries):
        some[:, 0] = np.random.default_rng(0).integers(0, 5, len(some)) * 3


def uneven_lengths(rows, queries):
    rows *= np.random.default_rng(0).lognormal(0, 1, (len(rows), 1))


def spoiled(spoil):
    rows, queries = embeddings(ROWS), embeddings(100, 1)
    spoil(rows, queries)
    return rows, queries


def true_recall(index, rows, queries, **effort):
    scores = queries.astype("f8") @ rows.T
    if index.space.metric == "euclid":
        scores -= (rows.astype("f8") ** 2).sum(1) / 2
    found = np.take_along_axis(scores, index.search(queries, 10, **effort)[1], 1)
    return (found >= np.sort(scores)[:, -10, None]).mean()


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(
    ("spoil", "metric"),
    [
        (one_long_row, "dot"),
        (some_rows_with_a_huge_column, "euclid"),
        (later_rows_large_in_the_small_columns, "euclid"),
        (later_rows_with_a_huge_small_column, "euclid"),
        (later_rows_large_off_the_axes, "dot"),
        (later_rows_a_little_longer, "dot"),
        (a_large_column, "euclid"),
        (a_large_column, "dot"),
        (uneven_lengths, "dot"),
    ],
)
def test_recall_holds_untuned_and_tuned(spoil, metric, codec):
    rows, queries = spoiled(spoil)
    space = meanbit.fit(rows[:SAMPLE], scores="original", metric=metric, codec=codec)
    index = meanbit.Index(space)
    index.add(rows)
    assert true_recall(index, rows, queries) >= 0.95
    # With a fixed number there is no second look, as in an engine that scans the codes itself.
    fixed = max(600, space.least_candidates(ROWS))
    assert true_recall(index, rows, queries, candidates=fixed) >= 0.9
    index.tune(0.95, queries[:50])
    assert true_recall(index, rows, queries[50:]) >= 0.93


@pytest.mark.parametrize("spoil", [one_long_row, some_rows_with_a_huge_column])
def test_outliers_teach_nothing_and_are_no_drift(spoil):
    rows = spoiled(spoil)[0][:SAMPLE]
    usual = np.abs(rows).max(1) <= 1
    space = meanbit.fit(rows, scores="original", metric="euclid")
    assert space == meanbit.fit(rows[usual], scores="original", metric="euclid")
    np.testing.assert_array_equal(space.transform.outliers(rows), ~usual)
    assert not measure_drift(space, rows).refit
    assert forecast(space, rows).candidates < 300


@pytest.mark.parametrize("rescore", ["float32", "float16", "int8"])
@pytest.mark.parametrize("codec", CODECS)
def test_zero_vectors_are_found_at_cosine_zero_and_crowd_nothing_out(cone, codec, rescore):
    rows = cone(3000, DIM)
    rows[::3] = 0
    index = meanbit.Index(meanbit.fit(rows, scores="original", codec=codec), rescore)
    index.add(rows)
    assert not index.reconstruct([0]).any() and not measure_drift(index.space, rows).refit
    assert true_recall(index, rows, cone(50, DIM, 1)) >= 0.95
    for query in (rows[0], -rows[1]):
        assert not index.search(query, 10)[0].any()


def test_int8_gives_way_to_float16_beside_a_large_column():
    rows, queries = spoiled(a_large_column)
    space = meanbit.fit(rows[:SAMPLE], scores="original", metric="dot")
    with pytest.warns(UserWarning, match="float16"):
        index = meanbit.Index(space, "int8")
    index.add(rows)
    assert index.rescore == "float16" and true_recall(index, rows, queries) >= 0.95


def test_copies_of_a_placeholder_make_no_outliers_of_the_rest():
    rows = embeddings(SAMPLE)
    rows[100:] = 0
    assert meanbit.fit(rows, scores="original", metric="dot", codec=None).sample_size == SAMPLE


@pytest.mark.parametrize("spoil", [later_rows_large_off_the_axes, a_flag_that_is_set_later])
@pytest.mark.parametrize(
    ("scores", "metric"), [("original", "cosine"), ("original", "euclid"), ("centred", "cosine")]
)
def test_only_rows_that_are_large_where_the_sample_was_small_are_outliers(spoil, scores, metric):
    rows = spoiled(spoil)[0]
    far = meanbit.fit(rows[:SAMPLE], scores=scores, metric=metric).transform.outliers(rows)
    assert not far[:-800].any() and far[-800:].mean() > 0.95


def test_a_space_tells_when_its_codes_rank_badly_and_remembers_it():
    settings = {"scores": "original", "metric": "euclid", "codec": "rotated"}
    assert meanbit.fit(embeddings(SAMPLE), **settings).least_candidates(ROWS) == 0
    space = meanbit.fit(spoiled(a_large_column)[0][:SAMPLE], **settings)
    loaded = meanbit.Space.from_bytes(space.to_bytes())
    assert loaded == space and loaded.least_candidates(ROWS) > ROWS / 5


def test_a_space_without_codes_tells_when_float16_would_misrank():
    rows = embeddings(SAMPLE)
    assert not meanbit.fit(rows, scores="centred", codec=None).shortlist_share
    rows[:, 0] = np.arange(SAMPLE) % 5 * 10
    assert meanbit.fit(rows, scores="centred", codec=None).shortlist_share == 1


@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_rotated_signs_see_past_a_constant_column(metric):
    rows, queries = embeddings(SAMPLE), embeddings(100, 1)
    found = []
    for constant in (0, 100):
        rows[:, 0] = queries[:, 0] = constant
        space = meanbit.fit(rows, scores="original", metric=metric, codec="rotated")
        found.append(forecast(space, rows, queries=queries).recall_at(100).value)
    assert found[1] >= found[0] - 0.03


@pytest.mark.parametrize("length", [1, 7])
@pytest.mark.parametrize("metric", ["dot", "euclid"])
def test_centred_signs_of_equally_long_rows_rank_as_under_cosine(cone, metric, length):
    rows, queries, lists = cone(2000, 128) * length, cone(50, 128, 1) * length, []
    for each in ("cosine", metric):
        space = meanbit.fit(rows, scores="original", metric=each, codec="binary-centred")
        index = meanbit.Index(meanbit.Space.from_bytes(space.to_bytes()), rescore=None)
        index.add(rows)
        lists.append(index.search(queries, 10)[1])
    assert (lists[0] == lists[1]).mean() > 0.98
    np.testing.assert_allclose(np.linalg.norm(index.reconstruct([0, 1]), axis=1), length, 1e-5)
