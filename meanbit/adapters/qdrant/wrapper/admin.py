"""Managing collections through the wrapper. Each function is the client method of its name."""

import functools
import uuid
from collections.abc import Callable, Coroutine
from typing import Any, get_args

from qdrant_client import models

from meanbit.adapters.qdrant.api import Api
from meanbit.adapters.qdrant.stored import added_vector, schema
from meanbit.adapters.qdrant.stored.companion import SUFFIX, Companion
from meanbit.adapters.qdrant.stored.record import KEY, Entry, Quantization, Record, fingerprint_in
from meanbit.adapters.qdrant.stored.state import AddedVector, Context
from meanbit.core.checks import check_choice
from meanbit.core.errors import InputError
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.space import Space

Arguments = dict[str, Any]
Method = Callable[[Context, str, Arguments], Coroutine[Any, Any, Any]]
"""Takes the collection's name apart from the other arguments."""


async def create_collection(context: Context, name: str, arguments: Arguments) -> Any:
    settings, record, ours = await _planned(context.api, arguments)
    context.forget()
    if record is None or (await context.api.collection_exists(name)):
        # If the name is taken, this raises the client's own error and the companion is untouched.
        return await context.api.create_collection(name, **settings)
    return await added_vector.create(context.api, name, settings, record, ours)


async def recreate_collection(context: Context, name: str, arguments: Arguments) -> Any:
    await _planned(context.api, arguments)
    await delete_collection(context, name, {"timeout": arguments.get("timeout")})
    return await create_collection(context, name, arguments)


async def delete_collection(context: Context, name: str, arguments: Arguments) -> Any:
    deleted = await context.api.delete_collection(name, **arguments)
    context.forget()
    if deleted and (await Companion(context.api, name).exists()):
        await context.api.delete_collection(name + SUFFIX)
    return deleted


async def get_collection(context: Context, name: str, arguments: Arguments) -> Any:
    info = await context.api.get_collection(name, **arguments)
    info = info.model_copy(deep=True)
    vectors = schema.users_vectors(info.config.params.vectors)
    if vectors:
        info.config.params.vectors = vectors[""] if vectors.keys() == {""} else vectors
    if info.config.metadata:
        info.config.metadata = schema.users_metadata(info.config) or None
    return info


async def get_collections(context: Context, _: str, arguments: Arguments) -> Any:
    reply = await context.api.get_collections(**arguments)
    kept = [each for each in reply.collections if not each.name.endswith(SUFFIX)]
    return reply.model_copy(update={"collections": kept})


async def update_collection(context: Context, name: str, arguments: Arguments) -> Any:
    _refuse_ours(arguments)
    reply = await context.api.update_collection(name, **arguments)
    context.forget()
    return reply


async def delete_vector_name(context: Context, name: str, arguments: Arguments) -> Any:
    setup = await context.setup(name, fresh=True)
    vector = arguments["vector_name"]
    if setup.record and (vector == setup.user_vector or fingerprint_in(vector)):
        raise InputError(
            f"delete_vector_name: {name!r} is searched through {vector!r}. Roll the migration "
            "back first, or delete the collection"
        )
    return await context.api.delete_vector_name(name, **arguments)


def then_forget(method: str) -> Method:
    """For methods after which a name may mean another collection, or other contents."""

    async def call(context: Context, name: str, arguments: Arguments) -> Any:
        named = {"collection_name": name} if name else {}
        try:
            return await getattr(context.api, method)(**named, **arguments)
        finally:
            context.forget()

    return call


def past_merges(method: str) -> Method:
    """For writes that carry no vector."""

    async def call(context: Context, name: str, arguments: Arguments) -> Any:
        write = functools.partial(getattr(context.api, method), name, **arguments)
        return await context.past_merges(name, write)

    return call


def _refuse_ours(arguments: Arguments) -> None:
    vectors = arguments.get("vectors_config")
    named = isinstance(vectors, dict) and any(map(fingerprint_in, vectors))
    if named or KEY in (arguments.get("metadata") or {}):
        raise InputError(
            f"the metadata key {KEY!r} and vectors named after a fingerprint belong to meanbit. "
            "To copy an upgraded collection, call migrate on a wrapped source client"
        )


async def _planned(
    api: Api, arguments: Arguments
) -> tuple[Arguments, Record | None, AddedVector | None]:
    """Check a request for a new collection, and split ours from the client's own arguments."""
    _refuse_ours(arguments)
    settings = dict(arguments)
    space, wanted = settings.pop("space", None), settings.pop("vector", None)
    quantization = settings.pop("quantization", "binary")
    if space is None:
        return settings, None, None
    if not isinstance(space, Space | PendingSpace):
        raise InputError(f"space must be a Space or a PendingSpace, got {type(space).__name__}")
    check_choice(
        "quantization", quantization, tuple(q for q in get_args(Quantization) if q != "none")
    )
    vectors = schema.dense_vectors(settings.get("vectors_config"))
    user_vector = schema.choose_vector(vectors, wanted)
    space = schema.suited(space, vectors[user_vector])
    if isinstance(space, PendingSpace):
        if quantization != "binary":
            raise InputError("a PendingSpace takes binary quantization. Leave quantization out")
        await schema.require_version(api, schema.ADDED_VECTOR)
        record = Record(vector=user_vector, pending=space.to_json(), stream=uuid.uuid4().hex)
        return settings, record, None
    await schema.require_version(
        api, schema.TURBO if quantization != "binary" else schema.NEW_COLLECTION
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
