"""Vectors from CSV and other delimited text."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from operator import itemgetter
from pathlib import Path

import numpy as np

from meanbit.adapters.files import text
from meanbit.adapters.files.columns import (
    Columns,
    Kind,
    choose_columns,
    counting_columns,
    finished,
)
from meanbit.adapters.files.table import BATCH_VALUES, Array, Batch, VectorTable, check_width, spool
from meanbit.adapters.files.text import Row, number
from meanbit.core.checks import MAX_DIM
from meanbit.core.errors import InputError

_NUMPY_SCALAR = re.compile(r"np\.float\d+\(([^()]*)\)")
_WHOLE = re.compile(r"[+-]?\d+")


def list_items(cell: str) -> list[str] | None:
    """The items of a list in one cell, as Python, NumPy, JSON or PostgreSQL writes it."""
    cell = cell.strip()
    bracketed = cell[:1] + cell[-1:] in ("[]", "{}", "()")
    if bracketed:
        cell = _NUMPY_SCALAR.sub(r"\1", cell[1:-1])
    elif number(cell) is not None or "." not in cell:
        return None
    items = cell.replace(",", " ").split()
    telling = items[: 3 if bracketed else 2 * MAX_DIM]
    return items if len(items) > 1 and all(number(i) is not None for i in telling) else None


def _kind(cell: str) -> Kind:
    if number(cell) is not None:
        return "number"
    return "list" if list_items(cell) else "text"


def _numbers_in(cells: list[str]) -> int:
    """How many numbers a row holds. A list counts one short, so that real columns win a tie."""
    return sum(
        1 if number(cell) is not None else len(list_items(cell) or " ") - 1 for cell in cells
    )


def read_delimited(path: Path, column: str | None) -> VectorTable:
    separator, head = text.find_separator(path, _numbers_in)
    check_width(max(len(cells) for _, cells in head) // 2)  # leaves room for other columns
    header, data = _split_head(head)
    width = Counter(len(cells) for _, cells in data).most_common(1)[0][0]
    sample = [cells for _, cells in data if len(cells) == width]
    used = [i for i in range(width) if any(cells[i] for cells in sample)]
    kinds = [
        Counter(_kind(cells[i]) for cells in sample if cells[i]).most_common(1)[0][0] for i in used
    ]
    if header is None:
        layout = _columns_without_names(sample, used, kinds, column)
    else:
        # R leaves the column of row names out of the header.
        names = [""] * (len(header) == width - 1 and bool(sample[0][-1])) + header
        if len(names) <= used[-1] or any(names[width:]):
            raise InputError(
                f"the header has {len(header)} columns, but line {data[0][0]} has {width}"
            )
        # A named column that is empty so far may be a coordinate, which must not be dropped.
        kind_of = dict(zip(used, kinds, strict=True))
        used = [i for i in range(min(width, len(names))) if i in kind_of or names[i]]
        kinds = [kind_of.get(i, "text") for i in used]
        layout = choose_columns([names[i] for i in used], kinds, column)
    layout = replace(
        layout,
        vector=[used[i] for i in layout.vector],
        id=None if layout.id is None else used[layout.id],
    )
    body = (
        (line, cells)
        for line, cells in text.rows(path, separator)
        if line >= data[0][0] and not _repeats(header, cells)
    )
    table = spool(_batches(body, layout, width))
    return finished(table, layout)


def _repeats(header: list[str] | None, cells: list[str]) -> bool:
    """Files that were joined end to end repeat their header."""
    if header is None or cells[-1].strip() != header[-1]:
        return False
    return [cell.strip() for cell in cells] == header


def _is_numbering(cells: list[str], typical: int) -> bool:
    """Whether a row holds 0, 1, 2, ..., the names that pandas gives to an array's columns."""
    numbers = [value for value in map(number, cells) if value is not None]
    if len(numbers) < max(2, typical // 2):
        return False
    return any(numbers == list(range(start, start + len(numbers))) for start in (0, 1))


def _split_head(head: list[Row]) -> tuple[list[str] | None, list[Row]]:
    """Tell the header, if any, from the titles above it and the data below."""
    counts = [_numbers_in(cells) for _, cells in head]
    typical = max(counts)
    if typical == 0:
        raise InputError("its first rows hold no numbers")
    first = next(i for i, count in enumerate(counts) if count > 1 or count == typical)
    cells = head[first][1]
    if _is_numbering(cells, typical):
        if len(head) == first + 1:
            raise InputError("it holds a header and no vectors")
        if typical < 4 and all(_WHOLE.fullmatch(cell) for cell in cells + head[first + 1][1]):
            raise InputError(
                f"line {head[first][0]} could be a header or a vector. "
                "Add a header such as dim0, dim1, ..."
            )
        names = [cell if number(cell) is None else f"{number(cell):.0f}" for cell in cells]
        return names, head[first + 1 :]
    above = head[first - 1][1] if first else []
    if sum(map(bool, above)) > 1 or len(above) == len(cells) == 1:
        if counts[first - 1]:
            raise InputError(f"line {head[first - 1][0]} is neither a header nor a whole vector")
        if abs(len(above) - len(cells)) <= 1 or len(above) > 8:
            return [above[0].lstrip("# "), *above[1:]], head[first:]
    return None, head[first:]


def _columns_without_names(
    sample: list[list[str]], used: list[int], kinds: list[Kind], column: str | None
) -> Columns:
    if column is not None:
        raise InputError(f"it has no header, so no column is called {column!r}")
    if kinds.count("list") > 1:
        raise InputError("several columns hold lists. Add a header that calls one 'embedding'")
    if "list" in kinds:
        return Columns([kinds.index("list")], None if kinds[0] == "list" else 0, is_list=True)
    numbers = [i for i, kind in enumerate(kinds) if kind == "number"]
    if len(numbers) < 2:
        raise InputError("it has no rows of two or more numbers. Save one vector to a row")
    # Text between coordinates is damage, and is reported when its cell is read.
    vector = list(range(numbers[0], numbers[-1] + 1))
    values = np.array([[number(cells[used[i]]) or 0 for i in vector] for cells in sample])
    if len(values) < 3:
        if values[0, 0].is_integer() and not any(map(float.is_integer, values[0, 1:])):
            raise InputError(
                f"its first number, {values[0, 0]:.0f}, could be an id or a coordinate. "
                "Add a header such as id, dim0, dim1, ..."
            )
    elif (
        numbers[0] == 0 and 0 in counting_columns(values) and len(set(values[:, 0])) == len(values)
    ):
        return Columns(vector[1:], 0, named=False)
    return Columns(vector, 0 if numbers[0] else None, named=False)


def _batches(body: Iterator[Row], layout: Columns, width: int) -> Iterator[Batch]:
    coordinates = itemgetter(*layout.vector)
    last = max(*layout.vector, layout.id or 0)
    dim, marks = 0, set[str]()
    while batch := list(islice(body, BATCH_VALUES // dim + 1 if dim else 1)):
        vectors = []
        for line, cells in batch:
            if len(cells) <= last or any(cell.strip() for cell in cells[width:]):
                raise InputError(f"line {line} has {len(cells)} columns, and others have {width}")
            items = list_items(coordinates(cells)) if layout.is_list else coordinates(cells)
            if items is None:
                raise InputError(f"line {line} has no vector. Remove rows that were not embedded")
            dim = dim or len(items)
            check_width(dim)
            vectors.append(parse_numbers(items, dim, f"line {line}", marks))
        yield np.stack(vectors), None if layout.id is None else [_id(r, layout.id) for r in batch]


def _id(row: Row, position: int) -> object:
    line, cell = row[0], row[1][position].strip()
    if cell.casefold() in ("total", "sum"):
        raise InputError(f"line {line} is called {cell!r}. Remove totals, or give it another id")
    if re.fullmatch(r"\d[.,]\d{1,5}E\+\d\d", cell):
        raise InputError(f"the id {cell} on line {line} has lost digits. Export ids as text")
    return cell


def parse_numbers(items: Sequence[str], dim: int, where: str, marks: set[str]) -> Array:
    """One vector. `marks` gathers the decimal marks seen, since a file must keep to one."""
    if "..." in items:
        raise InputError(
            f"the vector on {where} was cut short with '...' when it was saved. "
            "Export lists (array.tolist()), or use .parquet or .npy"
        )
    if len(items) != dim:
        raise InputError(f"{where} has {len(items)} numbers, and the first vector has {dim}")
    joined = "".join(items)
    marks.update(mark for mark in ".," if mark in joined)
    if len(marks) > 1:
        raise InputError(
            f"by {where}, numbers hold both '.' and ','. Export without thousands separators"
        )
    if "," not in marks:
        try:
            return np.fromiter(map(float, items), np.float64, dim)
        except ValueError:
            pass
    values = [number(item) for item in items]
    if None in values:
        position = values.index(None)
        raise InputError(
            f"coordinate {position + 1} on {where} is {items[position][:40]!r}, not a number"
        )
    return np.array(values)
