"""Array types, limits, and the checks that every entrance shares."""

from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from meanbit.core.errors import BadRow, InputError

Floats: TypeAlias = NDArray[np.float32]
Codes: TypeAlias = NDArray[np.uint8]
Ids: TypeAlias = NDArray[np.int64]
Metric: TypeAlias = Literal["cosine", "dot", "euclid"]
Scores: TypeAlias = Literal["original", "centred"]

MAX_DIM = 8192
MAX_K = 100_000
# Between these lengths, squares and products of vectors stay finite and non-zero in float32.
MAX_LENGTH = 1e15
MIN_LENGTH = 1e-15

_CHUNK_VALUES = 1 << 20


def refuses_zero(scores: Scores) -> bool:
    """A zero vector has no direction to centre. Under original scores its cosine is 0."""
    return scores == "centred"


def as_vectors(
    values: ArrayLike,
    dim: int | None = None,
    *,
    nonzero: bool = False,
    name: str = "vectors",
    first_row: int = 0,
) -> Floats:
    """Check `values` and return them as C-contiguous float32 (n, dim); a 1-d input is one row.

    The result may be the caller's own array, so it must not be written to. Errors count rows from
    `first_row`.
    """
    rows = as_matrix(values, dim, name=name)
    if rows.dtype != np.float32 or not rows.flags.c_contiguous:
        with np.errstate(over="ignore"):
            rows = np.ascontiguousarray(rows, np.float32)
    squares = np.einsum("ij,ij->i", rows, rows)
    least = MIN_LENGTH**2 if nonzero else 0.0
    # NaN fails every comparison, so one pass finds every kind of bad row.
    good = (squares >= least) & (squares <= MAX_LENGTH**2)
    if not good.all():
        row = int(good.argmin())
        raise BadRow(name, first_row + row, _fault(as_matrix(values, dim)[row]))
    return rows


def as_matrix(values: ArrayLike, dim: int | None = None, *, name: str = "vectors") -> NDArray[Any]:
    """Check type and shape. Values are read only to tell bytes of unknown width from bits."""
    try:
        rows = np.asarray(values)
        if rows.dtype == object and rows.ndim == 1:  # a pandas column of lists
            rows = np.array(rows.tolist())
    except ValueError as error:
        raise InputError(f"{name}: {_ragged(values)}. Give every row the same length") from error
    if rows.size == 0:
        raise InputError(f"{name}: the input is empty. Give at least one vector")
    if rows.dtype.kind == "b":
        raise InputError(f"{name}: these are bits. Give the embeddings that they were made from")
    if rows.dtype.kind not in "fiu":
        raise InputError(f"{name}: expected real numbers, got {rows.dtype}. Give a float array")
    if rows.ndim == 1:
        rows = rows[None]
    if rows.ndim != 2:
        raise InputError(f"{name}: expected shape (rows, dimensions), got {rows.shape}")
    width = rows.shape[1]
    if dim is None:
        check_dim(width)
        if rows.dtype.itemsize == 1:
            refuse_packed_bits(rows, name)
    elif width != dim:
        packed = width == -(-dim // 8) and (dim >= 64 or rows.dtype.itemsize == 1)
        advice = "Are these packed bits? Give the" if packed else "Use the same model's"
        raise InputError(
            f"{name}: row 0 has {width} dimensions, expected {dim}. {advice} float embeddings"
        )
    return rows


def for_kernel(array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """Contiguous and writable, since kernels compile anew for any other kind of array."""
    return np.require(array, dtype, ("C", "A", "W"))


def refuse_packed_bits(rows: NDArray[Any], name: str = "vectors") -> None:
    """Refuse a corpus of packed bits, as bytes or cast to floats.

    Their high bits vary as freely as their low ones. Counts and int8 embeddings crowd together.
    """
    some = rows[:256]
    if some.dtype.itemsize > 1 and (
        some.size < 256 or (some != np.rint(some)).any() or some.min() < -128 or some.max() > 255
    ):
        return
    # The top bit is left out, since signed bytes may have it flipped.
    ones = np.unpackbits((some.astype(np.int16) & 127).astype(np.uint8)).sum() / (7 * some.size)
    if_packed = np.sqrt(ones * (1 - ones) * sum(4**bit for bit in range(8)))
    if 0.84 * if_packed < some.std(dtype=np.float64) < 1.3 * if_packed:
        raise InputError(
            f"{name}: from row 0 on, the values are bytes in which every bit varies alike, so "
            "they look like packed bits. Give the embeddings that they were made from"
        )


def as_ids(values: ArrayLike, count: int | None = None, *, unique: bool = False) -> Ids:
    """Check ids and return them as int64 (n,)."""
    ids = np.atleast_1d(np.asarray(list(values) if isinstance(values, set) else values))
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(f"ids: expected a list of whole numbers, got {ids.dtype} {ids.shape}")
    if count is not None and len(ids) != count:
        raise InputError(f"ids: got {len(ids)} for {count} rows. Give one id for each row")
    checked = ids.astype(np.int64, copy=False)
    if len(ids) and checked.min() < 0:
        row = int(checked.argmin())
        raise InputError(f"ids: row {row} is {ids[row]}. Use ids from 0 to 2**63 - 1")
    if unique and len(ids) > 1 and not (checked[1:] > checked[:-1]).all():
        order = np.argsort(checked, kind="stable")
        repeats = order[1:][checked[order[1:]] == checked[order[:-1]]]
        if len(repeats):
            row = int(repeats.min())
            raise InputError(f"ids: row {row} is a duplicate of id {ids[row]}. Give each id once")
    return checked


def check_count(name: str, value: object, least: int, most: int) -> int:
    """Return `value` if it is a whole number within the limits."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise InputError(f"{name} must be a whole number, got {value!r}")
    if not least <= value <= most:
        raise InputError(f"{name} must be from {least:,} to {most:,}, got {value:,}")
    return int(value)


def check_dim(dim: object) -> int:
    return check_count("the dimension", dim, 1, MAX_DIM)


def check_k(k: object) -> int:
    return check_count("k", k, 1, MAX_K)


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def slices(count: int, size: int) -> Iterator[slice]:
    """`count` rows in runs of `size`."""
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def chunks(count: int, width: int) -> Iterator[slice]:
    """Slices of rows whose temporaries stay small, whatever the input's size."""
    return slices(count, max(256, _CHUNK_VALUES // width))


def _fault(row: NDArray[Any]) -> str:
    for label, found in (("NaN", np.isnan(row)), ("infinity", np.isinf(row))):
        if found.any():
            return f"has {label} in column {found.argmax()}. Embed it again, or leave it out"
    if np.abs(row.astype(np.float64)).max() > 1:
        return f"is longer than {MAX_LENGTH:g}, which overflows float32. Scale the vectors down"
    return "is a zero vector, which centred scores cannot place. Leave it out, or embed it again"


def _ragged(values: Any) -> str:
    widths = [np.size(np.asarray(row, dtype=object)) for row in values]
    for row, width in enumerate(widths):
        if width != widths[0]:
            return f"row {row} has {width} dimensions, but row 0 has {widths[0]}"
    return "the rows are not flat lists of numbers"
