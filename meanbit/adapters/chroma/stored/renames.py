"""A cut-over without aliases: two renames, and a record that lets open handles follow them."""

import re
from uuid import UUID

from chromadb.errors import ChromaError
from chromadb.types import Collection as Model

from meanbit.adapters.chroma.api import Api
from meanbit.adapters.chroma.stored.looks import outlast_looks
from meanbit.adapters.chroma.stored.notes import HiddenTexts, notes_name
from meanbit.core.errors import CheckFailed, InputError

# No collection can have this name, so no migration's notes share it.
FAMILIES = notes_name("(families)")
_TRIES = 20


async def related(api: Api, first: UUID, second: UUID) -> bool:
    """Whether cut-overs or rollbacks have passed one name between these collections."""
    notes = await HiddenTexts.find(api, FAMILIES)
    families = await notes.read([str(first), str(second)]) if notes else {}
    return len(families) == 2 and len(set(families.values())) == 1


def retired_name(name: str, target: str) -> str:
    return f"{name[:100]}-before-{target[:8]}"


def is_aside(name: str) -> bool:
    return re.search(r"-(before|stray)(-[0-9a-f]{8})+$", name) is not None


def interim_prefix(name: str, target: str) -> str:
    return f"{name[:100]}-stray-{target[:8]}-"


async def hand_over(
    api: Api, name: str, *, giver: str, taker: str, aside: str, interim: str
) -> None:
    """Give `name` to the collection `taker`, and rename `giver` to `aside`. Safe to repeat.

    A collection that an application makes in the gap is renamed to start with `interim`.
    On return, every wrapped client's next call goes to `taker`.
    """
    if await api.find_by_id(taker) is None:
        raise InputError(f"the collection that is to be called {name!r} has been deleted")
    notes = await HiddenTexts.make(api, FAMILIES)
    known = await notes.read([giver, taker])
    family = known.get(giver) or known.get(taker) or giver
    await notes.write({giver: family, taker: family})
    for _ in range(_TRIES):
        holder = await api.find(name)
        if holder is None:
            try:
                await _rename(api, taker, name)
            except ChromaError:
                if await api.find(name) is None:
                    raise
        elif str(holder.id) == taker:
            return await outlast_looks(api)
        elif str(holder.id) == giver:
            await _step_aside(api, holder, aside)
        else:
            await notes.write({str(holder.id): family})
            await _step_aside(api, holder, interim + holder.id.hex[:8])
    raise CheckFailed(f"an application keeps creating {name!r}. Pause it, and run this again")


async def _step_aside(api: Api, holder: Model, name: str) -> None:
    await _rename(
        api, str(holder.id), f"{name}-{holder.id.hex[:8]}" if await api.find(name) else name
    )


async def _rename(api: Api, identity: str, name: str) -> None:
    await api.modify(UUID(identity), new_name=name)
