"""Adding our vector to a collection, making it serve, and removing it. All safe to repeat."""

import contextlib
from functools import partial
from typing import Any

from qdrant_client import models

from meanbit.adapters.qdrant.api import Api
from meanbit.adapters.qdrant.stored import barriers, fence, schema
from meanbit.adapters.qdrant.stored.companion import Companion
from meanbit.adapters.qdrant.stored.record import KEY, Record, fingerprint_in
from meanbit.adapters.qdrant.stored.state import AddedVector
from meanbit.core.errors import CheckFailed


async def create(
    api: Api, name: str, settings: dict[str, Any], record: Record, ours: AddedVector | None
) -> Any:
    """Create a collection with our vector and record. The Space is stored first."""
    vectors = schema.dense_vectors(settings["vectors_config"])
    companion = Companion(api, name)
    await companion.create(settings.get("replication_factor"))
    if ours is not None:
        await companion.save_space(ours.space)
        vectors[ours.name] = schema.our_params(ours.space, ours.entry, vectors[record.vector])
    await companion.save_spare_record(record)
    metadata = {**(settings.get("metadata") or {}), KEY: record.stored()}
    changes = {"vectors_config": vectors, "metadata": metadata}
    return await api.create_collection(name, **{**settings, **changes})


async def add_vector(api: Api, name: str, ours: AddedVector) -> None:
    vectors = await vectors_of(api, name)
    params = schema.our_params(
        ours.space, ours.entry, schema.users_vectors(vectors)[ours.user_vector]
    )
    interim = await _graph(api, name, ours, 1)
    if ours.name not in vectors:
        # Qdrant 1.19.0 cannot optimise an indexed segment that has gained a float16 vector.
        on_edge = (await api.info()).title == schema.EDGE_TITLE
        dense = models.DenseVectorConfig(
            size=params.size,
            distance=params.distance,
            datatype=models.VectorStorageDatatype(
                schema.datatype(params) if on_edge else "float32"
            ),
        )
        config = models.DenseVectorNameConfig(dense=dense)
        add = partial(api.create_vector_name, name, ours.name, config)
        await fence.changing_vectors(api, name, add)
    if ours.name not in vectors or vectors[ours.name].on_disk is None:
        # Creation takes neither quantization nor placement.
        rest = models.VectorParamsDiff(
            hnsw_config=interim if barriers.is_server(api) else params.hnsw_config,
            quantization_config=params.quantization_config,
            on_disk=params.on_disk,
        )
        await _change(api, name, ours.name, rest)


async def regrow_graph(api: Api, name: str, ours: AddedVector) -> None:
    """Once our vector is filled. A graph that a server grew meanwhile finds fewer neighbours.

    It is reused unless a setting changes, so `add_vector` leaves `ef_construct` one too high.
    """
    if not barriers.is_server(api):
        return
    now = (await vectors_of(api, name))[ours.name].hnsw_config
    graph = await _graph(api, name, ours, 0)
    if now and now.ef_construct == (graph.ef_construct or 0) + 1:
        # Under constant writes the optimizer never rests, and the graph that there is must do.
        with contextlib.suppress(CheckFailed):
            await _change(api, name, ours.name, models.VectorParamsDiff(hnsw_config=graph))


async def _graph(api: Api, name: str, ours: AddedVector, extra: int) -> models.HnswConfigDiff:
    """The settings of the user's graph, with `extra` added to `ef_construct`."""
    config = (await api.get_collection(name)).config
    source = schema.users_vectors(config.params.vectors)[ours.user_vector]
    own = schema.our_params(ours.space, ours.entry, source).hnsw_config or models.HnswConfigDiff()
    effort = own.ef_construct or config.hnsw_config.ef_construct
    return own.model_copy(update={"ef_construct": effort + extra})


async def drop_other_vectors(api: Api, name: str, keep: list[str]) -> None:
    leaving = [e for e in await vectors_of(api, name) if fingerprint_in(e) and e not in keep]
    if leaving:
        await schema.require_version(api, schema.REMOVED_VECTOR)
    if leaving and not keep:
        await restore_graph(api, name)
    for each in leaving:
        await fence.changing_vectors(api, name, partial(api.delete_vector_name, name, each))


async def drop_graph(api: Api, name: str, user_vector: str) -> None:
    change = models.VectorParamsDiff(hnsw_config=models.HnswConfigDiff(**schema.NO_GRAPH))
    if not schema.is_graphless((await vectors_of(api, name))[user_vector]):
        await _change(api, name, user_vector, change)


async def restore_graph(api: Api, name: str) -> None:
    """A setting cannot be unset, so those that were inherited are now spelt out."""
    config = (await api.get_collection(name)).config
    vectors = schema.dense_vectors(config.params.vectors)
    for each, params in schema.users_vectors(vectors).items():
        if schema.is_graphless(vectors[each]) and not schema.is_graphless(params):
            graph = config.hnsw_config.model_dump(include=set(schema.NO_GRAPH), exclude_none=True)
            if params.hnsw_config:
                graph |= params.hnsw_config.model_dump(exclude_none=True)
            restored = models.HnswConfigDiff(**{"payload_m": graph["m"], **graph})
            change = models.VectorParamsDiff(hnsw_config=restored)
            await _change(api, name, each, change)


async def place(
    api: Api, name: str, user_vector: str, placement: dict[str, Any] | None = None
) -> None:
    """Keep the user's vector as `placement` says, by default on disk."""
    params = (await vectors_of(api, name))[user_vector]
    fields = schema.to_disk(params) if placement is None else placement
    if any(getattr(params, field) != value for field, value in fields.items()):
        change = models.VectorParamsDiff(**fields)
        await _change(api, name, user_vector, change)


async def _change(api: Api, name: str, vector: str, change: models.VectorParamsDiff) -> None:
    update = partial(api.update_collection, name, vectors_config={vector: change})
    await fence.changing_vectors(api, name, update)
    await barriers.await_settings(api, name)


async def vectors_of(api: Api, name: str) -> dict[str, models.VectorParams]:
    info = await api.get_collection(name)
    return schema.dense_vectors(info.config.params.vectors)
