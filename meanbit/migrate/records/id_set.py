"""Facts about every id of a collection, kept on disk so that memory stays bounded."""

import sqlite3
from collections.abc import Iterable, Iterator

from meanbit.adapters.contract import Id

PAGE = 2000


def scratch_database() -> sqlite3.Connection:
    """A database that spills from a 2 MB cache to a temporary file, which dies with the process."""
    database = sqlite3.connect("")
    database.execute("pragma journal_mode = off")
    return database


def id_text(key: Id) -> str:
    """Ids as SQLite keeps them: its integers stop at 2**63, and 1 must differ from "1"."""
    return f"s{key}" if isinstance(key, str) else f"i{key}"


def id_of(text: str) -> Id:
    return text[1:] if text[0] == "s" else int(text[1:])


class IdSet:
    def __init__(self) -> None:
        self._database = scratch_database()
        self._database.execute("create table ids (id text primary key) without rowid")

    def add(self, ids: Iterable[Id]) -> None:
        rows = ((id_text(key),) for key in ids)
        self._database.executemany("insert or ignore into ids values (?)", rows)

    def lacks(self, ids: Iterable[Id]) -> list[Id]:
        """Those of the ids that are not in the set, each once."""
        texts = {id_text(key): key for key in ids}
        asked = list(texts)
        for start in range(0, len(asked), PAGE):
            page = asked[start : start + PAGE]
            query = f"select id from ids where id in ({','.join('?' * len(page))})"
            for (text,) in self._database.execute(query, page):
                del texts[text]
        return list(texts.values())

    def pages(self) -> Iterator[list[Id]]:
        rows = self._database.execute("select id from ids")
        while page := rows.fetchmany(PAGE):
            yield [id_of(text) for (text,) in page]

    def close(self) -> None:
        self._database.close()
