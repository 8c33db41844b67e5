"""The candidates that writers have asked for since tuning, under a metadata key of their own.

Qdrant cannot replace a key only if it is unchanged. So a writer that wrote the record itself could
undo a cut-over or a rollback.
"""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from qdrant_client import models

from meanbit.adapters.qdrant.api import Api
from meanbit.adapters.qdrant.stored.record import Entry, Record

KEY = "meanbit-raised"
_FIELDS = {"candidates", "rows", "raised"}
_TUNING = {"k", "foreseen_misses"}


async def save(api: Api, name: str, needed: Entry) -> None:
    """Of two writers at once one may be overruled, and will ask again."""
    stored = _stored(await api.get_collection(name))
    if _applied(needed, stored).candidates <= needed.candidates:
        stored[needed.fingerprint] = needed.model_dump(include=_FIELDS | _TUNING)
        await api.update_collection(name, metadata={KEY: stored})


def laid_over(record: Record, info: models.CollectionInfo) -> Record:
    stored = _stored(info)
    entries = {"active": record.active, "next": record.next}
    return record.changed(**{slot: e and _applied(e, stored) for slot, e in entries.items()})


def _stored(info: models.CollectionInfo) -> dict[str, Any]:
    stored = (info.config.metadata or {}).get(KEY)
    return dict(stored) if isinstance(stored, dict) else {}


def _applied(entry: Entry, stored: dict[str, Any]) -> Entry:
    """What was asked for under an earlier tuning does not count."""
    with suppress(KeyError, TypeError, ValidationError):
        asked = Entry.model_validate(entry.model_dump() | stored[entry.fingerprint])
        # The server's JSON parser can move a float's last digit.
        same = abs((asked.foreseen_misses or 0) - (entry.foreseen_misses or 0)) < 1e-12
        if same and asked.k == entry.k and asked.candidates > entry.candidates:
            return entry.model_copy(update=asked.model_dump(include=_FIELDS))
    return entry
