"""Every way to write a vector keeps ours in step."""

import asyncio
import itertools
import uuid

import numpy as np
import pytest
from qdrant_client import AsyncQdrantClient, QdrantClient, grpc
from qdrant_client import models as m

import meanbit
from integration.qdrant.engines import params
from integration.qdrant.samples import DIM, assert_exact, assert_same, our_names, points, upgraded
from meanbit import InputError
from meanbit.adapters.qdrant import repair, wrap
from meanbit.adapters.qdrant.wrapper import writes

ROWS = 30
IDS = list(range(ROWS))


def updates(vectors):
    return [m.PointVectors(id=row, vector=each) for row, each in enumerate(vectors.tolist())]


def batch(vectors):
    return m.Batch(ids=IDS, vectors=vectors.tolist())


def operations(*listed):
    return lambda c, n, v: c.batch_update_points(n, [each(v) for each in listed])


WRITES = {
    "points": lambda c, n, v: c.upsert(n, points(v)),
    "dicts": lambda c, n, v: c.upsert(n, [each.model_dump() for each in points(v)]),
    "named": lambda c, n, v: c.upsert(collection_name=n, points=points(v, name="")),
    "batch": lambda c, n, v: c.upsert(n, batch(v)),
    "update": lambda c, n, v: c.update_vectors(n, updates(v)),
    "upload list": lambda c, n, v: c.upload_points(n, points(v)),
    "upload lazily": lambda c, n, v: c.upload_points(n, iter(points(v)), 7),
    "upload array": lambda c, n, v: c.upload_collection(n, v, ids=np.arange(ROWS)),
    "upload float64": lambda c, n, v: c.upload_collection(n, v.astype(float), ids=IDS),
    "upload arrays by name": lambda c, n, v: c.upload_collection(n, {"": v}, ids=IDS),
    "upload rows lazily": lambda c, n, v: c.upload_collection(
        n, iter(v.tolist()), ({"row": row} for row in IDS), itertools.count()
    ),
    "operation points": operations(
        lambda v: m.UpsertOperation(upsert=m.PointsList(points=points(v)))
    ),
    "operation batch": operations(
        lambda v: m.UpsertOperation(upsert=m.PointsBatch(batch=batch(v)))
    ),
    "operation update": operations(
        lambda v: m.DeleteVectorsOperation(delete_vectors=m.DeleteVectors(points=IDS, vector=[""])),
        lambda v: m.UpdateVectorsOperation(update_vectors=m.UpdateVectors(points=updates(v))),
    ),
}


def test_every_write_replaces_our_vector(engine, fit, cone):
    space = fit("centred")
    client, name = upgraded(engine, space, cone(ROWS, DIM, 99), unwrapped_writers=False)
    for seed, (kind, write) in enumerate(WRITES.items()):
        vectors = cone(ROWS, DIM, seed)
        write(client, name, vectors)
        assert repair(client, name, everything=True) == 0, kind
        assert_exact(client.query_points(name, vectors[0]).points, space, vectors[0], vectors)


def test_the_callers_points_are_left_alone(engine, fit, cone):
    client, name = upgraded(engine, fit())
    vectors = cone(ROWS, DIM)
    given = points(vectors), batch(vectors)
    for each in given:
        client.upsert(name, each)
    assert given == (points(vectors), batch(vectors))


def test_deleting_the_users_vector_deletes_ours(engine, fit, cone):
    vectors = cone(5, DIM)
    client, name = upgraded(engine, fit("centred"), vectors)
    client.delete_vectors(name, [""], [0])
    client.upsert(name, [m.PointStruct(id=1, vector={})])
    assert {hit.id for hit in client.query_points(name, vectors[0]).points} == {2, 3, 4}
    assert [point.vector for point in engine.client.retrieve(name, [0, 1], with_vectors=True)] == [
        {},
        {},
    ]


def test_ids_and_write_options_pass_through(engine, fit, cone):
    client, name = upgraded(engine, fit("centred"), cone(2, DIM))
    vectors, key = cone(2, DIM, 1), uuid.uuid4()
    given = [
        m.PointStruct(id=each, vector=v) for each, v in zip((0, key), vectors.tolist(), strict=True)
    ]
    client.upsert(name, given, update_mode=m.UpdateMode.INSERT_ONLY)
    assert client.retrieve(name, [0])[0].payload["row"] == 0
    assert {hit.id for hit in client.query_points(name, key.hex.upper()).points} == {0, 1}
    client.upload_collection(name, vectors)
    assert client.count(name).count == 5


