"""How long a client may rely on what it last saw of a name or a fence.

Whoever changes either waits that long before going on. So clients need not ask on every call.
"""

import itertools
import time
from dataclasses import dataclass, field

from meanbit.adapters.chroma.api import Api

TRUST_SECONDS = 1.0

_changes = itertools.count(1)
_latest_change = 0


@dataclass(frozen=True)
class Look:
    """When a client looked. Made just before its request."""

    at: float = field(default_factory=time.monotonic)
    change: int = field(default_factory=lambda: _latest_change)

    def holds(self, seconds: float = float("inf")) -> bool:
        age = time.monotonic() - self.at
        return self.change == _latest_change and age < min(seconds, TRUST_SECONDS)


async def outlast_looks(api: Api) -> None:
    """After a change, return once no client can be relying on what it saw before it."""
    global _latest_change
    _latest_change = next(_changes)
    # All the clients of an embedded engine are in this process.
    if api.remote:
        await api.sleep(TRUST_SECONDS * 1.05)
