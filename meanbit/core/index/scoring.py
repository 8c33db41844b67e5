"""A Space's codec, in the form that the scan kernel takes."""

import numpy as np

from meanbit.core.arrays.matrix import ByteMatrix
from meanbit.core.codecs.scan_form import ScanForm
from meanbit.core.codecs.trellis import Trellis
from meanbit.core.kernels.scan import Scoring
from meanbit.core.kernels.tables import GROUP_TABLES, PHASE_GROUPS
from meanbit.core.space.space import Space

# A query is blind when codes vary along it by less than this share of what they do along a row.
_BLIND = 0.005


def takes_raw_queries(space: Space) -> bool:
    """Whether the kernels can prepare a query themselves, which spares a search all NumPy calls."""
    return space.scores == "original" and space.projection is None


def scoring_for(space: Space, form: ScanForm, nibbles: int) -> Scoring:
    cells, trellis, ranges = form.cells, form.trellis, form.ranges
    axes = form.axes or ByteMatrix.of(np.zeros((0, 1), np.float32))
    bias = np.zeros_like(cells.scales)
    bias[: cells.count] = -2 * form.curve * cells.half_squares[: cells.count]
    variances, usual = np.zeros_like(axes.scales), 0.0
    if form.axes:
        variances[: axes.count] = trellis.variances
        energies = 2 * axes.half_squares[: axes.count] * trellis.variances
        usual = energies @ energies / energies.sum()
    subtracts = takes_raw_queries(space) and space.metric == "euclid"
    shift = space.transform.origin if subtracts else np.zeros_like(form.anchor)
    return Scoring(
        cells.tiles,
        cells.scales,
        bias,
        axes.tiles,
        axes.scales,
        variances,
        trellis.columns,
        trellis.edges,
        trellis.books,
        _phases(trellis, -(-nibbles // GROUP_TABLES)),
        np.stack([form.inner, form.anchor, shift]),
        ranges.scale_low,
        ranges.scale_step,
        np.float32(ranges.along_low),
        np.float32(ranges.along_step),
        np.float32(form.lift),
        np.float32(form.curve),
        np.float32(usual * _BLIND),
    )


def _phases(trellis: Trellis, groups: int) -> np.ndarray:
    """Runs of groups that share a rounding step.

    The tables of the trellis's early stages dwarf the rest, so they go apart, and twice.
    """
    edges = trellis.edges
    joints = np.flatnonzero((edges[1:] == edges[:-1]) & (edges[1:] < edges[-1]))
    coarse = int(joints[-1]) // GROUP_TABLES + 1 if len(joints) else 0
    phases = []
    for first, last, times in ((0, coarse, 2), (coarse, groups, 1)):
        for start in range(first, last, PHASE_GROUPS):
            phases += [(start, min(start + PHASE_GROUPS, last))] * times
    return np.array(phases, np.int64)
