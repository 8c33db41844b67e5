"""Points that lack our vector: an unwrapped client wrote them, or codes cannot stand for them."""

from contextlib import closing

import numpy as np
import pytest
import qdrant_edge as qe
from qdrant_client import models as m

import meanbit
from integration.qdrant.engines import equals, params
from integration.qdrant.samples import DIM, our_names, points, upgraded
from meanbit.adapters.qdrant import UpdateOperation, create_shard, repair, wrap
from meanbit.adapters.qdrant.migration.store import store_of
from meanbit.migrate import verify

FEW_POINTS = "meanbit.adapters.qdrant.wrapper.strays.FEW_POINTS"
EAGER = m.OptimizersConfigDiff(indexing_threshold=1, vacuum_min_vector_number=100)


@pytest.mark.parametrize(
    ("scores", "seed", "few"), [("original", 0, 0), ("original", 1, 1000), ("centred", 2, 0)]
)
def test_an_unwrapped_write_is_found_at_once_after_any_history(
    real_engine, cone, fit, scores, seed, few, monkeypatch
):
    monkeypatch.setattr(FEW_POINTS, few)
    random, raw = np.random.default_rng(seed), real_engine.client
    fresh = iter(cone(2000, DIM, seed + 1))
    held = {row: next(fresh) for row in range(300)}
    client, name = wrap(raw), real_engine.name()
    client.create_collection(name, params(DIM), optimizers_config=EAGER, space=fit(scores))
    client.upsert(name, points(list(held.values())))
    strays = set()
    for _ in range(15):
        for action in random.choice(["stray", "wrapped", "delete", "repair", "optimise"], 2):
            key = int(random.choice([*strays, *random.integers(400, size=2)]))
            if action in ("stray", "wrapped"):
                held[key] = next(fresh)
                (raw if action == "stray" else client).upsert(name, points([held[key]], key, ""))
                (strays.add if action == "stray" else strays.discard)(key)
            elif action == "delete":
                raw.delete(name, [key, *random.integers(400, size=5).tolist()])
                held = {point.id: held[point.id] for point in raw.scroll(name, limit=400)[0]}
                strays &= held.keys()
            elif action == "repair":
                repair(raw, name)
                strays = set()
            else:
                real_engine.optimise(name)
        keys = [*strays, *list(held)[:2]]
        assert [client.query_points(name, held[key]).points[0].id for key in keys] == keys
        batch = [m.QueryRequest(query=held[key].tolist()) for key in keys]
        assert [reply.points[0].id for reply in client.query_batch_points(name, batch)] == keys


def looks_of(client, monkeypatch):
    """A list that grows with each pass over all points."""
    looks, scroll = [], client.scroll
    monkeypatch.setattr(client, "scroll", lambda *a, **k: looks.append(k) or scroll(*a, **k))
    return looks


def test_a_batch_looks_for_them_once(bridge, cone, fit, monkeypatch):
    vectors = cone(300, DIM)
    client, name = upgraded(bridge, fit(), vectors)
    looks = looks_of(bridge.client, monkeypatch)
    client.query_batch_points(name, [m.QueryRequest(query=each) for each in vectors[:5].tolist()])
    assert len(looks) == 1


def test_a_large_collection_is_passed_over_only_after_an_unwrapped_write(
    real_engine, cone, fit, monkeypatch
):
    monkeypatch.setattr(FEW_POINTS, 100)
    vectors, raw = cone(301, DIM), real_engine.client
    writer, name = upgraded(real_engine, fit(), vectors[:200])
    client, looks = wrap(raw, refresh=1000), looks_of(raw, monkeypatch)
    for row in range(200, 205):
        writer.upsert(name, points(vectors[[row]], row))
        raw.delete(name, [row - 100])
        assert client.query_points(name, vectors[row]).points[0].id == row
    assert len(looks) == 1
    raw.upsert(name, points(vectors[[300]], 7, ""))
    assert client.query_points(name, vectors[300]).points[0].id == 7


