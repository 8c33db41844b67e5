"""Each side's content hash for each id, from when the two sides last agreed on it."""

import base64
import hashlib
import json
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Self

import msgspec
import numpy as np

from meanbit.adapters.contract import Batch, Collection, Id
from meanbit.core.arrays.sketch import SHORT_SKETCH_BYTES, SKETCH, same_sketch, sketches
from meanbit.migrate.records.compare import (
    canonical,
    has_vector,
    other_vectors,
    parts,
    pick,
)
from meanbit.migrate.records.id_set import PAGE, id_of, id_text, scratch_database
from meanbit.migrate.state.notebook import Notebook

SOURCE, TARGET = "source", "target"
_DIGEST_BYTES = 8
_ABSENT = bytes(_DIGEST_BYTES + SKETCH.itemsize)
_WIDTHS = (len(_ABSENT), _DIGEST_BYTES + SHORT_SKETCH_BYTES)
_DONE = "done "


def content_hashes(batch: Batch) -> dict[Id, bytes]:
    """For each record, a digest of what is kept exactly, then a sketch of its vectors."""
    drawn = sketches(batch.vectors)
    if batch.is_bare:
        digest = _digest([True, {}, []])
        return {key: digest + row for key, row in zip(batch.ids, drawn, strict=True)}
    hashes = {}
    for row, key in enumerate(batch.ids):
        others = sorted(other_vectors(batch, row).items())
        if others:
            joined = np.concatenate([batch.vectors[row], *(np.ravel(other) for _, other in others)])
            (drawn[row],) = sketches(joined[None])
        shapes = [(name, np.shape(other)) for name, other in others]
        hashes[key] = _digest([has_vector(batch, row), parts(batch, row), shapes]) + drawn[row]
    return hashes


def _digest(exact: object) -> bytes:
    return hashlib.blake2b(canonical(exact).encode(), digest_size=_DIGEST_BYTES).digest()


def _same(saved: bytes, now: bytes, exact: bool) -> bool:
    return saved[:_DIGEST_BYTES] == now[:_DIGEST_BYTES] and same_sketch(
        saved[_DIGEST_BYTES:], now[_DIGEST_BYTES:], exact=exact
    )


def is_saved(notes: Notebook) -> bool:
    """Whether the target has ever been cut over to."""
    return notes.has("baseline")


def forget(notes: Notebook) -> None:
    notes.drop_lines("baseline")
    with closing(Baseline(notes)) as left:
        left.drop_intents()


