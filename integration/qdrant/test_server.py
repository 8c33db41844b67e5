"""What only a server has: limits on requests, strict mode, shard keys, snapshots, queues."""

import asyncio
import threading

import numpy as np
import pytest
from qdrant_client import models as m

import meanbit
from integration.qdrant.engines import equals, params
from integration.qdrant.relay import failure
from integration.qdrant.samples import DIM, aliased, assert_exact, assert_same, points, upgraded
from integration.qdrant.servers import wait_for
from meanbit import InputError, SpaceError
from meanbit.adapters.qdrant import rebuild, repair, wrap
from meanbit.adapters.qdrant.migration.store import store_of
from meanbit.adapters.qdrant.stored import barriers
from meanbit.migrate import cutover, migrate, rollback, status, verify

rest_only = pytest.mark.parametrize("served", ["rest"], indirect=True)


def test_the_asynchronous_client_uploads_from_inside_its_loop(served, fit, cone):
    space, vectors, name = fit("centred"), cone(40, DIM), served.name()

    async def session():
        raw = served.server.client(grpc=served.kind == "grpc", asynchronous=True)
        await wrap(raw).create_collection(name, params(DIM), space=space)
        client = wrap(raw)
        client.upload_points(name, iter(points(vectors)))
        reply = await client.query_points(name, vectors[0])
        assert status(client, name).phase and repair(client, name) == 0
        await client.close()
        return reply.points

    assert_exact(asyncio.run(session()), space, vectors[0], vectors)


def test_a_search_outlasts_a_failure_to_read_the_settings_again(relay, relayed, fit, cone):
    vectors = cone(40, DIM)
    client, name = upgraded(relayed, fit("centred"), vectors, refresh=0)
    relay.intercept = lambda request: request.method == "GET" and failure(500, "a shard is down")
    assert_exact(client.query_points(name, vectors[0]).points, fit("centred"), vectors[0], vectors)
    client.upsert(name, points(vectors[:1], 40))
    relay.intercept = lambda _: None
    assert client.count(name).count == 41


@rest_only
def test_a_request_that_the_server_takes_unwrapped_is_taken_wrapped(served, cone):
    """At 3,072 dimensions, where the Space too is larger than a request may be."""
    vectors = cone(450, 3072)
    space = meanbit.fit(vectors, scores="original", codec="rotated")
    _, name = upgraded(served, space)
    client = wrap(served.client)
    assert client.upsert(name, points(vectors)).status == "completed"
    assert client.count(name).count == 450 and repair(client, name, everything=True) == 0
    assert_exact(client.query_points(name, vectors[7]).points, space, vectors[7], vectors)


@pytest.mark.parametrize("how", ["upsert", "update_vectors", "batch", "upload_points"])
def test_a_write_that_our_vector_makes_too_large_is_split(relay, relayed, fit, cone, how):
    vectors = cone(60, DIM)
    client, name = upgraded(relayed, fit(), vectors[::-1])
    listed = points(vectors)
    too_large = failure(400, "JSON payload (9 bytes) is larger than allowed (limit: 8 bytes).")
    relay.intercept = lambda request: str(request.body).count("meanbit-") > 20 and too_large
    updates = [m.PointVectors(id=each.id, vector=each.vector) for each in listed]
    if how == "batch":
        operations = [
            m.UpsertOperation(upsert=m.PointsList(points=listed[:30])),
            m.SetPayloadOperation(set_payload={"payload": {"last": True}, "points": [0]}),
            m.UpdateVectorsOperation(update_vectors={"points": updates[30:]}),
        ]
        assert len(client.batch_update_points(name, operations)) == 3
        assert client.retrieve(name, [0])[0].payload["last"]
    else:
        getattr(client, how)(name, updates if how == "update_vectors" else listed)
    assert repair(client, name, everything=True) == 0
    held = [each.vector for each in client.scroll(name, limit=60, with_vectors=True)[0]]
    np.testing.assert_allclose(held, vectors, atol=1e-6)


@pytest.mark.parametrize("in_place", [False, True])
def test_strict_modes_limits_are_kept(served, cone, in_place):
    strict = m.StrictModeConfig(
        enabled=True,
        max_query_limit=60,
        search_max_oversampling=3,
        search_max_hnsw_ef=100,
        search_max_batchsize=4,
        upsert_max_batchsize=25,
        unindexed_filtering_retrieve=False,
        unindexed_filtering_update=False,
    )
    vectors, raw = cone(100, DIM), served.client
    _, name = aliased(served, vectors, strict_mode_config=strict)
    where = {"in_place": True} if in_place else {"to": served.name()}
    migrate(raw, name, scores="centred", codec="rotated", **where)
    assert cutover(raw, name).ok
    assert raw.get_collection(name).config.strict_mode_config.max_query_limit == 60
    raw.upload_points(name, points(vectors), batch_size=25, wait=True)
    assert repair(raw, name) == 100
    client = wrap(raw)
    hits = client.query_points(name, vectors[0]).points
    assert_exact(hits, client.space(name), vectors[0], vectors)


