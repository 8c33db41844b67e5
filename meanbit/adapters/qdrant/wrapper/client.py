"""The wrappers of `QdrantClient` and `AsyncQdrantClient`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any

from qdrant_client import AsyncQdrantClient, QdrantClient

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.qdrant.api import Api, BlockingClient
from meanbit.adapters.qdrant.stored.companion import SUFFIX, Companion
from meanbit.adapters.qdrant.stored.state import Context, Setup
from meanbit.adapters.qdrant.wrapper.methods import INTERCEPTED, PASSED, REFUSED
from meanbit.core.errors import InputError
from meanbit.core.space.space import Space

_Start = Callable[[Context, tuple[Any, ...], dict[str, Any]], Coroutine[Any, Any, Any]]


class RefusedMember(InputError, AttributeError):
    """A member of the client that the wrapper cannot make right."""


class Wrapper:
    """Has the client's methods. `unwrapped` is the client itself."""

    def __init__(self, context: Context) -> None:
        self.unwrapped = context.api.client
        self._context = context

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Frameworks check a client's class."""
        return type(self.unwrapped)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy leaves out the methods made so far, which are bound to this wrapper."""
        return type(self), (self._context,)

    def __getattr__(self, name: str) -> Any:
        if name == "unwrapped" or name.startswith("__"):
            raise AttributeError(name)
        if name in REFUSED:
            raise RefusedMember(
                f"{name} would carry vectors past meanbit. Use the client's methods, or "
                f"client.unwrapped.{name} for what has no vectors"
            )
        member = getattr(self.unwrapped, name)
        if name in INTERCEPTED:
            method = functools.wraps(member)(self._method(name, _starter(name)))
            setattr(self, name, method)
            return method
        if name in PASSED or name.startswith("_"):
            return member
        raise RefusedMember(
            f"this version of meanbit does not know whether {name} carries vectors. Upgrade "
            f"meanbit, or call client.unwrapped.{name} if it does not"
        )

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *INTERCEPTED, *PASSED})

    def _method(self, name: str, start: _Start) -> Callable[..., Any]:
        raise NotImplementedError


class WrappedClient(Wrapper):
    unwrapped: QdrantClient

    def space(self, collection_name: str) -> Space | None:
        """The Space that a collection is searched in. None if it is plain, or not yet frozen."""
        return self.setup(collection_name, fresh=True).space

    def setup(self, collection_name: str, *, fresh: bool = False) -> Setup:
        return run_blocking(self._context.setup(collection_name, fresh=fresh))

    def migrate(
        self, dest_client: Any, collection_names: list[str] | None = None, *more: Any, **named: Any
    ) -> None:
        """Copy collections as they are stored, each with its companion."""
        names = run_blocking(_with_companions(self._context.api, collection_names))
        self.unwrapped.migrate(unwrap(dest_client), names, *more, **named)
        if isinstance(dest_client, Wrapper):
            dest_client._context.forget()

    def _method(self, name: str, start: _Start) -> Callable[..., Any]:
        return lambda *args, **kwargs: run_blocking(start(self._context, args, kwargs))


class WrappedAsyncClient(Wrapper):
    unwrapped: AsyncQdrantClient

    async def space(self, collection_name: str) -> Space | None:
        """The Space that a collection is searched in. None if it is plain, or not yet frozen."""
        return (await self.setup(collection_name, fresh=True)).space

    async def setup(self, collection_name: str, *, fresh: bool = False) -> Setup:
        return await self._context.setup(collection_name, fresh=fresh)

    def migrate(self, *_: Any, **__: Any) -> None:
        raise RefusedMember(
            "AsyncQdrantClient does not implement migrate. Wrap a QdrantClient for it"
        )

    def _method(self, name: str, start: _Start) -> Callable[..., Any]:
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await start(self._context, args, kwargs)

        def blocking(*args: Any, **kwargs: Any) -> Any:
            with contextlib.closing(BlockingClient(self.unwrapped)) as client:
                return run_blocking(start(replace(self._context, api=Api(client)), args, kwargs))

        # The asynchronous client's two upload methods are not coroutines.
        return awaited if inspect.iscoroutinefunction(getattr(self.unwrapped, name)) else blocking


def unwrap(client: Any) -> Any:
    return client.unwrapped if isinstance(client, Wrapper) else client


async def _with_companions(api: Api, names: Sequence[str] | None) -> list[str] | None:
    listed = list(names or ())
    for name in names or ():
        if await Companion(api, name).exists():
            listed.insert(0, name + SUFFIX)
    return None if names is None else list(dict.fromkeys(listed))


def _starter(name: str) -> _Start:
    """Start a method from the caller's arguments, however they were passed."""
    signature = inspect.signature(getattr(QdrantClient, name))
    parameters = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
    names = [each.name for each in parameters[1:]]
    required = {each.name for each in parameters[1:] if each.default is each.empty}
    method = INTERCEPTED[name]

    def start(context: Context, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = dict(zip(names, args, strict=False), **kwargs)
        if len(arguments) != len(args) + len(kwargs) or not required <= arguments.keys():
            signature.bind(None, *args, **kwargs)  # Raises the usual TypeError.
        return method(context, arguments.pop("collection_name", ""), arguments)

    return start
