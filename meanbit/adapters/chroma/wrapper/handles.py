"""Collection handles: Chroma's own classes, over a gateway."""

from typing import Any

from chromadb.api.models.AsyncCollection import AsyncCollection
from chromadb.api.models.Collection import Collection
from chromadb.types import Collection as Model

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.chroma import _internals
from meanbit.adapters.chroma.api import Api
from meanbit.adapters.chroma.layouts.compact.search import Compact
from meanbit.adapters.chroma.wrapper.gateway import Gateway, WrapOptions
from meanbit.core.errors import InputError
from meanbit.core.space.space import Space


class _Handle:
    def __init__(self, plain: Any, options: WrapOptions) -> None:
        api = Api(_internals.engine_of_collection(plain), plain.tenant, plain.database)
        self._gateway = Gateway(api, plain.get_model(), options)
        _internals.imitate(self, plain, self._gateway)

    @property
    def _model(self) -> Model:
        return self._gateway.model

    @property
    def space(self) -> Space | None:
        """None for a plain collection, and for a stream that is not yet frozen."""
        state = self._gateway.state
        return None if state is None else state.space

    @property
    def is_plain(self) -> bool:
        return self._gateway.state is None

    async def _warm(self) -> None:
        if state := await self._gateway.current():
            await state.notice_freeze()
            if isinstance(state, Compact) and state.space is not None:
                await state.load(0)

    async def _freeze(self) -> Space:
        state = await self._gateway.current()
        if state is None:
            raise InputError(f"{self._model.name!r} is a plain collection, with nothing to freeze")
        await state.freeze()
        assert state.space is not None
        return state.space


class WrappedCollection(_Handle, Collection):  # type: ignore[override]
    @property
    def space(self) -> Space | None:
        run_blocking(self._gateway.current())
        return super().space

    def warm(self) -> None:
        """Load a compact collection's codes now, and not on the first query."""
        run_blocking(self._warm())

    def freeze(self) -> Space:
        """Fit a stream's Space now, on the records that it has."""
        return run_blocking(self._freeze())


class AsyncWrappedCollection(_Handle, AsyncCollection):  # type: ignore[override]
    async def warm(self) -> None:
        """Load a compact collection's codes now, and not on the first query."""
        await self._warm()

    async def freeze(self) -> Space:
        """Fit a stream's Space now, on the records that it has."""
        return await self._freeze()


def handle_for(plain: Any, options: WrapOptions) -> Any:
    kind = AsyncWrappedCollection if isinstance(plain, AsyncCollection) else WrappedCollection
    return kind(plain, options)
