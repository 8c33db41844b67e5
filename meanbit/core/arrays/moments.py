"""Means and covariances that accumulate in chunks and merge across workers."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meanbit.core.arrays.exact import unit
from meanbit.core.checks import Floats, as_vectors, check_dim, chunks
from meanbit.core.errors import InputError

Doubles = NDArray[np.float64]


class RunningMean:
    """The mean of a stream. Vectors count by direction unless `normalise` is false.

    It has `settled` when its standard error is under `tolerance` times the data's spread, and
    the newer part of the stream agrees with the older part.
    """

    def __init__(self, dim: int, *, normalise: bool = True, tolerance: float = 0.05) -> None:
        if not 0 < tolerance < 1:
            raise InputError(f"tolerance must lie between 0 and 1, got {tolerance!r}")
        self.dim = check_dim(dim)
        self.normalise, self.tolerance = normalise, tolerance
        self.count = 0
        self.frozen = False
        self._mean = np.zeros(dim)
        self._squares = 0.0
        # The mean as it stood at the last two doublings of the count.
        self._marks: list[tuple[int, Doubles]] = []

    @property
    def mean(self) -> Floats:
        """float32 (dim,). Before the first `update` it raises `InputError`."""
        if not self.count:
            raise InputError("the mean has seen no vectors yet. Call update(vectors) first")
        return self._mean.astype(np.float32)

    @property
    def spread(self) -> float:
        """The mean squared distance of the vectors from their mean."""
        return self._squares / max(self.count, 1)

    @property
    def settled(self) -> bool:
        if self.count * self.tolerance**2 < 1:
            return False
        if not self._marks:
            return True
        count, mean = self._marks[0]
        chance = self.spread * (1 / count - 1 / self.count)
        moved = float(((self._mean - mean) ** 2).sum())
        return moved <= chance + self.spread * self.tolerance**2

    def update(self, vectors: ArrayLike) -> "RunningMean":
        """Take in (n, dim) vectors. After `freeze` it raises `InputError`."""
        rows = as_vectors(vectors, self.dim, nonzero=self.normalise)
        for part in chunks(len(rows), self.dim):
            chunk = rows[part].astype(np.float64)
            chunk = unit(chunk).astype(np.float64) if self.normalise else chunk
            mean = chunk.mean(0)
            self._join(len(chunk), mean, float(((chunk - mean) ** 2).sum()))
        return self

    def merge(self, other: "RunningMean") -> "RunningMean":
        """Take in what another worker has seen."""
        if (other.dim, other.normalise) != (self.dim, self.normalise):
            raise InputError("only running means with the same dim and normalise can be merged")
        if other.count:
            self._join(other.count, other._mean, other._squares)
        return self

    def freeze(self) -> Floats:
        """Stop learning, and return the mean."""
        mean = self.mean
        self.frozen = True
        return mean

    def _join(self, count: int, mean: Doubles, squares: float) -> None:
        if self.frozen:
            raise InputError("this mean is frozen. Start a new RunningMean to learn another")
        if self.count and (not self._marks or self.count >= 2 * self._marks[-1][0]):
            self._marks = [*self._marks[-1:], (self.count, self._mean)]
        total, shift = self.count + count, mean - self._mean
        self._squares += squares + float(shift @ shift) * self.count * count / total
        self._mean = self._mean + shift * (count / total)
        self.count = total


def second_moment(rows: Floats) -> Doubles:
    """The mean outer product of rows that are already centred."""
    total = np.zeros((rows.shape[1], rows.shape[1]))
    for part in chunks(len(rows), min(rows.shape[1], 256)):
        total += rows[part].T @ rows[part]
    return total / len(rows)


def principal_axes(covariance: Doubles) -> tuple[Doubles, Floats]:
    """Variances, largest first, and their axes as rows, with signs fixed for repeatable output."""
    variances, columns = np.linalg.eigh(covariance)
    axes = columns.T[::-1].astype(np.float32)
    axes *= np.sign(np.take_along_axis(axes, np.abs(axes).argmax(1)[:, None], 1))
    return np.maximum(variances[::-1], 1e-12 * variances[-1]), axes
