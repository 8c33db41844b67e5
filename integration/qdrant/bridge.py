"""A `QdrantClient` whose collections are edge shards, so that it runs on the real engine.

It adds what a server does above its shards: aliases, point ids in queries, groups, batches of
updates. Each request is first converted to the REST and gRPC forms that a server would be sent.
"""

import json
import shutil
from collections import defaultdict

import numpy as np
import qdrant_edge as qe
from qdrant_client import QdrantClient, models
from qdrant_client.conversions.conversion import RestToGrpc
from qdrant_client.http.api.points_api import jsonable_encoder
from qdrant_client.http.models import QueryResponse

from meanbit.adapters.qdrant.edge.as_edge import to_edge
from meanbit.adapters.qdrant.edge.client import EdgeClient, as_hit
from meanbit.adapters.qdrant.stored.companion import SUFFIX
from meanbit.adapters.qdrant.stored.points import vector_of
from meanbit.adapters.qdrant.stored.schema import as_list
from meanbit.adapters.qdrant.wrapper import query_inputs
from meanbit.core.storage import write_atomically


def bridged(folder, *, wire=True, durable=False):
    """`wire=False` skips the conversions. `durable` flushes each write, as a server's log would."""
    folder.mkdir(parents=True, exist_ok=True)
    client = QdrantClient(":memory:")
    client._client = Bridge(folder, wire, durable)
    return client


