"""What stands in for real queries, when there are none: stored documents, and blends of them.

Neither kind is safe alone. A document with copies or overlapping chunks finds them at no effort,
which tells nothing about other queries. Where topics lie far apart, a blend falls between them and
misses how hard it is to rank within one.
"""

import numpy as np

from meanbit.core.checks import Floats
from meanbit.core.space.space import Space


def usual_rows(space: Space, sample: Floats) -> Floats:
    """Normalised, and without outliers: one of them could outweigh all the others."""
    rows = space.check(sample)
    far = space.transform.outliers(rows)
    return space.transform.normalise(rows if far.all() else rows[~far])


def blends(space: Space, sample: Floats, count: int, seed: int = 0) -> Floats:
    """Queries that vary as the sample does, but lie near no row of it.

    They are somewhat harder than real queries, so tuning holds them to the plain target.
    """
    rows = usual_rows(space, sample)
    mean = rows.mean(0)
    weights = np.random.default_rng(seed).standard_normal((count, len(rows)), np.float32)
    offsets = weights @ (rows - mean) / np.float32(len(rows) ** 0.5)
    drawn: Floats = offsets + (mean if space.query_mean is None else space.query_mean)
    return drawn


def pairs(space: Space, rows: Floats, count: int) -> Floats:
    """Queries between two `usual_rows` each. However few those are, these keep to their topics."""
    mean = rows.mean(0)
    first, second = np.random.default_rng(0).integers(len(rows), size=(2, count))
    offsets = (rows[first] + rows[second] - 2 * mean) / np.float32(2**0.5)
    drawn: Floats = offsets + mean
    return drawn if space.query_mean is None else drawn + (space.query_mean - space.mean)