class Baseline:
    """Saved whole as the note "baseline".

    Between two saves, each batch that a merge writes is noted first as an intent, and then as
    done. After a kill, that tells our own writes from an application's.
    """

    def __init__(self, notes: Notebook) -> None:
        self._notes, self._unsaved = notes, True
        self._run = (database := scratch_database()).execute
        self._database = database
        self._run("create table hashes (side, id, hash, primary key (side, id)) without rowid")
        self._run("create table intents (side, id, hash, primary key (side, id, hash))")
        self._intents = 0
        while notes.has(f"intent-{self._intents}"):
            self._intents += 1

    def load(self) -> Self:
        for side, hashes in self._read("baseline"):
            self._put("hashes", side, hashes.items())
        self._unsaved = False
        for number in range(self._intents):
            for side, hashes in self._read(f"intent-{number}"):
                if side.startswith(_DONE):
                    self._agree(side := side.removeprefix(_DONE), hashes)
                    done = ((side, id_text(key)) for key in hashes)
                    self._database.executemany("delete from intents where side=? and id=?", done)
                else:
                    self._put("intents", side, hashes.items())
        return self

    def save(self) -> None:
        if self._unsaved:
            sides = [side for (side,) in self._run("select distinct side from hashes")]
            pages = ((side, page) for side in sides for page in self._pages("hashes", side))
            lines = (line for side, page in pages for line in _lines(side, page))
            self._notes.put_lines("baseline", lines)
            self._unsaved = False
        self.drop_intents()

    def drop_intents(self) -> None:
        while self._intents:
            self._intents -= 1
            self._notes.drop_lines(f"intent-{self._intents}")

    def close(self) -> None:
        self._database.close()

    def ids(self, side: str) -> Iterator[list[Id]]:
        return (list(page) for page in self._pages("hashes", side))

    def intended_ids(self, side: str) -> Iterator[list[Id]]:
        """The ids that a killed merge may have written to this side."""
        return (list(page) for page in self._pages("intents", side))

    def count(self, side: str, ids: Iterable[Id] | None = None) -> int:
        """How many ids this side had, in all or among these."""
        if ids is not None:
            return sum(bool(self._hashes("hashes", side, key)) for key in ids)
        return int(self._run("select count(*) from hashes where side = ?", (side,)).fetchone()[0])

    def changed(self, side: str, ids: Sequence[Id], now: Batch, there: Collection) -> list[Id]:
        """Those of the ids that an application has since inserted, updated or deleted there."""
        hashes, exact, found = content_hashes(now), there.rounding.exact, []
        for key in ids:
            known = self._hashes("hashes", side, key) or [_ABSENT]
            if self._intents:
                known += self._hashes("intents", side, key)
            if not any(_same(each, hashes.get(key, _ABSENT), exact) for each in known):
                found.append(key)
        return found

    def record(self, side: str, ids: Sequence[Id], now: Batch) -> None:
        """Take `now` as this side's agreed content for these ids."""
        if ids:
            self._agree(side, _hashes_of(ids, now))

    def unsettle(self, side: str, ids: Iterable[Id]) -> None:
        """Make these ids count as changed on this side, whatever they hold."""
        self._put("hashes", side, ((key, b"\xff" * len(_ABSENT)) for key in ids))
        self._unsaved = True

    def intend(self, side: str, ids: Sequence[Id], coming: Batch) -> None:
        """Note durably that these ids are about to become what they are in `coming`."""
        self._note(_lines(side, _hashes_of(ids, coming)))

    def confirm(self, ids: Sequence[Id], now: Mapping[str, Batch]) -> None:
        """Note durably what each side holds for these ids, now that they have been written."""
        hashes = {_DONE + side: _hashes_of(ids, batch) for side, batch in now.items()}
        self._note(line for side, each in hashes.items() for line in _lines(side, each))

    def _note(self, lines: Iterable[str]) -> None:
        self._notes.put_lines(f"intent-{self._intents}", lines)
        self._intents += 1

    def _agree(self, side: str, hashes: dict[Id, bytes]) -> None:
        gone = ((side, id_text(key)) for key, each in hashes.items() if each == _ABSENT)
        self._database.executemany("delete from hashes where side = ? and id = ?", gone)
        self._put("hashes", side, (pair for pair in hashes.items() if pair[1] != _ABSENT))
        self._unsaved = True

    def _hashes(self, table: str, side: str, key: Id) -> list[bytes]:
        rows = self._run(
            f"select hash from {table} where side = ? and id = ?", (side, id_text(key))
        )
        return [each for (each,) in rows]

    def _pages(self, table: str, side: str) -> Iterator[dict[Id, bytes]]:
        query = f"select id, hash from {table} where side = ? and id > ? order by id limit {PAGE}"
        last = ""
        while rows := self._run(query, (side, last)).fetchall():
            yield {id_of(text): each for text, each in rows}
            last = rows[-1][0]

    def _put(self, table: str, side: str, hashes: Iterable[tuple[Id, bytes]]) -> None:
        rows = ((side, id_text(key), each) for key, each in hashes)
        self._database.executemany(f"insert or replace into {table} values (?, ?, ?)", rows)

    def _read(self, key: str) -> Iterator[tuple[str, dict[Id, bytes]]]:
        for line in self._notes.lines(key):
            try:
                side, ids, content = msgspec.json.decode(line, type=tuple[str, list[Id], bytes])
                width = len(content) // len(ids)
                if width not in _WIDTHS:
                    raise ValueError("these are not ids and their hashes")
                hashes = (each for (each,) in struct.iter_unpack(f"{width}s", content))
                yield side, dict(zip(ids, hashes, strict=True))
            except (ArithmeticError, ValueError, msgspec.DecodeError, struct.error) as error:
                raise self._notes.damaged(key) from error


def _hashes_of(ids: Sequence[Id], now: Batch) -> dict[Id, bytes]:
    return dict.fromkeys(ids, _ABSENT) | content_hashes(now if ids == now.ids else pick(now, ids))


def _lines(side: str, hashes: dict[Id, bytes]) -> Iterator[str]:
    for width in _WIDTHS:
        if some := {key: each for key, each in hashes.items() if len(each) == width}:
            text = base64.b64encode(b"".join(some.values())).decode()
            yield json.dumps([side, list(some), text], separators=(",", ":"))
