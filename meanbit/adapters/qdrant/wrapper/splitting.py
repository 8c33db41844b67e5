"""Sending a write in parts, where our vector has made it too large for one request."""

from typing import Any

from qdrant_client import models

from meanbit.adapters.qdrant.api import Api
from meanbit.adapters.qdrant.failures import is_too_large

_WITH_POINTS: dict[Any, str] = {
    models.UpsertOperation: "upsert",
    models.UpdateVectorsOperation: "update_vectors",
}


async def send(api: Api, method: str, name: str, arguments: dict[str, Any], most: int) -> Any:
    """At most `most` points go at once, and fewer if the server refuses that many."""
    key = "update_operations" if method == "batch_update_points" else "points"

    async def send_part(items: list[Any]) -> Any:
        halves = _halves(items)
        if not halves or sum(len(_points(each) or [each]) for each in items) <= most:
            try:
                return await getattr(api, method)(name, **{**arguments, key: items})
            except Exception as error:
                if not (halves and is_too_large(error)):
                    raise
        first, second = [await send_part(half) for half in halves]
        # A batch is answered with one result for each operation.
        return first + second if key != "points" and len(items) > 1 else second

    return await send_part(arguments[key])


def _halves(items: list[Any]) -> list[list[Any]]:
    """Of the items, or of the points of a lone operation. None if there is nothing to divide."""
    if len(items) > 1:
        return [items[: len(items) // 2], items[len(items) // 2 :]]
    if not items or len(points := _points(items[0])) < 2:
        return []
    operation, field = items[0], _WITH_POINTS[type(items[0])]
    inner = getattr(operation, field)
    parts = (inner.model_copy(update={"points": half}) for half in _halves(points))
    return [[operation.model_copy(update={field: part})] for part in parts]


def _points(item: Any) -> list[Any]:
    field = _WITH_POINTS.get(type(item))
    return getattr(item, field).points if field else []
