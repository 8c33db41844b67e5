"""A migration's notes in its target's store: JSON values, and texts of any length."""

import hashlib
import io
import json
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from meanbit.adapters.contract import Store
from meanbit.core.errors import InputError
from meanbit.migrate.runtime.pace import Pace

CALL_CHARACTERS = 1_000_000
CALL_NOTES = 64
MOST_PARTS = 100_000_000


class Notebook:
    def __init__(self, store: Store, to: str, pace: Pace) -> None:
        self.store, self.to, self.pace = store, to, pace
        self._per_call = max(1, min(CALL_NOTES, CALL_CHARACTERS // store.max_note))

    def damaged(self, key: str) -> InputError:
        return InputError(
            f"the saved state of the migration to {self.to} is damaged (its note {key!r}). "
            "Restore the store from a backup, or delete that target with its notes and start again"
        )

    def get(self, key: str) -> dict[str, Any] | None:
        text = self._read([key]).get(key)
        if text is None:
            return None
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise self.damaged(key)
        return value

    def put(self, key: str, value: dict[str, Any], *, replace: bool = True) -> None:
        notes = {key: json.dumps(value, separators=(",", ":"))}
        self.pace.retry(partial(self.store.write_notes, self.to, notes, replace=replace))

    def put_lines(self, key: str, lines: Iterable[str]) -> None:
        """Replace a long ASCII text. Its parts alternate between two slots, so a kill is safe."""
        before = self._head(key)
        slot = "b" if before and before[0] == "a" else "a"
        hasher, count = hashlib.sha256(), 0
        parts = _split(lines, self.store.max_note)
        while group := list(islice(parts, self._per_call)):
            notes = {f"{key}-{slot}{count + at}": part for at, part in enumerate(group)}
            self.pace.retry(partial(self.store.write_notes, self.to, notes))
            hasher.update("".join(group).encode())
            count += len(group)
        self.put(key, {"slot": slot, "parts": count, "sha256": hasher.hexdigest()})
        if before:
            self._delete_parts(key, before[0], before[1])

    def lines(self, key: str) -> Iterator[str]:
        """The text's lines. Its checksum is tested at the end, so read them all before acting."""
        head = self._head(key)
        if head is None:
            raise self.damaged(key)
        slot, count, expected = head
        hasher, line = hashlib.sha256(), io.StringIO()
        for keys in self._groups(key, slot, count):
            found = self._read(keys)
            if len(found) != len(keys):
                raise self.damaged(key)
            text = "".join(found[part] for part in keys)
            hasher.update(text.encode())
            *ends, rest = text.split("\n")
            for end in ends:
                yield line.getvalue() + end
                line = io.StringIO()
            line.write(rest)
        if hasher.hexdigest() != expected:
            raise self.damaged(key)

    def drop_lines(self, key: str) -> None:
        head = self._head(key)
        if head:
            self.pace.retry(partial(self.store.delete_notes, self.to, [key]))
            self._delete_parts(key, head[0], head[1])

    def _read(self, keys: list[str]) -> dict[str, str]:
        return self.pace.retry(partial(self.store.read_notes, self.to, keys))

    def _head(self, key: str) -> tuple[str, int, str] | None:
        match self.get(key):
            case None:
                return None
            case {"slot": "a" | "b" as slot, "parts": int(parts), "sha256": str(digest)} if (
                0 <= parts <= MOST_PARTS
            ):
                return slot, parts, digest
        raise self.damaged(key)

    def _groups(self, key: str, slot: str, count: int) -> Iterator[list[str]]:
        for start in range(0, count, self._per_call):
            yield [f"{key}-{slot}{at}" for at in range(start, min(count, start + self._per_call))]

    def _delete_parts(self, key: str, slot: str, count: int) -> None:
        for keys in self._groups(key, slot, count):
            self.pace.retry(partial(self.store.delete_notes, self.to, keys))


def _split(lines: Iterable[str], size: int) -> Iterator[str]:
    held = ""
    for line in lines:
        held += line + "\n"
        whole = len(held) - len(held) % size
        yield from (held[start : start + size] for start in range(0, whole, size))
        held = held[whole:]
    if held:
        yield held
