"""A matrix of bytes with a scale for each row, and k-means on top of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanbit.core.arrays.parallel import in_parallel
from meanbit.core.checks import Floats, Ids, for_kernel
from meanbit.core.kernels import products
from meanbit.core.kernels.products import TILE
from meanbit.core.storage import Arrays, take


def aligned(shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


@dataclass(frozen=True, eq=False)
class ByteMatrix:
    """Rows in the order that the kernel reads them, padded with zero rows to whole tiles."""

    tiles: NDArray[np.int8]
    scales: Floats
    count: int
    dim: int

    @classmethod
    def of(cls, rows: NDArray[Any]) -> "ByteMatrix":
        """The nearest such matrix to float `rows`."""
        scales = (np.abs(rows).max(1, initial=0) / 127).astype(np.float32)
        values = np.rint(rows / np.maximum(scales, 1e-35)[:, None]).astype(np.int8)
        return cls._tiled(values, scales)

    @classmethod
    def read(cls, arrays: Arrays, name: str, dim: int) -> "ByteMatrix":
        values = take(arrays, name, np.int8, None, dim)
        return cls._tiled(values, take(arrays, f"{name}_scales", np.float32, len(values)))

    @classmethod
    def _tiled(cls, values: NDArray[np.int8], scales: Floats) -> "ByteMatrix":
        count, dim = values.shape
        padded = np.pad(values, ((0, -count % TILE), (0, dim % 2)))
        shape = (len(padded) // TILE, TILE, padded.shape[1] // 2, 2)
        tiles = aligned((shape[0], shape[2], TILE, 2), np.int8)
        tiles[:] = padded.reshape(shape).transpose(0, 2, 1, 3)
        return cls(tiles, np.pad(scales, (0, -count % TILE)), count, dim)

    def arrays(self, name: str) -> Arrays:
        return {name: self._values(), f"{name}_scales": self.scales[: self.count]}

    def rows(self) -> Floats:
        return self._values() * self.scales[: self.count, None]

    def _values(self) -> NDArray[np.int8]:
        shape = (len(self.scales), 2 * self.tiles.shape[1])
        return self.tiles.transpose(0, 2, 1, 3).reshape(shape)[: self.count, : self.dim]

    @cached_property
    def half_squares(self) -> Floats:
        """|row|^2 / 2, and infinity for the padding, which is then never the nearest."""
        halves = (self.rows() ** 2).sum(1) / 2
        return np.pad(halves, (0, -self.count % TILE), constant_values=np.inf)

    def times(self, points: Floats) -> Floats:
        """(points, padded rows) dot products."""
        if points.shape[1] != self.dim:
            raise ValueError(f"expected {self.dim} columns, got {points.shape[1]}")
        out = np.empty((len(points), len(self.scales)), np.float32)
        products.multiply(for_kernel(points, np.float32), self.tiles, self.scales, out)
        return out

    def closest(self, dot_products: Floats) -> Ids:
        """The nearest row to each point, given `times(points)`."""
        out = np.empty(len(dot_products), np.int64)
        products.nearest(dot_products, self.half_squares, out)
        return out

    def assign(self, points: Floats) -> Ids:
        parts = in_parallel(lambda part: self.closest(self.times(points[part])), len(points), 256)
        return np.concatenate(parts)


def kmeans(points: Floats, count: int, rounds: int = 6, seed: int = 0) -> tuple[Floats, Ids]:
    """Centres and their sizes. Some may be empty, as when points repeat."""
    centres = points[np.random.default_rng(seed).choice(len(points), count, replace=False)]
    sizes = np.zeros(count, np.int64)
    for _ in range(rounds):
        members = ByteMatrix.of(centres).assign(points)
        sizes = np.bincount(members, minlength=count)
        sums = np.zeros_like(centres)
        products.add_rows(points, members, sums)
        centres[sizes > 0] = sums[sizes > 0] / sizes[sizes > 0, None]
    return centres, sizes


def tour(centres: Floats) -> Ids:
    """An order in which each centre is near the last, so that a query wants adjacent ones."""
    closeness = centres @ centres.T
    order = [0]
    for _ in range(len(centres) - 1):
        closeness[:, order[-1]] = -np.inf
        order.append(int(closeness[order[-1]].argmax()))
    return np.array(order)
