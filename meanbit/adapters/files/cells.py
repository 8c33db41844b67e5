"""What a cell of a table or a field of a record holds, and the vector in it."""

import re
from base64 import b64decode
from collections import Counter
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np

from meanbit.adapters.files.table import Array
from meanbit.adapters.files.text import number
from meanbit.core.checks import MAX_DIM
from meanbit.core.errors import InputError

# "opaque" is what could be a vector that is missing, or is in an unknown form.
Kind = Literal["list", "number", "text", "opaque"]

# Fewer numbers than this are more likely a record's prices and counts, or a hash.
FEW_NUMBERS = 8
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")
_HEX = re.compile(r"(?:\\+x|0x|x')?([0-9a-f]+)", re.IGNORECASE)
_OPAQUE = re.compile(r"$|\\N$|NULL$|[\[{]|[\w+/\\]{40}|b['\"]")


def _unpacked(blob: str | bytes) -> list[float] | None:
    """The little-endian float32 values in bytes, hex or base64."""
    try:
        if isinstance(blob, str):
            digits = _HEX.fullmatch(blob)
            blob = bytes.fromhex(digits[1]) if digits else b64decode(blob, validate=True)
        values = np.frombuffer(blob, "<f4")
    except ValueError:
        return None
    if len(values) < FEW_NUMBERS or not np.isfinite(values).all():
        return None
    # Read as float32, any other bytes give wildly unequal sizes, or zeros at every other place.
    sizes = np.sort(np.abs(values[values != 0]))
    alike = values[::2].any() and 1e-6 < sizes[-1] < min(1e6, 1e3 * float(sizes[len(sizes) // 3]))
    # Pairs of bfloat16 do pass for float32, but their low halves are then numbers too, not noise.
    exponents = (np.frombuffer(blob, "<u2").reshape(-1, 2) >> 7 & 255).astype(np.int16)
    halved = ((abs(np.diff(exponents)) < 12) & (exponents[:, :1] > 0)).mean() > 0.8
    return values.tolist() if (alike and not halved) or not sizes.size else None


def list_items(value: object) -> Sequence[Any] | None:
    """The items of a list, also as Python, NumPy, JSON or PostgreSQL prints or packs it."""
    if isinstance(value, list | tuple):
        return None if not value or isinstance(value[0], list | dict | tuple) else value
    if not isinstance(value, str):
        return _unpacked(value) if isinstance(value, bytes) else None
    cell = value.strip().strip("\"'")
    bracketed = cell[:1] + cell[-1:] in ("[]", "{}", "()")
    if bracketed:
        cell = _NUMPY_SCALAR.sub(r"\1", cell[1:-1]).replace("'", "").replace('"', "")
    elif "." not in cell:
        return _unpacked(cell)
    elif number(cell) is not None:
        return None
    items = cell.replace(",", " ").split()
    telling = items[: 3 if bracketed else 2 * MAX_DIM]
    return items if len(items) > 1 and all(number(i) is not None for i in telling) else None


def kind_of(value: object) -> Kind:
    if isinstance(value, Real):
        return "text" if isinstance(value, bool) else "number"
    # pandas writes NaN as null. Reading a vector with such gaps names the record.
    if (items := list_items(value)) and (items[0] is None or number(str(items[0])) is not None):
        return "opaque" if isinstance(items[-1], list | dict) else "list"
    return "text" if isinstance(value, str) and not _OPAQUE.match(value) else "opaque"


def column_kind(values: Iterable[object]) -> Kind:
    """What most of a column holds. Its other cells are reported when they are read."""
    counts = Counter(map(kind_of, values))
    return max(counts, key=lambda kind: (kind != "opaque", counts[kind]), default="opaque")


def vector_in(value: Any, name: str, dim: int, where: str, marks: set[str]) -> Array:
    """One vector, as wide as `dim` unless that is 0. `marks` gathers a file's decimal marks."""
    items = list_items(value)
    if items is None:
        raise InputError(
            f"{where} has no vector in {name!r}, but {str(value)[:40]!r}. Remove rows that were "
            "not embedded. Save lists of numbers, or float32 as bytes, hex or base64"
        )
    if "..." in items:
        raise InputError(
            f"the vector on {where} was cut short with '...' when it was saved. "
            "Export lists (array.tolist()), or use .parquet or .npy"
        )
    if dim and len(items) != dim:
        raise InputError(f"{where} has {len(items)} numbers, and the first vector has {dim}")
    types = set(map(type, items))
    if types <= {int, float}:
        return np.array(items, dtype=np.float64)
    items = items if types == {str} else [str(item) for item in items]
    joined = "".join(items)
    marks.update(mark for mark in ".," if mark in joined)
    if len(marks) > 1:
        raise InputError(
            f"by {where}, numbers hold both '.' and ','. Export without thousands separators"
        )
    try:
        return np.fromiter(map(float, items), np.float64, len(items))
    except ValueError:
        values = [number(item) for item in items]
    if None in values:
        position = values.index(None)
        raise InputError(
            f"coordinate {position + 1} on {where} is {items[position][:40]!r}, not a number"
        )
    return np.array(values)
