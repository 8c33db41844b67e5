"""Vectors from CSV and other delimited text."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from pathlib import Path

import numpy as np

from meanbit.adapters.files import columns, text
from meanbit.adapters.files.cells import FEW_NUMBERS, Kind, column_kind, list_items, vector_in
from meanbit.adapters.files.columns import Columns, choose_columns, finished
from meanbit.adapters.files.table import Entry, VectorTable, batched, check_width, spool
from meanbit.adapters.files.text import Row, number
from meanbit.core.errors import InputError

_WHOLE = re.compile(r"[+-]?\d+")
_NULL = re.compile(r"|\\N|null|none|nan|n/?a|\[\]|\{\}", re.IGNORECASE)
_ENDS_IN_COORDINATE = re.compile(r"[,;|\[{(] ?-?\d*\.\d+(e[-+]?\d+)?$")


def _cell_value(cell: str) -> object:
    return cell if (value := number(cell)) is None else value


def _names_vectors(cell: str) -> bool:
    return re.fullmatch(r"[\w.]+", cell) is not None and columns.speaks_of_vectors(cell)


def _numbers_in(cells: list[str]) -> int:
    """How many numbers a row holds. A list counts one short, so that real columns win a tie."""
    return sum(
        1 if number(cell) is not None else len(list_items(cell) or " ") - 1 for cell in cells
    )


def read_delimited(path: Path, column: str | None) -> VectorTable:
    separator, head = text.find_separator(path, _numbers_in, _names_vectors)
    check_width(max(len(cells) for _, cells in head) // 2)  # leaves room for other columns
    header, data = _split_head(head)
    width = Counter(len(cells) for _, cells in data).most_common(1)[0][0]
    sample = [cells for _, cells in data if len(cells) == width]
    used = [i for i in range(width) if any(cells[i] for cells in sample)]
    kinds = [column_kind(_cell_value(cells[i]) for cells in sample if cells[i]) for i in used]
    names = [f"column {i + 1}" for i in range(width)]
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
        filled = dict(zip(used, kinds, strict=True))
        used = [i for i in range(min(width, len(names))) if i in filled or names[i]]
        kinds = [filled.get(i, "opaque") for i in used]
        layout = choose_columns([names[i] for i in used], kinds, column)
    layout = replace(
        layout,
        vector=[used[i] for i in layout.vector],
        id=None if layout.id is None else used[layout.id],
    )
    name = names[layout.vector[0]]
    if _NULL.fullmatch(name):  # what seemed the header is a row
        raise InputError(f"the row above line {data[0][0]} has no vector. Remove it")
    names_end = max((n for n, _ in head if n < data[0][0]), default=0)
    rows = text.rows(path, separator, _numbers_in, width)
    # Files that were joined end to end repeat their header.
    body = ((line, cells) for line, cells in rows if line > names_end and cells != header)
    return finished(spool(batched(_entries(body, layout, name, width))), layout)


def _entries(rows: Iterator[Row], layout: Columns, name: str, width: int) -> Iterator[Entry]:
    last, gap = max(*layout.vector, layout.id or 0), 0
    dim, marks, pick = 0, set[str](), itemgetter(*layout.vector)
    for line, cells in rows:
        if not any(cells):
            gap = line if max(len(cells), 1) == width else gap
        elif gap and layout.id is None:
            raise InputError(
                f"line {gap} is empty. If a vector is missing there, later rows would get the "
                "wrong numbers. Remove that line, or add an id column"
            )
        elif len(cells) <= last or (len(cells) > width and any(cells[last + 1 :])):
            raise InputError(
                f"line {line} has {len(cells)} columns, and others have {width}. "
                "If a text holds the separator or a line break, export with quotes"
            )
        else:
            value = pick(cells)
            vector = vector_in(value, name, dim, f"line {line}", marks)
            dim = len(vector)
            yield vector, None if layout.id is None else _id(line, cells[layout.id])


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
        if len(head) > 1 and any(map(columns.speaks_of_vectors, head[0][1])):
            return head[0][1], head[1:]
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
    for i, (_, names) in reversed(list(enumerate(head[:first]))):
        # Rows with no vector may follow such a header, and must not pass for one.
        filled = [name for name in names if name]
        if not counts[i] and len(filled) > 1 and columns.find_id(filled) is not None:
            if len(names) == len(cells):
                return [names[0].lstrip("# "), *names[1:]], head[i + 1 :]
            if len(names) + 1 < len(cells) and columns.speaks_of_vectors(names[-1], words=1):
                spread = [f"{names[-1]}{n}" for n in range(len(cells) - len(names) + 1)]
                return names[:-1] + spread, head[i + 1 :]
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
    numbers = [i for i, kind in enumerate(kinds) if kind == "number"]
    if "list" in kinds:
        at = kinds.index("list")
        if len(numbers) <= max(FEW_NUMBERS, *(_numbers_in([cells[used[at]]]) for cells in sample)):
            return Columns([at], 0 if at else None)
    alone = len(kinds) <= len(numbers) + 1 and "opaque" not in kinds
    if len(numbers) < (2 if alone else FEW_NUMBERS):
        raise InputError("no column holds vectors. Add a header that calls one 'embedding'")
    if numbers[0] and _ENDS_IN_COORDINATE.search(cell := sample[0][used[numbers[0] - 1]]):
        raise InputError(f"{cell[-40:]!r} may end in a coordinate. Keep to one separator")
    # Text between coordinates is damage, and is reported when its cell is read.
    vector = list(range(numbers[0], numbers[-1] + 1))
    values = np.array([[number(cells[used[i]]) or 0 for i in vector] for cells in sample])
    distinct = len(set(values[:, 0])) == len(values)
    if len(values) < 3:
        if values[0, 0].is_integer() and not any(map(float.is_integer, values[0, 1:])):
            raise InputError(
                f"its first number, {values[0, 0]:.0f}, could be an id or a coordinate. "
                "Add a header such as id, dim0, dim1, ..."
            )
    elif numbers[0] == 0 and distinct and 0 in columns.counting_columns(values):
        return Columns(vector[1:], 0, named=False)
    return Columns(vector, 0 if numbers[0] else None, named=False)


def _id(line: int, cell: str) -> str:
    if cell.casefold() in ("total", "sum"):
        raise InputError(f"line {line} is called {cell!r}. Remove totals, or give it another id")
    if re.fullmatch(r"\d[.,]\d{1,5}E\+\d\d", cell):
        raise InputError(f"the id {cell} on line {line} has lost digits. Export ids as text")
    return cell
