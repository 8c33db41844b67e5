"""A migration's notes in its target's store: JSON values, and texts of any length."""

import hashlib
import io
import json
from collections.abc import Callable, Coroutine, Iterable, Iterator
from itertools import islice
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.contract import Store
from meanbit.core.errors import InputError
from meanbit.migrate.runtime.pace import Pace
from meanbit.migrate.runtime.retrying import bare

CALL_CHARACTERS = 1_000_000
CALL_NOTES = 64
MOST_PARTS = 100_000_000


T = TypeVar("T")
Slot = Literal["a", "b"]


class _Head(msgspec.Struct):
    """Where the parts of a long text are."""

    slot: Slot
    parts: Annotated[int, msgspec.Meta(ge=0, le=MOST_PARTS)]
    sha256: str


class Notebook:
    def __init__(self, store: Store, to: str, pace: Pace) -> None:
        self.store, self.to, self.pace = store, to, pace
        self._texts = bare(store).notes.of(to)
        self._per_call = max(1, min(CALL_NOTES, CALL_CHARACTERS // self._texts.max_text))

    def damaged(self, key: str) -> InputError:
        return InputError(
            f"the saved state of the migration to {self.to} is damaged (its note {key!r}). "
            "Restore the store from a backup, or delete that target with its notes and start again"
        )

    def get(self, key: str, kind: type[T]) -> T | None:
        text = self._call(self._texts.read, [key]).get(key)
        try:
            return None if text is None else msgspec.json.decode(text, type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise self.damaged(key) from error

    def has(self, key: str) -> bool:
        return bool(self._call(self._texts.read, [key]))

    def put(self, key: str, value: object, *, replace: bool = True) -> None:
        notes = {key: json.dumps(msgspec.to_builtins(value), separators=(",", ":"))}  # ASCII
        self._call(self._texts.write, notes, replace=replace)

    def drop(self, keys: list[str]) -> None:
        self._call(self._texts.delete, keys)

    def put_lines(self, key: str, lines: Iterable[str]) -> None:
        """Replace a long ASCII text. Its parts alternate between two slots, so a kill is safe."""
        before = self.get(key, _Head)
        slot: Slot = "b" if before and before.slot == "a" else "a"
        hasher, count = hashlib.sha256(), 0
        parts = _split(lines, self._texts.max_text)
        while group := list(islice(parts, self._per_call)):
            notes = {f"{key}-{slot}{count + at}": part for at, part in enumerate(group)}
            self._call(self._texts.write, notes)
            hasher.update("".join(group).encode())
            count += len(group)
        self.put(key, _Head(slot, count, hasher.hexdigest()))
        if before:
            self._delete_parts(key, before)

    def lines(self, key: str) -> Iterator[str]:
        """The text's lines. Its checksum is tested at the end, so read them all before acting."""
        head = self.get(key, _Head)
        if head is None:
            raise self.damaged(key)
        hasher, line = hashlib.sha256(), io.StringIO()
        for keys in self._groups(key, head):
            found = self._call(self._texts.read, keys)
            if len(found) != len(keys):
                raise self.damaged(key)
            text = "".join(found[part] for part in keys)
            hasher.update(text.encode())
            *ends, rest = text.split("\n")
            for end in ends:
                yield line.getvalue() + end
                line = io.StringIO()
            line.write(rest)
        if hasher.hexdigest() != head.sha256:
            raise self.damaged(key)

    def drop_lines(self, key: str) -> None:
        head = self.get(key, _Head)
        if head:
            self._call(self._texts.delete, [key])
            self._delete_parts(key, head)

    def _call(self, method: Callable[..., Coroutine[Any, Any, T]], *given: Any, **named: Any) -> T:
        return self.pace.retry(lambda: run_blocking(method(*given, **named)))

    def _groups(self, key: str, head: _Head) -> Iterator[list[str]]:
        for start in range(0, head.parts, self._per_call):
            stop = min(head.parts, start + self._per_call)
            yield [f"{key}-{head.slot}{at}" for at in range(start, stop)]

    def _delete_parts(self, key: str, head: _Head) -> None:
        for keys in self._groups(key, head):
            self._call(self._texts.delete, keys)


def _split(lines: Iterable[str], size: int) -> Iterator[str]:
    held = ""
    for line in lines:
        held += line + "\n"
        whole = len(held) - len(held) % size
        yield from (held[start : start + size] for start in range(0, whole, size))
        held = held[whole:]
    if held:
        yield held
