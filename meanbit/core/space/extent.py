"""Where a sample lies. Codes are fitted to that region, and say little about a row outside it."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from meanbit.core.arrays.exact import lengths
from meanbit.core.arrays.moments import second_moment
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats, chunks

_ROWS = 4096
_OUTLYING = 3
_GAUGES = 16
_WIDEST_GROUP = 1024
# As a share of the mean variance. A later row may then vary by about a tenth of the usual radius
# where the sample never did, which moves a score no more than a code's own error does.
_LEAST_VARIANCE = 1e-3


def usual_rows(rows: Floats) -> NDArray[np.bool_]:
    """All but the outliers, which may be up to a tenth of the rows."""
    middle = np.median(rows[sample_rows(len(rows), 255)], 0)
    distances = np.vstack([lengths(rows[part] - middle) for part in chunks(*rows.shape)])[:, 0]
    # Copies of one row, such as a placeholder, must not make outliers of all the others.
    apart = distances[distances > 0] if distances.any() else distances
    return distances <= _OUTLYING * np.quantile(apart, 0.9, method="higher")


def learn_gauges(prepared: Floats, centre: Callable[[Floats], Floats], seed: int) -> Floats | None:
    """Rows whose product with a centred vector is longer than 1 only if that vector is far larger
    than the sample in some direction, however small the sample is there.

    They are a random sketch of the whitening matrix, whose product gives the Mahalanobis distance.
    """
    random, dim = np.random.default_rng(seed), prepared.shape[1]
    known, fresh = np.array_split(centre(prepared[random.permutation(len(prepared))[:_ROWS]]), 2)
    variances = np.mean(np.square(known), 0, np.float64)
    if len(fresh) < 50 or not variances.any():
        return None
    floored = variances + _LEAST_VARIANCE * variances.mean()
    sizes, gauges = np.sqrt(floored).astype(np.float32), []
    for group in np.array_split(np.arange(dim), -(-dim // _WIDEST_GROUP)):
        # Few rows show correlations that are not there.
        blend = (len(group) / (len(group) + 2 * len(known))) ** 2
        moment = (1 - blend) * second_moment(known[:, group] / sizes[group])
        np.fill_diagonal(moment, 1 + _LEAST_VARIANCE * variances.mean() / floored[group])
        noise = random.standard_normal((len(group), _GAUGES))
        gauges.append(np.linalg.solve(np.linalg.cholesky(moment).T, noise).T / sizes[group])
    sketch = np.hstack(gauges)
    limit = _OUTLYING * np.quantile(lengths(fresh @ sketch.T), 0.99)
    return (sketch / limit).astype(np.float32) if limit else None


def has_huge_column(gauges: Floats | None) -> bool:
    """Gauges weigh each column by the inverse of its size."""
    if gauges is None:
        return False
    weights = lengths(gauges.T)
    return bool(np.median(weights) > 8 * weights.min())


def common_length(rows: Floats, radius: float) -> tuple[float, float] | None:
    """The least and the greatest length to expect, if the rows all have nearly the same.

    `radius` is their usual distance from their mean. Rows far from the origin do not count, since
    their lengths agree whatever their shape.
    """
    sizes = lengths(rows).astype(np.float64)
    length, deviation = float(sizes.mean()), float(sizes.std())
    if len(rows) < 50 or not deviation < 0.02 * length < 0.4 * radius:
        return None
    slack = max(6 * deviation, 0.005 * length)
    return length - slack, length + slack


def is_lopsided(points: Floats, mean_query: Floats) -> bool:
    """Whether a few columns, a direction or the rows' lengths decide the scores.

    `mean_query` is zero if what all queries share has no bearing on the ranking.
    """
    some, dim = points[sample_rows(len(points), 1024)].astype(np.float64), points.shape[1]
    some -= some.mean(0)
    variances = some.var(0)
    if not variances.any():
        return False
    some, mean_query = some / variances.sum() ** 0.5, mean_query / variances.sum() ** 0.5
    axis = some[lengths(some).argmax()]
    for _ in range(8):
        axis = some.T @ (some @ axis)
        axis /= np.linalg.norm(axis)
    pairs = np.einsum("ij,ij->i", some[1:], some[:-1])
    return bool(
        variances.mean() > 4 * np.quantile(variances, 0.25)
        or np.var(some @ axis) > 0.2 + 2 / dim
        or lengths(some).std() > 0.15 + 1 / dim**0.5
        or np.var(some @ mean_query) > 4 * np.var(pairs)
    )
