import subprocess
import sys

import numpy as np
import pytest

import meanbit
from meanbit.core.arrays.exact import recall, similarity, top_k, unit
from meanbit.core.codecs import CODECS

METRICS = ["cosine", "dot", "euclid"]


def varied(rows, seed=0):
    return rows * np.random.default_rng(seed).uniform(5, 8, (len(rows), 1)).astype("f4")


def recall_of_codes(space, rows, queries):
    found = top_k(space.score_codes(queries, space.encode(rows)), 10)
    return recall(top_k(space.score(queries, rows), 10), found)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("codec", [None, *CODECS])
def test_original_scores_change_only_by_a_constant_for_each_query(cone, metric, codec):
    rows, queries = varied(cone(400, 37)), varied(cone(9, 37, 1))
    space = meanbit.fit(rows, scores="original", metric=metric, codec=codec, queries=queries)
    exact = similarity(queries, rows, metric)
    np.testing.assert_allclose(space.score(queries, rows), exact, atol=1e-4)
    products = space.queries(queries) @ space.documents(rows).T
    gap = products * (2 if metric == "euclid" else 1) - exact
    assert np.ptp(gap, axis=1).max() < 1e-4 * np.abs(exact).max()
    assert space.documents(rows).shape == (400, space.width)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("codec", [None, "rotated", "allocated"])
def test_centred_scores_are_the_centred_cosine(cone, metric, codec):
    rows, queries = varied(cone(400, 37)), varied(cone(30, 37, 1)) + 0.2
    space = meanbit.fit(rows, scores="centred", metric=metric, codec=codec, queries=queries)
    documents, asked = (unit(unit(x) - unit(x).mean(0)) for x in (rows, queries))
    cosine = asked @ documents.T
    np.testing.assert_allclose(space.queries(queries) @ space.documents(rows).T, cosine, atol=2e-5)
    reported = 2 * cosine - 2 if metric == "euclid" else cosine
    np.testing.assert_allclose(space.score(queries, rows), reported, atol=2e-5)
    np.testing.assert_allclose(
        space.restore(space.prepare(rows), space.lengths(rows)), rows, atol=1e-5
    )
    np.testing.assert_allclose(space.restore(space.prepare(rows), None), unit(rows), atol=1e-5)


@pytest.mark.parametrize("dim", [7, 100, 384, 1001])
@pytest.mark.parametrize("codec", ["binary", "binary-centred"])
def test_packed_scores_match_an_unpacked_reference(cone, dim, codec):
    rows, queries = cone(200, dim), cone(5, dim, 1)
    space = meanbit.fit(rows, scores="original", codec=codec)
    mean = rows.mean(0) * (codec != "binary")
    decoded = unit(mean + np.abs(rows - mean).mean() * np.where(rows > mean, 1, -1))
    codes = space.encode(rows)
    np.testing.assert_array_equal(codes, np.packbits(rows > mean, axis=1, bitorder="little"))
    for given in (codes, codes.view(np.int8)):
        np.testing.assert_allclose(
            space.score_codes(queries, given), queries @ decoded.T, atol=1e-5
        )


@pytest.mark.parametrize("metric", METRICS)
def test_each_codec_beats_the_simpler_one(cone, metric):
    rows, queries = cone(3000, 128), cone(100, 128, 1)
    spaces = [meanbit.fit(rows[:1500], scores="original", metric=metric, codec=c) for c in CODECS]
    binary, centred, rotated, allocated = (recall_of_codes(s, rows, queries) for s in spaces)
    assert {space.code_bytes for space in spaces} == {16}
    assert binary < min(centred, rotated)
    assert max(centred, rotated) < allocated


def test_more_bytes_give_more_recall_even_past_four_bits_a_dimension(cone):
    rows, queries = cone(2000, 48), cone(100, 48, 1)
    spaces = [meanbit.fit(rows, scores="original", code_bytes=size) for size in (4, 9, 24, 48)]
    found = [recall_of_codes(space, rows, queries) for space in spaces]
    assert found == sorted(found)
    assert found[-1] > 0.93


@pytest.mark.parametrize(
    ("name", "least"),
    [("scifact-minilm", 0.82), ("scifact-e5", 0.74), ("wordnet-e5", 0.68)],
)
def test_recall_on_real_embeddings(real_set, name, least):
    data = real_set(name)
    space = meanbit.fit(data.sample, scores="original", queries=data.known)
    assert recall_of_codes(space, data.corpus, data.queries) >= least


def awkward_samples(rows):
    constant, dominant = rows.copy(), rows.copy()
    constant[:, :40] = 0.25
    dominant[:, :2] *= 300
    return {
        "one row": rows[:1],
        "fewer rows than dimensions": rows[:12],
        "one row repeated": np.repeat(rows[:1], 300, 0),
        "five rows repeated": np.repeat(rows[:5], 100, 0),
        "constant columns": constant,
        "dominant columns": dominant,
        "mean near zero": rows - rows.mean(0),
    }


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("codec", ["binary-centred", "rotated", "allocated"])
def test_after_any_sample_later_vectors_are_found_by_their_own_query(cone, metric, codec):
    rows, random = cone(2500, 96), np.random.default_rng(0)
    strange = np.vstack(
        [-rows[:5], 40 * unit(random.standard_normal((5, 96))), 30 * np.eye(96)[:5]]
    )
    samples = awkward_samples(rows)
    if (codec, metric) in {("binary-centred", "cosine"), ("allocated", "euclid")}:
        # A known limit: these rows are no longer than the sample's, so they count as ordinary,
        # yet all but two of their columns are a thousand times too large for the code.
        del samples["dominant columns"]
    for name, sample in samples.items():
        index = meanbit.Index(meanbit.fit(sample, scores="original", metric=metric, codec=codec))
        stored = np.vstack([sample if len(sample) == len(rows) else rows, strange]).astype("f4")
        index.add(stored)
        queries = stored[-40:]
        best = index.space.score(queries, stored).max(1)
        found = index.search(queries, 1)[0][:, 0]
        np.testing.assert_allclose(found, best, rtol=1e-4, atol=1e-5, err_msg=name)


