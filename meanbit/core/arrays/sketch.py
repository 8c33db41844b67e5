"""Whether vectors are the same, when some stores round them a little on the way in and out.

Nothing here goes by a row's length alone, since one large column would then hide all the others.
"""

import hashlib
import zlib
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from meanbit.core.arrays.exact import lengths
from meanbit.core.checks import Floats

SKETCH = np.dtype([("linear", "<f4", 4), ("relative", "<f4", 3), ("checksum", "<u4")])
SHORT_SKETCH_BYTES = SKETCH["linear"].itemsize
"""Baselines of version 1 hold only this much of a sketch."""

# A few float32 roundings.
_SKETCH_TOLERANCE = 5e-6


def close_rows(
    left: Floats, right: Floats, tolerance: float = 0.0, noise: float | Floats = 0.0
) -> NDArray[np.bool_]:
    """Which rows agree in every coordinate.

    Each may be off by `tolerance` times its own size, plus `noise` times the row's length.
    """
    same: NDArray[np.bool_] = (left == right).all(1)
    left, right = left[~same], right[~same]
    with np.errstate(all="ignore"):
        reach = tolerance * np.abs(left) + noise * lengths(left)
        same[~same] = (np.abs(left - right) <= reach).all(1)
    return same


def sketches(vectors: Floats) -> list[bytes]:
    """For each row: its length and projections, which survive rounding, and then a checksum."""
    rows, directions = np.ascontiguousarray(vectors, "<f4"), _directions(vectors.shape[1])
    wide, sizes = rows.astype(np.float64), np.sort(np.abs(rows), axis=1)
    made = np.empty(len(rows), SKETCH)
    with np.errstate(all="ignore"):
        made["linear"] = np.hstack([lengths(wide), wide @ directions])
        # On this scale a coordinate counts by its relative change, however large it is.
        relative = np.arcsinh(wide / np.maximum(sizes[:, rows.shape[1] // 2, None], 1e-30))
        made["relative"] = relative @ directions / rows.shape[1] ** 0.5
    made["checksum"] = [zlib.crc32(row) for row in rows]
    return [row.tobytes() for row in made]


def same_sketch(saved: bytes, now: bytes, *, exact: bool) -> bool:
    """Unless the store is `exact`, a coordinate may move by about a ten-thousandth of itself."""
    if now.startswith(saved) or exact:
        return now.startswith(saved)
    before, after = (np.frombuffer(each, "<f4")[: min(7, len(saved) // 4)] for each in (saved, now))
    scale = np.concatenate([np.full(4, before[0]), np.maximum(1, np.abs(before[4:]))])
    return bool((np.abs(before - after) <= _SKETCH_TOLERANCE * scale).all())


@lru_cache(maxsize=8)
def _directions(dim: int) -> NDArray[np.float64]:
    # Sketches are stored, and NumPy's generators may change between versions. SHAKE does not.
    drawn = hashlib.shake_128(b"meanbit sketch").digest(2 * dim * 3)
    whole: NDArray[np.int16] = np.frombuffer(drawn, "<i2").reshape(dim, 3)
    return whole.astype(np.float64) / 2.0**14
