"""Plain searches on our vector alone, collections with one graph, and clients without Python."""

import json
import re
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import qdrant_edge as qe
from qdrant_client import models as m

import meanbit
from integration.qdrant.engines import equals, params
from integration.qdrant.samples import assert_exact, assert_same, our_names, points, upgraded
from meanbit import InputError
from meanbit.adapters import qdrant
from meanbit.adapters.qdrant import wrap
from meanbit.adapters.qdrant.stored.schema import code_bits
from meanbit.migrate import cutover, migrate, rollback, verify

WIDE = 384
EAGER = m.OptimizersConfigDiff(indexing_threshold=1, default_segment_number=1)


@pytest.fixture(scope="module")
def vectors():
    """Nearly without a mean, so that centring does not shrink float16's error."""
    rows = np.random.default_rng(0).normal(0.2, 1, (320, WIDE)).astype(np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def spaces(vectors):
    def fit(scores, metric):
        return meanbit.fit(vectors, scores=scores, metric=metric, codec="rotated")

    kinds = ("original", "cosine"), ("original", "dot"), ("centred", "cosine")
    return {" ".join(kind): fit(*kind) for kind in kinds}


def searches_of(client, monkeypatch):
    sent, send = [], client.query_points
    monkeypatch.setattr(client, "query_points", lambda *a, **k: sent.append(k) or send(*a, **k))
    return sent


@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_one_stage_gives_the_reply_of_the_users_vector(
    real_engine, vectors, spaces, metric, monkeypatch
):
    client, name = upgraded(real_engine, spaces[f"original {metric}"], vectors[:300])
    raw, sent = real_engine.client, searches_of(real_engine.client, monkeypatch)
    for query in vectors[[3, 300, 301]] * np.float32(0.9):
        scores = [hit.score for hit in raw.query_points(name, query).points]
        for request in (
            {},
            {"limit": 5, "offset": 7},
            {"query_filter": equals("group", 2), "with_vectors": True},
            {"score_threshold": (scores[0] + scores[9]) / 2},
        ):
            expected = raw.query_points(name, query, **request).points
            found = client.query_points(name, query, **request).points
            assert sent[-1]["using"] in our_names(raw, name) and not sent[-1].get("prefetch")
            assert_same(found, expected)
            asked = request.get("with_vectors")
            assert [hit.vector for hit in found] == [asked and e.vector[""] for e in expected]


def test_two_stages_serve_what_float16_cannot(real_engine, vectors, spaces):
    client, name = upgraded(real_engine, spaces["original dot"], vectors[:300])
    raw, query = real_engine.client, vectors[300]
    found, expected = (each.query_points(name, 500 * query).points for each in (client, raw))
    assert [hit.score for hit in found] == pytest.approx([e.score for e in expected], abs=1e-4)
    for count, hit in enumerate(raw.query_points(name, query).points):
        for nudge, passes in (-1e-6, True), (1e-6, False):
            request = m.QueryRequest(query=query.tolist(), score_threshold=hit.score + nudge)
            (reply,) = client.query_batch_points(name, [request])
            assert len(reply.points) == count + passes


@pytest.mark.parametrize("change", ["update", "delete"])
def test_a_stale_vector_gives_no_wrong_score(real_engine, vectors, spaces, change):
    client, name = upgraded(real_engine, spaces["original cosine"], vectors[:300])
    raw = real_engine.client
    assert client.query_points(name, vectors[5]).points[0].id == 5
    if change == "update":
        raw.update_vectors(name, [m.PointVectors(id=5, vector={"": vectors[310].tolist()})])
    else:
        raw.delete_vectors(name, [""], [5])
    assert_same(*(each.query_points(name, vectors[5]).points for each in (client, raw)))


def test_a_shards_hits_pass_for_its_own(tmp_path, vectors, spaces):
    config = qe.EdgeConfig(qe.EdgeVectorParams(WIDE, qe.Distance.Cosine))
    space = spaces["original cosine"]
    with closing(qdrant.create_shard(tmp_path, config, space=space)) as shard:
        listed = [qe.Point(p.id, p.vector, p.payload) for p in points(vectors)]
        shard.update(qdrant.UpdateOperation.upsert_points(listed))
        query = qe.Query.Nearest(vectors[4].tolist())
        hits = shard.query(qe.QueryRequest(10, query=query, with_payload=True, with_vector=True))
        assert_exact(hits, space, vectors[4], vectors, tolerance=5e-5)
        assert isinstance(hits[0], qe.ScoredPoint) and hits[0].payload["row"] == 4
        (twin,) = shard.retrieve([4], False, True)
        assert hits[0].vector == twin.vector


def graphs(raw, name):
    config = raw.get_collection(name).config
    vectors = config.params.vectors
    listed = vectors.values() if isinstance(vectors, dict) else [vectors]

    def links(own):
        return config.hnsw_config.m if own is None or own.m is None else own.m

    return sorted(links(each.hnsw_config) for each in listed)


@pytest.mark.parametrize("way_back", ["restore", "downgrade", "rollback"])
def test_the_original_graph_goes_and_comes_back(real_engine, cone, way_back):
    raw, name, vectors = real_engine.client, real_engine.name(), cone(301, 48)
    graph = m.HnswConfigDiff(m=12)
    raw.create_collection(name, params(48), optimizers_config=EAGER, hnsw_config=graph)
    raw.upsert(name, points(vectors[:300]))
    client = wrap(raw, refresh=0)
    with pytest.raises(InputError, match="not upgraded"):
        qdrant.drop_original_graph(client, name)
    migrate(client, name, scores="original", in_place=True)
    cutover(client, name)
    qdrant.drop_original_graph(client, name)
    assert graphs(raw, name) == [0, 12] and verify(client, name).ok
    raw.upsert(name, points(vectors[300:], 300, ""))
    best = m.RecommendQuery(recommend={"positive": [1, 2], "strategy": "best_score"})
    for query in vectors[300], 7, best:
        assert_same(*(each.query_points(name, query).points for each in (client, raw)))
    undo = {"restore": qdrant.restore_original_graph, "downgrade": qdrant.downgrade}
    undo.get(way_back, rollback)(client, name)
    assert graphs(raw, name) == [12] * (2 if way_back == "restore" else 1)


def test_a_new_space_gets_a_graph_after_the_original_one_went(real_engine, fit, cone):
    client, name = upgraded(real_engine, fit(), cone(50, 48))
    qdrant.drop_original_graph(client, name)
    qdrant.rebuild(client, name, space=fit(seed=1))
    assert graphs(real_engine.client, name) == [0, 16]


def test_a_shard_drops_its_original_graph(tmp_path, fit, cone):
    vectors, space = cone(400, 48), fit()
    eager = qe.EdgeOptimizersConfig(indexing_threshold=1)
    config = qe.EdgeConfig(qe.EdgeVectorParams(48, qe.Distance.Cosine), optimizers=eager)
    with closing(qdrant.create_shard(tmp_path, config, space=space)) as shard:
        listed = [qe.Point(*each) for each in enumerate(vectors.tolist())]
        shard.update(qdrant.UpdateOperation.upsert_points(listed))
        sizes = []
        for step in qdrant.drop_original_graph, qdrant.restore_original_graph:
            step(shard)
            sizes.append(sum(each.stat().st_size for each in tmp_path.rglob("links*.bin")))
            hits = shard.query(qe.QueryRequest(10, query=qe.Query.Nearest(vectors[0].tolist())))
            assert_exact(hits, space, vectors[0], vectors)
    assert sizes[0] < 0.75 * sizes[1]


@pytest.mark.parametrize(("kind", "version"), [("turbo", 1), ("turbo2", 2)])
def test_a_chosen_quantization_is_stored_and_survives_a_rebuild(
    real_engine, fit, cone, kind, version
):
    raw, name = real_engine.client, real_engine.name()
    wrap(raw).create_collection(name, params(48), space=fit(), quantization=kind)
    wrap(raw).upsert(name, points(cone(50, 48)))
    qdrant.rebuild(raw, name)
    config, (ours,) = raw.get_collection(name).config, our_names(raw, name)
    record = config.metadata["meanbit"]
    assert (record["version"], record["active"]["quantization"]) == (version, kind)
    assert code_bits(config.params.vectors[ours].quantization_config) == version


@pytest.mark.parametrize("kind", ["original cosine", "original dot", "centred cosine"])
def test_the_manuals_lines_for_other_languages(real_engine, vectors, spaces, kind):
    manual = (Path(__file__).parents[2] / "docs/qdrant.md").read_text()
    (lines,) = re.findall(r"## Other languages.*?```py\n(.*?)```", manual, re.DOTALL)
    space, (wrapped, name) = spaces[kind], upgraded(real_engine, spaces[kind])
    exported = json.loads(json.dumps(qdrant.export_transform(wrapped, name)))
    bare = {"np": np, "models": m, "client": real_engine.client, "name": name, "t": exported}
    exec(lines, bare)
    for row, vector in enumerate(vectors[:40]):
        bare["write"](row, vector)
    assert qdrant.repair(wrapped, name, everything=True) == 0
    for query in 0.9 * vectors[[3, 300]]:
        hits = [m.ScoredPoint(id=key, version=0, score=s) for key, s in bare["search"](query, 10)]
        assert_exact(hits, space, query, vectors[:40], tolerance=1e-4)
