"""The wrapper of an edge shard. It restates each request for the rewriting that clients use."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import qdrant_edge as qe
from qdrant_client import models

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.qdrant.api import Api
from meanbit.adapters.qdrant.edge.as_edge import from_edge, to_edge
from meanbit.adapters.qdrant.edge.as_models import stage_of
from meanbit.adapters.qdrant.edge.client import EdgeClient
from meanbit.adapters.qdrant.edge.folder import ShardFolder
from meanbit.adapters.qdrant.stored import schema
from meanbit.adapters.qdrant.stored.record import fingerprint_in
from meanbit.adapters.qdrant.stored.state import Context, Setup
from meanbit.adapters.qdrant.wrapper import admin, reads, writes
from meanbit.core.errors import InputError
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.space import Space
from meanbit.core.storage import StrPath

if TYPE_CHECKING:
    from meanbit.core.analysis.drift import DriftMonitor

PASSED = frozenset({"count", "facet", "flush", "info", "optimize", "snapshot_manifest"})


@dataclass(frozen=True)
class Operation:
    """An update that, unlike qdrant-edge's own, can be read."""

    kind: str
    arguments: dict[str, Any]


class _Builder:
    """The methods of `qdrant_edge.UpdateOperation`."""

    def __getattr__(self, kind: str) -> Any:
        signature = inspect.signature(getattr(qe.UpdateOperation, kind))
        return lambda *args, **kwargs: Operation(kind, signature.bind(*args, **kwargs).arguments)


UpdateOperation = _Builder()


class Hit:
    """A `qdrant_edge.ScoredPoint`, whose score can be changed."""

    def __init__(self, hit: qe.ScoredPoint) -> None:
        self._hit, self.id, self.score = hit, hit.id, hit.score
        self.version, self.vector = hit.version, hit.vector

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return qe.ScoredPoint

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_hit"), name)

    def __repr__(self) -> str:
        return f"ScoredPoint(id={self.id!r}, score={self.score}, payload={self.payload!r})"


class _ShardClient(EdgeClient):
    def create_collection(self, collection_name: str, **settings: Any) -> bool:
        """The user's own settings go to the shard untranslated, with only their vectors changed."""
        template = settings.get("template")
        if template is None:
            return super().create_collection(collection_name, **settings)
        given = {name: getattr(template, name) for name in dir(template) if name[0] != "_"}
        given["vectors"] = {name: to_edge(e) for name, e in settings["vectors_config"].items()}
        self.folder(collection_name).create(qe.EdgeConfig(**given), settings.get("metadata", {}))
        return True

    def query_points(self, collection_name: str, **arguments: Any) -> Any:
        """Replies hold the shard's own hits, unless our vector scored them."""
        arguments["filter"] = arguments.pop("query_filter")
        arguments["params"] = arguments.pop("search_params")
        hits: list[Any] = self.query(collection_name, arguments)
        if fingerprint_in(arguments["using"] or "") or _is_our_formula(arguments["query"]):
            hits = list(map(Hit, hits))
        return SimpleNamespace(points=hits)


