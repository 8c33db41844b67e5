"""Savers of one index take turns, and none undoes a save that it has not seen."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from meanbit.core.errors import InputError
from meanbit.core.storage import file_version, write_atomically

_LOCK = ".save.lock"
# Two file versions: of the last save that changed only the tuning, and of the contents it kept.
TUNED = ".tuned"


class SavePlace(NamedTuple):
    path: Path
    file: Path  # Every save replaces it.
    home: Path  # The folder for the lock.

    def version(self) -> tuple[int, ...] | None:
        return file_version(self.file) if self.file.is_file() else None

    def contents_version(self, version: object) -> object:
        """The version that last changed more than the tuning. Any other writer voids the record."""
        with suppress(OSError, TypeError, ValueError):
            tuned, kept = map(tuple, json.loads((self.home / TUNED).read_bytes()))
            if tuned == version:
                return kept
        return version


class _Seen(NamedTuple):
    contents: object
    version: object
    edits: object  # Changes whenever the contents of the index in memory do.
    tuned_since: bool = False


class Saves:
    """One index, as it was when it was last read from each path, or saved there."""

    def __init__(self) -> None:
        self._seen: dict[Path, _Seen] = {}

    def inherit(self, other: "Saves") -> None:
        """For a copy of an index. It counts edits anew, so its next save counts as a change."""
        self._seen = {path: seen._replace(edits=None) for path, seen in other._seen.items()}

    def note(self, place: SavePlace, version: object, edits: object) -> None:
        """For a read, `version` is taken first, so that a racing save never passes as seen."""
        self._seen[place.path] = _Seen(place.contents_version(version), version, edits)

    def adopt(self, place: SavePlace, other: "Saves", edits: object) -> None:
        """For an index that has taken the rows which `other`'s index read."""
        self._seen[place.path] = other._seen[place.path]._replace(edits=edits)

    def has_seen(self, place: SavePlace) -> bool:
        return place.path in self._seen and self._seen[place.path].version == place.version()

    def is_saved_as(self, place: SavePlace, edits: object) -> bool:
        """Whether the place holds just this index, its tuning included."""
        seen = self._seen.get(place.path)
        return bool(seen and seen.edits == edits and not seen.tuned_since and self.has_seen(place))

    def edits_at(self, place: SavePlace) -> object:
        return self._seen[place.path].edits if place.path in self._seen else None

    def note_tuning(self) -> None:
        """A tuning that was asked for wins over one that another saver has made meanwhile."""
        for path, seen in list(self._seen.items()):
            self._seen[path] = seen._replace(tuned_since=True)

    def is_stale(self, place: SavePlace) -> bool:
        """Whether a save that this index has not seen has changed more than the tuning."""
        seen, now = self._seen.get(place.path), place.version()
        if now is None or seen is None:
            return False
        return now != seen.version and place.contents_version(now) != seen.contents

    def save(
        self,
        place: SavePlace,
        write: Callable[[], None],
        edits: Callable[[], object],
        take_tuning: Callable[[], None],
        *,
        changed: bool = False,
    ) -> None:
        """Call `write` in turn, after `take_tuning` if only another saver has tuned meanwhile.

        `changed` says that more has changed than `edits` shows.
        """
        place.home.mkdir(parents=True, exist_ok=True)
        with FileLock(place.home / _LOCK):
            if self.is_stale(place):
                raise InputError(
                    f"{place.path} has changed since this index was read from it, and saving would "
                    "undo that. Read it again and repeat your changes, or save under another path"
                )
            before = place.version()
            seen = self._seen.get(place.path) if before else None
            if seen and before != seen.version and not seen.tuned_since:
                take_tuning()
            # Other threads may write meanwhile, so this is a lower bound on what is saved.
            saved = edits()
            try:
                write()
                if seen and not changed and edits() == seen.edits:
                    versions = json.dumps([place.version(), seen.contents])
                    write_atomically(place.home / TUNED, versions.encode())
            finally:
                if (after := place.version()) != before:  # Even a failed save may have landed.
                    self.note(place, after, saved)
