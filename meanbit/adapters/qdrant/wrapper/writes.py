"""Writes through the wrapper. Each function is the client method of its name."""

import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from qdrant_client import models

from meanbit.adapters.qdrant.failures import is_too_large
from meanbit.adapters.qdrant.stored import fill
from meanbit.adapters.qdrant.stored import points as shapes
from meanbit.adapters.qdrant.stored.schema import as_model
from meanbit.adapters.qdrant.stored.state import Context, Setup
from meanbit.adapters.qdrant.wrapper import admin, guard, splitting
from meanbit.adapters.qdrant.wrapper.stream import freeze_if_ready
from meanbit.core.checks import Floats
from meanbit.core.errors import InputError

Arguments = dict[str, Any]
CHUNK = 2048
# A parallel upload starts its processes again for each chunk.
_PARALLEL_CHUNK = 32_768
_CLIENTS_BATCH = 64


@dataclass
class _Attempt:
    """One try at a write, and the user's vectors that it has carried."""

    context: Context
    setup: Setup
    carried: list[Floats] = field(default_factory=list)

    def attach(self, structs: Sequence[Any], first: int = 0) -> Iterator[dict[str, Any]]:
        if not (self.setup.written or self.setup.pending):
            return map(shapes.by_name, structs)
        return shapes.attach(self.context, self.setup, structs, first, self.carried)


async def upsert(context: Context, name: str, arguments: Arguments) -> Any:
    def rewrite(attempt: _Attempt) -> Arguments:
        return {"points": (_upserted(attempt, arguments["points"]))}

    return await _write(context, "upsert", name, arguments, rewrite)


async def update_vectors(context: Context, name: str, arguments: Arguments) -> Any:
    def rewrite(attempt: _Attempt) -> Arguments:
        points = _listed(attempt, models.PointVectors, arguments["points"])
        return {"points": list(points)}

    # Unlike an upsert, this would leave a vector of ours that we have not heard of in place.
    return await _write(context, "update_vectors", name, arguments, rewrite, fresh=True)


async def delete_vectors(context: Context, name: str, arguments: Arguments) -> Any:
    def rewrite(attempt: _Attempt) -> Arguments:
        return {"vectors": _with_ours(attempt.setup, arguments["vectors"])}

    return await _write(context, "delete_vectors", name, arguments, rewrite, fresh=True)


async def batch_update_points(context: Context, name: str, arguments: Arguments) -> Any:
    operations = list(arguments["update_operations"])

    def rewrite(attempt: _Attempt) -> Arguments:
        return {"update_operations": [_operation(attempt, each) for each in operations]}

    arguments = {**arguments, "update_operations": operations}
    return await _write(context, "batch_update_points", name, arguments, rewrite, fresh=True)


async def upload_points(context: Context, name: str, arguments: Arguments) -> Any:
    setup = await context.setup(name, fresh=True)
    options = dict(arguments)
    points = options.pop("points")
    if isinstance(points, Sequence) and len(points) > CHUNK:
        _check_all(setup, (as_model(models.PointStruct, point).vector for point in points))
    await _upload(context, name, points, options)


async def upload_collection(context: Context, name: str, arguments: Arguments) -> Any:
    setup = await context.setup(name, fresh=True)
    is_plain = not (setup.written or setup.pending)
    if is_plain and arguments.get("ids") is None:
        # New ids are nothing that a merge could overwrite.
        return await context.api.upload_collection(name, **arguments)
    if is_plain and not any(isinstance(each, Iterator) for each in arguments.values()):
        return await admin.past_merges("upload_collection")(context, name, arguments)
    options = dict(arguments)
    vectors, ids, payloads = (options.pop(key, None) for key in ("vectors", "ids", "payload"))
    columns = list(vectors.values()) if isinstance(vectors, dict) else [vectors]
    lengths = {len(each) for each in (*columns, ids, payloads) if isinstance(each, Sized)}
    if len(lengths) > 1:
        raise InputError(f"vectors, ids and payload have lengths {sorted(lengths)}. Give one each")
    if all(isinstance(each, Sequence | np.ndarray) for each in columns):
        _check_all(setup, _rows(vectors))
    ids = (str(uuid.uuid4()) for _ in itertools.count()) if ids is None else ids
    payloads = itertools.repeat(None) if payloads is None else payloads
    rows = map(shapes.as_lists, _rows(vectors)) if is_plain else _rows(vectors)
    points = _as_points(rows, iter(ids), iter(payloads))
    return await _upload(context, name, points, options)


async def _write(
    context: Context,
    method: str,
    name: str,
    arguments: Arguments,
    rewrite: Callable[[_Attempt], Arguments],
    *,
    fresh: bool = False,
) -> Any:
    async def job(setup: Setup) -> tuple[Any, _Attempt]:
        attempt = _Attempt(context, setup)
        if setup.record is None:
            return await getattr(context.api, method)(name, **arguments), attempt
        sent = arguments | rewrite(attempt)
        # The server acknowledges an unawaited write before it looks at the vectors' names, so one
        # made under a replaced Space would be lost in silence. We wait, or else look afterwards.
        hasty = setup.defers_writes and not sent.get("wait", method != "upload_points")
        if setup.our_names and not hasty:
            sent["wait"] = True
        reply = await _send(context, setup, method, sent)
        await fill.drop_outdated(context.api, setup, method, sent)
        if hasty:
            current = await context.setup(name, fresh=True)
            if set(setup.our_names).difference(current.our_names):
                return await job(current)
        return reply, attempt

    reply, done = await context.write(name, job, fresh=fresh)
    if done.carried:
        written = np.concatenate(done.carried)
        if done.setup.pending:
            await freeze_if_ready(context, done.setup, written)
        else:
            await guard.after_write(context, name, written)
    return reply


