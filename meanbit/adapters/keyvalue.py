"""ASCII texts by key: what lies under every companion, and under a migration's notes."""

import base64
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from meanbit.core.errors import SpaceError
from meanbit.core.space.space import Space
from meanbit.core.storage import write_atomically


class KeyValue(ABC):
    """Coroutines, so that async clients can use it too. See `blocking` for the others."""

    max_text: int
    """The most characters under one key."""

    @abstractmethod
    async def read(self, keys: Sequence[str]) -> dict[str, str]:
        """Those of the texts that exist. Creates nothing."""

    @abstractmethod
    async def write(self, texts: Mapping[str, str], *, replace: bool = True) -> None:
        """Write durably, each text atomically. Create the container if need be.

        With `replace=False` an existing text stays, and of two racing writers exactly one wins.
        """

    @abstractmethod
    async def delete(self, keys: Sequence[str]) -> None:
        """Unknown keys are ignored."""


class FolderKeyValue(KeyValue):
    """A file for each key. Keys must be fit for file names."""

    max_text = 4_000_000

    def __init__(self, folder: Path, suffix: str) -> None:
        self.folder, self.suffix = folder, suffix

    def _file(self, key: str) -> Path:
        return self.folder / (key + self.suffix)

    async def read(self, keys: Sequence[str]) -> dict[str, str]:
        texts = {}
        for key in keys:
            with suppress(FileNotFoundError, NotADirectoryError):
                texts[key] = self._file(key).read_text("ascii", errors="replace")
        return texts

    async def write(self, texts: Mapping[str, str], *, replace: bool = True) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for key, text in texts.items():
            write_atomically(self._file(key), text.encode("ascii"), once=not replace)

    async def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._file(key).unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()  # only if empty


def space_text(space: Space) -> str:
    return base64.b64encode(space.to_bytes()).decode()


def space_from(text: str, fingerprint: str) -> Space | None:
    """None if the text is damaged, or holds another Space."""
    with suppress(SpaceError, ValueError):
        if (space := Space.from_bytes(base64.b64decode(text))).fingerprint == fingerprint:
            return space
    return None


async def write_space(texts: KeyValue, space: Space, part_key: Callable[[int], str]) -> int:
    """Returns the number of parts, which the caller then stores to publish it."""
    text, size = space_text(space), texts.max_text
    starts = range(0, len(text), size)
    await texts.write({part_key(part): text[at : at + size] for part, at in enumerate(starts)})
    return len(starts)


async def read_space(texts: KeyValue, fingerprint: str, part_keys: Sequence[str]) -> Space | None:
    parts = await texts.read(part_keys)
    return space_from("".join(parts.get(key, "") for key in part_keys), fingerprint)