def test_a_stream_freezes_under_strict_mode(served, cone):
    strict = m.StrictModeConfig(enabled=True, max_query_limit=30, search_allow_exact=False)
    pending = meanbit.PendingSpace(DIM, scores="original", min_rows=50, max_rows=50)
    client, name = wrap(served.client), served.name()
    client.create_collection(name, params(DIM), strict_mode_config=strict, space=pending)
    client.upsert(name, points(cone(60, DIM)))
    assert client.space(name) is not None


def test_a_filter_at_strict_modes_limit_still_works(served, falls_back, fit, cone):
    strict = m.StrictModeConfig(enabled=True, filter_max_conditions=1, condition_max_size=2)
    client, name, vectors = wrap(served.client), served.name(), cone(40, DIM)
    client.create_collection(name, params(DIM), strict_mode_config=strict, space=fit())
    client.upsert(name, points(vectors))
    served.client.upsert(name, points(vectors)[:9])
    search = {"query": vectors[1], "query_filter": equals("half", 1)}
    expected = served.client.query_points(name, **search).points
    assert_same(client.query_points(name, **search).points, expected)


@pytest.mark.parametrize("in_place", [False, True])
def test_shard_keys_travel_with_their_points(keyed, cone, in_place):
    raw, name, vectors = keyed.client, keyed.name(), cone(90, DIM)
    raw.create_collection(name, params(DIM), sharding_method=m.ShardingMethod.CUSTOM)
    everyone = points(vectors)
    for key, shards, part in ("eu", 2, everyone[:60]), (7, 1, everyone[60:]):
        raw.create_shard_key(name, key, shards_number=shards)
        raw.upsert(name, part, shard_key_selector=key)
    to = {} if in_place else {"to": keyed.name()}
    migrate(raw, name, scores="original", in_place=in_place, **to)
    raw.delete(name, [0, 1], shard_key_selector="eu")
    raw.upsert(name, everyone[:1], shard_key_selector=7)
    assert not verify(raw, name, **to).ok
    assert cutover(raw, name, **to).ok
    app, target = wrap(raw), to.get("to", name)
    shards = raw.collection_cluster_info(target).local_shards
    assert sorted(str(shard.shard_key) for shard in shards) == ["7", "eu", "eu"]
    app.delete(target, [2], shard_key_selector="eu")
    app.upsert(target, everyone[2:3], shard_key_selector=7)
    search = {"query": vectors[5], "shard_key_selector": 7}
    assert_same(
        app.query_points(target, **search).points, raw.query_points(target, **search).points
    )
    assert rollback(raw, name, **to).ok
    keys = {point.id: point.shard_key for point in raw.scroll(name, limit=100)[0]}
    assert keys == {0: 7, 2: 7} | {row: "eu" if row < 60 else 7 for row in range(3, 90)}


def test_one_id_under_two_shard_keys_stops_a_copy(keyed, cone):
    raw, name, listed = keyed.client, keyed.name(), points(cone(90, DIM))
    raw.create_collection(name, params(DIM), sharding_method=m.ShardingMethod.CUSTOM)
    for key, part in ("eu", listed), ("us", listed[:1]):
        raw.create_shard_key(name, key)
        raw.upsert(name, part, shard_key_selector=key)
    for workers in 1, 2:
        with pytest.raises(InputError, match="same id under several shard keys"):
            migrate(raw, name, scores="original", to=keyed.name(), workers=workers)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_hybrid_collection_gives_the_same_fused_results(served, cone, in_place):
    raw, name, vectors = served.client, served.name(), cone(100, DIM)
    late = m.MultiVectorConfig(comparator="max_sim")
    dense = {"text": params(DIM), "image": params(8), "late": params(4, multivector_config=late)}
    sparse = {"words": m.SparseVectorParams(modifier="idf")}
    raw.create_collection(name, dense, sparse_vectors_config=sparse)
    raw.create_payload_index(name, "half", "integer")

    def point(row, values):
        words = m.SparseVector(indices=[row % 5, 5 + row % 11], values=[1 + row / 7, 0.3])
        others = {"image": values[:8], "late": [values[:4], values[4:8]], "words": words}
        return m.PointStruct(id=row, vector={"text": values, **others}, payload={"half": row % 2})

    raw.upsert(name, [point(*each) for each in enumerate(vectors.tolist())])
    stages = [
        m.Prefetch(query=vectors[3].tolist(), using="text", limit=20, filter=equals("half", 1)),
        m.Prefetch(query=m.SparseVector(indices=[3], values=[1]), using="words", limit=20),
    ]
    searches = [
        {"prefetch": stages, "query": m.FusionQuery(fusion="dbsf")},
        {"prefetch": stages, "query": [vectors[3, :4].tolist()], "using": "late"},
    ]
    expected = [raw.query_points(name, **each).points for each in searches]
    where = {"in_place": True} if in_place else {"to": served.name()}
    migrate(raw, name, vector="text", scores="original", **where)
    assert cutover(raw, name).ok
    for search, hits in zip(searches, expected, strict=True):
        assert_same(wrap(raw).query_points(where.get("to", name), **search).points, hits)