async def _send(context: Context, setup: Setup, method: str, sent: Arguments) -> Any:
    if setup.written and method != "delete_vectors":
        # Each vector of ours is about as long as the user's.
        values = (1 + len(setup.written)) * setup.written[0].space.width
        most = max(1, fill.VALUES_PER_REQUEST // values)
        if method != "upload_points":
            return await splitting.send(context.api, method, setup.name, sent, most)
        sent = sent | {"batch_size": min(sent.get("batch_size", _CLIENTS_BATCH), most)}
    return await getattr(context.api, method)(setup.name, **sent)


async def _upload(context: Context, name: str, points: Iterable[Any], options: Arguments) -> Any:
    """Upload in chunks, so that a lazy iterable stays lazy and a chunk can be sent again."""
    size = max(options.get("batch_size", 1), CHUNK)
    size = size if options.get("parallel", 1) == 1 else max(size, _PARALLEL_CHUNK)
    for number, chunk in enumerate(_chunks(points, size)):

        def rewrite(attempt: _Attempt, chunk: Any = chunk, first: int = number * size) -> Arguments:
            return {"points": (_listed(attempt, models.PointStruct, chunk, first))}

        while True:
            try:
                await _write(context, "upload_points", name, {**options, "points": chunk}, rewrite)
                break
            except Exception as error:
                smaller = min(options.get("batch_size", _CLIENTS_BATCH), len(chunk)) // 2
                if not (smaller and is_too_large(error)):
                    raise
                options = options | {"batch_size": smaller}


def _chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def _check_all(setup: Setup, structs: Iterable[Any]) -> None:
    """Find a bad vector anywhere in a finite input before its first chunk is written."""
    if not (setup.written or setup.pending):
        return
    for number, chunk in enumerate(_chunks(structs, CHUNK)):
        given = (shapes.vector_of(each, setup.user_vector) for each in chunk)
        if rows := [each for each in given if isinstance(each, list | np.ndarray)]:
            shapes.check(setup, rows, number * CHUNK)


def _rows(vectors: Any) -> Iterable[Any]:
    if isinstance(vectors, dict):
        rows = zip(*vectors.values(), strict=True)
        return (dict(zip(vectors, row, strict=True)) for row in rows)
    return (row for row in vectors)


def _as_points(rows: Iterable[Any], ids: Iterator[Any], payloads: Iterator[Any]) -> Iterator[Any]:
    for number, vector in enumerate(rows):
        try:
            identifier, payload = next(ids), next(payloads)
        except StopIteration:
            raise InputError(f"ids or payload ended at vector {number}. Give one each") from None
        # Validating the vector too would cost more than the rest of the upload.
        point = models.PointStruct(
            id=identifier.item() if isinstance(identifier, np.integer) else identifier,
            vector={},
            payload=payload,
        )
        point.vector = vector
        yield point


def _listed(attempt: _Attempt, kind: Any, points: Iterable[Any], first: int = 0) -> Iterator[Any]:
    given = [as_model(kind, point) for point in points]
    vectors = attempt.attach([point.vector for point in given], first)
    blank = kind(id=0, vector={})
    kept = [name for name in kind.model_fields if name != "vector"]
    return (
        blank.model_copy(update={name: getattr(point, name) for name in kept} | {"vector": vector})
        for point, vector in zip(given, vectors, strict=True)
    )


def _upserted(attempt: _Attempt, points: Any) -> list[Any]:
    if isinstance(points, models.Batch | dict):
        points = shapes.of_batch(as_model(models.Batch, points))
    return list(_listed(attempt, models.PointStruct, points))


def _with_ours(setup: Setup, names: Iterable[str]) -> list[str]:
    listed = list(names)
    return listed + (setup.our_names if setup.user_vector in listed else [])


def _operation(attempt: _Attempt, operation: Any) -> Any:
    if isinstance(operation, dict):
        operation = models.UpdateOperations(operations=[operation]).operations[0]  # type: ignore[list-item]
    if isinstance(operation, models.UpsertOperation):
        rest = dict(vars(operation.upsert))
        given = rest.pop("batch" if "batch" in rest else "points")
        listed = models.PointsList(points=(_upserted(attempt, given)), **rest)
        return operation.model_copy(update={"upsert": listed})
    value: list[Any]
    if isinstance(operation, models.UpdateVectorsOperation):
        part, field = "update_vectors", "points"
        points = operation.update_vectors.points
        value = list(_listed(attempt, models.PointVectors, points))
    elif isinstance(operation, models.DeleteVectorsOperation):
        part, field = "delete_vectors", "vector"
        value = _with_ours(attempt.setup, operation.delete_vectors.vector)
    else:
        return as_model(models.UpsertOperation, operation)
    inner = getattr(operation, part).model_copy(update={field: value})
    return operation.model_copy(update={part: inner})
