"""The shapes that a point's vectors take: finding the user's, adding ours, hiding ours."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from qdrant_client import models

from meanbit.adapters.qdrant import _internals
from meanbit.adapters.qdrant.stored import schema
from meanbit.adapters.qdrant.stored.record import fingerprint_in
from meanbit.adapters.qdrant.stored.state import Context, Setup
from meanbit.core.checks import Floats
from meanbit.core.errors import InputError

INFERRED = (models.Document, models.Image, models.InferenceObject)


def vector_of(vectors: Any, name: str) -> Any:
    """One vector of a point, or None."""
    if isinstance(vectors, dict):
        return vectors.get(name)
    return vectors if name == "" else None


def by_name(vectors: Any) -> dict[str, Any]:
    """A point's vectors as a new dict, without any of ours."""
    if isinstance(vectors, dict):
        return {name: each for name, each in vectors.items() if not fingerprint_in(name)}
    return {} if vectors is None else {"": vectors}


def as_lists(vectors: Any) -> Any:
    """A point's vectors, or one of them, without arrays."""
    if isinstance(vectors, dict):
        return {name: as_lists(each) for name, each in vectors.items()}
    return vectors.tolist() if isinstance(vectors, np.ndarray) else vectors


def hide(points: Iterable[Any]) -> None:
    """Make replies look as they would without our vector."""
    for point in points:
        if isinstance(point.vector, dict):
            kept = by_name(point.vector)
            if len(kept) < len(point.vector):
                point.vector = kept[""] if kept.keys() == {""} else kept


def stack(rows: Sequence[Any], dim: int) -> Any:
    """Lists of floats as a matrix. Any other input is returned for the Space to check."""
    if rows and isinstance(rows[0], list):
        # Several times faster than numpy.array on lists.
        pack = struct.Struct(f"{dim}f").pack
        try:
            content = b"".join([pack(*row) for row in rows])
        except (struct.error, TypeError, OverflowError):
            return rows
        return np.frombuffer(content, np.float32).reshape(-1, dim)
    return rows


def briefly(vectors: Floats) -> Any:
    """Without the digits that float16 drops, which halves their size as JSON."""
    return np.rint(vectors * np.float64(1e6)) / 1e6


def stored_matrix(points: Sequence[Any], name: str, dim: int) -> tuple[Floats, Any]:
    """One vector of stored points, zero where it is absent, and which points have it."""
    rows = [vector_of(point.vector, name) for point in points]
    present = np.array([row is not None for row in rows], dtype=bool)
    zero = [0.0] * dim
    matrix = stack([zero if row is None else row for row in rows], dim)
    return np.asarray(matrix, np.float32).reshape(-1, dim), present


def of_batch(batch: models.Batch) -> list[models.PointStruct]:
    """Columns cannot say that only some points have our vector."""
    columns = by_name(batch.vectors)
    payloads = batch.payloads or [None] * len(batch.ids)
    if len(lengths := {len(each) for each in (*columns.values(), batch.ids, payloads)}) > 1:
        raise InputError(f"vectors, ids and payloads have lengths {sorted(lengths)}. Give one each")
    return [
        models.PointStruct.model_construct(
            id=point_id, vector=dict(zip(columns, vectors, strict=True)), payload=payload
        )
        for point_id, payload, *vectors in zip(batch.ids, payloads, *columns.values(), strict=True)
    ]


def embed(context: Context, inputs: Sequence[Any], *, is_query: bool) -> list[Any]:
    """Turn Document, Image and InferenceObject into vectors, with the client's own models."""
    rows = [row for row, each in enumerate(inputs) if isinstance(each, INFERRED)]
    embedded = list(inputs)
    if not rows:
        return embedded
    if context.cloud_inference:
        raise InputError(
            f"with cloud_inference a {type(inputs[rows[0]]).__name__} becomes a vector on the "
            "server, where it cannot be centred. Embed it first, or turn cloud_inference off"
        )
    wrapped = [models.NearestQuery(nearest=inputs[row]) for row in rows]
    replies = _internals.embedded(context.api.client, wrapped, is_query=is_query)
    for row, reply in zip(rows, replies, strict=True):
        embedded[row] = reply.nearest
    return embedded


def check(setup: Setup, rows: Sequence[Any], first: int = 0) -> Floats:
    """The user's vectors as a matrix. Row numbers in errors count from the point `first`."""
    space = setup.written[0].space if setup.written else setup.pending
    assert space is not None
    try:
        return space.check(stack(rows, space.dim))
    except InputError as error:
        if not first:
            raise
        raise InputError(f"counting from point {first}, {error}") from error


def attach(
    context: Context,
    setup: Setup,
    structs: Sequence[Any],
    first: int = 0,
    carried: list[Floats] | None = None,
) -> Iterator[dict[str, Any]]:
    """Each point's vectors, with ours where it can stand for the user's. All are checked first.

    The user's vectors are added to `carried`, as one matrix.
    """
    user_vector = setup.user_vector
    given = [vector_of(each, user_vector) for each in structs]
    rows = [row for row, each in enumerate(given) if each is not None]
    found = embed(context, [given[row] for row in rows], is_query=False)
    encoded = []
    if rows:
        matrix = check(setup, found, first)
        if carried is not None:
            carried.append(matrix)
        for ours in setup.written:
            vectors, wanted = ours.expected(matrix)
            if not (context.sole_user or schema.needs_float32(ours.space)):
                vectors = briefly(vectors)
            encoded.append((ours.name, zip(vectors, wanted.tolist(), strict=True)))
            if not wanted.all():
                context.wrote_strays.add(ours.name)
        if context.monitor is not None and setup.active:
            context.monitor.observe_writes(setup.active.space, matrix, source=setup.name)

    def completed() -> Iterator[dict[str, Any]]:
        originals = iter(found)
        for each, original in zip(structs, given, strict=True):
            vectors = by_name(each)
            if original is not None:
                vectors[user_vector] = next(originals)
                for name, pairs in encoded:
                    vector, is_wanted = next(pairs)
                    if is_wanted:
                        vectors[name] = vector
            yield as_lists(vectors)

    return completed()