@pytest.mark.parametrize("bare", ["kept", "borrowed"])
def test_a_shard_notices_any_write_to_the_bare_one(tmp_path, cone, fit, bare):
    vectors, config = cone(203, DIM).tolist(), qe.EdgeVectorParams(DIM, qe.Distance.Cosine)
    shard = create_shard(tmp_path, qe.EdgeConfig(config), space=fit())
    shard.update(UpdateOperation.upsert_points([qe.Point(*p) for p in enumerate(vectors[:200])]))
    kept = shard.unwrapped if bare == "kept" else None
    with closing(shard):
        for key, row in (200, 200), (5, 201), (5, 202):
            asked = qe.QueryRequest(1, query=qe.Query.Nearest(vectors[row]))
            assert shard.query(asked)[0].score < 0.9999
            stray = qe.UpdateOperation.upsert_points([qe.Point(key, vectors[row])])
            (kept or shard.unwrapped).update(stray)
            shard.update(UpdateOperation.delete_points([row - 100]))
            assert shard.query(asked)[0].id == key
            repair(shard)


@pytest.fixture
def indexed(fit, cone):
    """Makes 1,500 points, among which Qdrant walks the graph for more than 53 matches."""

    def make(engine, scores, strays):
        vectors, raw, name = cone(1500, DIM), engine.client, engine.name()
        graph = m.HnswConfigDiff(m=4, ef_construct=32, full_scan_threshold=10)
        optimizers = m.OptimizersConfigDiff(indexing_threshold=1, default_segment_number=1)
        settings = {"hnsw_config": graph, "optimizers_config": optimizers}
        wrap(raw).create_collection(name, params(DIM), space=fit(scores), **settings)
        wrap(raw).upsert(name, points(vectors)[strays:])
        raw.upsert(name, points(vectors)[:strays])
        engine.optimise(name)
        return name, vectors

    return make


@pytest.mark.parametrize("scores", ["original", "centred"])
def test_indexed_strays_are_found_by_every_kind_of_request(real_engine, indexed, scores):
    (name, vectors), client = indexed(real_engine, scores, 150), wrap(real_engine.client)
    for row, vector in enumerate(vectors[:4].tolist()):
        average = m.RecommendQuery(recommend=m.RecommendInput(positive=[vector]))
        fused = {"prefetch": m.Prefetch(query=vector), "query": m.FusionQuery(fusion="rrf")}
        batch = [m.QueryRequest(query=vector)] * 2
        replies = [
            client.query_points(name, vector),
            client.query_points(name, vector, limit=100),
            client.query_points(name, vector, query_filter=equals("half", row % 2)),
            client.query_points(name, average),
            client.query_points(name, **fused),
            *client.query_batch_points(name, batch),
        ]
        groups = client.query_points_groups(name, "group", vector, limit=2).groups
        assert {groups[0].hits[0].id, *(reply.points[0].id for reply in replies)} == {row}


@pytest.mark.parametrize(("strays", "limit"), [(20, 10), (150, 10), (20, 100)])
def test_they_are_found_where_strict_mode_forbids_exact_search(served, indexed, strays, limit):
    (name, vectors), raw = indexed(served, "original", strays), served.client
    strict = m.StrictModeConfig(enabled=True, search_allow_exact=False, max_query_limit=100)
    raw.update_collection(name, strict_mode_config=strict)
    client = wrap(raw)
    for vector in vectors[:20]:
        best = raw.query_points(name, vector, limit=limit).points[0].score
        assert client.query_points(name, vector, limit=limit).points[0].score >= best - 1e-6


def _write_far_rows(client, name, how, listed):
    updates = [m.PointVectors(id=point.id, vector=point.vector) for point in listed]
    batch = m.Batch(ids=[p.id for p in listed], vectors=[p.vector for p in listed])
    operations = {
        "upsert operation": m.UpsertOperation(upsert=m.PointsBatch(batch=batch)),
        "update operation": m.UpdateVectorsOperation(update_vectors={"points": updates}),
    }
    if how in operations:
        client.batch_update_points(name, [operations[how]])
    else:
        given = {"columns": batch, "update_vectors": updates}.get(how, listed)
        getattr(client, "upsert" if how == "columns" else how)(name, given)


