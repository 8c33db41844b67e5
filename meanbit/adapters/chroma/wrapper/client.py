"""The wrapped client: it opens, creates, lists and deletes collections."""

from typing import Any, Self

from chromadb.api.types import validate_metadata
from chromadb.errors import InternalError
from chromadb.types import Collection as Model

from meanbit.adapters.chroma.api import Api
from meanbit.adapters.chroma.stored import creation, vector_folders
from meanbit.adapters.chroma.stored.companion import Companion, Origin, companion_name
from meanbit.adapters.chroma.stored.looks import Look
from meanbit.adapters.chroma.stored.notes import is_hidden
from meanbit.adapters.chroma.stored.records import SealedForm
from meanbit.adapters.chroma.stored.settings import DISTANCES, MARK, Schema, check_metadata
from meanbit.adapters.chroma.wrapper.binding import bind, opened
from meanbit.adapters.chroma.wrapper.gateway import WrapOptions
from meanbit.adapters.chroma.wrapper.handles import handle_for
from meanbit.core.errors import InputError, SpaceError
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.space import Space

# Public methods and attributes that touch no collection.
PASSED = frozenset(
    {"heartbeat", "get_version", "get_settings", "get_max_batch_size", "get_user_identity"}
    | {"tenant", "database", "set_tenant", "set_database", "close", "clear_system_cache"}
)
_CREATE = ("name", "schema", "configuration", "metadata", "embedding_function", "data_loader")


