"""What only real quantization shows: scores, order and the parameters that we send."""

import numpy as np
import pytest
from qdrant_client import models as m

import meanbit
from integration.qdrant.engines import equals, params
from integration.qdrant.samples import DIM, assert_exact, our_names, points, upgraded
from meanbit.adapters.qdrant import best_quantization, wrap
from meanbit.adapters.qdrant.migration.store import store_of
from meanbit.adapters.qdrant.stored.schema import quantization_config
from meanbit.adapters.qdrant.wrapper import strays
from meanbit.core.arrays.exact import recall, top_k
from meanbit.migrate import cutover, migrate, verify

EAGER = m.OptimizersConfigDiff(indexing_threshold=1)


def codes(**given):
    return m.SearchParams(quantization=m.QuantizationSearchParams(**given))


def stages(stage):
    yield stage
    for each in stage.prefetch if isinstance(stage.prefetch, list) else []:
        yield from stages(each)


@pytest.mark.parametrize(
    ("scores", "quantization"),
    [("original", "binary"), ("original", "turbo1.5"), ("centred", "turbo"), ("centred", "turbo4")],
)
def test_scores_are_exact_under_any_filter_before_and_after_optimising(
    real_engine, cone, scores, quantization
):
    vectors, queries = cone(1000, 384), cone(3, 384, 1)
    space = meanbit.fit(vectors[:300], scores=scores, codec="rotated", rotation="random")
    client, name = wrap(real_engine.client), real_engine.name()
    # The user's vector is quantized too, which is how raw binary scores have leaked elsewhere.
    theirs = params(384, quantization_config=quantization_config("binary"))
    graph = m.HnswConfigDiff(ef_construct=24)
    client.create_collection(
        name,
        theirs,
        optimizers_config=EAGER,
        hnsw_config=graph,
        space=space,
        quantization=quantization,
    )
    for field in ("half", "row"):
        client.create_payload_index(name, field, "integer")
    client.upsert(name, points(vectors))
    exact = space.score(queries, vectors)
    for _ in range(2):
        for only, count in (None, 10), (equals("half", 1), 10), (equals("row", 500), 1):
            for query, truth in zip(queries, exact, strict=True):
                hits = client.query_points(name, query, query_filter=only).points
                assert len(hits) == count
                np.testing.assert_allclose(
                    [h.score for h in hits], truth[[h.id for h in hits]], atol=1e-4
                )
        real_engine.optimise(name)
    assert real_engine.client.get_collection(name).indexed_vectors_count


@pytest.mark.parametrize("rescore", [True, False])
@pytest.mark.parametrize("metric", ["cosine", "dot", "euclid"])
@pytest.mark.parametrize("scores", ["original", "centred"])
def test_hits_are_sorted_and_no_score_is_approximate(
    real_engine, fit, cone, scores, metric, rescore
):
    space, vectors, query = fit(scores, metric), cone(300, DIM), cone(1, DIM, 1)[0]
    client, name = upgraded(real_engine, space, vectors)
    hits = client.query_points(name, query, search_params=codes(rescore=rescore)).points
    found = [hit.id for hit in hits]
    for row, hit in enumerate(hits):
        hit.id = row
    assert_exact(hits, space, query, vectors[found])
    assert (set(found) == set(top_k(space.score(query, vectors), 10)[0])) == rescore


@pytest.mark.parametrize("scores", ["original", "centred"])
def test_every_stage_sets_rescoring_and_oversampling(bridge, fit, cone, scores):
    client, name = upgraded(bridge, fit(scores), cone(50, DIM))
    (ours,) = our_names(bridge.client, name)

    def candidates(**request):
        bridge.client._client.sent = []
        client.query_points(name, cone(1, DIM, 1)[0], **request)
        sent = [stage for each in bridge.client._client.sent for stage in stages(each)]
        for stage in sent:
            assert None not in (
                stage.params.quantization.rescore,
                stage.params.quantization.oversampling,
            )
        scans = [stage for stage in sent if not stage.params.quantization.ignore]
        width = getattr(request.get("search_params"), "hnsw_ef", None)
        assert all((stage.using, stage.params.hnsw_ef) == (ours, width) for stage in scans)
        tops = [each.limit + (getattr(each, "offset", 0) or 0) for each in scans]
        return [
            int(n * e.params.quantization.oversampling) for n, e in zip(tops, scans, strict=True)
        ]

    assert candidates() == [400]
    store_of(client).open(name).tuning.set_candidates(57, 10)
    client = wrap(bridge.client)
    assert candidates() == candidates(limit=1) == [57]
    assert candidates(limit=10, offset=10) == [114]
    assert candidates(search_params=m.SearchParams(hnsw_ef=77)) == [57]
    assert candidates(search_params=codes(oversampling=3)) == [30]
    assert candidates(search_params=codes(rescore=False)) == [10]
    assert candidates(search_params=codes(ignore=True)) == []
    assert candidates(search_params=m.SearchParams(exact=True)) == []


