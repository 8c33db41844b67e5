"""A copy behind an alias, and a migration in place: through the bridge, and on any server."""

import uuid
from unittest import mock

import numpy as np
from qdrant_client import models

from integration.migration.harness import Harness, Record
from integration.qdrant import servers
from integration.qdrant.bridge import bridged
from meanbit.adapters.qdrant import wrap
from meanbit.adapters.qdrant.stored import fence

INDEXES = {"n": "integer", "tag": models.KeywordIndexParams(type="keyword", is_tenant=True)}


class Aliased(Harness):
    source = "docs-v1"

    def __init__(self, folder):
        super().__init__(folder)
        self.store = self.connect()
        self.client = wrap(self.store, refresh=0)

    def connect(self):
        return bridged(self.folder / "qdrant", wire=False, durable=True)

    def name(self, side):
        return self.to if self.to and side == "target" else self.source

    def make_id(self, number):
        return number if number % 3 else str(uuid.UUID(int=number * 7919 + 1))

    def fill(self, records):
        params = models.VectorParams(size=len(next(iter(records.values()))[0]), distance="Cosine")
        self.store.create_collection(self.source, params, metadata={"owner": "search team"})
        for field, schema in INDEXES.items():
            self.store.create_payload_index(self.source, field, schema)
        self.store.upsert(self.source, [_point(*each) for each in records.items()])
        if self.to:
            alias = models.CreateAlias(collection_name=self.source, alias_name=self.collection)
            self.store.update_collection_aliases([models.CreateAliasOperation(create_alias=alias)])

    def upsert(self, side, key, record):
        self.client.upsert(self.name(side), [_point(key, record)])

    def delete(self, side, key):
        self.client.delete(self.name(side), [key])

    def contents(self, side):
        points, _ = self.client.scroll(self.name(side), limit=10**6, with_vectors=True)
        return {each.id: Record(np.array(each.vector, np.float32), each.payload) for each in points}

    def serving(self):
        owners = {
            each.alias_name: each.collection_name for each in self.store.get_aliases().aliases
        }
        return {self.source: "source", self.to: "target"}.get(owners.get(self.collection, ""))

    def drop_index(self):
        self.store.delete_payload_index(self.name("target"), "tag")
        return True

    def close(self):
        self.store.close()


class InPlace(Aliased):
    source = "docs"
    to = None


class Served(Aliased):
    """Its node belongs to this process, so a kill ends both."""

    grpc = False

    def connect(self):
        self._lease = mock.patch.object(fence, "QUIET_LEASE_SECONDS", 0)
        self._lease.start()
        self.node = servers.Node(self.folder / "qdrant")
        self.node.start()
        return self.node.client(grpc=self.grpc)

    def close(self):
        super().close()
        self.node.close()
        self._lease.stop()


class ServedOverGrpc(Served):
    grpc = True


class ServedInPlace(Served, InPlace):
    pass


class ServedInPlaceOverGrpc(ServedOverGrpc, InPlace):
    pass


def _point(key, record):
    return models.PointStruct(id=key, vector=record.vector.tolist(), payload=record.payload)


HARNESSES = {"qdrant-alias": Aliased, "qdrant-in-place": InPlace}
if servers.PROGRAM:
    HARNESSES |= {
        "qdrant-rest-alias": Served,
        "qdrant-grpc-alias": ServedOverGrpc,
        "qdrant-rest-in-place": ServedInPlace,
        "qdrant-grpc-in-place": ServedInPlaceOverGrpc,
    }