@pytest.mark.parametrize(
    ("metric", "how"),
    [
        *(("dot", how) for how in ("upsert", "update_vectors", "upsert operation")),
        *(("euclid", how) for how in ("columns", "upload_points", "update operation")),
    ],
)
def test_rows_far_outside_the_sample_are_found_and_verify(real_engine, fit, cone, metric, how):
    space, vectors, name = fit(metric=metric), cone(300, DIM), real_engine.name()
    client = wrap(real_engine.client, unwrapped_writers=False)
    client.create_collection(name, params(DIM, metric), optimizers_config=EAGER, space=space)
    client.upsert(name, points(vectors))
    vectors[1:5] *= np.float32([[-20], [30], [1e4], [1e7]])
    _write_far_rows(client, name, how, points(vectors[:6]))
    real_engine.optimise(name)
    stored = real_engine.client.retrieve(name, range(6), with_vectors=True)
    (ours,) = our_names(real_engine.client, name)
    assert [point.id for point in stored if ours in point.vector] == [0, 5]
    for reader in client, wrap(real_engine.client, unwrapped_writers=False):
        for query in vectors[[1, 2, 3, 9]]:
            wide, hits = vectors.astype(float), reader.query_points(name, query, limit=3).points
            scores = wide @ query if metric == "dot" else -((wide - query) ** 2).sum(axis=1)
            assert hits[0].id == scores.argmax()
    assert repair(client, name, everything=True) == 0 and verify(client, name).ok


@pytest.mark.parametrize("metric", ["cosine", "dot", "euclid"])
def test_one_large_column_does_not_hide_an_outdated_vector(bridge, cone, metric):
    vectors = cone(300, DIM)
    vectors[:, 0] += np.linspace(100, 300, 300)
    space = meanbit.fit(vectors, scores="original", metric=metric, codec="binary-centred")
    client, name = upgraded(bridge, space, vectors)
    assert repair(client, name, everything=True) == 0
    changed = np.hstack([vectors[:20, :1], vectors[20:40, 1:]]).tolist()
    updates = [m.PointVectors(id=row, vector=each) for row, each in enumerate(changed)]
    bridge.client.update_vectors(name, updates)
    assert repair(client, name, everything=True) == 20


@pytest.mark.parametrize(
    ("scores", "metric", "column", "spread"),
    [("original", "euclid", 1000, 0), ("original", "dot", 0, 1), ("centred", "cosine", 3, 0)],
)
def test_data_that_codes_cannot_rank_is_searched_by_floats(
    real_engine, cone, scores, metric, column, spread
):
    random, vectors = np.random.default_rng(0), cone(1520, DIM)
    vectors[:, 0] += column * random.integers(5, size=len(vectors))
    vectors *= random.lognormal(0, spread, (len(vectors), 1))
    queries, vectors = vectors[:20].astype(float), vectors[20:]
    space = meanbit.fit(vectors, scores=scores, metric=metric, codec="rotated")
    client, name = wrap(real_engine.client), real_engine.name()
    client.create_collection(name, params(DIM, metric), optimizers_config=EAGER, space=space)
    client.upsert(name, points(vectors))
    real_engine.optimise(name)
    store_of(client).open(name).tuning.set_candidates(10, 10)
    truth = space.score(queries, vectors)
    if metric == "euclid":
        truth = -np.linalg.norm(queries[:, None] - vectors, axis=2)
    found = [[hit.id for hit in client.query_points(name, each).points] for each in queries]
    assert (
        np.mean([np.isin(f, np.argsort(-t)[:10]) for f, t in zip(found, truth, strict=True)]) > 0.98
    )


def test_a_few_short_rows_are_found_under_euclid(real_engine):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(1510, DIM))
    space = meanbit.fit(vectors[10:1000], scores="original", metric="euclid", codec="rotated")
    vectors[:5] *= 0.05
    client, name = wrap(real_engine.client), real_engine.name()
    client.create_collection(name, params(DIM, "euclid"), optimizers_config=EAGER, space=space)
    client.upsert(name, points(vectors[:1500]))
    real_engine.optimise(name)
    for query in vectors[1500:]:
        short = {
            row for row in np.linalg.norm(vectors[:1500] - query, axis=1).argsort()[:10] if row < 5
        }
        assert short <= {hit.id for hit in client.query_points(name, query).points}