def test_a_lazy_upload_is_read_a_chunk_at_a_time(engine, fit, cone, monkeypatch):
    monkeypatch.setattr(writes, "CHUNK", 8)
    client, name = upgraded(engine, fit())
    stored = []

    def source():
        for point in points(cone(ROWS, DIM)):
            stored.append(client.count(name).count)
            yield point

    client.upload_points(name, source(), batch_size=4)
    assert stored == [8 * (row // 8) for row in IDS]


def test_a_bad_row_late_in_a_finite_upload_stops_it_before_the_start(
    engine, fit, cone, monkeypatch
):
    monkeypatch.setattr(writes, "CHUNK", 8)
    client, name = upgraded(engine, fit())
    vectors = cone(ROWS, DIM)
    vectors[27] = np.nan
    with pytest.raises(InputError, match=r"from point 24.*row 3"):
        client.upload_collection(name, vectors, batch_size=4)
    with pytest.raises(InputError, match=r"from point 24.*row 3"):
        client.upload_points(name, points(vectors), batch_size=4)
    with pytest.raises(InputError, match="lengths"):
        client.upload_collection(name, vectors[:5], ids=[1, 2])
    with pytest.raises(InputError, match=r"grpc\.PointStruct"):
        client.upsert(name, [grpc.PointStruct(id=grpc.PointId(num=1))])
    assert client.count(name).count == 0


@pytest.mark.parametrize("metric", ["dot", "euclid"])
@pytest.mark.parametrize("length", [1e-6, 1e6])
def test_lengths_outside_float16s_range(real_engine, cone, metric, length):
    vectors = cone(900, DIM) * np.float32(length)
    space = meanbit.fit(vectors, scores="original", metric=metric, codec="rotated")
    client, name = upgraded(real_engine, space, vectors)
    query = cone(1, DIM, 1)[0] * np.float32(length)
    found = [hit.id for hit in client.query_points(name, query).points]
    assert found == np.argsort(-space.score(query, vectors)[0])[:10].tolist()


def test_an_unwrapped_update_is_mended_by_repair(engine, fit, cone):
    space, vectors = fit("centred"), cone(ROWS, DIM, 1)
    client, name = upgraded(engine, space, cone(ROWS, DIM))
    engine.client.update_vectors(name, updates(vectors)[:20])
    engine.client.upsert(name, points(vectors, name="")[20:])
    assert repair(client, name) == 10
    assert repair(client, name, everything=True) == 20
    assert_exact(client.query_points(name, vectors[0]).points, space, vectors[0], vectors)


def test_a_zero_vector_from_an_unwrapped_client_stops_nothing(engine, fit, cone):
    space, vectors = fit("centred"), cone(12, DIM)
    client, name = upgraded(engine, space, vectors)
    engine.client.upsert(name, points(np.zeros((1, DIM)), 50, name=""))
    assert_exact(client.query_points(name, vectors[0]).points, space, vectors[0], vectors)
    assert repair(client, name, everything=True) == 0


@pytest.mark.parametrize("scores", ["original", "centred"])
def test_documents_are_embedded_and_then_centred(fit, cone, monkeypatch, scores):
    raw, vectors, space = QdrantClient(":memory:"), cone(ROWS, DIM), fit(scores)
    roles = []

    def look_up(raw_models, is_query):
        roles.append(is_query)
        return [
            m.NearestQuery(nearest=vectors[int(each.nearest.text)].tolist()) for each in raw_models
        ]

    # A table stands in for the model, which would have to be downloaded.
    monkeypatch.setattr(raw, "_embed_models", look_up)
    client = wrap(raw)
    client.create_collection("docs", params(DIM), space=space)
    texts = [m.Document(text=str(row), model="table") for row in IDS]
    client.upsert("docs", [m.PointStruct(id=row, vector=texts[row]) for row in range(10)])
    client.upload_collection("docs", texts[10:], ids=IDS[10:])
    assert repair(client, "docs") == 0
    assert_exact(client.query_points("docs", texts[3]).points, space, vectors[3], vectors)
    assert roles == [False, False, True]

    raw.cloud_inference = True
    with pytest.raises(InputError, match="cloud_inference"):
        wrap(raw).upsert("docs", [m.PointStruct(id=1, vector=texts[1])])


def test_the_asynchronous_client(fit, cone):
    space, vectors = fit("centred"), cone(ROWS, DIM)

    async def session():
        raw = AsyncQdrantClient(":memory:")
        await wrap(raw).create_collection("docs", params(DIM), space=space)
        client = wrap(raw)
        client.upload_points("docs", points(vectors)[:10])
        client.upload_collection("docs", vectors[10:20], ids=IDS[10:20])
        await client.upsert("docs", points(vectors)[20:])
        replies = await asyncio.gather(*(client.query_points("docs", q) for q in vectors[:3]))
        for query, reply in zip(vectors, replies, strict=False):
            assert_exact(reply.points, space, query, vectors)
        assert repair(client, "docs", everything=True) == 0
        assert await client.space("docs") == space
        assert (await client.count("docs")).count == ROWS
        assert len((await client.retrieve("docs", [1], with_vectors=True))[0].vector) == DIM
        with pytest.raises(InputError, match="NaN"):
            await client.query_points("docs", vectors[0] * np.nan)
        await client.close()

    asyncio.run(session())


def test_a_plain_collection_is_untouched(engine, cone):
    client, name = wrap(engine.client), engine.name()
    client.create_collection(name, params(DIM))
    vectors = cone(ROWS, DIM)
    client.upload_points(name, iter(points(vectors)), wait=True)
    for each in (client, engine.client):
        assert not our_names(each, name)
    asked = {"query": vectors[0], "with_vectors": True}
    assert_same(*(each.query_points(name, **asked).points for each in (client, engine.client)))
    assert client.space(name) is None
    assert not engine.client.collection_exists(f"{name}.meanbit")
