"""Which columns hold the vector, and which the id."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from meanbit.adapters.files.cells import FEW_NUMBERS, Kind
from meanbit.adapters.files.table import Array, VectorTable
from meanbit.core.errors import InputError

VECTOR_NAMES = ("embedding", "embeddings", "vector", "vectors", "emb", "vec", "embed")
# In a batch API's reply, "id" is the request's, and "custom_id" the user's own.
_ID_NAMES = ("customid", "id", "ids", "docid", "documentid", "corpusid", "queryid", "qid")
_MORE_ID_NAMES = ("idoid", "pk", "key", "uuid", "pid")
_ID_SUFFIX = re.compile(r"(?i:[\W_]id)$|[a-z](Id|ID)$")
_ROW_NUMBER = re.compile(r"|index|idx|row|rowid|rownumber|no|unnamed\d+|(index)?level\d+")
_NUMBERED = re.compile(r"(.*?)(\d+)")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_NEVER_VECTORS = re.compile(r".*((?<!centro)ids|tokens|mask|shape)")
_SAMPLE_ROWS = 4096


@dataclass(frozen=True)
class Columns:
    """Positions of one list column or of many coordinate columns, and of the id."""

    vector: list[int]
    id: int | None
    # False when no name vouches for the columns, so that one of them may be an id.
    named: bool = True
    # False for a row index or a name such as user_id, which is the id only if it never repeats.
    surely_id: bool = True
    # True when the names are unlike coordinates', so that whole numbers are surely something else.
    fractions: bool = False


def plain(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


@lru_cache(maxsize=1024)
def speaks_of_vectors(name: str, words: int = 0) -> bool:
    """Whether a name, or its last few `words`, has a word such as "embedding"."""
    return any(word.lower() in VECTOR_NAMES for word in _WORD.findall(name)[-words:])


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
        f"the vectors could be any of {listed(names)}. Name one as `vector` (`column` for a reader)"
    )


def _claim(name: str, kind: Kind) -> int:
    """How plainly a field is the vector. Its name counts first, whether or not it can be read."""
    leaf = plain(name.rpartition(".")[2])
    if kind == "number" or _NEVER_VECTORS.fullmatch(leaf):
        return 0
    if leaf in VECTOR_NAMES:
        return 6 if "." in name else 7
    if speaks_of_vectors(name, words=1) or (kind == "list" and speaks_of_vectors(name)):
        return 4 + (leaf == "values")
    if kind == "opaque" and speaks_of_vectors(name):
        return 3
    return 1 + (leaf == "values") if kind == "list" else 0


def choose_columns(names: Sequence[str], kinds: Sequence[Kind], column: str | None) -> Columns:
    """Find the vectors in a table whose columns have names."""
    id_column = find_id(names)
    usual_id = id_column is not None and plain(names[id_column]) in _ID_NAMES
    free = [i for i, name in enumerate(names) if find_id([name]) is None or kinds[i] == "list"]
    numbers = [i for i in free if kinds[i] == "number"]
    choices = {names[i]: [i] for i in free if kinds[i] != "number"}
    claims = {name: _claim(name, kinds[i]) for name, (i,) in choices.items()}
    for prefix, family in _numbered_families(names, free).items():
        # A family with a damaged cell must fail on that cell, not lose the column.
        if any(kinds[i] == "number" for i in family):
            # A few such as top1 and top5 do not vie with a list.
            plausible = len(family) >= FEW_NUMBERS or names[family[0]].endswith("0")
            if plausible or not any(claims.values()) or column == prefix:
                choices[prefix], claims[prefix] = family, _claim(prefix, "list")
            claims.update({names[i]: 0 for i in family})
    if not (best := max(claims.values(), default=0)) and column is None:
        if len(numbers) < FEW_NUMBERS:
            raise InputError(
                f"no vectors among its columns ({listed(names)}). Save a column of lists, or call "
                "the coordinates dim0, dim1, ..."
            )
        return Columns(numbers, id_column, named=False, surely_id=usual_id, fractions=True)
    rivals = [name for name in choices if column is not None or claims[name] == best]
    chosen = rivals[choose_one(rivals, column, ())]
    vector = choices[chosen]
    if len(vector) > 1:
        _check_family(names, vector, [] if column else sorted(set(numbers) - set(vector)), chosen)
    elif (chosen.removesuffix("values") + "indices", "list") in zip(names, kinds, strict=True):
        raise InputError(f"{chosen!r} holds sparse vectors. Save dense ones")
    elif vector == [id_column]:
        id_column = None
    return Columns(vector, id_column, named=bool(chosen) or len(vector) == 1, surely_id=usual_id)


def _numbered_families(names: Sequence[str], columns: Sequence[int]) -> dict[str, list[int]]:
    """Group columns such as dim0, dim1, ... by prefix, each group in the order of its numbers."""
    groups: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for i in columns:
        if match := _NUMBERED.fullmatch(plain(names[i])[-64:]):
            groups[match[1]].append((int(match[2]), i))
    return {key: [i for _, i in sorted(group)] for key, group in groups.items() if len(group) > 1}


def _check_family(names: Sequence[str], family: list[int], others: list[int], prefix: str) -> None:
    numbers = [int(plain(names[i])[-64:].removeprefix(prefix)) for i in family]
    if numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        raise InputError(
            f"the columns {listed([names[i] for i in family])} repeat or skip a number. "
            "Export every coordinate once"
        )
    if len(others) >= len(family):
        raise InputError(
            f"the columns {listed([names[i] for i in others])} could be coordinates too. If they "
            f"are not, name the prefix {prefix!r} as `vector` (`column` for a reader)"
        )
    if names[family[0]] == "1" and family[0] > 1 and family[0] - 1 in others:
        raise InputError(
            f"the column {names[family[0] - 1]!r} before '1' could be coordinate 0. "
            "Call the coordinates dim0, dim1, ..."
        )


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
    ids = table.ids if layout.surely_id else None
    if ids is not None and ids.dtype != np.int64 and (gaps := (ids == "") | (ids == "\\N")).any():
        raise InputError(f"vector {gaps.argmax() + 1} has no id. Fill it in, or remove that row")
    if layout.named:
        return table
    way_out = "Call that column 'id' or remove it; or call the coordinates dim0, dim1, ..."
    refuse_counting_columns(table, way_out)
    sample = np.abs(table.vectors[:_SAMPLE_ROWS])
    sizes = sample.mean(axis=0, dtype=np.float64)
    # Other columns stand beside the coordinates, and a model's few large ones among them.
    odd = [i for i in (0, len(sizes) - 1) if sizes[i] > 20 * np.median(sizes) > 0]
    whole = (sample == np.rint(sample)).all(axis=0) & (sizes > 0)
    if odd := odd or np.flatnonzero(whole & layout.fractions).tolist():
        raise InputError(
            f"number {odd[0] + 1} of each vector ({table.vectors[0, odd[0]]:g}, ...) is more "
            f"like a count, a time or a price than a coordinate. {way_out}"
        )
    return table
