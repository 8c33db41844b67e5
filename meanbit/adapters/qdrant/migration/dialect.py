"""Ids and payloads as LangChain's and LlamaIndex's Qdrant stores write them."""

import json
import re
import uuid
from typing import Any

from meanbit.adapters.contract import Id
from meanbit.adapters.contract.portable import (
    NODE,
    Dialect,
    NotCarried,
    Portable,
    Shape,
    refuse_other_parts,
)

SOURCE_ID = "source_id"
_TEXT, _METADATA = "page_content", "metadata"
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def point_id(source_id: int | str) -> int | str:
    """The id that a record gets when it is moved to Qdrant, which takes only numbers and UUIDs."""
    if isinstance(source_id, int) or _UUID.fullmatch(source_id):
        return source_id
    return str(uuid.uuid5(uuid.NAMESPACE_URL, source_id))


class QdrantDialect(Dialect):
    name, normalises = "Qdrant", True
    advice = (
        "An id that is neither a number nor a UUID is now meanbit.adapters.qdrant.point_id(id), "
        f"and is kept in the payload as {SOURCE_ID}."
    )

    def portable(self, key: Id, extras: dict[str, Any]) -> Portable:
        refuse_other_parts(extras, "payload")
        rest = dict(extras.get("payload") or {})
        if isinstance(rest.get(NODE), str):
            # Its other keys are copies, kept for filters.
            copies = {name: value for name, value in rest.items() if value is not None}
            return Portable(key, _node(rest).get("text"), copies)
        if not (isinstance(rest.get(_TEXT), str) and isinstance(rest.get(_METADATA), dict | None)):
            return Portable(key, None, rest)
        text, metadata = rest.pop(_TEXT), rest.pop(_METADATA, None) or {}
        if twice := metadata.keys() & rest.keys():
            raise NotCarried(f"it has the key {min(twice)!r} both in its metadata and beside it")
        return Portable(key, text, metadata | rest)

    def own(self, record: Portable, shape: Shape | None) -> tuple[Id, dict[str, Any]]:
        key, text, metadata = record
        if isinstance(metadata.get(NODE), str):
            payload = metadata | {NODE: json.dumps(_node(metadata) | {"text": text or ""})}
        elif text is not None or metadata:
            payload = {_TEXT: text or "", _METADATA: metadata}
        else:
            payload = {}
        if (mapped := point_id(key)) != key and payload.setdefault(SOURCE_ID, key) != key:
            raise NotCarried(f"its key {SOURCE_ID!r} is where its id has to be kept")
        _check_numbers(metadata)
        return mapped, {"payload": payload}


def _node(metadata: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata[NODE]))
    except (TypeError, ValueError) as error:
        raise NotCarried(f"its {NODE} is not a LlamaIndex node") from error


def _check_numbers(value: Any, key: str = "") -> None:
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else ((key, v) for v in value):
            _check_numbers(inner, name)
    elif isinstance(value, float | int) and not (
        -(2**63) <= value < 2**64 if isinstance(value, int) else abs(value) < float("inf")
    ):
        raise NotCarried(f"Qdrant cannot keep the number {value} under {key!r}")
