"""Find out whether a collection is upgraded, and check its Space before anything uses it."""

from uuid import UUID

from chromadb.types import Collection as Model

from meanbit.adapters.chroma._internals import kept_with
from meanbit.adapters.chroma.api import Api, RawCollection
from meanbit.adapters.chroma.layouts.base import Upgraded
from meanbit.adapters.chroma.layouts.centred import Centred
from meanbit.adapters.chroma.layouts.compact.in_records.layout import InRecords
from meanbit.adapters.chroma.stored import vector_folders
from meanbit.adapters.chroma.stored.companion import REPAIR, Companion
from meanbit.adapters.chroma.stored.settings import MARK, PENDING
from meanbit.core.errors import SpaceError
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.space import Space


class _Opened(dict[UUID, Upgraded]):
    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of a connection loads its own."""
        return _Opened, ()


def opened(api: Api) -> dict[UUID, Upgraded]:
    """The upgraded collections in use on this connection, which all of its handles share."""
    return kept_with(api.engine, _Opened)


async def bind(api: Api, model: Model) -> Upgraded | None:
    """None for a plain collection."""
    mark = (model.metadata or {}).get(MARK)
    companion = await Companion.of(api, model.id)
    if companion is None:
        opened(api).pop(model.id, None)
        if mark is None:
            return None
        raise SpaceError(
            f"collection {model.name!r} is upgraded, but the companion that holds its Space is "
            f"missing. Copy or restore the two together. {REPAIR}"
        )
    state = opened(api).get(model.id)
    if state is None or state.companion.raw.id != companion.raw.id:
        fresh = await _load(RawCollection(api, model.id), companion, model.name)
        if state is not None:
            opened(api).pop(model.id, None)
        state = opened(api).setdefault(model.id, fresh)
    await state.notice_freeze()
    if mark not in (None, PENDING) and mark != (state.space and state.space.fingerprint):
        raise SpaceError(
            f"the metadata of collection {model.name!r} names a different Space than its "
            "companion holds. If the metadata was copied from another collection, replace it "
            "through an unwrapped modify()"
        )
    if model.dimension not in (None, state.form.width):
        raise SpaceError(f"the records of {model.name!r} were not written with its stored Space")
    return state


async def _load(raw: RawCollection, companion: Companion, name: str) -> Upgraded:
    origin = await companion.origin()
    plan: Space | PendingSpace | None = origin.pending or await companion.space()
    if plan is None:
        raise SpaceError(f"the collection's companion has lost its Space. {REPAIR}")
    if not origin.in_folder:
        return (Centred if plan.codec is None else InRecords)(raw, companion, origin, plan)
    path = vector_folders.find(raw.api, raw.id, name, plan.scores)
    # The index's compiler is slow to import, and other layouts may never need it.
    from meanbit.adapters.chroma.layouts.compact.in_folder.layout import InFolder

    return InFolder(raw, companion, origin, plan, path)
