"""What every reader of vectors returns, and the temporary file that keeps memory bounded."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanbit.core.arrays.pages import release_pages
from meanbit.core.checks import MAX_DIM, slices
from meanbit.core.errors import InputError

Array = NDArray[Any]
Batch = tuple[Array, Sequence[object] | None]
Entry = tuple[Array, object]  # one vector, and its id or None

_BATCH_ROWS = 256
_MAPPED_ROWS = 128
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_INTEGER_AS_FLOAT = re.compile(r"\d+\.0|\d\.\d{18}e\+\d\d")  # by pandas, and by np.savetxt


@dataclass(frozen=True)
class VectorTable:
    """Mapped `vectors` (n, d), whose values are unchecked, and their `ids` if the file has any.

    `ids` are int64 when every one is a plain integer, and strings otherwise.
    """

    vectors: Array
    ids: Array | None = None

    def __post_init__(self) -> None:
        if self.vectors.size == 0:
            raise InputError("it holds no vectors")
        check_width(self.vectors.shape[1])
        if self.ids is not None and self.ids.shape != (len(self),):
            raise InputError(f"it holds {len(self)} vectors but {self.ids.size} ids")

    def __len__(self) -> int:
        return len(self.vectors)

    def take(self, rows: Array) -> Array:
        """A copy of these rows. The file's pages are then let go, so that memory stays flat."""
        taken = np.empty((len(rows), self.vectors.shape[1]), self.vectors.dtype)
        for part in slices(len(rows), _MAPPED_ROWS):
            taken[part] = self.vectors[rows[part]]
            release_pages(self.vectors)
        return taken

    def labels(self) -> list[str]:
        """The ids as judgements spell them; row numbers if the file has no ids."""
        return [str(label) for label in (range(len(self)) if self.ids is None else self.ids)]


def check_width(width: int) -> None:
    if width > MAX_DIM:
        raise InputError(
            f"its rows are over the limit of {MAX_DIM} numbers. Save one vector to a row"
        )


def id_text(value: object) -> str:
    """Spell an id. Tables with a missing value turn the integer 7 into 7.0."""
    if isinstance(value, str) and _INTEGER_AS_FLOAT.fullmatch(value):
        value = float(value)
    if isinstance(value, float) and value.is_integer():
        if abs(value) > 2**53:
            raise InputError(f"the id {value} has lost digits. Export ids as integers or text")
        value = int(value)
    return value.decode() if isinstance(value, bytes) else str(value).strip()


def typed_ids(values: Iterable[object]) -> Array:
    texts = ["" if value is None or value != value else id_text(value) for value in values]
    if all(_PLAIN_INTEGER.fullmatch(text) and abs(int(text)) < 2**63 for text in texts):
        return np.array([int(text) for text in texts], dtype=np.int64)
    return np.array(texts, dtype=np.dtypes.StringDType())


def batched(entries: Iterator[Entry]) -> Iterator[Batch]:
    for first in entries:
        check_width(len(first[0]))
        vectors, ids = zip(first, *islice(entries, _BATCH_ROWS), strict=True)
        yield np.stack(vectors), None if ids[0] is None else ids


def spool(batches: Iterable[Batch]) -> VectorTable:
    """Write batches of equal width to a temporary file, and map it."""
    shape, id_parts = (0, 0), []
    with tempfile.TemporaryFile() as file:
        for vectors, ids in batches:
            check_width(vectors.shape[1])
            # Too large for float32 becomes infinity, which the reader's check names by row.
            with np.errstate(over="ignore"):
                file.write(vectors.astype(np.float32, order="C").data)
            shape = (shape[0] + len(vectors), vectors.shape[1])
            if ids is not None:
                id_parts.append(typed_ids(ids))
        if 0 in shape:
            raise InputError("it holds no vectors")
        file.flush()
        mapped = np.memmap(file, dtype=np.float32, mode="r", shape=shape)
    if any(part.dtype != np.int64 for part in id_parts):
        id_parts = [part.astype(np.dtypes.StringDType()) for part in id_parts]
    return VectorTable(mapped, np.concatenate(id_parts) if id_parts else None)
