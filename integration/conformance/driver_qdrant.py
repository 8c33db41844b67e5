"""Qdrant: a client in local mode, on the edge engine and on any server, and an edge shard."""

import asyncio
import inspect
import shutil

import qdrant_edge as qe
from qdrant_client import models

from integration.conformance.driver import Driver, Subject
from integration.qdrant.engines import DISTANCES, REAL, SERVERS, Engine, equals, params
from meanbit import migrate
from meanbit.adapters.qdrant import UpdateOperation, create_shard, wrap


def scored(hits, metric):
    return [(hit.id, -(hit.score**2) if metric == "euclid" else hit.score) for hit in hits]


class ClientSubject(Subject):
    def __init__(self, kind, folder, dim, metric, space=None):
        self.engine, self.metric = Engine(kind, folder), metric
        self.name = self.engine.name("docs")
        self.client = self.engine.client if space is None else self.wrapped()
        ours = {} if space is None else {"space": space}
        self.client.create_collection(self.name, params(dim, metric), **ours)

    def wrapped(self):
        return wrap(self.engine.client)

    def upsert(self, ids, vectors, tags, client=None):
        points = [
            models.PointStruct(id=each, vector=vector, payload={"tag": tag})
            for each, vector, tag in zip(ids, vectors.tolist(), tags, strict=True)
        ]
        (client or self.client).upsert(self.name, points)

    def bypass_upsert(self, ids, vectors, tags):
        self.upsert(ids, vectors, tags, self.engine.client)

    def delete(self, ids):
        self.client.delete(self.name, ids)

    def search(self, queries, k, tag=None):
        only = None if tag is None else equals("tag", tag)
        replies = [
            self.client.query_points(self.name, q, query_filter=only, limit=k) for q in queries
        ]
        return [scored(reply.points, self.metric) for reply in replies]

    def read(self, ids):
        found = {p.id: p.vector for p in self.client.retrieve(self.name, ids, with_vectors=True)}
        return [found[each] for each in ids]

    def count(self):
        return self.client.count(self.name).count

    def reopen(self):
        self.engine.reconnect()
        self.client = self.wrapped()

    def space(self):
        return self.client.space(self.name)

    def tune(self, queries):
        migrate.tune(self.engine.client, self.name, queries=queries)

    def candidates(self):
        return self.client.setup(self.name, fresh=True).active.entry.candidates

    def damage(self):
        self.engine.client.delete_collection(f"{self.name}.meanbit")

    def close(self):
        self.engine.close()


class Awaited:
    """Runs each call of an asynchronous client to its end."""

    def __init__(self, client, runner):
        self._client, self._runner = client, runner

    def __getattr__(self, name):
        def call(*arguments, **keywords):
            reply = getattr(self._client, name)(*arguments, **keywords)
            return self._runner.run(reply) if inspect.iscoroutine(reply) else reply

        return call


class AsyncSubject(ClientSubject):
    def __init__(self, *arguments):
        self.runner, self.opened = asyncio.Runner(), []
        super().__init__(*arguments)

    def wrapped(self):
        raw = self.engine.server.client(grpc=self.engine.kind == "grpc", asynchronous=True)
        self.opened.append(Awaited(wrap(raw), self.runner))
        return self.opened[-1]

    def close(self):
        for each in self.opened:
            each.close()
        self.runner.close()
        super().close()


class ShardSubject(Subject):
    def __init__(self, folder, dim, metric, space=None):
        self.folder, self.metric = str(folder), metric
        config = qe.EdgeConfig(qe.EdgeVectorParams(dim, getattr(qe.Distance, DISTANCES[metric])))
        if space is None:
            self.shard, self.build = qe.EdgeShard.create(self.folder, config), qe.UpdateOperation
        else:
            self.shard, self.build = create_shard(folder, config, space=space), UpdateOperation

    def _points(self, ids, vectors, tags):
        rows = zip(ids, vectors.tolist(), tags, strict=True)
        return [qe.Point(each, vector, {"tag": tag}) for each, vector, tag in rows]

    def upsert(self, *columns):
        self.shard.update(self.build.upsert_points(self._points(*columns)))

    def bypass_upsert(self, *columns):
        self.shard.unwrapped.update(qe.UpdateOperation.upsert_points(self._points(*columns)))

    def delete(self, ids):
        self.shard.update(self.build.delete_points(ids))

    def search(self, queries, k, tag=None):
        only = None if tag is None else qe.Filter([qe.FieldCondition("tag", qe.MatchValue(tag))])
        requests = [
            qe.QueryRequest(k, query=qe.Query.Nearest(q), filter=only) for q in queries.tolist()
        ]
        replies = self.shard.query_batch(qe.QueryBatchRequest(requests))
        return [scored(hits, self.metric) for hits in replies]

    def read(self, ids):
        found = {point.id: point.vector for point in self.shard.retrieve(ids, False, True)}
        return [found[each] for each in ids]

    def count(self):
        return self.shard.count(qe.CountRequest())

    def reopen(self):
        self.shard.close()
        self.shard = wrap(qe.EdgeShard.load(self.folder), self.folder)

    def space(self):
        return self.shard.space

    def tune(self, queries):
        self.shard.close()
        migrate.tune(f"edge:{self.folder}", queries=queries)
        self.reopen()

    def candidates(self):
        return self.shard._setup().active.entry.candidates

    def damage(self):
        shutil.rmtree(f"{self.folder}/meanbit")

    def close(self):
        self.shard.close()


class QdrantDriver(Driver):
    tolerance = 5e-4  # Centred scores come from float16, whose rounding shows in few dimensions.
    reads_space_on_opening = False

    def __init__(self, kind, centred_codec, subject=ClientSubject):
        self.kind, self.subject = kind, subject
        self.name = f"qdrant-{kind}" + "-async" * (subject is AsyncSubject)
        self.codecs = {"original": "rotated", "centred": centred_codec}
        if kind == "local":
            self.lacks = {"tune"}  # It searches exactly.
            self.refusal = ValueError

    def plain(self, folder, dim, metric, space=None):
        if self.kind == "shard":
            return ShardSubject(folder, dim, metric, space)
        return self.subject(self.kind, folder, dim, metric, space)

    def upgraded(self, folder, space):
        return self.plain(folder, space.dim, space.metric, space)


DRIVERS = [
    QdrantDriver("local", None),
    QdrantDriver("shard", None),
    *(QdrantDriver(kind, "rotated") for kind in REAL),
    *(QdrantDriver(kind, "rotated", AsyncSubject) for kind in SERVERS),
]
