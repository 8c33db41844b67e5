"""The engines that a `QdrantClient` is tested on. Those of a server skip if there is none."""

import uuid

import pytest
from qdrant_client import QdrantClient, models

from integration.qdrant import servers
from integration.qdrant.bridge import bridged
from meanbit.adapters.qdrant.migration.store import store_of

SERVERS = ["rest", "grpc"]
REAL = ["bridge", *SERVERS]
DISTANCES = {"cosine": "Cosine", "dot": "Dot", "euclid": "Euclid"}


def server(transport="rest"):
    if (found := servers.shared()) is None:
        pytest.skip(servers.MISSING)
    if transport == "grpc" and found.grpc_port is None:
        pytest.skip("QDRANT_URL is set without QDRANT_GRPC_PORT")
    return found


def own_cluster(size, **options):
    if servers.PROGRAM is None:
        pytest.skip(servers.MISSING)
    return servers.Cluster(size, **options)


class Engine:
    """Hands out names that are its own, and on a server deletes only those."""

    def __init__(self, kind, folder, given=None):
        self.kind, self.folder = kind, folder
        self.server = given or (server(kind) if kind in SERVERS else None)
        self.prefix = f"test-{uuid.uuid4().hex[:12]}-"
        self.client = self._connect()

    def _connect(self):
        if self.kind == "local":
            return QdrantClient(":memory:")
        if self.kind == "bridge":
            return bridged(self.folder)
        return self.server.client(grpc=self.kind == "grpc")

    def name(self, stem=None):
        return self.prefix + (stem or uuid.uuid4().hex[:8])

    def reconnect(self):
        if self.kind != "local":
            self.client.close()
            self.client = self._connect()

    def optimise(self, name):
        if self.kind == "bridge":
            self.client._client.on_shard(name, "optimize")
        else:
            store_of(self.client).open(name).flush(index=True)

    def close(self):
        if self.kind in SERVERS:
            for each in self.client.get_collections().collections:
                if each.name.startswith(self.prefix):
                    self.client.delete_collection(each.name)
        self.client.close()


def params(dim, metric="cosine", **more):
    return models.VectorParams(size=dim, distance=DISTANCES[metric], **more)


def equals(key, value):
    return models.Filter(
        must=[models.FieldCondition(key=key, match=models.MatchValue(value=value))]
    )
