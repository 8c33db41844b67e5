"""Vectors from JSON Lines and JSON."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from meanbit.adapters.files import text
from meanbit.adapters.files.columns import (
    Columns,
    Kind,
    choose_columns,
    finished,
    plain,
)
from meanbit.adapters.files.delimited import list_items, parse_numbers
from meanbit.adapters.files.table import BATCH_VALUES, Array, Batch, VectorTable, spool
from meanbit.core.errors import InputError

Record = tuple[str, Any]


def read_json_lines(path: Path, column: str | None) -> VectorTable:
    return _read(text.json_lines(path), column)


def read_json(path: Path, column: str | None) -> VectorTable:
    document = text.json_document(path)
    if isinstance(document, dict):
        document = _records_in(document)
    if not isinstance(document, list) or _kind(document) == "list":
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
    if matrix := next((each for each in values if isinstance(each, list) and _vectors(each)), None):
        # Lists side by side, as Chroma's get returns them.
        columns = {
            k: v for k, v in document.items() if isinstance(v, list) and len(v) == len(matrix)
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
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
    if not any("list" in map(_kind, record.values()) for record in values):
        if len(values) > 1 and all(each.keys() == values[0].keys() for each in values):
            raise InputError("its rows cannot be told from its columns. Use orient='records'")
        return document
    return [{"index": label} | record for label, record in document.items()]


def _all(kind: type, values: list[Any]) -> bool:
    return all(isinstance(each, kind) for each in values)


def _vectors(values: list[Any]) -> bool:
    """Whether these are vectors. One that is missing is reported when its record is read."""
    present = [each for each in values[:100] if each is not None]
    return bool(present) and all(_kind(each) == "list" for each in present)


def _kind(value: object) -> Kind:
    if isinstance(value, str):
        return "list" if list_items(value) else "text"
    if isinstance(value, list) and len(value) > 1 and isinstance(value[-1], float | None):
        # A vector with gaps, as pandas writes NaN: reading it names the record.
        return "text" if isinstance(value[0], list | dict) else "list"
    if isinstance(value, list) and value and isinstance(value[0], int | float | str):
        if isinstance(value[-1], list | dict):
            return "text"
        return "text" if text.number(str(value[0])) is None else "list"
    return "number" if type(value) in (int, float) else "text"


def _fields(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """A record's values by dotted name, which reaches the vector in an embedding API's reply."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict | list):
        yield from _fields(value[0], name)
    elif not name and isinstance(value, list) and value and isinstance(value[-1], list):
        raise InputError("its rows have no column names. Use orient='records'")
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _fields(inner, f"{name}.{key}" if name else key)
    else:
        yield name or "vector", value


def _read(records: Iterator[Record], column: str | None) -> VectorTable:
    first = next(records, None)
    if first is None:
        raise InputError("it is empty")
    fields = dict(_fields(first[1]))
    names = list(fields)
    layout = choose_columns(names, [_kind(value) for value in fields.values()], column)
    table = spool(_batches(chain([first], records), names, layout))
    return finished(table, layout)


def _batches(records: Iterator[Record], names: list[str], layout: Columns) -> Iterator[Batch]:
    dim = 0
    while batch := list(islice(records, BATCH_VALUES // dim + 1 if dim else 1)):
        vectors, ids = [], []
        for where, record in batch:
            fields = dict(_fields(record))
            values = [_field(fields, names[i], where) for i in layout.vector]
            vectors.append(_vector(values[0] if layout.is_list else values, dim, where))
            dim = len(vectors[0])
            if layout.id is not None:
                ids.append(_field(fields, names[layout.id], where))
        yield np.stack(vectors), None if layout.id is None else ids


def _field(fields: dict[str, Any], name: str, where: str) -> Any:
    value = fields.get(name)
    if value is None:
        value = next((v for key, v in fields.items() if plain(key) == plain(name)), None)
    if value is None:
        raise InputError(f"{where} has no {name!r}. Fill it in, or remove that record")
    return value


def _vector(value: Any, dim: int, where: str) -> Array:
    items = list_items(value) if isinstance(value, str) else value
    if not isinstance(items, list) or not items:
        raise InputError(f"{where} has no vector. Remove records that were not embedded")
    if len(items) == (dim or len(items)) and set(map(type, items)) <= {int, float}:
        return np.array(items, dtype=np.float64)
    return parse_numbers([str(item) for item in items], dim or len(items), where, set())
