"""A cut-over without aliases: two renames, and a record that lets open handles follow them."""

from uuid import UUID

from chromadb.errors import ChromaError
from chromadb.types import Collection as Model

from meanbit.adapters.chroma.link import Link
from meanbit.adapters.chroma.notes import Notes, notes_name
from meanbit.adapters.chroma.sightings import outlast_sightings
from meanbit.core.errors import CheckFailed, InputError

# No collection can have this name, so no migration's notes share it.
FAMILIES = notes_name("(families)")
_TRIES = 20


async def related(link: Link, first: UUID, second: UUID) -> bool:
    """Whether cut-overs or rollbacks have passed one name between these collections."""
    notes = await Notes.find(link, FAMILIES)
    families = await notes.read([str(first), str(second)]) if notes else {}
    return len(families) == 2 and len(set(families.values())) == 1


def retired_name(name: str, target: str) -> str:
    return f"{name[:100]}-before-{target[:8]}"


def stray_prefix(name: str, target: str) -> str:
    return f"{name[:100]}-stray-{target[:8]}-"


async def hand_over(
    link: Link, name: str, *, giver: str, taker: str, aside: str, strays: str
) -> None:
    """Give `name` to the collection `taker`, and rename `giver` to `aside`. Safe to repeat.

    A collection that an application makes in the gap is renamed to start with `strays`.
    On return, every wrapped client's next call goes to `taker`.
    """
    if await link.find_by_id(taker) is None:
        raise InputError(f"the collection that is to be called {name!r} has been deleted")
    notes = await Notes.make(link, FAMILIES)
    known = await notes.read([giver, taker])
    family = known.get(giver) or known.get(taker) or giver
    await notes.write({giver: family, taker: family})
    for _ in range(_TRIES):
        holder = await link.find(name)
        if holder is None:
            try:
                await _rename(link, taker, name)
            except ChromaError:
                if await link.find(name) is None:
                    raise
        elif str(holder.id) == taker:
            return await outlast_sightings(link)
        elif str(holder.id) == giver:
            await _step_aside(link, holder, aside)
        else:
            await notes.write({str(holder.id): family})
            await _step_aside(link, holder, strays + holder.id.hex[:8])
    raise CheckFailed(f"an application keeps creating {name!r}. Pause it, and run this again")


async def _step_aside(link: Link, holder: Model, name: str) -> None:
    await _rename(
        link, str(holder.id), f"{name}-{holder.id.hex[:8]}" if await link.find(name) else name
    )


async def _rename(link: Link, identity: str, name: str) -> None:
    await link.call("_modify", id=UUID(identity), new_name=name)
