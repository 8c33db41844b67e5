"""Which columns hold the vector, and which the id."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from meanbit.adapters.files.table import Array, VectorTable
from meanbit.core.errors import InputError

Kind = Literal["list", "number", "text"]

VECTOR_NAMES = ("embedding", "embeddings", "vector", "vectors", "emb", "vec", "values")
# In a batch API's reply, "id" is the request's, and "custom_id" the user's own.
_ID_NAMES = ("customid", "id", "ids", "docid", "documentid", "corpusid", "queryid", "qid")
_MORE_ID_NAMES = ("idoid", "pk", "key", "uuid", "pid")
_ID_SUFFIX = re.compile(r"(?i:[\W_]id)$|[a-z](Id|ID)$")
_ROW_NUMBER = re.compile(r"|index|idx|row|rowid|rownumber|no|unnamed\d+|(index)?level\d+")
_NUMBERED = re.compile(r"(.*?)(\d+)")
_SAMPLE_ROWS = 4096


@dataclass(frozen=True)
class Columns:
    """Positions of one list column or of many coordinate columns, and of the id."""

    vector: list[int]
    id: int | None
    is_list: bool = False
    # False when no name vouches for the columns, so that one of them may be an id.
    named: bool = True
    # False for a row index or a name such as user_id, which is the id only if it never repeats.
    surely_id: bool = True


def plain(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:8]) + (", ..." if len(names) > 8 else "")


def find_id(names: Sequence[str]) -> int | None:
    """The column that names each row: a usual name, else the only `*_id`, else a row index."""
    keys = [plain(name) for name in names]
    for wanted in _ID_NAMES + _MORE_ID_NAMES:
        if wanted in keys:
            return keys.index(wanted)
    suffixed = [i for i, name in enumerate(names) if _ID_SUFFIX.search(name)]
    if len(suffixed) == 1:
        return suffixed[0]
    return next((i for i, key in enumerate(keys) if _ROW_NUMBER.fullmatch(key)), None)


def choose_one(names: Sequence[str], column: str | None, usual: Sequence[str]) -> int:
    """Pick among columns that could each be the vectors."""
    if column in names:
        return names.index(column)
    if column is not None:
        matches = [i for i, name in enumerate(names) if plain(name) == plain(column)]
    elif len(names) == 1:
        return 0
    else:
        matches = [i for i, name in enumerate(names) if plain(name) in usual]
    if len(matches) == 1:
        return matches[0]
    if column is not None:
        raise InputError(f"it has no vectors called {column!r}, only {listed(names)}")
    raise InputError(
        f"the vectors could be any of {listed(names)}. Name one with --vector (column= in Python)"
    )


def choose_columns(names: Sequence[str], kinds: Sequence[Kind], column: str | None) -> Columns:
    """Find the vectors in a table whose columns have names."""
    layout = _choose_columns(names, kinds, column)
    usual = layout.id is not None and plain(names[layout.id]) in _ID_NAMES
    return replace(layout, surely_id=usual)


def _choose_columns(names: Sequence[str], kinds: Sequence[Kind], column: str | None) -> Columns:
    scalars = [i for i, kind in enumerate(kinds) if kind != "list"]
    found = find_id([names[i] for i in scalars])
    id_column = None if found is None else scalars[found]
    if lists := [i for i, kind in enumerate(kinds) if kind == "list"]:
        chosen = choose_one([names[i] for i in lists], column, VECTOR_NAMES)
        return Columns([lists[chosen]], id_column, is_list=True)

    free = [i for i in scalars if i != id_column and find_id([names[i]]) is None]
    families = _numbered_families(names, free)
    # A family with a damaged cell must fail on that cell, not lose the column.
    families = {k: v for k, v in families.items() if any(kinds[i] == "number" for i in v)}
    if families:
        prefix = list(families)[choose_one(list(families), column, VECTOR_NAMES)]
        others = [names[i] for i in free if kinds[i] == "number" and i not in families[prefix]]
        if column is None and len(families) == 1 and len(others) >= len(families[prefix]):
            raise InputError(
                f"the columns {listed(others)} could be coordinates too. If they are not, name "
                f"the prefix {prefix!r} with --vector (column= in Python)"
            )
        before = families[prefix][0] - 1
        starts_at_one = names[before + 1] == "1" and before > 0
        if starts_at_one and kinds[before] == "number" and before != id_column:
            raise InputError(
                f"the column {names[before]!r} before '1' could be coordinate 0. "
                "Call the coordinates dim0, dim1, ..."
            )
        return Columns(families[prefix], id_column, named=bool(prefix))
    numbers = [i for i in free if kinds[i] == "number"]
    if len(numbers) < 2 or column is not None:
        raise InputError(
            f"no vectors{f' called {column!r}' if column else ''} among its columns "
            f"({listed(names)}). Save a column of lists, or one column for each coordinate"
        )
    return Columns(numbers, id_column, named=False)


def _numbered_families(names: Sequence[str], columns: Sequence[int]) -> dict[str, list[int]]:
    """Group columns such as dim0, dim1, ... by prefix, each group in the order of its numbers."""
    groups: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for i in columns:
        if match := _NUMBERED.fullmatch(plain(names[i])[-64:]):
            groups[match[1]].append((int(match[2]), i))
    families = {}
    for prefix, members in groups.items():
        if len(members) < 2:
            continue
        numbers = sorted(number for number, _ in members)
        if numbers != list(range(numbers[0], numbers[0] + len(numbers))):
            raise InputError(
                f"the columns {listed([names[i] for _, i in members])} repeat or skip a number. "
                "Export every coordinate once"
            )
        families[prefix] = [i for _, i in sorted(members)]
    return families


def counting_columns(vectors: Array) -> list[int]:
    """Columns whose values look like ids, row numbers or labels, not like coordinates."""
    sample = np.asarray(vectors[:_SAMPLE_ROWS], dtype=np.float64)
    if len(sample) < 3 or sample.shape[1] < 2 or not np.isfinite(sample).all():
        return []
    varies = (sample != sample[0]).any(axis=0)
    whole = (sample == np.rint(sample)).all(axis=0) & varies
    if 2 * whole.sum() <= varies.sum():
        return [int(i) for i in np.flatnonzero(whole)]
    # Among whole-number coordinates, only a long rise gives an id away.
    return [0] if len(sample) >= 8 and whole[0] and (np.diff(sample[:, 0]) > 0).all() else []


def refuse_counting_columns(table: VectorTable, way_out: str) -> VectorTable:
    if found := counting_columns(table.vectors):
        first = ", ".join(f"{value:.0f}" for value in table.vectors[:3, found[0]])
        raise InputError(
            f"number {found[0] + 1} of each vector is always whole ({first}, ...), like an id or "
            f"a label and unlike a coordinate. {way_out}"
        )
    return table


def finished(table: VectorTable, layout: Columns) -> VectorTable:
    """The checks on a layout that need all of its values."""
    if table.ids is not None and not layout.surely_id and len(np.unique(table.ids)) < len(table):
        table = VectorTable(table.vectors)
    way_out = "Call that column 'id' or remove it; or call the coordinates dim0, dim1, ..."
    return table if layout.named else refuse_counting_columns(table, way_out)
