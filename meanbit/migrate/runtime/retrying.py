"""Every call on a store is retried here, so that no caller has to remember to."""

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar, cast

from meanbit.adapters.contract import Collection, Part, Store
from meanbit.migrate.runtime.pace import Pace

T = TypeVar("T")


def retrying(store: Store, pace: Pace) -> Store:
    """The store, as one whose calls are retried, and those of all that it hands out."""
    pace.stores.append(store)
    return cast(Store, _Retrying(store, pace))


def retried(collection: Collection, pace: Pace) -> Collection:
    return cast(Collection, _Retrying(collection, pace))


def bare(subject: T) -> T:
    """Without retries: for calls that do no I/O, or that shrink a batch as they retry."""
    return cast(T, vars(subject)["_subject"]) if type(subject) is _Retrying else subject


class _Retrying:
    def __init__(self, subject: Any, pace: Pace) -> None:
        self._subject, self._pace = subject, pace

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._subject)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._subject, name)
        return partial(self._call, value) if inspect.ismethod(value) else self._wrap(value)

    def fenced(self) -> ExitStack:
        stack = ExitStack()
        self._pace.retry(lambda: stack.enter_context(self._subject.fenced()))
        return stack

    def _call(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        return self._wrap(self._pace.retry(partial(method, *arguments, **keywords)))

    def _wrap(self, value: Any) -> Any:
        if value is self._subject:
            return self
        if isinstance(value, Store):
            return retrying(value, self._pace)
        if isinstance(value, Collection | Part):
            return _Retrying(value, self._pace)
        return type(value)(map(self._wrap, value)) if type(value) in (list, tuple) else value
