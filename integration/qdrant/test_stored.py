"""Collections in each stored version still open, give the same hits, and need no repair.

Each is kept as its settings and points in JSON, beside the files of a shard's `meanbit` folder,
because an engine's own files are large and are not ours to keep stable.
"""

import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import qdrant_edge as qe
from qdrant_client import models

from meanbit.adapters.qdrant import repair, wrap
from meanbit.adapters.qdrant.edge.folder import edge_config

STORES = sorted((Path(__file__).parent / "stored").iterdir())
for_each_store = pytest.mark.parametrize("store", STORES, ids=lambda path: path.name)


def read(path):
    return json.loads(path.read_bytes())


def assert_hits(search, stored):
    for query, expected in zip(stored["queries"], stored["hits"], strict=True):
        found = [[hit.id, hit.score] for hit in search(query)]
        np.testing.assert_allclose(found, expected, atol=1e-3)


@for_each_store
def test_a_stored_collection(engine, store):
    stored, name, raw = read(store / "collection.json"), engine.name(), engine.client
    vectors = {each: models.VectorParams(**given) for each, given in stored["vectors"].items()}
    raw.create_collection(name, vectors, metadata=read(store / "meanbit/metadata.json"))
    raw.upsert(name, [models.PointStruct(**point) for point in stored["points"]])
    raw.create_collection(f"{name}.meanbit", {})
    for file in (store / "meanbit/companion").iterdir():
        raw.upsert(
            f"{name}.meanbit", [models.PointStruct(id=file.stem, vector={}, payload=read(file))]
        )
    assert_hits(lambda query: wrap(raw).query_points(name, query, limit=5).points, stored)
    assert repair(raw, name, everything=True) == 0


@for_each_store
def test_a_stored_shard(tmp_path, store):
    stored = read(store / "collection.json")
    raw = qe.EdgeShard.create(str(tmp_path), edge_config(vectors_config=stored["vectors"]))
    raw.update(qe.UpdateOperation.upsert_points([qe.Point(**each) for each in stored["points"]]))
    shutil.copytree(store / "meanbit", tmp_path / "meanbit")
    with closing(wrap(raw, tmp_path)) as shard:
        assert_hits(lambda q: shard.query(qe.QueryRequest(5, query=qe.Query.Nearest(q))), stored)
        assert repair(shard, everything=True) == 0
