"""What the plain client or shard allows, the wrapper allows."""

import asyncio
import copy
import pickle
from contextlib import closing

import numpy as np
import pytest
import qdrant_edge as qe
from pydantic import ConfigDict, TypeAdapter
from qdrant_client import AsyncQdrantClient, QdrantClient
from qdrant_client import models as m

import meanbit
from integration.qdrant.engines import params
from integration.qdrant.samples import DIM, assert_same, points, upgraded
from meanbit import InputError
from meanbit.adapters.qdrant import UpdateOperation, create_shard, wrap
from meanbit.migrate import cutover, migrate, verify


def validated(kind, value):
    return TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True)).validate_python(value)


@pytest.mark.parametrize("kind", [QdrantClient, AsyncQdrantClient])
def test_a_wrapped_client_passes_for_its_class_and_no_other(kind):
    client = wrap(kind(":memory:"))
    assert [isinstance(client, each) for each in (QdrantClient, AsyncQdrantClient)].count(True) == 1
    assert validated(kind, client) is client and wrap(client).unwrapped is client.unwrapped


def test_a_wrapped_shard_passes_for_a_shard_and_can_be_wrapped_again(tmp_path, fit, cone):
    config = qe.EdgeConfig(qe.EdgeVectorParams(DIM, qe.Distance.Cosine))
    with closing(create_shard(tmp_path, config, space=fit())) as shard:
        assert validated(qe.EdgeShard, shard) is shard
        point = qe.Point(3, cone(1, DIM)[0].tolist())
        wrap(shard, tmp_path).update(UpdateOperation.upsert_points([point]))
        assert shard.count(qe.CountRequest()) == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_of_a_client_in_memory_is_independent(fit, cone, clone):
    client, vectors = wrap(QdrantClient(":memory:")), cone(20, DIM)
    client.create_collection("docs", params(DIM), space=fit("centred"))
    client.upsert("docs", points(vectors[:10]))
    twin = clone(client)
    twin.upsert("docs", points(vectors))
    assert (client.count("docs").count, twin.count("docs").count) == (10, 20)
    assert twin.query_points("docs", vectors[15]).points[0].id == 15
    assert asyncio.run(clone(wrap(AsyncQdrantClient(":memory:"))).get_collections())


def test_a_deep_copy_reports_to_the_same_monitor():
    monitor = meanbit.DriftMonitor()
    assert (
        copy.deepcopy(wrap(QdrantClient(":memory:"), monitor=monitor))._context.monitor is monitor
    )


@pytest.mark.parametrize("in_place", [False, True])
def test_zero_vectors_are_migrated_written_and_searched(engine, cone, in_place):
    vectors, raw, plain, name = cone(102, DIM), engine.client, engine.name(), engine.name()
    vectors[[7, 101]] = 0
    for each, count in (plain, 102), (name, 100):
        raw.create_collection(each, params(DIM))
        raw.upsert(each, points(vectors[:count]))
    to = {} if in_place else {"to": engine.name()}
    migrate(raw, name, scores="original", in_place=in_place, **to)
    assert cutover(raw, name, **to).ok
    client, live = wrap(raw), to.get("to", name)
    client.upsert(live, points(vectors)[100:])
    for query in vectors[3], -vectors[3], vectors[7]:
        expected = raw.query_points(plain, query.copy()).points
        assert_same(client.query_points(live, query.copy()).points, expected)
    assert verify(raw, name, **to).ok


def test_int8_embeddings_are_taken_as_numbers(engine, cone):
    vectors = (cone(200, DIM) * 200).astype(np.int8)
    client, name = upgraded(engine, meanbit.fit(vectors, scores="original", codec="rotated"))
    client.upload_collection(name, vectors, ids=range(200))
    assert client.query_points(name, vectors[5].tolist()).points[0].id == 5
    assert client.query_points(name, vectors[6]).points[0].id == 6


def test_a_lazy_upload_of_arrays_reaches_a_plain_collection(engine, cone):
    client, name, vectors = wrap(engine.client), engine.name(), cone(20, DIM)
    client.create_collection(name, params(DIM))
    client.upload_collection(name, iter(vectors), ids=iter(range(20)), wait=True)
    assert client.query_points(name, vectors[5].tolist()).points[0].id == 5


def differing(client, **to):
    return [key for each in verify(client, "docs", **to).differences for key in each.ids]


@pytest.mark.parametrize(
    ("metric", "datatype"),
    [("cosine", "float16"), ("cosine", "uint8"), ("euclid", "float16"), ("dot", "turbo8")],
)
def test_a_copy_verifies_until_a_small_column_changes(bridge, cone, metric, datatype):
    vectors, raw = np.abs(cone(100, DIM)) * 40, bridge.client
    vectors[:, 0] = 250
    raw.create_collection("docs", params(DIM, metric, datatype=datatype))
    raw.upsert("docs", points(vectors))
    migrate(raw, "docs", scores="original", to="new")
    assert differing(raw, to="new") == []
    vectors[3, 5] += 1
    raw.update_vectors("docs", [m.PointVectors(id=3, vector=vectors[3].tolist())])
    assert differing(raw, to="new") == [3]


def test_vectors_that_a_copy_would_rescale_are_migrated_only_in_place(bridge, cone):
    bridge.client.create_collection("docs", params(DIM, "dot", datatype="turbo4"))
    bridge.client.upsert("docs", points(cone(100, DIM)))
    with pytest.raises(InputError, match=r"turbo4.*in place"):
        migrate(bridge.client, "docs", scores="original", to="new")
    migrate(bridge.client, "docs", scores="original", in_place=True)
    assert differing(bridge.client) == []
