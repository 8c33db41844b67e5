"""A copy of the codes in the companion, so that opening need not read every record's vector.

It lists the stamps of writes that were over when it was made. A record that still has one of those
has not changed, so a reader takes its code from here and reads only the others. It is never needed:
if it is old or damaged, opening takes longer.
"""

import secrets
import zlib
from collections.abc import AsyncIterator, Iterable

import msgspec
import numpy as np
from pybase64 import b64decode

from meanbit.adapters.chroma.stored.companion import Companion
from meanbit.adapters.chroma.stored.records import Searchable, to_text
from meanbit.core.checks import slices

MOST_STAMPS = 4000
"""They must fit in one note, and in one filter."""
_HEAD, _KIND = "saved codes", "codes"
_PIECES_A_CALL = 8


class _Page(msgspec.Struct, array_like=True):
    names: list[str]
    codes: bytes
    uncoded: list[str]  # Outliers and damaged records.


class Head(msgspec.Struct):
    token: str
    pieces: int
    fingerprint: str
    stamps: list[str]

    def keys(self, part: slice) -> list[str]:
        return [f"{_KIND}:{self.token}:{piece}" for piece in range(part.start, part.stop)]


class CodeSaver:
    """Pages are lines of base64, in one text that is cut into notes."""

    def __init__(self, companion: Companion, fingerprint: str) -> None:
        self._companion, self._text = companion, ""
        self._head = Head(secrets.token_hex(8), 0, fingerprint, [])

    async def add(self, found: Searchable, uncoded: Iterable[str]) -> None:
        page = _Page(found.names, found.codes.tobytes(), list(uncoded))
        self._text += to_text(zlib.compress(msgspec.msgpack.encode(page), 1)) + "\n"
        if len(self._text) > _PIECES_A_CALL * self._companion.max_text:
            await self._flush()

    async def publish(self, stamps: list[str]) -> None:
        await self._flush()
        companion, head = self._companion, msgspec.structs.replace(self._head, stamps=stamps)
        await companion.write({_HEAD: msgspec.json.encode(head).decode()})
        await companion.delete(
            [key for key in await companion.keys(_KIND) if head.token not in key]
        )

    async def _flush(self) -> None:
        text, head = self._text, self._head
        pieces = [text[part] for part in slices(len(text), self._companion.max_text)]
        keys = head.keys(slice(head.pieces, head.pieces + len(pieces)))
        await self._companion.write(dict(zip(keys, pieces, strict=True)))
        self._text, head.pieces = "", head.pieces + len(pieces)


async def read_head(companion: Companion, fingerprint: str) -> Head | None:
    text = (await companion.read([_HEAD])).get(_HEAD)
    head = msgspec.json.decode(text, type=Head) if text else None
    return head if head and head.stamps and head.fingerprint == fingerprint else None


async def read_pages(
    companion: Companion, head: Head, code_bytes: int
) -> AsyncIterator[tuple[Searchable, list[str]]]:
    """Each page's codes, and its other records' names. Damage raises one of `DAMAGE`."""
    rest = ""
    for part in slices(head.pieces, _PIECES_A_CALL):
        notes = await companion.read(keys := head.keys(part))
        *lines, rest = "".join([rest, *(notes[key] for key in keys)]).split("\n")
        for line in lines:
            page = msgspec.msgpack.decode(zlib.decompress(b64decode(line)), type=_Page)
            codes = np.frombuffer(bytearray(page.codes), np.uint8)
            yield (
                Searchable(page.names, codes.reshape(len(page.names), code_bytes), {}),
                page.uncoded,
            )
    if rest:
        raise ValueError("the saved codes end early")


DAMAGE = (KeyError, ValueError, zlib.error, msgspec.DecodeError)
