"""Chroma's records, which both frameworks write as a document and flat metadata."""

import math
import re
from typing import Any

from meanbit.adapters.contract import Id
from meanbit.adapters.contract.portable import (
    Dialect,
    NotCarried,
    Portable,
    Shape,
    refuse_other_parts,
)

_RESERVED = ("#", "$", "chroma:", "~mb")


class ChromaDialect(Dialect):
    name = "Chroma"
    advice = "Chroma's ids are text, so the id 7 is now '7'."

    def portable(self, key: Id, extras: dict[str, Any]) -> Portable:
        refuse_other_parts(extras, "payload", "document")
        return Portable(key, extras.get("document"), extras.get("payload") or {})

    def own(self, record: Portable, shape: Shape | None) -> tuple[Id, dict[str, Any]]:
        key, text, metadata = record
        if key == "" or "\0" in f"{key}{text}":
            raise NotCarried("Chroma takes no empty id, and cuts a text at a NUL character")
        for name, value in metadata.items():
            if not name or name.startswith(_RESERVED):
                raise NotCarried(f"Chroma reserves metadata keys such as {name!r}")
            items = value if isinstance(value, list) else [value]
            if len(set(map(type, items))) != 1 or not all(map(_is_plain, items)):
                raise NotCarried(
                    f"its key {name!r} holds {value!r:.40}, and Chroma keeps only texts, numbers, "
                    "booleans and lists of one of those"
                )
        parts = {"document": text, "payload": metadata or None}
        return str(key), {part: value for part, value in parts.items() if value is not None}

    def collection_name(self, name: str) -> str:
        plain = re.sub(r"[^a-zA-Z0-9_-]+", "-", name).strip("_-")
        return plain if len(plain) >= 3 else f"{plain}-vectors".lstrip("-")


def _is_plain(value: Any) -> bool:
    if isinstance(value, int):
        return -(2**63) <= value < 2**63
    return isinstance(value, str) or (isinstance(value, float) and math.isfinite(value))