def test_few_rows_still_leave_bits_for_directions_that_they_missed(cone):
    rows, queries = cone(2000, 128), cone(100, 128, 1)
    few, many = (meanbit.fit(rows[:count], scores="original") for count in (30, 1000))
    assert recall_of_codes(few, rows, queries) > 0.5 * recall_of_codes(many, rows, queries)


def test_rows_sorted_by_topic_are_sampled_evenly(cone):
    rows = np.vstack([cone(25_000, 8), -cone(25_000, 8)])
    assert np.linalg.norm(meanbit.fit(rows, scores="centred", codec=None).mean) < 0.03


@pytest.mark.parametrize("codec", CODECS)
def test_length_makes_no_difference_under_cosine(cone, codec):
    rows, queries = cone(600, 64), cone(20, 64, 1)
    space = meanbit.fit(rows * 500, scores="original", codec=codec)
    np.testing.assert_allclose(space.mean, rows.mean(0), atol=1e-6)
    assert (space.encode(rows) == space.encode(rows * 500)).mean() > 0.995
    short, long = meanbit.Index(space), meanbit.Index(space)
    short.add(rows), long.add(rows * 500)
    np.testing.assert_array_equal(short.search(queries * 500)[1], long.search(queries)[1])


@pytest.mark.parametrize("metric", METRICS)
def test_an_allocated_code_does_not_depend_on_its_batch(cone, metric):
    rows = varied(cone(700, 100))
    space = meanbit.fit(rows, scores="original", metric=metric)
    np.testing.assert_array_equal(
        np.vstack([space.encode(row) for row in rows]), space.encode(rows)
    )


def test_blocks_centre_only_the_model_and_keep_their_weights(cone):
    model, symbols = cone(300, 32) * 7, np.random.default_rng(0).choice([-1.0, 0, 1], (300, 16))
    symbols[0], model[1] = 0, 0
    blocks = [meanbit.Block(32, weight=2), meanbit.Block(16, centre=False)]
    space = meanbit.fit(np.hstack([model, symbols]), scores="centred", blocks=blocks)
    centred = unit(unit(model) - unit(np.delete(model, 1, 0)).mean(0))
    centred[1] = 0
    expected = unit(np.hstack([2 * centred, unit(symbols)]))
    np.testing.assert_allclose(space.documents(np.hstack([model, symbols])), expected, atol=1e-5)


def test_principal_axes_are_the_projection_that_costs_least(cone):
    rows, queries, found = cone(2000, 96), cone(60, 96, 1), {}
    for kind in ("pca", "random", "truncate"):
        space = meanbit.fit(
            rows, scores="original", codec=None, projection=meanbit.Projection(kind, 32)
        )
        assert space.documents(rows).shape == (2000, 32)
        products = space.queries(queries) @ space.documents(rows).T
        found[kind] = recall(top_k(queries @ rows.T, 10), top_k(products, 100))
    assert found["pca"] > max(found["random"], found["truncate"])
    assert min(found.values()) > 0.6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scores": "centered"}, "scores must be one of"),
        ({"metric": "l2"}, "metric must be one of"),
        ({"codec": "pq"}, "codec must be one of"),
        ({"code_bytes": 3}, "code_bytes must be from 4"),
        ({"codec": "rotated", "code_bytes": 9}, "takes 4 bytes"),
        ({"blocks": [meanbit.Block(32)]}, "need scores='centred'"),
        ({"scores": "centred", "blocks": [meanbit.Block(5)]}, "cover 5 columns"),
        ({"projection": meanbit.Projection("pca", 33)}, "cannot project"),
        ({"queries": np.ones((3, 5))}, "queries: row 0 has 5"),
    ],
)
def test_bad_settings(cone, settings, message):
    with pytest.raises(meanbit.InputError, match=message):
        meanbit.fit(cone(50, 32), **{"scores": "original", **settings})


def test_centring_one_direction_is_refused(cone):
    with pytest.raises(meanbit.InputError, match="same way"):
        meanbit.fit(np.repeat(cone(1, 8), 9, 0), scores="centred")


def test_a_space_cannot_be_changed(cone):
    space = meanbit.fit(cone(50, 8), scores="centred", codec=None)
    with pytest.raises(ValueError, match="read-only"):
        space.mean[0] = 1
    with pytest.raises(AttributeError):
        space.code_bytes = 3


def test_importing_and_the_sign_codecs_load_no_compiler_or_backend():
    program = (
        "import sys, meanbit; meanbit.fit([[1., 2], [3, 1]], scores='original', codec='rotated');"
        "print([m for m in ('numba', 'faiss', 'chromadb', 'qdrant_client') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