def snapshot(engine, name):
    """Where the node keeps a new snapshot of this collection."""
    taken = engine.client.create_snapshot(name).name
    return (engine.server.folder / "snapshots" / name / taken).as_uri()


def test_a_snapshot_restores_with_its_companion_or_is_rebuilt(keyed, fit, cone):
    space, vectors = fit("centred"), cone(60, DIM)
    client, name = upgraded(keyed, space, vectors[:50])
    taken = {end: snapshot(keyed, name + end) for end in ("", ".meanbit")}
    client.upsert(name, points(vectors[50:], 50))
    client.recover_snapshot(name, taken[""], priority="snapshot")
    both, alone = keyed.name(), keyed.name()
    for end, place in taken.items():
        client.recover_snapshot(both + end, place)
    client.recover_snapshot(alone, taken[""])
    with pytest.raises(SpaceError, match="rebuild"):
        wrap(keyed.client).query_points(alone, vectors[0])
    rebuild(client, alone, space=space)
    for each in name, both, alone:
        hits = wrap(keyed.client).query_points(each, vectors[55]).points
        assert_exact(hits, space, vectors[55], vectors[:50])


def test_a_snapshot_from_before_a_migration_restores_once_the_collection_is_deleted(keyed, cone):
    client, vectors = wrap(keyed.client), cone(100, DIM)
    name, _ = aliased(keyed, vectors)
    taken = snapshot(keyed, name)
    migrate(client, name, scores="original", in_place=True)
    for step in cutover, rollback:
        step(client, name)
        assert client.get_collection(name).config.params.vectors.size == DIM
        with pytest.raises(Exception, match="not compatible"):
            client.recover_snapshot(name, taken)
    client.delete_collection(name)
    client.recover_snapshot(name, taken)
    assert client.space(name) is None and client.query_points(name, vectors[7]).points[0].id == 7


@rest_only
def test_a_rollback_during_an_optimisation_brings_no_deleted_point_back(served, cone):
    raw, gone = served.client, list(range(50))
    name, _ = aliased(served, cone(900, DIM))
    migrate(raw, name, scores="original", in_place=True)
    slow = m.HnswConfigDiff(m=100, ef_construct=900, full_scan_threshold=10, max_indexing_threads=1)
    raw.update_collection(name, optimizers_config=optimizers(), hnsw_config=slow)
    wait_for(lambda: raw.get_optimizations(name).running, "the optimiser")
    raw.delete(name, gone)
    rollback(raw, name)
    served.optimise(name)
    assert not raw.retrieve(name, gone)


def optimizers(**more):
    return m.OptimizersConfigDiff(indexing_threshold=10, **more)


def test_points_that_await_their_index_are_copied(served, cone):
    raw, name, target = served.client, served.name(), served.name()
    stalled = optimizers(prevent_unoptimized=True, max_optimization_threads=0)
    raw.create_collection(name, params(DIM), optimizers_config=stalled)
    raw.upsert(name, points(cone(300, DIM)), wait=False)
    resumed = {"optimizers_config": optimizers(max_optimization_threads=1)}
    threading.Timer(1, raw.update_collection, [name], resumed).start()
    migrate(raw, name, scores="original", to=target)
    assert raw.count(target).count == 300


def test_an_unawaited_write_does_not_wait_for_an_index(served, fit, cone):
    name = served.name()
    client = wrap(served.server.client(grpc=served.kind == "grpc", timeout=3))
    stalled = optimizers(prevent_unoptimized=True, max_optimization_threads=0)
    client.create_collection(name, params(DIM), optimizers_config=stalled, space=fit())
    client.upload_points(name, points(cone(300, DIM)), max_retries=1)
    client.update_collection(name, optimizers_config=optimizers(max_optimization_threads=1))
    client.delete(name, [300])
    assert client.count(name).count == 300 and repair(client, name) == 0


def test_an_unawaited_write_under_a_replaced_space_is_not_lost(served, cone):
    vectors, raw = cone(101, DIM), served.client
    deferring = m.OptimizersConfigDiff(prevent_unoptimized=True)
    name, _ = aliased(served, vectors[:100], optimizers_config=deferring)
    migrate(raw, name, scores="original", in_place=True)
    app = wrap(raw, refresh=1e9)
    assert app.space(name)
    rollback(raw, name)
    app.upsert(name, points(vectors[100:], 100), wait=False)
    raw.delete(name, [300])
    assert raw.count(name).count == 101


def test_the_wait_for_an_index_is_not_ended_by_sparse_vectors(bridge, cone, monkeypatch):
    raw, sparse = bridge.client, {"words": m.SparseVectorParams()}
    name, _ = aliased(bridge, cone(100, DIM), sparse_vectors_config=sparse)
    collection, info = store_of(raw).open(name), raw.get_collection(name)
    counts = [100, 100, 200]
    busy = {"status": m.CollectionStatus.YELLOW}
    replies = [info.model_copy(update=busy | {"indexed_vectors_count": n}) for n in counts]
    monkeypatch.setattr(raw, "get_collection", lambda _: replies.pop(0))
    monkeypatch.setattr(barriers, "_PATIENCE_SECONDS", 0)
    collection.flush(index=True)
    assert not replies
