"""A folder of edge shards behind those methods of `QdrantClient` that meanbit itself calls."""

import importlib.metadata
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import qdrant_edge as qe
from qdrant_client import models
from qdrant_client.http.models import QueryResponse

from meanbit.adapters.qdrant.edge import as_edge
from meanbit.adapters.qdrant.edge.as_edge import from_edge, to_edge, vectors_from_edge
from meanbit.adapters.qdrant.edge.folder import ShardFolder, edge_config, merged_graph
from meanbit.adapters.qdrant.stored.companion import SUFFIX
from meanbit.adapters.qdrant.stored.record import fingerprint_in
from meanbit.adapters.qdrant.stored.schema import EDGE_TITLE, dense_vectors

_SHARD_SETTINGS = (
    "hnsw_config",
    "optimizers_config",
    "quantization_config",
    "sparse_vectors_config",
)
_HIT = models.ScoredPoint(id=0, version=0, score=0)
_RECORD = models.Record(id=0)
_DONE = models.UpdateResult(operation_id=0, status=models.UpdateStatus.COMPLETED)


class EdgeClient:
    """A collection's name is the path of its shard, from `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._folders: dict[str, ShardFolder] = {}

    def folder(self, name: str) -> ShardFolder:
        if name not in self._folders:
            self._folders.setdefault(name, ShardFolder(self.root / name))
        return self._folders[name]

    def adopt(self, name: str, shard: qe.EdgeShard) -> None:
        self._folders[name] = ShardFolder(self.root / name, shard)

    def on_shard(self, name: str, method: str, *arguments: Any) -> Any:
        folder = self.folder(name)
        with folder.lock:
            return getattr(folder.shard, method)(*arguments)

    def close(self, keep: str | None = None, **_: Any) -> None:
        for name, folder in self._folders.items():
            if name != keep:
                folder.close()

    def info(self) -> models.VersionInfo:
        version = importlib.metadata.version("qdrant-edge-py")
        return models.VersionInfo(title=EDGE_TITLE, version=version)

    # Collections

    def get_aliases(self, **_: Any) -> models.CollectionsAliasesResponse:
        return models.CollectionsAliasesResponse(aliases=[])

    def get_collections(self, **_: Any) -> models.CollectionsResponse:
        paths = sorted(self.root.iterdir()) if self.root.is_dir() else []
        names = [path.name + end for path in paths for end in ("", SUFFIX)]
        found = [models.CollectionDescription(name=n) for n in names if self.collection_exists(n)]
        return models.CollectionsResponse(collections=found)

    def collection_exists(self, collection_name: str, **_: Any) -> bool:
        try:
            owner = self._owner(collection_name)
            return owner.texts.is_dir() if owner else self.folder(collection_name).exists
        except PermissionError:
            return False

    def create_collection(self, collection_name: str, **settings: Any) -> bool:
        if owner := self._owner(collection_name):
            owner.texts.mkdir(parents=True, exist_ok=True)
        else:
            metadata = settings.get("metadata") or {}
            self.folder(collection_name).create(edge_config(**settings), metadata)
        return True

    def delete_collection(self, collection_name: str, **_: Any) -> bool:
        owner = self._owner(collection_name)
        assert owner is not None, "only companions are deleted this way"
        owner.remove_companion()
        return True

    def get_collection(self, collection_name: str, **_: Any) -> models.CollectionInfo:
        about = self.on_shard(collection_name, "info")
        indexes = {}
        for field, index in about.payload_schema.items():
            kind = from_edge(index.data_type)
            params = index.params and {**from_edge(index.params), "type": kind}
            indexes[field] = {"data_type": kind, "params": params, "points": index.points}
        return models.CollectionInfo.model_validate(
            {
                "status": "green",
                "optimizer_status": "ok",
                "points_count": about.points_count,
                "indexed_vectors_count": about.indexed_vectors_count,
                "segments_count": about.segments_count,
                "config": self.folder(collection_name).config(),
                "payload_schema": indexes,
            }
        )

    def update_collection(
        self, collection_name: str, vectors_config: Any = None, metadata: Any = None, **others: Any
    ) -> bool:
        folder = self.folder(collection_name)
        with folder.lock:
            changes = {key: others[key] for key in _SHARD_SETTINGS if others.get(key)}
            if changes.get("quantization_config") == models.Disabled.DISABLED:
                del changes["quantization_config"]  # A shard has no way to say so.
            if vectors_config or changes:
                config = folder.config()
                vectors = dense_vectors(config.params.vectors)
                for name, change in (vectors_config or {}).items():
                    fields = {key: new for key, new in vars(change).items() if new is not None}
                    if change.hnsw_config:
                        graphs = config.hnsw_config, vectors[name].hnsw_config, change.hnsw_config
                        fields["hnsw_config"] = merged_graph(*graphs)
                    vectors[name] = vectors[name].model_copy(update=fields)
                folder.reconfigure(vectors_config=vectors, **changes)
            if metadata:
                folder.update_metadata(metadata)
        return True

    def create_vector_name(
        self, collection_name: str, vector_name: str, vector_name_config: Any, **_: Any
    ) -> models.UpdateResult:
        ((kind, config),) = vars(vector_name_config).items()
        fields = {name: to_edge(each) for name, each in vars(config).items()}
        operation = getattr(qe.UpdateOperation, f"create_{kind}_vector")(vector_name, **fields)
        return self._change_schema(collection_name, operation)

    def delete_vector_name(
        self, collection_name: str, vector_name: str, **_: Any
    ) -> models.UpdateResult:
        operation = qe.UpdateOperation.delete_vector_name(vector_name)
        return self._change_schema(collection_name, operation)

    def create_payload_index(
        self, collection_name: str, field_name: str, field_schema: Any, **_: Any
    ) -> models.UpdateResult:
        if isinstance(field_schema, str):
            field_schema = models.PayloadSchemaType(field_schema)
        operation = qe.UpdateOperation.create_field_index(field_name, to_edge(field_schema))
        return self._change_schema(collection_name, operation)

    def delete_payload_index(
        self, collection_name: str, field_name: str, **_: Any
    ) -> models.UpdateResult:
        operation = qe.UpdateOperation.delete_field_index(field_name)
        return self._change_schema(collection_name, operation)

    # Writing

    def upsert(
        self,
        collection_name: str,
        points: Iterable[Any],
        update_filter: Any = None,
        update_mode: Any = None,
        **_: Any,
    ) -> models.UpdateResult:
        if owner := self._owner(collection_name):
            for point in points:
                owner.write_text(point.id, point.payload, replace=update_mode is None)
            return _DONE
        convert = as_edge.vectors_to_edge
        listed, encoded = [], True
        for point in points:
            listed.append(qe.Point(point.id, convert(point.vector), point.payload))
            encoded = encoded and _has_ours(point.vector)
        operation = qe.UpdateOperation.upsert_points(
            listed, to_edge(update_filter), to_edge(update_mode)
        )
        with self.folder(collection_name).revising(not encoded):
            return self._update(collection_name, operation)

    def upload_points(self, collection_name: str, **arguments: Any) -> None:
        self.upsert(collection_name, **arguments)

    def update_vectors(
        self, collection_name: str, points: Iterable[Any], update_filter: Any = None, **_: Any
    ) -> models.UpdateResult:
        points = list(points)
        listed = [qe.PointVectors(p.id, as_edge.vectors_to_edge(p.vector)) for p in points]
        operation = qe.UpdateOperation.update_vectors(listed, to_edge(update_filter))
        with self.folder(collection_name).revising(not all(_has_ours(p.vector) for p in points)):
            return self._update(collection_name, operation)

    def delete_vectors(
        self, collection_name: str, vectors: Sequence[str], points: Any, **_: Any
    ) -> models.UpdateResult:
        if isinstance(points, list):
            operation = qe.UpdateOperation.delete_vectors(points, list(vectors))
        else:
            operation = qe.UpdateOperation.delete_vectors_by_filter(to_edge(points), list(vectors))
        with self.folder(collection_name).revising():
            return self._update(collection_name, operation)

    def delete(self, collection_name: str, points_selector: Any, **_: Any) -> models.UpdateResult:
        if owner := self._owner(collection_name):
            for point_id in points_selector:
                owner.delete_text(point_id)
            return _DONE
        return self._update(collection_name, qe.UpdateOperation.delete_points(points_selector))

    # Reading

    def count(self, collection_name: str, count_filter: Any = None, **_: Any) -> models.CountResult:
        if count_filter is None:
            return models.CountResult(count=self.on_shard(collection_name, "info").points_count)
        request = qe.CountRequest(exact=True, filter=to_edge(count_filter))
        return models.CountResult(count=self.on_shard(collection_name, "count", request))

    def retrieve(
        self,
        collection_name: str,
        ids: Sequence[Any],
        with_payload: Any = True,
        with_vectors: Any = False,
        **_: Any,
    ) -> list[models.Record]:
        if owner := self._owner(collection_name):
            payloads = {each: owner.read_text(each) for each in ids}
            return [models.Record(id=each, payload=p) for each, p in payloads.items() if p]
        request = list(ids), to_edge(with_payload), with_vectors
        return [as_record(each) for each in self.on_shard(collection_name, "retrieve", *request)]

    def scroll(
        self,
        collection_name: str,
        scroll_filter: Any = None,
        limit: int = 10,
        order_by: Any = None,
        offset: Any = None,
        with_payload: Any = True,
        with_vectors: Any = False,
        **_: Any,
    ) -> tuple[list[models.Record], Any]:
        order = qe.OrderBy(order_by) if isinstance(order_by, str) else to_edge(order_by)
        request = qe.ScrollRequest(
            offset, limit, to_edge(scroll_filter), to_edge(with_payload), with_vectors, order
        )
        records, cursor = self.on_shard(collection_name, "scroll", request)
        return [as_record(each) for each in records], _plain_id(cursor)

    def query_batch_points(
        self, collection_name: str, requests: Sequence[Any], **_: Any
    ) -> list[QueryResponse]:
        return [
            QueryResponse.model_construct(
                points=[as_hit(hit) for hit in self.query(collection_name, vars(request))]
            )
            for request in requests
        ]

    def query(self, name: str, stage: dict[str, Any]) -> list[qe.ScoredPoint]:
        """The shard's own hits, for a request under the field names of `QueryRequest`."""
        hits: list[qe.ScoredPoint] = self.on_shard(name, "query", as_edge.request_to_edge(stage))
        return hits

    def _owner(self, name: str) -> ShardFolder | None:
        """The shard whose companion this is, if it is one."""
        return self.folder(name.removesuffix(SUFFIX)) if name.endswith(SUFFIX) else None

    def _update(self, name: str, operation: qe.UpdateOperation) -> models.UpdateResult:
        self.folder(name).update(operation)
        return _DONE

    def _change_schema(self, name: str, operation: qe.UpdateOperation) -> models.UpdateResult:
        with self.folder(name).revising():
            self._update(name, operation)
        self.on_shard(name, "flush")
        return _DONE


def _has_ours(vectors: Any) -> bool:
    return isinstance(vectors, dict) and any(map(fingerprint_in, vectors))


def as_record(record: qe.Record) -> models.Record:
    return _RECORD.model_copy(update=_shared_fields(record))


def as_hit(hit: qe.ScoredPoint) -> models.ScoredPoint:
    return _HIT.model_copy(
        update={**_shared_fields(hit), "score": hit.score, "version": hit.version}
    )


def _plain_id(point_id: Any) -> Any:
    return str(point_id) if isinstance(point_id, uuid.UUID) else point_id


def _shared_fields(point: Any) -> dict[str, Any]:
    return {
        "id": _plain_id(point.id),
        "payload": point.payload,
        "vector": vectors_from_edge(point.vector),
        "order_value": point.order_value,
    }