def test_a_vector_added_in_place_is_quantized(bridge, cone):
    vectors, queries, name = cone(3000, DIM), cone(30, DIM, 1), bridge.name()
    bridge.client.create_collection(name, params(DIM), optimizers_config=EAGER)
    bridge.client.upsert(name, points(vectors))
    migrate(bridge.client, name, scores="original", in_place=True)
    cutover(bridge.client, name)

    def found(**given):
        replies = (
            wrap(bridge.client).query_points(name, q, search_params=codes(**given)) for q in queries
        )
        return recall(
            top_k(queries @ vectors.T, 10), [[hit.id for hit in r.points] for r in replies]
        )

    assert found(rescore=False) < 0.8 < 0.95 < found()


def test_verify_measures_against_its_own_exact_search(real_engine, cone):
    """On a source whose own quantization loses most neighbours."""
    vectors, queries = cone(400, DIM), cone(90, DIM, 1)
    client, name, to = real_engine.client, real_engine.name(), real_engine.name()
    client.create_collection(name, params(DIM), quantization_config=quantization_config("binary"))
    client.upsert(name, points(vectors))
    migrate(client, name, scores="original", to=to)
    store_of(client).open(to).tuning.set_candidates(12, 10)
    measured = verify(client, name, to=to, queries=queries).recall

    def by_numpy(asked):
        found = [[hit.id for hit in wrap(client).query_points(to, q).points] for q in asked]
        return recall(top_k(asked @ vectors.T, 10), np.array(found))

    assert measured.value < 0.9
    scored = [queries, np.delete(queries, np.s_[::3], 0)]
    assert any(measured.value == pytest.approx(by_numpy(each)) for each in scored)


@pytest.mark.parametrize("scores", ["original", "centred"])
def test_any_number_of_unwrapped_points_is_found(real_engine, fit, cone, scores, monkeypatch):
    monkeypatch.setattr(strays, "MAX_STRAYS", 20)
    space, vectors = fit(scores), cone(100, DIM)
    client, name = upgraded(real_engine, space, vectors[:50])
    for count in (51, 70, 100):
        real_engine.client.upsert(name, points(vectors)[50:count])
        query = vectors[count - 1]
        assert_exact(client.query_points(name, query).points, space, query, vectors[:count])


@pytest.mark.parametrize(
    "settings",
    [
        {"scores": "original", "codec": "binary-centred"},
        {"scores": "original", "codec": "rotated", "projection": meanbit.Projection("pca", 24)},
        {"scores": "centred", "codec": None, "projection": meanbit.Projection("pca", 24)},
        {
            "scores": "centred",
            "codec": "rotated",
            "blocks": (meanbit.Block(16, centre=False, weight=0.5), meanbit.Block(DIM - 16)),
        },
    ],
    ids=["signs", "projected codes", "projected scores", "blocks"],
)
def test_other_spaces(real_engine, fit, cone, settings):
    space, vectors = fit(**settings), cone(200, DIM) * np.float32(3)
    client, name = upgraded(real_engine, space, vectors[:190])
    real_engine.client.upsert(name, points(vectors)[190:])
    for query in (*cone(2, DIM, 1), vectors[195]):
        assert_exact(client.query_points(name, query).points, space, query, vectors)


def test_the_better_quantization_is_chosen_by_measuring(cone):
    """Signs lose nothing of vectors that are signs already, and TurboQuant rotates them."""
    corners = np.random.default_rng(0).choice(np.float32([-1, 1]), (1600, 64))
    chosen = [
        best_quantization(meanbit.fit(rows, scores="original", codec=codec), rows)
        for rows, codec in ((corners, "binary"), (cone(1600, 64), "binary"))
    ]
    assert chosen == ["binary", "turbo"]
