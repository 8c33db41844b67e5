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
    """A list of vectors or records, such a list under `data`, or a map from id to vector."""
    document = text.json_document(path)
    if isinstance(document, dict):
        if isinstance(document.get("data"), list):
            document = document["data"]
        elif len(document) > 1 and all(_kind(value) == "list" for value in document.values()):
            document = [{"id": key, "vector": value} for key, value in document.items()]
    if not isinstance(document, list) or _kind(document) == "list":
        document = [document]
    return _read(((f"record {i}", record) for i, record in enumerate(document, start=1)), column)


def _kind(value: object) -> Kind:
    if isinstance(value, str):
        return "list" if list_items(value) else "text"
    if isinstance(value, list) and value and isinstance(value[0], int | float | str):
        return "text" if text.number(str(value[0])) is None else "list"
    return "number" if type(value) in (int, float) else "text"


def _fields(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """A record's values by dotted name, which reaches the vector in an embedding API's reply."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict | list):
        yield from _fields(value[0], name)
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
