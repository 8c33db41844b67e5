"""The companion: a hidden collection, keyed by the user's collection's id, that holds its Space."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple
from uuid import UUID

from meanbit.adapters.chroma.api import Api
from meanbit.adapters.chroma.stored.notes import TINY_GRAPH, HiddenTexts
from meanbit.adapters.keyvalue import read_space, write_space
from meanbit.core.errors import SpaceError
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.space import Space

FORMAT = 1
REPAIR = "If you saved the Space, get_or_create_collection(name, space=space) stores it again"

_HEAD = re.compile(r"([0-9a-f]{32}):(\d{1,4})")


def companion_name(identity: UUID) -> str:
    return f"meanbit-space-{identity.hex}"


def _part_key(fingerprint: str, place: int) -> str:
    return f"part:{fingerprint}:{place}"


@dataclass(frozen=True)
class Origin:
    """What is fixed when the collection is created."""

    pending: PendingSpace | None
    """Set if it began as a stream."""
    graph: dict[str, Any]
    """The user's values for the index settings that the compact layout overrides."""


class Tuning(NamedTuple):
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
        note = {"format": FORMAT, "pending": pending, "graph": origin.graph}
        await self.write({"origin": json.dumps(note)})

    async def origin(self) -> Origin:
        try:
            note = json.loads((await self.read(["origin"]))["origin"])
            if (version := note["format"]) == FORMAT:
                pending = note["pending"] and PendingSpace.from_json(note["pending"])
                graph = {key: int(note["graph"][key]) for key in TINY_GRAPH if key in note["graph"]}
                return Origin(pending or None, graph)
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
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

    async def tuning(self) -> Tuning | None:
        noted = await self.read(["tuning", "guard"])
        numbers = noted.get("tuning", "").split(":")
        if len(numbers) != 3 or not all(re.fullmatch(r"[1-9]\d{0,11}", n) for n in numbers):
            return None
        found = re.fullmatch(r"([01]\.\d+)?(:raised)?", noted.get("guard", ""))
        misses, raised = found.groups() if found else (None, None)
        candidates, k, rows = map(int, numbers)
        return Tuning(candidates, k, rows, float(misses) if misses else None, bool(raised))

    async def set_tuning(self, tuning: Tuning) -> None:
        misses = "" if tuning.foreseen_misses is None else f"{tuning.foreseen_misses:.6f}"
        guard = misses + ":raised" * tuning.raised
        await self.write({"tuning": ":".join(map(str, tuning[:3])), "guard": guard})
