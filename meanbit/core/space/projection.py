"""An optional reduction of dimension, applied after centring."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from meanbit.core.arrays.moments import principal_axes, second_moment
from meanbit.core.checks import Floats, check_choice, check_dim
from meanbit.core.errors import InputError


@dataclass(frozen=True)
class Projection:
    """Keep `dim` dimensions: the principal axes, random ones, or the first columns."""

    kind: Literal["pca", "random", "truncate"]
    dim: int

    def __post_init__(self) -> None:
        check_choice("a projection's kind", self.kind, ("pca", "random", "truncate"))
        object.__setattr__(self, "dim", check_dim(self.dim))

    def learn(self, centred: Floats, seed: int) -> Floats:
        """Orthonormal rows, (dim, the input's dimension)."""
        width = centred.shape[1]
        if self.dim > width:
            raise InputError(f"cannot project {width} dimensions to {self.dim}. Choose fewer")
        if self.kind == "pca":
            return principal_axes(second_moment(centred))[1][: self.dim].copy()
        if self.kind == "truncate":
            return np.eye(self.dim, width, dtype=np.float32)
        noise = np.random.default_rng(seed).standard_normal((width, self.dim))
        return np.ascontiguousarray(np.linalg.qr(noise)[0].T, np.float32)


def keeping(direction: Floats, axes: Floats) -> Floats:
    """As many orthonormal rows as `axes`: `direction` first, then all but the last of them."""
    columns, signs = np.linalg.qr(np.vstack([direction, axes[:-1]]).T)
    return np.ascontiguousarray(columns.T * np.copysign(1, np.diag(signs))[:, None], np.float32)


def whitening(centred: Floats) -> Floats:
    """A symmetric matrix that evens out the variances a little. More than this ranks worse."""
    variances, axes = principal_axes(second_moment(centred))
    gains = (variances / variances.mean() + 0.3) ** (-1 / 8)
    matrix: Floats = (axes.T * gains.astype(np.float32)) @ axes
    return matrix
