"""Vectors from Parquet, one batch of rows at a time."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from meanbit.adapters.files.columns import Columns, find_id, finished
from meanbit.adapters.files.records import entries, survey
from meanbit.adapters.files.table import Array, Batch, VectorTable, batched, spool
from meanbit.adapters.files.text import HEAD_ROWS
from meanbit.core.checks import as_matrix
from meanbit.core.errors import InputError, require

_BATCH_ROWS = 1024


def open_parquet(path: Path) -> Any:
    parquet = require("pyarrow.parquet", extra="files")
    return parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)


def _records(file: Any, names: list[str]) -> Iterator[Any]:
    for batch in file.iter_batches(HEAD_ROWS, columns=names):
        yield from batch.to_pylist()


def read_parquet(path: Path, column: str | None) -> VectorTable:
    types = require("pyarrow.types", extra="files")
    with open_parquet(path) as file:
        schema = file.schema_arrow
        # Not every time has a Python value, and none is a vector.
        kept = (f for f in schema if not types.is_temporal(f.type) or find_id([f.name]) == 0)
        fields = {field.name: field.type for field in kept}
        names, layout = survey(list(islice(_records(file, [*fields]), HEAD_ROWS)), column)
        items = [getattr(t := fields.get(names[i]), "value_type", t) for i in layout.vector]
        numeric = all(
            t is not None and (types.is_floating(t) or types.is_integer(t)) for t in items
        )
        if numeric and (layout.id is None or names[layout.id] in fields):
            table = spool(_batches(file, names, layout))
        else:
            records = ((f"row {i}", r) for i, r in enumerate(_records(file, [*fields])))
            table = spool(batched(entries(records, names, layout)))
    if table.ids is None:
        table = VectorTable(table.vectors, _range_index(schema, len(table)))
    return finished(table, layout)


def _range_index(schema: Any, count: int) -> Array | None:
    """pandas keeps an evenly spaced index, such as a slice's, in the metadata and not a column."""
    match (schema.pandas_metadata or {}).get("index_columns"):
        case [{"kind": "range", "start": int(start), "stop": int(stop), "step": int(step)}]:
            if (start, step) != (0, 1) and len(range(start, stop, step)) == count:
                return np.arange(start, stop, step)
    return None


def _batches(file: Any, names: list[str], layout: Columns) -> Iterator[Batch]:
    wanted = [names[i] for i in layout.vector]
    id_name = None if layout.id is None else names[layout.id]
    start = dim = 0
    for batch in file.iter_batches(_BATCH_ROWS, columns=wanted + [id_name] * (id_name is not None)):
        if len(wanted) == 1:
            vectors = _stack(batch.column(wanted[0]), start, dim)
        else:
            vectors = np.column_stack(
                [batch.column(name).to_numpy(zero_copy_only=False) for name in wanted]
            )
        as_matrix(vectors, dim or None)  # refuses packed bits, while their type is still known
        start, dim = start + len(vectors), vectors.shape[1]
        yield vectors, None if id_name is None else batch.column(id_name).to_pylist()


def _stack(lists: Any, start: int, dim: int) -> Array:
    lengths = require("pyarrow.compute", extra="files").list_value_length(lists)
    lengths = lengths.fill_null(0).to_numpy()
    dim = dim or int(lengths.max())
    if (odd := np.flatnonzero((lengths != dim) | (lengths == 0))).size:
        raise InputError(
            f"row {start + odd[0]} has {lengths[odd[0]]} numbers, and others have {dim}. "
            "Remove rows that were not embedded"
        )
    return np.asarray(lists.flatten().to_numpy(zero_copy_only=False)).reshape(-1, dim)
