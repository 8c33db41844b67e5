"""Each side's content hash for each id, from when the two sides last agreed on it."""

import base64
import hashlib
import json
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np

from meanbit.adapters.contract import Batch, Id
from meanbit.core.content import SKETCH_WIDTH, same_sketch, sketch
from meanbit.migrate.comparing import canonical, has_vector, other_vectors, parts, pick
from meanbit.migrate.notes import Notebook
from meanbit.migrate.scratch import PAGE, id_of, id_text, scratch_database

SOURCE, TARGET = "source", "target"
_DIGEST_BYTES = 8
_SKETCH = struct.Struct(f"<{SKETCH_WIDTH}f")
_ABSENT = bytes(_DIGEST_BYTES + _SKETCH.size)


def content_hashes(batch: Batch) -> dict[Id, bytes]:
    """For each record, a digest of what is kept exactly, then a sketch of its vectors."""
    sketches = sketch(batch.vectors).astype("<f4")
    if batch.is_bare:
        digest = _digest([True, {}, []])
        return {key: digest + row.tobytes() for key, row in zip(batch.ids, sketches, strict=True)}
    hashes = {}
    for row, key in enumerate(batch.ids):
        others = sorted(other_vectors(batch, row).items())
        if others:
            joined = np.concatenate([batch.vectors[row], *(np.ravel(other) for _, other in others)])
            sketches[row] = sketch(joined[None])[0]
        shapes = [(name, np.shape(other)) for name, other in others]
        digest = _digest([has_vector(batch, row), parts(batch, row), shapes])
        hashes[key] = digest + sketches[row].tobytes()
    return hashes


def _digest(exact: object) -> bytes:
    return hashlib.blake2b(canonical(exact).encode(), digest_size=_DIGEST_BYTES).digest()


def _same(left: bytes, right: bytes) -> bool:
    return left == right or (
        left[:_DIGEST_BYTES] == right[:_DIGEST_BYTES]
        and same_sketch(*(_SKETCH.unpack_from(each, _DIGEST_BYTES) for each in (left, right)))
    )


def is_saved(notes: Notebook) -> bool:
    """Whether the target has ever been cut over to."""
    return notes.get("baseline") is not None


def forget(notes: Notebook) -> None:
    notes.drop_lines("baseline")


class Baseline:
    """Saved whole as the note "baseline".

    Between two saves, each batch that a merge is about to write is noted first as an intent.
    After a kill, that tells our own writes from an application's.
    """

    def __init__(self, notes: Notebook) -> None:
        self._notes, self._unsaved = notes, True
        self._run = (database := scratch_database()).execute
        self._database = database
        self._run("create table hashes (side, id, hash, primary key (side, id)) without rowid")
        self._run("create table intents (side, id, hash, primary key (side, id, hash))")
        self._intents = 0
        while notes.get(f"intent-{self._intents}") is not None:
            self._intents += 1

    def load(self) -> Self:
        self._read("hashes", "baseline")
        for number in range(self._intents):
            self._read("intents", f"intent-{number}")
        self._unsaved = False
        return self

    def save(self) -> None:
        if self._unsaved:
            sides = [side for (side,) in self._run("select distinct side from hashes")]
            lines = (_line(side, page) for side in sides for page in self._pages("hashes", side))
            self._notes.put_lines("baseline", lines)
            self._unsaved = False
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

    def changed(self, side: str, ids: Sequence[Id], now: Batch) -> list[Id]:
        """Those of the ids that an application has since inserted, updated or deleted there."""
        hashes, found = content_hashes(now), []
        for key in ids:
            known = self._hashes("hashes", side, key) or [_ABSENT]
            if self._intents:
                known += self._hashes("intents", side, key)
            if not any(_same(each, hashes.get(key, _ABSENT)) for each in known):
                found.append(key)
        return found

    def record(self, side: str, ids: Sequence[Id], now: Batch) -> None:
        """Take `now` as this side's agreed content for these ids."""
        if ids:
            hashes = content_hashes(now if list(ids) == now.ids else pick(now, ids))
            gone = ((side, id_text(key)) for key in ids if key not in hashes)
            self._database.executemany("delete from hashes where side = ? and id = ?", gone)
            self._put("hashes", side, hashes.items())
            self._unsaved = True

    def unsettle(self, side: str, ids: Iterable[Id]) -> None:
        """Make these ids count as changed on this side, whatever they hold."""
        self._put("hashes", side, ((key, b"\xff" * len(_ABSENT)) for key in ids))
        self._unsaved = True

    def intend(self, side: str, ids: Sequence[Id], coming: Batch) -> None:
        """Note durably that these ids are about to become what they are in `coming`."""
        hashes = dict.fromkeys(ids, _ABSENT) | content_hashes(pick(coming, ids))
        self._notes.put_lines(f"intent-{self._intents}", [_line(side, hashes)])
        self._intents += 1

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

    def _read(self, table: str, key: str) -> None:
        for line in self._notes.lines(key):
            try:
                side, ids, text = json.loads(line)
                if not all(isinstance(each, int | str) for each in ids):
                    raise TypeError("an id is neither a whole number nor a text")
                hashes = struct.iter_unpack(f"{len(_ABSENT)}s", base64.b64decode(text))
                self._put(table, str(side), zip(ids, (each for (each,) in hashes), strict=True))
            except (TypeError, ValueError, RecursionError, struct.error) as error:
                raise self._notes.damaged(key) from error


def _line(side: str, hashes: dict[Id, bytes]) -> str:
    text = base64.b64encode(b"".join(hashes.values())).decode()
    return json.dumps([side, list(hashes), text], separators=(",", ":"))
