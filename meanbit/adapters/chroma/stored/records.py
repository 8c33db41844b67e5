"""How a user's vector becomes a Chroma record, and back. No I/O."""

import itertools
import re
import secrets
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pybase64 import b64decode, b64encode_as_string

from meanbit.adapters.chroma.api import Reply
from meanbit.core.arrays.exact import unit
from meanbit.core.checks import Codes, Floats
from meanbit.core.errors import InputError
from meanbit.core.space.space import Space

Record: TypeAlias = dict[str, Any]

# Keys are short because SQLite stores each one three times for every record.
PREFIX = "~mb"
STAMP, EARLY = f"{PREFIX}t", f"{PREFIX}e"

# Chroma copies every metadata string into an SQLite index, whatever the schema says. An index
# entry past 1,002 bytes takes a 4,096-byte page of its own, so values stay under that or fill it.
_SMALL_VALUE = 900
_SERIAL_CHARS = 8
_SERIAL = re.compile(r"[0-9a-f]{8}")
_LARGE_VALUE = 4096 - _SERIAL_CHARS

_FAINT = 2.0**-30
# The ranges of a mantissa, an exponent, and a distance between vectors no longer than 1.
_TAIL_CENTRE, _TAIL_REACH = (0.75, 0, 1), (0.26, 51, 1.01)
# In place of all three, where the original is lost.
_LOST = -1


def to_text(data: Any) -> str:
    return b64encode_as_string(data)


def refuse_our_keys(metadatas: Sequence[Record | None] | None) -> None:
    for row, record in enumerate(metadatas or ()):
        for key in record or ():
            if key.startswith(PREFIX):
                raise InputError(
                    f"metadatas: row {row} has the key {key!r}. "
                    f"Keys that start with {PREFIX!r} are meanbit's; leave it out or rename it"
                )


def users_part(record: Record | None) -> Record | None:
    return record and ({k: v for k, v in record.items() if k[:3] != PREFIX} or None)


def damage(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:10])) + (
        f" and {len(names) - 10:,} more" * (len(names) > 10)
    )
    return (
        f"the stored vector of record{'s' * (len(names) > 1)} {shown} is missing or damaged, as "
        "after an unwrapped write over meanbit's part of it, or a restore of only some files. To "
        "mend a record, upsert it with its embedding through the wrapper, or delete it"
    )


class Originals(NamedTuple):
    vectors: Floats
    """Zeros for a damaged record."""
    sound: NDArray[np.bool_]


class Searchable(NamedTuple):
    names: list[str]
    codes: Codes
    outliers: dict[str, Floats]
    """The vectors of the other records."""


def _as_codes(codes: Iterable[bytes], size: int) -> Codes:
    return np.frombuffer(bytearray().join(codes), np.uint8).reshape(-1, size)


def _seal(name: str, text: str) -> str:
    return f"{zlib.crc32(text.encode(), zlib.crc32(name.encode())):08x}"


