"""Managing collections through the wrapper. Each function is the flow of a client method."""

import uuid
from collections.abc import Callable
from typing import Any

from qdrant_client import models

from meanbit.adapters.qdrant.flow import Flow, call
from meanbit.adapters.qdrant.stored import added_vector, companion, schema
from meanbit.adapters.qdrant.stored.record import KEY, Entry, Record, fingerprint_in
from meanbit.adapters.qdrant.stored.state import AddedVector, Context
from meanbit.core.checks import check_choice
from meanbit.core.errors import InputError
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.space import Space

Arguments = dict[str, Any]


def create_collection(context: Context, name: str, arguments: Arguments) -> Flow[Any]:
    settings, record, ours = yield from _planned(arguments)
    context.forget()
    if record is None or (yield call("collection_exists", name)):
        # If the name is taken, this raises the client's own error and the companion is untouched.
        return (yield call("create_collection", name, **settings))
    return (yield from added_vector.create(name, settings, record, ours))


def recreate_collection(context: Context, name: str, arguments: Arguments) -> Flow[Any]:
    yield from _planned(arguments)
    yield from delete_collection(context, name, {"timeout": arguments.get("timeout")})
    return (yield from create_collection(context, name, arguments))


def delete_collection(context: Context, name: str, arguments: Arguments) -> Flow[Any]:
    deleted = yield call("delete_collection", name, **arguments)
    context.forget()
    if deleted and (yield from companion.exists(name)):
        yield call("delete_collection", name + companion.SUFFIX)
    return deleted


def get_collection(context: Context, name: str, arguments: Arguments) -> Flow[Any]:
    info = yield call("get_collection", name, **arguments)
    info = info.model_copy(deep=True)
    vectors = schema.users_vectors(info.config.params.vectors)
    if vectors:
        info.config.params.vectors = vectors[""] if vectors.keys() == {""} else vectors
    if info.config.metadata:
        info.config.metadata = schema.users_metadata(info.config) or None
    return info


def get_collections(context: Context, _: str, arguments: Arguments) -> Flow[Any]:
    reply = yield "get_collections", arguments
    kept = [each for each in reply.collections if not each.name.endswith(companion.SUFFIX)]
    return reply.model_copy(update={"collections": kept})


def update_collection(context: Context, name: str, arguments: Arguments) -> Flow[Any]:
    _refuse_ours(arguments)
    reply = yield call("update_collection", name, **arguments)
    context.forget()
    return reply


def delete_vector_name(context: Context, name: str, arguments: Arguments) -> Flow[Any]:
    setup = yield from context.setup(name, fresh=True)
    vector = arguments["vector_name"]
    if setup.record and (vector == setup.user_vector or fingerprint_in(vector)):
        raise InputError(
            f"delete_vector_name: {name!r} is searched through {vector!r}. Roll the migration "
            "back first, or delete the collection"
        )
    return (yield call("delete_vector_name", name, **arguments))


def then_forget(method: str) -> Callable[[Context, str, Arguments], Flow[Any]]:
    """For methods after which a name may mean another collection, or other contents."""

    def flow(context: Context, name: str, arguments: Arguments) -> Flow[Any]:
        try:
            return (yield call(method, name, **arguments) if name else (method, arguments))
        finally:
            context.forget()

    return flow


def past_merges(method: str) -> Callable[[Context, str, Arguments], Flow[Any]]:
    """For writes that carry no vector."""

    def flow(context: Context, name: str, arguments: Arguments) -> Flow[Any]:
        def write() -> Flow[Any]:
            return (yield call(method, name, **arguments))

        return context.past_merges(name, write)

    return flow


def _refuse_ours(arguments: Arguments) -> None:
    vectors = arguments.get("vectors_config")
    named = isinstance(vectors, dict) and any(map(fingerprint_in, vectors))
    if named or KEY in (arguments.get("metadata") or {}):
        raise InputError(
            f"the metadata key {KEY!r} and vectors named after a fingerprint belong to meanbit. "
            "To copy an upgraded collection, call migrate on a wrapped source client"
        )


def _planned(arguments: Arguments) -> Flow[tuple[Arguments, Record | None, AddedVector | None]]:
    """Check a request for a new collection, and split ours from the client's own arguments."""
    _refuse_ours(arguments)
    settings = dict(arguments)
    space, wanted = settings.pop("space", None), settings.pop("vector", None)
    quantization = settings.pop("quantization", "binary")
    if space is None:
        return settings, None, None
    if not isinstance(space, Space | PendingSpace):
        raise InputError(f"space must be a Space or a PendingSpace, got {type(space).__name__}")
    check_choice("quantization", quantization, ("binary", "turbo"))
    vectors = schema.dense_vectors(settings.get("vectors_config"))
    user_vector = schema.choose_vector(vectors, wanted)
    space = schema.suited(space, vectors[user_vector])
    if isinstance(space, PendingSpace):
        if quantization != "binary":
            raise InputError("a PendingSpace takes binary quantization. Leave quantization out")
        yield from schema.require_version(schema.ADDED_VECTOR)
        record = Record(vector=user_vector, pending=space.to_json(), stream=uuid.uuid4().hex)
        return settings, record, None
    yield from schema.require_version(
        schema.TURBO if quantization == "turbo" else schema.NEW_COLLECTION
    )
    params: models.VectorParams = vectors[user_vector]
    if params.on_disk is None and params.memory is None:
        vectors[user_vector] = params.model_copy(update=schema.to_disk(params))
    ours = AddedVector(Entry.of(space, quantization), space, user_vector)
    return (
        settings | {"vectors_config": vectors},
        Record(vector=user_vector, active=ours.entry),
        ours,
    )
