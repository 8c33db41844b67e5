"""A collection's own settings: listing them, and giving them to a copy."""

from typing import Any

from pydantic import BaseModel
from qdrant_client import models

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.qdrant.api import Api
from meanbit.adapters.qdrant.stored import barriers, schema
from meanbit.adapters.qdrant.stored.schema import Model, users_metadata

_PARAMS = (
    "shard_number",
    "sharding_method",
    "replication_factor",
    "write_consistency_factor",
    "on_disk_payload",
    "payload",
    "id_tracker",
)


def listed(client: Any, name: str, user_vector: str) -> dict[str, Any]:
    """JSON values by a readable name, but for where `user_vector` is: a migration moves it."""
    info = client.get_collection(name)
    config = info.config
    settings = {
        "collection parameters": _json(config.params, "vectors", "sparse_vectors"),
        "graph": _json(config.hnsw_config),
        "optimizers": _json(config.optimizer_config),
        "write-ahead log": _json(config.wal_config),
        "quantization": _json(config.quantization_config),
        "strict mode": _json(config.strict_mode_config),
        "rescoring strategy": config.rescoring_strategy and config.rescoring_strategy.value,
        "metadata": users_metadata(config),
        "shard keys": sorted(map(list, _shard_keys(client, name, info).items()), key=repr),
    }
    for vector, params in schema.users_vectors(config.params.vectors).items():
        moved = ("on_disk", "memory") if vector == user_vector else ()
        settings[f"vector {vector!r}"] = _json(params, *moved)
    for vector, sparse in (config.params.sparse_vectors or {}).items():
        settings[f"sparse vector {vector!r}"] = _json(sparse)
    for field, index in info.payload_schema.items():
        settings[f"payload index {field}"] = _json(index, "points")
    return settings


def for_creation(config: models.CollectionConfig, user_vector: str) -> dict[str, Any]:
    """The arguments of `create_collection` for a copy, with `user_vector` on disk."""
    vectors = schema.users_vectors(config.params.vectors)
    vectors[user_vector] = vectors[user_vector].model_copy(
        update=schema.to_disk(vectors[user_vector])
    )
    return {
        **{field: getattr(config.params, field) for field in _PARAMS},
        **_changeable(config),
        "vectors_config": vectors,
        "sparse_vectors_config": config.params.sparse_vectors,
        "wal_config": _as(models.WalConfigDiff, config.wal_config),
        "metadata": users_metadata(config),
    }


def copy(source: Any, origin: str, client: Any, name: str, user_vector: str) -> None:
    """Give the collection `name` all of `origin`'s settings that can be set after creation."""
    wanted, found = source.get_collection(origin), client.get_collection(name)
    existing = _shard_keys(client, name, found)
    for key, shards in _shard_keys(source, origin, wanted).items():
        if key not in existing:
            client.create_shard_key(name, key, shards_number=shards)
    _copy_vector_names(wanted.config.params, found.config.params, client, name)
    for field in found.payload_schema.keys() - wanted.payload_schema.keys():
        client.delete_payload_index(name, field)
    for field, index in wanted.payload_schema.items():
        if _json(index, "points") != _json(found.payload_schema.get(field), "points"):
            client.create_payload_index(name, field, field_schema=index.params or index.data_type)
    if changes := _changes(wanted.config, client.get_collection(name).config, user_vector):
        run_blocking(barriers.await_idle(Api(client), name))
        client.update_collection(name, **changes)
    run_blocking(barriers.await_settings(Api(client), name))


def _shard_keys(client: Any, name: str, info: models.CollectionInfo) -> dict[Any, int]:
    return run_blocking(barriers.shard_keys(Api(client), name, info))


def _copy_vector_names(
    wanted: models.CollectionParams, found: models.CollectionParams, client: Any, name: str
) -> None:
    dense, sparse = schema.users_vectors(wanted.vectors), wanted.sparse_vectors or {}
    existing = {*schema.users_vectors(found.vectors), *(found.sparse_vectors or ())}
    for vector in existing - {*dense, *sparse}:
        run_blocking(schema.require_version(Api(client), schema.REMOVED_VECTOR))
        client.delete_vector_name(name, vector)
    for vector in dense.keys() - existing:
        config = {"dense": _as(models.DenseVectorConfig, dense[vector])}
        client.create_vector_name(name, vector, models.DenseVectorNameConfig.model_validate(config))
    for vector in sparse.keys() - existing:
        created = models.SparseVectorConfig(modifier=sparse[vector].modifier)
        client.create_vector_name(name, vector, models.SparseVectorNameConfig(sparse=created))


def _changes(
    wanted: models.CollectionConfig, found: models.CollectionConfig, user_vector: str
) -> dict[str, Any]:
    """The arguments of `update_collection` for whatever differs."""

    def updatable(config: models.CollectionConfig) -> dict[str, Any]:
        return {
            **_changeable(config),
            "quantization_config": config.quantization_config or models.Disabled.DISABLED,
            "collection_params": _as(models.CollectionParamsDiff, config.params),
            "sparse_vectors_config": config.params.sparse_vectors,
            "vectors_config": {
                name: _as(
                    models.VectorParamsDiff, params, *("on_disk", "memory") * (name == user_vector)
                )
                for name, params in schema.users_vectors(config.params.vectors).items()
            },
        }

    current = updatable(found)
    changes = {key: new for key, new in updatable(wanted).items() if new != current[key]}
    if users_metadata(wanted) != users_metadata(found):
        changes["metadata"] = dict.fromkeys(users_metadata(found)) | users_metadata(wanted)
    return changes


def _changeable(config: models.CollectionConfig) -> dict[str, Any]:
    return {
        "hnsw_config": _as(models.HnswConfigDiff, config.hnsw_config),
        "optimizers_config": _as(models.OptimizersConfigDiff, config.optimizer_config),
        "quantization_config": config.quantization_config,
        "strict_mode_config": _as(models.StrictModeConfig, config.strict_mode_config),
        "rescoring_strategy": config.rescoring_strategy,
    }


def _as(kind: type[Model], given: BaseModel | None, *skip: str) -> Model | None:
    """Qdrant reports settings in one model and takes them in another."""
    if given is None:
        return None
    fields = set(kind.model_fields) - set(skip)
    return kind.model_validate(given.model_dump(mode="json", include=fields, exclude_none=True))


def _json(model: BaseModel | None, *skip: str) -> Any:
    return model and model.model_dump(mode="json", exclude=set(skip), exclude_none=True)
