"""The companion collection: texts by key, which hold whole Spaces and a migration's notes."""

import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress

from qdrant_client import models

from meanbit.adapters.keyvalue import KeyValue, read_space, write_space
from meanbit.adapters.qdrant.api import Api
from meanbit.adapters.qdrant.failures import is_forbidden
from meanbit.adapters.qdrant.stored import barriers, raised
from meanbit.adapters.qdrant.stored.record import KEY, Record, broken
from meanbit.core.errors import SpaceError
from meanbit.core.space.space import Space

SUFFIX = ".meanbit"
MAX_PARTS = 2000
# A request stays well under the server's default limit of 32 MB.
_TEXTS_PER_REQUEST = 8
# Qdrant puts no two replicas on one node, so a smaller cluster has fewer.
_FEWEST_REPLICAS = 3
# Writes go through the highest replica that is alive, so an insert-only write has one winner. An
# awaited write returns once every replica has it or is marked dead, so any replica may be read.
_ORDERING = models.WriteOrdering.MEDIUM


async def real_name(api: Api, name: str) -> str:
    """The collection that a name or alias means now."""
    listed = await api.get_aliases()
    return next((a.collection_name for a in listed.aliases if a.alias_name == name), name)


async def find_space(api: Api, name: str, fingerprint: str) -> Space | None:
    """The Space of a collection or alias. None if the client's token may not read it."""
    owner = await real_name(api, name)
    try:
        return await Companion(api, owner).load_space(fingerprint)
    except Exception as error:
        if not (is_forbidden(error) or (isinstance(error, SpaceError) and barriers.is_server(api))):
            raise
        visible = [each.name for each in (await api.get_collections()).collections]
        if owner in visible:
            if is_forbidden(error):
                return None
            raise
    # A token for an alias is not told which collection that means, but a fingerprint is proof.
    for each in visible:
        if each.endswith(SUFFIX):
            with suppress(SpaceError):
                return await Companion(api, each.removesuffix(SUFFIX)).load_space(fingerprint)
    return None


class Companion(KeyValue):
    """That of the collection `owner`. Its keys begin with `prefix`."""

    max_text = 1_000_000

    def __init__(self, api: Api, owner: str, prefix: str = "") -> None:
        self.api, self.owner, self.name, self._prefix = api, owner, owner + SUFFIX, prefix

    async def exists(self) -> bool:
        return bool(await self.api.collection_exists(self.name))

    async def create(self, replicas: int | None = None) -> None:
        """Call it before the first `write`."""
        if await self.exists():
            return await self._allow_lost_replicas()
        try:
            await self.api.create_collection(
                self.name,
                vectors_config={},
                shard_number=1,
                replication_factor=max(replicas or 1, _FEWEST_REPLICAS),
                write_consistency_factor=1,
            )
        except Exception:
            if not await self.exists():
                raise

    async def _allow_lost_replicas(self) -> None:
        """Companions made by 0.2.0 refuse writes while one of two replicas is down."""
        if barriers.is_server(self.api):
            info = await self.api.get_collection(self.name)
            if info.config.params.write_consistency_factor != 1:
                lenient = models.CollectionParamsDiff(write_consistency_factor=1)
                await self.api.update_collection(self.name, collection_params=lenient)

    async def read(self, keys: Sequence[str]) -> dict[str, str]:
        texts: dict[str, str] = {}
        if not await self.exists():
            return texts
        for start in range(0, len(keys), _TEXTS_PER_REQUEST):
            wanted = {self._id(key): key for key in keys[start : start + _TEXTS_PER_REQUEST]}
            for point in await self.api.retrieve(self.name, ids=list(wanted)):
                if isinstance(text := (point.payload or {}).get("text"), str):
                    texts[wanted[point.id]] = text
        return texts

    async def write(self, texts: Mapping[str, str], *, replace: bool = True) -> None:
        points = [
            models.PointStruct(
                id=self._id(key), vector={}, payload={"key": self._prefix + key, "text": text}
            )
            for key, text in texts.items()
        ]
        for start in range(0, len(points), _TEXTS_PER_REQUEST):
            await self.api.upsert(
                self.name,
                points=points[start : start + _TEXTS_PER_REQUEST],
                ordering=_ORDERING,
                update_mode=None if replace else models.UpdateMode.INSERT_ONLY,
            )

    async def delete(self, keys: Sequence[str]) -> None:
        if keys and await self.exists():
            ids = [self._id(key) for key in keys]
            await self.api.delete(self.name, points_selector=ids, ordering=_ORDERING)

    async def save_space(self, space: Space) -> None:
        key = f"space/{space.fingerprint}"
        parts = await write_space(self, space, lambda part: f"{key}/{part}")
        await self.write({key: str(parts)})

    async def load_space(self, fingerprint: str) -> Space:
        space = await read_space(self, fingerprint, await self._part_keys(fingerprint))
        if space is None:
            raise broken(self.owner, f"its Space in {self.name!r} is missing or damaged")
        return space

    async def delete_space(self, fingerprint: str) -> None:
        await self.delete([f"space/{fingerprint}", *await self._part_keys(fingerprint)])

    async def save_record(self, record: Record | None) -> None:
        """Set or remove the owner's metadata key, and its spare copy."""
        await self.save_spare_record(record)
        metadata = {KEY: record and record.stored(), raised.KEY: None}
        await self.api.update_collection(self.owner, metadata=metadata)
        await barriers.await_settings(self.api, self.owner)

    async def save_spare_record(self, record: Record | None) -> None:
        if record is None:
            await self.delete(["record"])
        else:
            await self.write({"record": record.model_dump_json(exclude_none=True)})

    async def _part_keys(self, fingerprint: str) -> list[str]:
        key = f"space/{fingerprint}"
        count = (await self.read([key])).get(key, "")
        plausible = re.fullmatch(r"[0-9]{1,4}", count) and int(count) <= MAX_PARTS
        return [f"{key}/{part}" for part in range(int(count) if plausible else 0)]

    def _id(self, key: str) -> str:
        return str(uuid.uuid5(uuid.NAMESPACE_URL, f"meanbit:{self._prefix}{key}"))