class WrappedClient:
    """A Chroma client's methods, awaitable if the client's are. `plain` is the client itself."""

    def __init__(self, plain: Any, options: WrapOptions) -> None:
        self.plain, self.options = plain, options

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For frameworks that check a client with `isinstance`."""
        return type(self.plain)

    def __reduce__(self) -> tuple[Any, ...]:
        return WrappedClient, (self.plain, self.options)

    def __getattr__(self, name: str) -> Any:
        if name in PASSED:
            return getattr(self.plain, name)
        raise AttributeError(f"a wrapped Chroma client has no {name!r}. Its `plain` client may")

    def __enter__(self) -> Self:
        self.plain.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self.plain.__exit__(*error)

    def create_collection(
        self, *args: Any, space: Space | PendingSpace | None = None, **kwargs: Any
    ) -> Any:
        """Chroma's arguments, and the `space` that makes the new collection an upgraded one."""
        arguments = dict(zip((*_CREATE, "get_or_create"), args, strict=False), **kwargs)
        return self._api.run(self._create(space, **arguments))

    def get_or_create_collection(
        self, *args: Any, space: Space | PendingSpace | None = None, **kwargs: Any
    ) -> Any:
        """With `space`, a collection that exists must have that Space."""
        return self.create_collection(*args, space=space, get_or_create=True, **kwargs)

    def get_collection(self, *args: Any, **kwargs: Any) -> Any:
        return self._api.run(self._open("get_collection", *args, **kwargs))

    def get_collection_by_id(self, *args: Any, **kwargs: Any) -> Any:
        return self._api.run(self._open("get_collection_by_id", *args, **kwargs))

    def list_collections(self, limit: int | None = None, offset: int | None = None) -> Any:
        return self._api.run(self._list(limit, offset or 0))

    def count_collections(self) -> Any:
        return self._api.run(self._count())

    def delete_collection(self, name: str) -> Any:
        return self._api.run(self._delete(name))

    def reset(self) -> Any:
        opened(self._api).clear()
        done = self.plain.reset()
        vector_folders.remove(self._api, None)
        return done

    @property
    def _api(self) -> Api:
        return Api.of(self.plain)

    async def _ask(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return await self._api.settle(getattr(self.plain, method)(*args, **kwargs))

    async def _open(self, method: str, *args: Any, **kwargs: Any) -> Any:
        seen = Look()
        handle = handle_for(await self._ask(method, *args, **kwargs), self.options)
        await handle._gateway.open(seen)
        return handle

    async def _list(self, limit: int | None, offset: int) -> list[Any]:
        shown = [each for each in await self._ask("list_collections") if not is_hidden(each.name)]
        # A listing reads no Space. Each handle does so on its first call.
        return [handle_for(each, self.options) for each in shown[offset:][:limit]]

    async def _count(self) -> int:
        return sum(not is_hidden(model.name) for model in await self._api.models())

    async def _delete(self, name: str) -> None:
        api = self._api
        model = await api.find(name)
        await self._ask("delete_collection", name)
        if model is not None:
            opened(api).pop(model.id, None)
            await creation.discard_remains(api, model.id)
        await creation.discard_orphans(api)

    async def _create(
        self, space: Any, name: str, get_or_create: bool = False, **arguments: Any
    ) -> Any:
        if space is None:
            return await self._open(
                "create_collection", name, get_or_create=get_or_create, **arguments
            )
        if not isinstance(space, Space | PendingSpace):
            raise InputError(f"space must come from meanbit.fit, not be a {type(space).__name__}")
        space = _for_request(space, **arguments)
        api = self._api
        if await api.find(name) or not await self._build(name, space, arguments):
            if not get_or_create:
                raise InternalError(f"Collection [{name}] already exists")
            await _check_existing(api, await api.call("get_collection", name=name), space)
        helpers = {key: arguments[key] for key in _CREATE[-2:] if key in arguments}
        return await self._open("get_collection", name, **helpers)

    async def _build(self, name: str, space: Space | PendingSpace, arguments: Any) -> bool:
        # Chroma resolves its several ways of giving settings. Take the result from a throwaway.
        draft = creation.draft_name()
        # It writes its defaults into the dicts that it is given.
        given = (arguments.get("configuration") or {}).items()
        configuration = {key: dict(v) if isinstance(v, dict) else v for key, v in given}
        resolved = await self._ask(
            "create_collection", draft, **arguments | {"configuration": configuration}
        )
        await self._api.drop(draft)
        schema = Schema(resolved.get_model().serialized_schema)
        metadata = arguments.get("metadata")
        await creation.discard_orphans(api := self._api)
        servable = self.options.servable
        made = await creation.create(api, name, space, schema, metadata, draft, servable=servable)
        return made is not None


def _for_request(
    space: Space | PendingSpace,
    metadata: dict[str, Any] | None = None,
    configuration: dict[str, Any] | None = None,
    schema: Any = None,
    **_: Any,
) -> Space | PendingSpace:
    """The Space to create it with, once the request is known to fit it."""
    if metadata:
        validate_metadata(metadata)
    check_metadata(metadata)
    creation.form_for(space)
    asked = [((configuration or {}).get(index) or {}).get("space") for index in ("hnsw", "spann")]
    asked.append((metadata or {}).get("hnsw:space"))
    if schema is not None:
        asked.append(schema.keys["#embedding"].float_list.vector_index.config.space)
    for metric, distance in DISTANCES.items():
        if distance in asked and isinstance(space, PendingSpace):
            space = space.with_defaults(metric=metric)
        if distance in asked and metric != space.metric:
            raise InputError(
                f"the collection is to use the distance {distance!r}, but the Space has the metric "
                f"{space.metric!r}. Fit it with metric={metric!r}, or leave the distance out"
            )
    return space


async def _check_existing(api: Api, model: Model, space: Space | PendingSpace) -> None:
    try:
        state = await bind(api, model)
    except vector_folders.VectorsElsewhere:
        raise
    except SpaceError:
        if not isinstance(space, Space) or (model.metadata or {}).get(MARK) != space.fingerprint:
            raise
        companion = await Companion.make(api, companion_name(model.id))
        await companion.publish(space, replace=True)
        in_folder = bool(space.codec) and model.dimension == SealedForm(space.dim, space).width
        await companion.write_origin(Origin(None, {}, in_folder))
        return
    if state is None:
        raise InputError(
            f"collection {model.name!r} exists and has no Space. "
            "Upgrade it with meanbit migrate, or choose another name"
        )
    if isinstance(space, Space):
        same = state.space is not None and state.space.fingerprint == space.fingerprint
    else:
        space = space.with_defaults(metric=state.plan.metric)
        fields = ("dim", "metric", "scores", "codec")
        same = all(getattr(space, field) == getattr(state.plan, field) for field in fields)
    if not same:
        raise SpaceError(
            f"collection {model.name!r} has a different Space. Leave `space` out to use the "
            "stored one, or replace it with meanbit migrate"
        )
