"""The companion: a hidden collection, keyed by the user's collection's id, that holds its Space."""

import re
from dataclasses import dataclass
from typing import NamedTuple
from uuid import UUID

import msgspec

from meanbit.adapters.chroma.api import Api
from meanbit.adapters.chroma.stored.notes import TINY_GRAPH, HiddenTexts
from meanbit.adapters.keyvalue import read_space, write_space
from meanbit.core.errors import SpaceError
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.space import Space

# Only a collection whose vectors are in the folder has the second format.
FORMAT = 2
REPAIR = "If you saved the Space, get_or_create_collection(name, space=space) stores it again"

_HEAD = re.compile(r"([0-9a-f]{32}):(\d{1,4})")


def companion_name(identity: UUID) -> str:
    return f"meanbit-space-{identity.hex}"


def companions_owner(name: str) -> UUID | None:
    found = re.fullmatch(r"meanbit-space-([0-9a-f]{32})", name)
    return UUID(found[1]) if found else None


def _part_key(fingerprint: str, place: int) -> str:
    return f"part:{fingerprint}:{place}"


@dataclass(frozen=True)
class Origin:
    """What is fixed when the collection is created."""

    pending: PendingSpace | None
    """Set if it began as a stream."""
    graph: dict[str, int]
    """The user's values for the index settings that the compact layout overrides."""
    in_folder: bool = False
    """Whether its vectors are in files of ours, and not in Chroma's records."""


class _Versioned(msgspec.Struct):
    format: int


class _StoredOrigin(_Versioned):
    pending: str | None
    graph: dict[str, int]


class StoredTuning(NamedTuple):
    """A search for `k` hits among `rows` records rescores this many."""

    candidates: int
    k: int
    rows: int
    foreseen_misses: float | None = None
    """What the guard's probes missed then."""
    raised: bool = False
    """Whether new records have since needed more candidates."""


class Companion(HiddenTexts):
    @classmethod
    async def of(cls, api: Api, identity: UUID) -> "Companion | None":
        return await cls.find(api, companion_name(identity))

    async def write_origin(self, origin: Origin) -> None:
        pending = None if origin.pending is None else origin.pending.to_json()
        note = _StoredOrigin(FORMAT if origin.in_folder else 1, pending, origin.graph)
        await self.write({"origin": msgspec.json.encode(note).decode()})

    async def origin(self) -> Origin:
        try:
            text = (await self.read(["origin"]))["origin"]
            if (version := msgspec.json.decode(text, type=_Versioned).format) in (1, FORMAT):
                note = msgspec.json.decode(text, type=_StoredOrigin)
                graph = {key: note.graph[key] for key in TINY_GRAPH if key in note.graph}
                pending = PendingSpace.from_json(note.pending) if note.pending else None
                return Origin(pending, graph, in_folder=version == FORMAT)
        except (KeyError, SpaceError, msgspec.DecodeError, RecursionError) as error:
            raise SpaceError(f"the collection's companion is damaged. {REPAIR}") from error
        raise SpaceError(
            f"the collection has format {version!r:.20}, and this meanbit reads format {FORMAT}. "
            "Upgrade meanbit"
        )

    async def publish(self, space: Space, *, replace: bool = False) -> None:
        """Store a Space. Without `replace`, the first of several racing writers wins."""
        count = await write_space(self, space, lambda place: _part_key(space.fingerprint, place))
        head = f"{space.fingerprint}:{count}"
        await self.write({"space": head}, replace=replace)
        if (await self.read(["space"]))["space"] != head:
            await self.delete([_part_key(space.fingerprint, place) for place in range(count)])

    async def space(self) -> Space | None:
        head = (await self.read(["space"])).get("space")
        if head is None:
            return None
        if found := _HEAD.fullmatch(head):
            keys = [_part_key(found[1], place) for place in range(int(found[2]))]
            if space := await read_space(self, found[1], keys):
                return space
        raise SpaceError(f"the collection's stored Space is damaged or a different one. {REPAIR}")

    async def tuning(self) -> StoredTuning | None:
        noted = await self.read(["tuning", "guard"])
        numbers = noted.get("tuning", "").split(":")
        if len(numbers) != 3 or not all(re.fullmatch(r"[1-9]\d{0,11}", n) for n in numbers):
            return None
        found = re.fullmatch(r"([01]\.\d+)?(:raised)?", noted.get("guard", ""))
        misses, raised = found.groups() if found else (None, None)
        candidates, k, rows = map(int, numbers)
        return StoredTuning(candidates, k, rows, float(misses) if misses else None, bool(raised))

    async def set_tuning(self, tuning: StoredTuning) -> None:
        misses = "" if tuning.foreseen_misses is None else f"{tuning.foreseen_misses:.6f}"
        guard = misses + ":raised" * tuning.raised
        await self.write({"tuning": ":".join(map(str, tuning[:3])), "guard": guard})
