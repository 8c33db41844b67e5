"""Adding our vector to a collection, making it serve, and removing it. All safe to repeat."""

from typing import Any

from qdrant_client import models

from meanbit.adapters.qdrant.flow import Flow, call
from meanbit.adapters.qdrant.stored import companion, schema
from meanbit.adapters.qdrant.stored.record import KEY, Record, fingerprint_in
from meanbit.adapters.qdrant.stored.state import AddedVector


def create(
    name: str, settings: dict[str, Any], record: Record, ours: AddedVector | None
) -> Flow[Any]:
    """Create a collection with our vector and record. The Space is stored first."""
    vectors = schema.dense_vectors(settings["vectors_config"])
    yield from companion.create(name, settings.get("replication_factor"))
    if ours is not None:
        yield from companion.save_space(name, ours.space)
        vectors[ours.name] = schema.our_params(ours.space, ours.entry, vectors[record.vector])
    yield from companion.save_spare_record(name, record)
    metadata = {**(settings.get("metadata") or {}), KEY: record.stored()}
    changes = {"vectors_config": vectors, "metadata": metadata}
    return (yield call("create_collection", name, **{**settings, **changes}))


def add_vector(name: str, ours: AddedVector) -> Flow[None]:
    vectors = yield from vectors_of(name)
    params = schema.our_params(ours.space, ours.entry, vectors[ours.user_vector])
    if ours.name not in vectors:
        dense = models.DenseVectorConfig(
            size=params.size,
            distance=params.distance,
            datatype=models.VectorStorageDatatype(schema.datatype(params)),
        )
        config = models.DenseVectorNameConfig(dense=dense)
        yield call("create_vector_name", name, vector_name=ours.name, vector_name_config=config)
    if ours.name not in vectors or vectors[ours.name].on_disk is None:
        # Creation takes neither quantization nor placement.
        rest = models.VectorParamsDiff(
            hnsw_config=params.hnsw_config,
            quantization_config=params.quantization_config,
            on_disk=params.on_disk,
        )
        yield call("update_collection", name, vectors_config={ours.name: rest})


def drop_other_vectors(name: str, keep: list[str]) -> Flow[None]:
    for each in (yield from vectors_of(name)):
        if fingerprint_in(each) and each not in keep:
            yield call("delete_vector_name", name, vector_name=each)


def place(name: str, user_vector: str, placement: dict[str, Any] | None = None) -> Flow[None]:
    """Keep the user's vector as `placement` says, by default on disk."""
    params = (yield from vectors_of(name))[user_vector]
    fields = schema.to_disk(params) if placement is None else placement
    if any(getattr(params, field) != value for field, value in fields.items()):
        change = models.VectorParamsDiff(**fields)
        yield call("update_collection", name, vectors_config={user_vector: change})


def vectors_of(name: str) -> Flow[dict[str, models.VectorParams]]:
    info = yield call("get_collection", name)
    return schema.dense_vectors(info.config.params.vectors)
