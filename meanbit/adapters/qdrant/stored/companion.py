"""The companion collection: texts by key, which hold whole Spaces and a migration's notes."""

import base64
import re
import uuid
from collections.abc import Mapping, Sequence

from qdrant_client import models

from meanbit.adapters.qdrant.flow import Flow, call
from meanbit.adapters.qdrant.stored.record import KEY, Record, broken
from meanbit.core.errors import SpaceError
from meanbit.core.space.space import Space

SUFFIX = ".meanbit"
PART_LENGTH = 1_000_000
MAX_PARTS = 2000
# A request stays well under the server's default limit of 32 MB.
_TEXTS_PER_REQUEST = 8


def real_name(name: str) -> Flow[str]:
    """The collection that a name or alias means now."""
    listed = yield "get_aliases", {}
    return next((a.collection_name for a in listed.aliases if a.alias_name == name), name)


def exists(collection: str) -> Flow[bool]:
    return bool((yield call("collection_exists", collection + SUFFIX)))


def create(collection: str, replicas: int | None = None) -> Flow[None]:
    if (yield from exists(collection)):
        return
    try:
        # With one shard and strong ordering, an insert-only write has a single winner.
        yield call(
            "create_collection",
            collection + SUFFIX,
            vectors_config={},
            shard_number=1,
            replication_factor=replicas,
            write_consistency_factor=replicas and replicas // 2 + 1,
        )
    except Exception:
        if not (yield from exists(collection)):
            raise


def read(collection: str, keys: Sequence[str]) -> Flow[dict[str, str]]:
    texts: dict[str, str] = {}
    if not (yield from exists(collection)):
        return texts
    for start in range(0, len(keys), _TEXTS_PER_REQUEST):
        wanted = {_id(key): key for key in keys[start : start + _TEXTS_PER_REQUEST]}
        for point in (
            yield call(
                "retrieve",
                collection + SUFFIX,
                ids=list(wanted),
                consistency=models.ReadConsistencyType.MAJORITY,
            )
        ):
            if isinstance(text := (point.payload or {}).get("text"), str):
                texts[wanted[point.id]] = text
    return texts


def write(collection: str, texts: Mapping[str, str], *, replace: bool = True) -> Flow[None]:
    points = [
        models.PointStruct(id=_id(key), vector={}, payload={"key": key, "text": text})
        for key, text in texts.items()
    ]
    for start in range(0, len(points), _TEXTS_PER_REQUEST):
        yield call(
            "upsert",
            collection + SUFFIX,
            points=points[start : start + _TEXTS_PER_REQUEST],
            ordering=models.WriteOrdering.STRONG,
            update_mode=None if replace else models.UpdateMode.INSERT_ONLY,
        )


def delete(collection: str, keys: Sequence[str]) -> Flow[None]:
    if keys and (yield from exists(collection)):
        yield call(
            "delete",
            collection + SUFFIX,
            points_selector=[_id(key) for key in keys],
            ordering=models.WriteOrdering.STRONG,
        )


def save_space(collection: str, space: Space) -> Flow[None]:
    text = base64.b64encode(space.to_bytes()).decode()
    starts = range(0, len(text), PART_LENGTH)
    keys = _part_keys(space.fingerprint, len(starts))
    parts = {key: text[at : at + PART_LENGTH] for key, at in zip(keys, starts, strict=True)}
    yield from write(collection, parts)
    yield from write(collection, {f"space/{space.fingerprint}": str(len(parts))})


def load_space(collection: str, fingerprint: str) -> Flow[Space]:
    keys = yield from _stored_part_keys(collection, fingerprint)
    parts = yield from read(collection, keys)
    if not keys or len(parts) < len(keys):
        raise broken(collection, f"its Space is not in {collection + SUFFIX!r}")
    try:
        space = Space.from_bytes(base64.b64decode("".join(parts[key] for key in keys)))
    except (SpaceError, ValueError) as error:
        raise broken(collection, f"its Space in {collection + SUFFIX!r} is unreadable") from error
    if space.fingerprint != fingerprint:
        raise broken(collection, f"{collection + SUFFIX!r} holds a different Space")
    return space


def delete_space(collection: str, fingerprint: str) -> Flow[None]:
    keys = yield from _stored_part_keys(collection, fingerprint)
    yield from delete(collection, [f"space/{fingerprint}", *keys])


def save_record(collection: str, record: Record | None) -> Flow[None]:
    """Set or remove the collection's metadata key, and its spare copy."""
    yield from save_spare_record(collection, record)
    yield call("update_collection", collection, metadata={KEY: record and record.stored()})


def save_spare_record(collection: str, record: Record | None) -> Flow[None]:
    if record is None:
        yield from delete(collection, ["record"])
    else:
        yield from write(collection, {"record": record.model_dump_json(exclude_none=True)})


def _stored_part_keys(collection: str, fingerprint: str) -> Flow[list[str]]:
    key = f"space/{fingerprint}"
    count = (yield from read(collection, [key])).get(key, "")
    plausible = re.fullmatch(r"[0-9]{1,4}", count) and int(count) <= MAX_PARTS
    return _part_keys(fingerprint, int(count) if plausible else 0)


def _part_keys(fingerprint: str, count: int) -> list[str]:
    return [f"space/{fingerprint}/{part}" for part in range(count)]


def _id(key: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"meanbit:{key}"))
