"""A fork copies one thread, so a lock that another thread held would stay held in the child."""

import os
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

Owner = TypeVar("Owner")

_renewals: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()


def now_and_after_forks(owner: Owner, make_locks: Callable[[Owner], None]) -> None:
    make_locks(owner)
    _renewals[owner] = make_locks


def _renew() -> None:
    for owner, make_locks in list(_renewals.items()):
        make_locks(owner)


os.register_at_fork(after_in_child=_renew)