class WrappedShard:
    """Has the shard's methods, but takes this package's `UpdateOperation`."""

    def __init__(self, engine: EdgeClient, name: str, **options: Any) -> None:
        self._engine, self._name = engine, name
        self._context = Context(Api(engine), sole_user=True, **options)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Frameworks check a shard's class."""
        return qe.EdgeShard

    @property
    def unwrapped(self) -> qe.EdgeShard:
        """The shard. A change to its vectors' settings closes it and loads another."""
        return self._folder.lend()

    @property
    def space(self) -> Space | None:
        return self._setup().space

    def __getattr__(self, name: str) -> Any:
        if name not in PASSED:
            raise AttributeError(f"a wrapped shard has no {name}. Try shard.unwrapped.{name}")
        return lambda *arguments: self._engine.on_shard(self._name, name, *arguments)

    def close(self) -> None:
        self._engine.close()

    def update_from_snapshot(self, snapshot_path: str, tmp_dir: str | None = None) -> None:
        with self._folder.revising():
            self._folder.shard.update_from_snapshot(snapshot_path, tmp_dir)
        self._context.forget()

    def update(self, operation: Operation | qe.UpdateOperation) -> None:
        if not isinstance(operation, Operation):
            if self._setup().record is not None:
                raise InputError(
                    "qdrant_edge.UpdateOperation does not show its vectors, so they cannot be "
                    "encoded. Use meanbit.adapters.qdrant.UpdateOperation, which has its methods"
                )
            with self._folder.revising():
                self._folder.update(operation)
            return
        kind, given = operation.kind, operation.arguments
        if kind == "upsert_points":
            points = list(given["points"])
            options = {
                "update_filter": given.get("condition"),
                "update_mode": given.get("update_mode"),
            }
            # As Python lists the vectors take eight times the memory, so a large update is split.
            method = writes.upsert if len(points) <= writes.CHUNK else writes.upload_points
            self._run(method, points=points, **options)
        elif kind == "update_vectors":
            updates = list(given["point_vectors"])
            self._run(writes.update_vectors, points=updates, update_filter=given.get("condition"))
        elif kind in ("delete_vectors", "delete_vectors_by_filter"):
            selected = list(given["point_ids"]) if "point_ids" in given else given["filter"]
            self._run(writes.delete_vectors, vectors=given["vector_names"], points=selected)
        elif kind == "delete_vector_name":
            self._run(admin.delete_vector_name, **given)
        else:
            made = getattr(qe.UpdateOperation, kind)(**given)
            self._folder.update(made)

    def query(self, query: qe.QueryRequest) -> list[Any]:
        return self._query(query, query.prefetches)

    def query_batch(self, request: qe.QueryBatchRequest) -> list[list[Any]]:
        return [self.query(each) for each in request.queries]

    def search(self, search: qe.SearchRequest) -> list[Any]:
        return self._query(search, [])

    def scroll(self, scroll: qe.ScrollRequest) -> Any:
        fields = ("offset", "limit", "filter", "with_payload", "order_by")
        given = {name: getattr(scroll, name) for name in fields}
        request = qe.ScrollRequest(**given, with_vector=self._visible(scroll.with_vector))
        return self._engine.on_shard(self._name, "scroll", request)

    def retrieve(self, point_ids: Any, with_payload: Any = None, with_vector: Any = None) -> Any:
        request = point_ids, with_payload, self._visible(with_vector)
        return self._engine.on_shard(self._name, "retrieve", *request)

    def _query(self, request: Any, prefetches: list[qe.Prefetch]) -> list[Any]:
        stage = stage_of(request, prefetches)
        reply = self._run(
            reads.query_points,
            query_filter=stage.pop("filter"),
            search_params=stage.pop("params"),
            offset=request.offset,
            with_vector=self._visible(request.with_vector),
            with_payload=request.with_payload,
            **stage,
        )
        hits: list[Any] = reply.points
        return hits

    def _visible(self, with_vector: Any) -> Any:
        """The shard's replies cannot be changed, so our vector is never asked for."""
        if with_vector is True:
            params = self._folder.config().params
            with_vector = [*schema.dense_vectors(params.vectors), *(params.sparse_vectors or ())]
        return with_vector and [name for name in with_vector if not fingerprint_in(name)]

    @property
    def _folder(self) -> ShardFolder:
        return self._engine.folder(self._name)

    def _setup(self) -> Setup:
        return run_blocking(self._context.setup(self._name))

    def _run(self, method: admin.Method, **arguments: Any) -> Any:
        return run_blocking(method(self._context, self._name, arguments))


def wrap_shard(shard: Any, path: StrPath | None, **options: Any) -> WrappedShard:
    if isinstance(shard, WrappedShard):
        # The two wrappers take turns with the shard.
        return WrappedShard(shard._engine, shard._name, **options)
    if path is None:
        raise InputError("an edge shard's Space is kept in its folder. Call wrap(shard, path)")
    wrapped = _at(path, **options)
    if not wrapped._engine.collection_exists(wrapped._name):
        raise InputError(f"{path} is not an edge shard. Give the folder that it was loaded from")
    wrapped._engine.adopt(wrapped._name, shard)
    return wrapped


def _is_our_formula(query: Any) -> bool:
    return isinstance(query, models.FormulaQuery) and not isinstance(query.formula, qe.Formula)


def _at(path: StrPath, **options: Any) -> WrappedShard:
    folder = Path(path).resolve()
    return WrappedShard(_ShardClient(folder.parent), folder.name, **options)


def create_shard(
    path: StrPath,
    config: qe.EdgeConfig,
    *,
    space: Space | PendingSpace,
    vector: str | None = None,
    quantization: str = "binary",
    monitor: "DriftMonitor | None" = None,
) -> WrappedShard:
    """`EdgeShard.create`, for a shard in a Space."""
    wrapped = _at(path, monitor=monitor)
    settings = {
        "vectors_config": {name: _settings(each) for name, each in config.vectors.items()},
        "template": config,
    }
    wrapped._run(
        admin.create_collection, space=space, vector=vector, quantization=quantization, **settings
    )
    return wrapped


def _settings(params: qe.EdgeVectorParams) -> models.VectorParams:
    """Fields that meanbit reads are translated. The others go back to the shard as they came."""
    fields = {name: getattr(params, name) for name in models.VectorParams.model_fields}
    fields["distance"] = models.Distance(from_edge(params.distance).capitalize())
    return models.VectorParams.model_construct(**fields)
