"""The write-ahead log: a file of checksummed entries that only grows.

A write is two entries. Its `Intent` is on disk before Chroma hears of it, and its `Outcome`
follows Chroma's answer. So only the last write can be in doubt.
"""

import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from meanbit.core.storage import damaged

KIND = "log of vectors"
# The length and checksum of the entry, and then the checksum of those two.
_FIELDS, _HEAD = struct.Struct("<QI"), struct.Struct("<12sI")


class Intent(msgspec.Struct, tag=0, array_like=True):
    names: list[str]
    vectors: memoryview  # float32
    codes: memoryview
    update: bool


class Outcome(msgspec.Struct, tag=1, array_like=True):
    landed: bytes  # A byte for each record of the intent. Those that landed take the next keys.
    removed: bytes  # Keys, as int64.


_DECODER = msgspec.msgpack.Decoder(Intent | Outcome)


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.length = self.entries = 0
        """Of the whole entries."""
        self._size = 0

    def read(self) -> Iterator[Intent | Outcome]:
        """Every whole entry. A crash may have left the start of one more."""
        try:
            content = memoryview(self.path.read_bytes())
        except FileNotFoundError:
            raise damaged(KIND, f"{self.path} is missing") from None
        self._size = len(content)
        while len(rest := content[self.length :]) >= _HEAD.size:
            fields, check = _HEAD.unpack_from(rest)
            length, checksum = _FIELDS.unpack(fields)
            end = _HEAD.size + (length if check == zlib.crc32(fields) else 0)
            if end == _HEAD.size or zlib.crc32(body := rest[_HEAD.size : end]) != checksum:
                # After a power cut, the unwritten end of a file may read as zeros.
                if bytes(rest[end:]).strip(b"\0"):
                    raise damaged(KIND, f"{self.path} is unreadable from byte {self.length:,}")
                return
            self.length, self.entries = self.length + end, self.entries + 1
            yield _DECODER.decode(body)

    def is_current(self) -> bool:
        """Whether nobody else has written since we read or wrote."""
        return self.path.stat().st_size == self._size

    def append(self, entry: Intent | Outcome) -> None:
        """After a failure, only a new `Log` may be used."""
        body = msgspec.msgpack.encode(entry)
        fields = _FIELDS.pack(len(body), zlib.crc32(body))
        with self.path.open("r+b") as file:
            if self._size != self.length:
                file.truncate(self.length)
            file.seek(self.length)
            file.writelines([_HEAD.pack(fields, zlib.crc32(fields)), body])
            # An outcome can be found again from Chroma's records.
            if isinstance(entry, Intent):
                file.flush()
                os.fsync(file.fileno())
        self._size = self.length = self.length + _HEAD.size + len(body)
        self.entries += 1