class Bridge(EdgeClient):
    def __init__(self, root, wire, durable):
        super().__init__(root)
        self.wire, self.durable = wire, durable
        self.sent = []
        """The last queries, as the server would have read them."""
        file = root / "aliases.json"
        self.aliases = json.loads(file.read_bytes()) if file.exists() else {}

    def received(self, request, to_grpc=None):
        if not self.wire:
            return request
        parsed = type(request).model_validate_json(jsonable_encoder(request))
        if to_grpc:
            to_grpc(request).SerializeToString()
        return parsed

    def folder(self, name):
        return super().folder(self.aliases.get(name, name))

    def _update(self, name, operation):
        result = super()._update(name, operation)
        if self.durable:
            self.on_shard(name, "flush")
        return result

    def info(self):
        return models.VersionInfo(title="bridge", version="1.19.0")

    def get_aliases(self, **_):
        return models.CollectionsAliasesResponse(
            aliases=[{"alias_name": a, "collection_name": c} for a, c in self.aliases.items()]
        )

    def update_collection_aliases(self, change_aliases_operations, **_):
        aliases = dict(self.aliases)
        for operation in change_aliases_operations:
            if isinstance(operation, models.DeleteAliasOperation):
                del aliases[operation.delete_alias.alias_name]
                continue
            new = operation.create_alias
            if EdgeClient.folder(self, new.alias_name).exists:
                raise ValueError(f"Collection `{new.alias_name}` already exists!")
            aliases[new.alias_name] = new.collection_name
        write_atomically(self.root / "aliases.json", json.dumps(aliases).encode())
        self.aliases = aliases
        return True

    def update_collection(self, collection_name, **changes):
        super().update_collection(collection_name, **changes)
        if changes.get("vectors_config"):
            self.on_shard(collection_name, "optimize")  # A server rebuilds segments by itself.
        return True

    def delete_collection(self, collection_name, **_):
        if collection_name in self.aliases or not self.collection_exists(collection_name):
            return False
        folder = self.folder(collection_name.removesuffix(SUFFIX))
        if not collection_name.endswith(SUFFIX):
            folder.close()
        shutil.rmtree(folder.texts if collection_name.endswith(SUFFIX) else folder.path)
        return True

    def upsert(self, collection_name, points, **options):
        if isinstance(points, models.Batch):
            batch = self.received(points)
            named = batch.vectors if isinstance(batch.vectors, dict) else {"": batch.vectors}
            payloads = batch.payloads or [None] * len(batch.ids)
            points = [
                models.PointStruct(id=each, vector={n: v[row] for n, v in named.items()}, payload=p)
                for row, (each, p) in enumerate(zip(batch.ids, payloads, strict=True))
            ]
        points = [self.received(point, RestToGrpc.convert_point_struct) for point in points]
        return super().upsert(collection_name, points, **options)

    def upload_collection(self, collection_name, vectors, ids, payload=None, **_):
        """Arrays, made into points as the client's uploader does."""
        vectors = vectors if isinstance(vectors, dict) else {"": vectors}
        payload = payload or [None] * len(ids)
        rows = zip(ids, payload, *(each.tolist() for each in vectors.values()), strict=True)
        points = [
            models.PointStruct(id=each, vector=dict(zip(vectors, row, strict=True)), payload=p)
            for each, p, *row in rows
        ]
        self.upsert(collection_name, points)

    def update_vectors(self, collection_name, points, **options):
        points = [self.received(point, RestToGrpc.convert_point_vectors) for point in points]
        return super().update_vectors(collection_name, points, **options)

    def set_payload(self, collection_name, payload, points, **_):
        return self._update(collection_name, qe.UpdateOperation.set_payload(points, payload))

    def batch_update_points(self, collection_name, update_operations, **_):
        batch = self.received(models.UpdateOperations(operations=update_operations))
        return [self._apply(collection_name, operation) for operation in batch.operations]

    def _apply(self, name, operation):
        RestToGrpc.convert_update_operation(operation)
        ((kind, inner),) = vars(operation).items()
        if kind == "upsert":
            return self.upsert(name, getattr(inner, "batch", None) or inner.points)
        if kind == "delete_vectors":
            return self.delete_vectors(name, inner.vector, inner.points)
        return getattr(self, kind)(name, inner.points)

    def query_batch_points(self, collection_name, requests, **_):
        return [
            QueryResponse(points=self._hits(collection_name, self._resolved(collection_name, r)))
            for r in requests
        ]

    def query_points(self, collection_name, **arguments):
        return self.query_batch_points(collection_name, [_request(arguments)])[0]

    def query_points_groups(self, collection_name, group_by, group_size, limit, **arguments):
        """As the server does: search again and again, leaving out what is already known."""
        request = self._resolved(collection_name, _request({**arguments, "limit": limit}))
        _multiply_prefetch_limits(request, group_size)
        request.limit, request.with_payload, given = limit * group_size, True, request.filter
        groups, chosen = defaultdict(list), None
        while True:
            full = [key for key, hits in groups.items() if len(hits) >= group_size]
            seen = [hit.id for hits in groups.values() for hit in hits]
            request.filter = models.Filter(
                must=as_list(given) + [_any(group_by, keys) for keys in [chosen] if keys],
                must_not=[models.HasIdCondition(has_id=seen)] + [_any(group_by, full)] * bool(full),
            )
            hits = self._hits(collection_name, request)
            for hit in hits:
                groups[hit.payload[group_by]].append(hit)
            chosen = list(groups)[:limit] if len(groups) >= limit else None
            if not hits:
                break
        found = [{"id": key, "hits": hits[:group_size]} for key, hits in groups.items()]
        return models.GroupsResult(groups=found[:limit])

    def _hits(self, name, request):
        return [as_hit(hit) for hit in self.query(name, vars(request))]

    def _resolved(self, name, request):
        request = self.received(request, lambda r: RestToGrpc.convert_query_request(r, name))
        if self.wire:
            self.sent = [*self.sent[-9:], request.model_copy(deep=True)]
        named = []
        request = self._with_vectors(name, request, named)
        if named:
            left_out = [models.HasIdCondition(has_id=named)]
            request.filter = models.Filter(must=as_list(request.filter), must_not=left_out)
        return request

    def _with_vectors(self, name, stage, named):
        query = query_inputs.as_query(stage.query)
        given = query_inputs.examples_of(query)
        for row, each in enumerate(given):
            if isinstance(each, query_inputs.POINT_ID):
                place = query_inputs.lookup_place(stage.lookup_from, name, stage.using or "", None)
                found = self.retrieve(place.collection, [each], False, [place.vector])
                if not found:
                    raise ValueError(f"No point with id {each} found")
                given[row] = vector_of(found[0].vector, place.vector)
                named += [each] * (place.collection == name)
        if isinstance(query, models.RecommendQuery) and query_inputs.is_single(query):
            query = models.NearestQuery(
                nearest=query_inputs.average(query, np.array(given))[0].tolist()
            )
        elif given:
            query = query_inputs.with_examples(query, given)
        elif isinstance(query, models.OrderByQuery):
            query = (
                qe.OrderBy(query.order_by)
                if isinstance(query.order_by, str)
                else to_edge(query.order_by)
            )
        inner = [self._with_vectors(name, each, named) for each in as_list(stage.prefetch)]
        return stage.model_copy(update={"query": query, "prefetch": inner})


def _request(arguments):
    renamed = {"query_filter": "filter", "search_params": "params", "with_vectors": "with_vector"}
    fields = {renamed.get(key, key): value for key, value in arguments.items()}
    return models.QueryRequest(
        **{k: v for k, v in fields.items() if k in models.QueryRequest.model_fields}
    )


def _multiply_prefetch_limits(stage, factor):
    for each in stage.prefetch:
        each.limit = (each.limit or 10) * factor
        _multiply_prefetch_limits(each, factor)


def _any(key, values):
    return models.FieldCondition(key=key, match=models.MatchAny(any=values))
