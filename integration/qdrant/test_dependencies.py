"""What the adapter needs of qdrant-client and qdrant-edge, and what it does without."""

import inspect
import subprocess
import sys

import pytest
import qdrant_edge as qe
from qdrant_client import AsyncQdrantClient, QdrantClient

from meanbit.adapters.qdrant import _internals

WITHOUT_EDGE = """
import sys
sys.modules["qdrant_edge"] = None
import numpy as np, pytest
from qdrant_client import QdrantClient, models
from meanbit.adapters import qdrant
from meanbit.migrate import cutover, migrate

vectors = 1 + np.random.default_rng(0).normal(size=(200, 16)) / 3
client = qdrant.wrap(QdrantClient(":memory:"))
client.create_collection("docs", models.VectorParams(size=16, distance="Cosine"))
client.upload_collection("docs", vectors, ids=range(200))
migrate(client, "docs", scores="original", codec="binary-centred", in_place=True)
cutover(client, "docs")
assert qdrant.rebuild(client, "docs") == client.space("docs")
assert qdrant.repair(client, "docs") == 0
assert client.query_points("docs", vectors[7]).points[0].id == 7
qdrant.downgrade(client, "docs")
with pytest.raises(ImportError, match="pip install"):
    qdrant.create_shard
"""


def test_clients_need_no_edge_engine():
    subprocess.run([sys.executable, "-c", WITHOUT_EDGE], check=True)


@pytest.mark.parametrize("kind", [QdrantClient, AsyncQdrantClient])
def test_the_clients_private_members_exist(kind, front):
    remote = kind(url=front.url, check_compatibility=False)
    assert _internals.is_local_mode(kind(":memory:")) and not _internals.is_local_mode(remote)
    assert _internals.server_url(remote) == front.url
    assert {"raw_models", "is_query"} <= inspect.signature(kind._embed_models).parameters.keys()


def test_an_edge_query_is_read_from_its_repr():
    request = qe.QueryRequest(1, query=qe.Query.Nearest([0.5, -2.0], "a\u200bb"))
    assert _internals.read_query(request.query) == ("Nearest", [0.5, -2.0], "a\u200bb")


def test_a_shard_that_is_open_elsewhere_says_so(tmp_path):
    config = qe.EdgeConfig(qe.EdgeVectorParams(2, qe.Distance.Dot))
    shard = qe.EdgeShard.create(str(tmp_path), config)
    with pytest.raises(Exception) as raised:
        qe.EdgeShard.load(str(tmp_path))
    shard.close()
    assert _internals.is_locked_out(raised.value)