class Packing:
    """A float32 vector, then its code if it has one, as base64 over a few metadata values.

    Any client can write metadata, so a seal ties the text to the record's id.
    """

    def __init__(self, dim: int) -> None:
        self.dim = dim
        self._chars = -(-4 * dim // 3) * 4
        full = (self._chars - 1) // _LARGE_VALUE * _LARGE_VALUE
        rest = self._chars - full
        step = -(-rest // -(-rest // _SMALL_VALUE))
        starts = [*range(0, full, _LARGE_VALUE), *range(full, self._chars, step)]
        self._parts = [slice(*ends) for ends in itertools.pairwise([*starts, None])]
        self.keys = [f"{PREFIX}{place}" for place in range(len(starts))]
        self._serials = itertools.count(secrets.randbits(31))

    def pack(
        self, names: Sequence[str], vectors: Floats, codes: Sequence[bytes] = ()
    ) -> list[Record]:
        records = []
        for row, vector in enumerate(vectors.astype("<f4", copy=False)):
            text = to_text(vector) + to_text(codes[row] if codes else b"")
            text = f"{text}.{_seal(names[row], text)}"
            # A rising start makes SQLite append to its index, not write all over it.
            serial = f"{next(self._serials) & 0xFFFFFFFF:08x}"
            pieces = zip(self.keys, self._parts, strict=True)
            records.append({key: serial + text[part] for key, part in pieces})
        return records

    def vectors(self, names: Sequence[str], records: Sequence[Any]) -> Originals:
        size = 4 * self.dim
        rows = [self._part(*each, slice(self._chars)) for each in zip(names, records, strict=True)]
        whole = (row if row and len(row) == size else b"\xff" * size for row in rows)
        vectors = np.frombuffer(bytearray().join(whole), "<f4").reshape(-1, self.dim)
        sound = np.isfinite(vectors).all(axis=1)
        vectors[~sound] = 0
        return Originals(vectors, sound)

    def code(self, name: str, record: Any) -> bytes | None:
        """None if the record is damaged. Empty if it was written without one."""
        return self._part(name, record, slice(self._chars, None))

    def _part(self, name: str, record: Any, part: slice) -> bytes | None:
        try:
            joined = "".join([record[key][_SERIAL_CHARS:] for key in self.keys])
            text, sealed, seal = joined.partition(".")
            if seal == _seal(name, text) if sealed else self._of_one_write(record, text):
                return bytes(b64decode(text[part], validate=True))
        except (KeyError, TypeError, ValueError):
            pass
        return None

    def _of_one_write(self, record: Record, text: str) -> bool:
        """All that can be checked of a record from before there were seals."""
        serial, *others = {record[key][:_SERIAL_CHARS] for key in self.keys}
        return not others and _SERIAL.fullmatch(serial) is not None and len(text) % 4 == 0


class Form(ABC):
    """How a layout stores a record. `space` is None while a stream waits for enough rows."""

    needs: tuple[str, ...]
    """The columns that `originals` reads."""

    def __init__(self, dim: int, space: Space | None, width: int) -> None:
        self.space, self.packing = space, Packing(dim)
        # A width unlike the user's makes every call that bypasses the wrapper fail.
        self.width = width + (width == dim)

    @abstractmethod
    def encode(self, names: Sequence[str], vectors: Floats) -> tuple[Floats, list[Record]]:
        """What Chroma's graph gets, and our keys of each record."""

    @abstractmethod
    def originals(self, reply: Reply) -> Originals:
        """The vectors as the user wrote them."""

    @abstractmethod
    def stale(self, reply: Reply, originals: Floats) -> Any:
        """For each of these sound records, whether its stored form is not what the Space gives."""


class CompactForm(Form):
    """Vector and code in the record's metadata, around a placeholder."""

    needs = ("metadatas",)

    def __init__(self, dim: int, space: Space | None) -> None:
        super().__init__(dim, space, 1)

    def encode(self, names: Sequence[str], vectors: Floats) -> tuple[Floats, list[Record]]:
        codes = self._fresh_codes(vectors) if self.space else []
        placeholders = np.ones((len(vectors), self.width), np.float32)
        return placeholders, self.packing.pack(names, vectors, codes)

    def originals(self, reply: Reply) -> Originals:
        return self.packing.vectors(reply["ids"], reply["metadatas"])

    def _fresh_codes(self, vectors: Floats) -> list[bytes]:
        """Empty for an outlier, which lies too far from the sample for a code to place it."""
        assert self.space is not None
        if not len(vectors):
            return []
        pairs = zip(self.space.encode(vectors), self.space.transform.outliers(vectors), strict=True)
        return [b"" if far else code.tobytes() for code, far in pairs]

    def searchable(self, reply: Reply) -> Searchable:
        """Records that came before the Space are encoded here. Damaged ones are left out."""
        assert self.space is not None
        size = self.space.code_bytes
        records = dict(zip(reply["ids"], reply["metadatas"], strict=True))
        codes = {
            name: code
            for name, record in records.items()
            if (code := self.packing.code(name, record)) and len(code) == size
        }
        outliers = {}
        if lacking := [name for name in records if name not in codes]:
            vectors, sound = self.packing.vectors(lacking, [records[name] for name in lacking])
            names, vectors = itertools.compress(lacking, sound), vectors[sound]
            for name, vector, fresh in zip(names, vectors, self._fresh_codes(vectors), strict=True):
                if fresh:
                    codes[name] = fresh
                else:
                    outliers[name] = vector.copy()
        return Searchable(list(codes), _as_codes(codes.values(), size), outliers)

    def stale(self, reply: Reply, originals: Floats) -> Any:
        assert self.space is not None
        size = self.space.code_bytes
        codes = list(map(self.packing.code, reply["ids"], reply["metadatas"]))
        coded = np.array([len(code or b"") == size for code in codes])
        stale = np.zeros(len(codes), np.bool_)
        if coded.any():
            stored = _as_codes(filter(None, itertools.compress(codes, coded)), size)
            stale[coded] = self.space.stale_codes(stored, originals[coded])
        return stale


class SealedForm(Form):
    """The vector is kept outside Chroma, and the placeholder is its CRC-32, a byte a coordinate.

    No update of metadata can change that. Chroma may scale and round it, which whole numbers bear.
    """

    needs = ("embeddings",)

    def __init__(self, dim: int, space: Space | None) -> None:
        super().__init__(dim, space, 4)

    def encode(self, names: Sequence[str], vectors: Floats) -> tuple[Floats, list[Record]]:
        seals = np.ones((len(vectors), self.width), np.float32)
        seals[:, :4] += _checksums(vectors)
        return seals, []

    def sound(self, reply: Reply, vectors: Floats) -> NDArray[np.bool_]:
        """Whether each of these vectors is the one that its record was written with."""
        seals = np.asarray(reply["embeddings"], np.float32).reshape(-1, self.width)[:, :4]
        sound: NDArray[np.bool_] = (np.rint(seals) - 1 == _checksums(vectors)).all(1)
        return sound

    def originals(self, reply: Reply) -> Originals:
        """The reply must have the "vectors" that are kept under its ids."""
        sound = self.sound(reply, reply["vectors"])
        return Originals(reply["vectors"] * sound[:, None], sound)

    def stale(self, reply: Reply, originals: Floats) -> Any:
        """Codes are stored with their Space, and under a checksum."""
        return False


def _checksums(vectors: Floats) -> Codes:
    rows = np.ascontiguousarray(vectors, "<f4")
    return np.fromiter(map(zlib.crc32, rows), "<u4", len(rows)).view(np.uint8).reshape(-1, 4)


class CentredForm(Form):
    """Centred unit vectors in Chroma's graph.

    The two lengths that give the original back ride in three more coordinates, scaled until no
    distance can feel them, so a query reads no metadata of ours. The first length may be of any
    size, so it goes as mantissa and exponent. With blocks or a projection, and before a stream
    freezes, the metadata holds the original itself.
    """

    needs = ("metadatas", "embeddings")

    def __init__(self, dim: int, space: Space | None) -> None:
        self._columns = dim if space is None else space.prepare(np.ones(dim)).shape[1]
        super().__init__(dim, space, self._columns + 3)

    def _padded(self, prepared: Floats) -> Floats:
        padded = np.zeros((len(prepared), self.width), np.float32)
        padded[:, : self._columns] = prepared
        return padded

    def queries(self, checked: Floats) -> Floats:
        space = self.space
        return self._padded(
            space.transform.prepare(checked, queries=True) if space else unit(checked)
        )

    def encode(self, names: Sequence[str], vectors: Floats) -> tuple[Floats, list[Record]]:
        if self.space is None:
            early = [record | {EARLY: True} for record in self.packing.pack(names, vectors)]
            return self._padded(unit(vectors)), early
        if self.space.invertible:
            return self._embedded(vectors), [{} for _ in names]
        return self._embedded(vectors), self.packing.pack(names, vectors)

    def _embedded(self, vectors: Floats) -> Floats:
        assert self.space is not None
        stored = self._padded(self.space.prepare(vectors))
        if self.space.invertible:
            first, second = self.space.lengths(vectors).T
            stored[:, -3:] = np.column_stack([*np.frexp(first), second]) * _FAINT
        return stored

    def settled(self, reply: Reply) -> Floats:
        """A stream's embeddings, now that it has a Space."""
        vectors, sound = self.originals(reply)
        # A damaged record's embedding still has its direction, which is all that a search needs.
        stored = np.asarray(reply["embeddings"], np.float32)
        vectors[~sound] = stored[~sound, : self._columns]
        embeddings = self._embedded(vectors)
        embeddings[~sound, -3:] = _FAINT * _LOST
        lost = stored[:, -1] < 0
        embeddings[lost] = stored[lost]
        return embeddings

    def originals(self, reply: Reply) -> Originals:
        names, records = reply["ids"], reply["metadatas"]
        if self.space is None or not self.space.invertible or not names:
            return self.packing.vectors(names, records)
        stored = np.asarray(reply["embeddings"], np.float32)
        tail = stored[:, -3:].astype(np.float64) / _FAINT
        # Told by the embedding, which no update of metadata can change.
        early = np.flatnonzero(~tail.any(axis=1))
        sound: Any = (np.abs(tail - _TAIL_CENTRE) <= _TAIL_REACH).all(axis=1)
        tail[~sound] = 1
        first = np.ldexp(tail[:, 0], np.rint(tail[:, 1]).astype(int))
        vectors = self.space.restore(stored[:, :-3], np.column_stack([first, tail[:, 2]]))
        vectors[~sound] = 0
        if len(early):
            packed = ([column[row] for row in early] for column in (names, records))
            vectors[early], sound[early] = self.packing.vectors(*packed)
        return Originals(vectors, sound)

    def stale(self, reply: Reply, originals: Floats) -> Any:
        gap = np.asarray(reply["embeddings"], np.float32) - self._embedded(originals)
        return np.linalg.norm(gap, axis=1) > 1e-3
