"""Vectors from JSON Lines and JSON."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from meanbit.adapters.files import columns, text
from meanbit.adapters.files.cells import column_kind, kind_of, vector_in
from meanbit.adapters.files.columns import Columns, choose_columns, finished, plain
from meanbit.adapters.files.table import Entry, VectorTable, batched, id_text, spool
from meanbit.core.errors import InputError

Record = tuple[str, Any]

_COHERE_FLOATS = re.compile(r"(.*\.)?embeddings\.float_?")
_PLURAL = re.compile("embeddings|vectors", re.IGNORECASE)


class _Several(list[Any]):
    """One value for each of a record's vectors, as in the reply to a request with many inputs."""


def read_json_lines(path: Path, column: str | None) -> VectorTable:
    return _read(text.json_lines(path), column)


def read_json(path: Path, column: str | None) -> VectorTable:
    document = text.json_document(path)
    if isinstance(document, dict):
        document = _records_in(document)
    if not isinstance(document, list) or kind_of(document) == "list":
        document = [document]
    return _read(((f"record {i}", record) for i, record in enumerate(document, start=1)), column)


def _records_in(document: dict[str, Any]) -> Any:
    """The records of a JSON object, in whichever way a table was laid out in it."""
    match document:
        case {"columns": list(names), "data": list(rows)} if _all(list, rows):  # orient="split"
            index = document.get("index") or range(len(rows))
            return [
                {"index": label} | dict(zip(map(str, names), row, strict=True))
                for label, row in zip(index, rows, strict=True)
            ]
        case {"data": list(rows)}:
            return rows
    values = list(document.values())
    lists = {k: v for k, v in document.items() if isinstance(v, list | None)}
    named = [v for k, v in lists.items() if columns.speaks_of_vectors(k)]
    if matrix := next((v for v in named or values if isinstance(v, list) and _vectors(v)), None):
        # Lists side by side, as Chroma's get returns them.
        sides = {k: v for k, v in document.items() if isinstance(v, list) and len(v) == len(matrix)}
        return [dict(zip(sides, row, strict=True)) for row in zip(*sides.values(), strict=True)]
    if len(values) > 1 and _vectors(values):
        return [{"id": key, "vector": value} for key, value in document.items()]
    if not values or not _all(dict, values):
        return document
    tables = (each for each in values if len(each) > 1)
    if any(_vectors(list(each.values())) for each in tables):  # orient="columns", pandas' default
        return [
            {"index": label} | {name: cells.get(label) for name, cells in document.items()}
            for label in values[0]
        ]
    if not any("list" in map(kind_of, record.values()) for record in values):
        if len(values) > 1 and all(each.keys() == values[0].keys() for each in values):
            raise InputError("its rows cannot be told from its columns. Use orient='records'")
        return document
    return [{"index": label} | record for label, record in document.items()]


def _all(kind: type, values: object) -> bool:
    return isinstance(values, list) and all(isinstance(each, kind) for each in values)


def _vectors(values: list[Any]) -> bool:
    """Whether these are vectors. One that is missing is reported when its record is read."""
    present = [each for each in values[:100] if each is not None]
    return bool(present) and all(kind_of(each) == "list" for each in present)


def _fields(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """A record's values by dotted name, which reaches the vector in an embedding API's reply."""
    items = value if isinstance(value, list) else []
    if isinstance(value, dict) and value.get("type") == "Buffer" and _all(int, value.get("data")):
        yield name, bytes(value["data"])  # as Node.js writes bytes
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _fields(inner, f"{name}.{key}" if name else key)
    elif len(items) == 1 and (isinstance(items[0], dict) or _vectors(items)):
        yield from _fields(items[0], name)
    elif not name and items and isinstance(items[-1], list):
        raise InputError("its rows have no column names. Use orient='records'")
    elif items and isinstance(items[0], dict) and _all(dict, items):
        if _all(int, [item.get("index") for item in items]):
            items = sorted(items, key=lambda item: item["index"])
        parts = [dict(_fields(item, name)) for item in items]
        keys = dict.fromkeys(chain(*parts))
        if any(map(columns.speaks_of_vectors, keys)):
            yield from ((key, _Several(part.get(key) for part in parts)) for key in keys)
    # Under a name in the singular, a matrix is one document's tokens.
    elif _PLURAL.search(name) and _vectors(items[:1]):
        yield name, _Several(items)
    else:
        yield name or "vector", value


def survey(head: list[Any], column: str | None) -> tuple[list[str], Columns]:
    """The fields of the first records, and which hold the vector. Some records may have failed."""
    if not head:
        raise InputError("it is empty")
    seen = defaultdict[str, list[Any]](list)
    for name, value in chain.from_iterable(map(_fields, head)):
        if isinstance(value, _Several):
            value = value[0] if _vectors(value[:1]) else None
        seen[name].append(value)
    kinds = {name: column_kind(values) for name, values in seen.items()}
    # A null in place of an object says less than the fields that other records have there.
    parents = {name[:i] for name in kinds for i, mark in enumerate(name) if mark == "."}
    names = [name for name in kinds if name not in parents or kinds[name] == "list"]
    # Cohere's reply can hold each vector in several precisions.
    column = column or next(
        (n for n in names if _COHERE_FLOATS.fullmatch(n) and kinds[n] == "list"), None
    )
    return names, choose_columns(names, [kinds[name] for name in names], column)


def _read(records: Iterator[Record], column: str | None) -> VectorTable:
    head = list(islice(records, text.HEAD_ROWS))
    names, layout = survey([record for _, record in head], column)
    return finished(spool(batched(entries(chain(head, records), names, layout))), layout)


def entries(records: Iterator[Record], names: list[str], layout: Columns) -> Iterator[Entry]:
    dim, name = 0, names[layout.vector[0]]
    for where, record in records:
        fields = dict(_fields(record))
        values = [_field(fields, names[i], where) for i in layout.vector]
        values = [values] if values[1:] else values[0] if type(values[0]) is _Several else values
        label = None if layout.id is None else _field(fields, names[layout.id], where)
        for i, value in enumerate(values):
            vector = vector_in(value, name, dim, where, set())
            dim = len(vector)
            if isinstance(label, list) and len(label) == len(values):
                yield vector, id_text(label[i])
            else:
                yield vector, f"{id_text(label)}:{i}" if values[1:] and label is not None else label


def _field(fields: dict[str, Any], name: str, where: str) -> Any:
    value = fields.get(name)
    if value is None:
        value = next((v for key, v in fields.items() if plain(key) == plain(name)), None)
    if value is None:
        raise InputError(f"{where} has no {name!r}. Fill it in, or remove that record")
    return value
