"""What the allocated codec learns from a sample: local means, and the axes that deserve bits.

Sample queries supply their mean alone. Weighting by their covariance gains too little, and makes
those queries look easier than new ones, which misleads tuning.
"""

import numpy as np

from meanbit.core.arrays.exact import unit
from meanbit.core.arrays.matrix import ByteMatrix, kmeans, tour
from meanbit.core.arrays.moments import Doubles, principal_axes, second_moment
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats
from meanbit.core.codecs.base import Training
from meanbit.core.codecs.side_bytes import MAX_CELLS

_ROWS_PER_CELL = 10
# Queries vary where documents do, but less sharply: errors weigh variance to this power.
_WEIGHT_POWER = 0.35


def across(rows: Floats, axis: Floats) -> Floats:
    """Rows without their component along a unit (or zero) axis."""
    return rows - np.outer(np.einsum("ij,j->i", rows, axis), axis)


def distinct(points: Floats) -> Floats:
    """Copies tell nothing new, and would make a sample look larger than it is."""
    numbers = {hash(row.tobytes()): number for number, row in enumerate(points)}
    return points if len(numbers) == len(points) else points[sorted(numbers.values())]


def local_means(points: Floats, seed: int) -> ByteMatrix:
    count = min(MAX_CELLS, max(1, len(points) // _ROWS_PER_CELL))
    centres, sizes = kmeans(points, count, seed=seed)
    centres, sizes = centres[sizes > 0], sizes[sizes > 0, None]
    # A mean of few rows is partly their noise, so it is drawn toward the corpus mean.
    centres = centres * (sizes / (sizes + 4)).astype(np.float32)
    return ByteMatrix.of(centres[tour(unit(centres))])


def shared_axis(training: Training) -> Floats:
    """The direction with the most query energy: the mean query's, unless that is near zero."""
    geometry = training.geometry
    if geometry.euclid:
        return np.zeros(geometry.dim, np.float32)
    some = training.points[sample_rows(len(training.points), 2048, training.seed)]
    some, mean = some / np.float32(geometry.radius), training.anchor / np.float32(geometry.radius)
    axis: Floats = unit((mean if mean.any() else np.ones_like(mean))[None])[0]
    if mean @ mean < 0.05:
        for _ in range(12):
            pulled = some.T @ (some @ axis) / len(some) + mean * (mean @ axis)
            axis = unit(pulled[None])[0]
    return axis


def weighted_axes(training: Training, residuals: Floats) -> tuple[Doubles, Floats, Floats]:
    """Falling variances that sum to 1, with rows `forward` and `backward` for each.

    residual = (forward @ residual) @ backward. Squared error in those coordinates is the error
    that queries see, so plain rate-distortion theory applies to them.
    """
    dim = residuals.shape[1]
    variances, axes = np.zeros(dim), np.zeros((dim, dim), np.float32)
    # Unit rows, because the trellis codes each residual's direction.
    directions = unit(residuals)
    for group in training.column_groups(dim, 4096):
        variances[group], axes[group, group] = principal_axes(second_moment(directions[:, group]))
    # Blend in equal variance, so that directions which a small sample missed get their share.
    blend = max((dim / (dim + 2 * len(residuals))) ** 2, 1e-4)
    order = np.argsort(-variances, kind="stable")
    variances, axes = (1 - blend) * variances[order] + blend / dim, axes[order]
    weights = (variances / variances.mean()) ** _WEIGHT_POWER
    roots = np.sqrt(weights, dtype=np.float32)[:, None]
    return variances * weights / (variances @ weights), axes * roots, axes / roots
