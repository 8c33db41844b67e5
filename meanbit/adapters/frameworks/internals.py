"""A framework may rename a private member, and an override of it would then go unused."""

from collections.abc import Mapping
from typing import Any

from meanbit.core.errors import MissingExtra


def check_members(kind: Any, used: Mapping[str, tuple[str, ...]]) -> None:
    """Stop unless the framework's class has the private members that `used` lists for it."""
    fields = {*getattr(kind, "__private_attributes__", ()), *kind.__init__.__code__.co_names}
    if missing := [name for name in used[kind.__name__] if name not in {*fields, *dir(kind)}]:
        raise MissingExtra(
            f"{kind.__module__}.{kind.__name__} has no {missing[0]}, which meanbit relies on. "
            "Upgrade meanbit, or install the framework's version that its pyproject.toml names"
        )
