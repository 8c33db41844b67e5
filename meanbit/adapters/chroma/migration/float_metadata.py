"""Copy float metadata to its last digit.

Chroma's JSON parser moves some long floats to a neighbouring one, in a filter as in a write. A
value that moved again in a copy would stop matching the filters that found it in the source.
"""

import math
from collections.abc import Sequence
from typing import Any

from meanbit.adapters.chroma.api import RawCollection, Write, may_move

# The last try puts the value itself back.
_STEPS = (1, -1, 2, -2, 3, -3, 4, -4, 0)


def _next_try(wanted: Any, sent: Any, stored: Any, step: int) -> Any:
    if isinstance(wanted, list):
        return [_next_try(*each, step) for each in zip(wanted, sent, stored, strict=False)]
    return sent if stored == wanted else wanted + step * math.ulp(wanted)


async def mend_floats(raw: RawCollection, names: Sequence[str], records: Sequence[Any]) -> None:
    """After a write, send neighbours of each float that moved until one lands on it."""
    wanted = {
        name: long
        for name, record in zip(names, records, strict=True)
        if (long := {key: value for key, value in (record or {}).items() if may_move(value)})
    }
    sent = wanted
    for step in _STEPS:
        if not sent:
            return
        reply, before, sent = await raw.get(list(sent), ["metadatas"]), sent, {}
        for name, stored in zip(reply["ids"], reply["metadatas"], strict=True):
            again = {
                key: _next_try(value, before[name][key], stored[key], step)
                for key, value in wanted[name].items()
                if key in before[name] and _moved(value, (stored or {}).get(key))
            }
            if again:
                sent[name] = again
        await raw.write(Write.UPDATE, ids=list(sent), metadatas=list(sent.values()))


def _moved(wanted: Any, stored: Any) -> bool:
    """Whether they differ by rounding alone. Anything more is another client's write."""
    if isinstance(wanted, list) and isinstance(stored, list) and len(wanted) == len(stored):
        pairs = list(zip(wanted, stored, strict=True))
        return wanted != stored and all(a == b or _moved(a, b) for a, b in pairs)
    floats = isinstance(wanted, float) and isinstance(stored, float)
    return floats and wanted != stored and math.isclose(wanted, stored, rel_tol=2e-15)
