"""The float side of a Space: how vectors are normalised, centred, joined and projected."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from meanbit.core.arrays.exact import lengths, similarity, unit
from meanbit.core.checks import Floats, Metric, Scores
from meanbit.core.codecs.base import Geometry
from meanbit.core.space.blocks import Block, join_blocks, unit_blocks
from meanbit.core.space.projection import Projection

_OUTLIER_MARGIN = 1.5


def normalised(
    rows: Floats, metric: Metric, scores: Scores, blocks: tuple[Block, ...] | None
) -> Floats:
    """The rows that the mean is taken over."""
    if blocks:
        return unit_blocks(rows, blocks)
    return unit(rows) if needs_direction(metric, scores) else rows


def needs_direction(metric: Metric, scores: Scores) -> bool:
    """Whether vectors are normalised."""
    return metric == "cosine" or scores == "centred"


@dataclass(frozen=True, eq=False)
class Transform:
    """Its methods take rows that are already checked."""

    metric: Metric
    scores: Scores
    mean: Floats
    query_mean: Floats | None
    spread: float
    reach: float  # The sample's greatest distance from the mean.
    blocks: tuple[Block, ...] | None
    projection: Projection | None
    axes: Floats | None  # The projection's rows.
    centres_codes: bool
    gauges: Floats | None = None  # See `extent.learn_gauges`.
    shell: tuple[float, float] | None = None  # The lengths that sign codes take rows to lie within.
    whiten: bool = False  # `axes` then include the whitening, even if no projection was asked for.

    def __post_init__(self) -> None:
        for array in (self.mean, self.query_mean):
            if array is not None:
                array.flags.writeable = False

    @cached_property
    def origin(self) -> Floats:
        """What `points` subtracts from prepared vectors."""
        if self.scores == "centred":
            return np.zeros(self.projection.dim if self.projection else len(self.mean), np.float32)
        return self.mean.copy() if self.centres_codes else np.zeros_like(self.mean)

    @cached_property
    def geometry(self) -> Geometry:
        if self.scores == "centred":
            return Geometry(self.origin, 1.0, euclid=False, on_sphere=True)
        offset = float(((self.mean - self.origin).astype(np.float64) ** 2).sum())
        radius = (self.spread + offset) ** 0.5
        size = float(np.linalg.norm(self.mean))
        return Geometry(
            self.project(self.origin[None])[0],
            radius if radius > 1e-6 * size else size or 1.0,
            euclid=self.metric == "euclid",
            on_sphere=self.metric == "cosine" and self.axes is None,
            length=sum(self.shell) / 2 if self.shell else None,
        )

    @cached_property
    def anchor(self) -> Floats:
        """The mean of `asked`."""
        if self.scores == "centred":
            return self.origin
        mean = self.mean if self.query_mean is None else self.query_mean
        return self.asked(mean[None]).ravel()

    def normalise(self, rows: Floats) -> Floats:
        return normalised(rows, self.metric, self.scores, self.blocks)

    @property
    def farthest(self) -> float:
        """No row that the codes serve lies further from the mean."""
        return _OUTLIER_MARGIN * self.reach

    def outliers(self, rows: Floats) -> NDArray[np.bool_]:
        """Which rows lie so far outside the sample that their codes cannot be trusted."""
        offsets, far = self.prepare(rows), np.zeros(len(rows), np.bool_)
        if self.scores == "original":
            if self.metric == "cosine":
                far |= lengths(offsets)[:, 0] == 0
            # In place where `prepare` has made a copy, since this is most of the cost of an add.
            offsets = np.subtract(offsets, self.mean, out=None if offsets is rows else offsets)
            far |= lengths(offsets)[:, 0] > self.farthest
        if self.shell:
            sizes = lengths(rows)[:, 0]
            far |= (sizes < self.shell[0]) | (sizes > self.shell[1])
        if self.gauges is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                far |= lengths(offsets @ self.gauges.T)[:, 0] > 1
        return far

    def offsets(self, prepared: Floats) -> Floats:
        """From the sample's middle."""
        return prepared if self.scores == "centred" else prepared - self.mean

    def centre(self, normal: Floats, mean: Floats) -> Floats:
        return join_blocks(normal, mean, self.blocks) if self.blocks else normal - mean

    def project(self, rows: Floats) -> Floats:
        return rows if self.axes is None else rows @ self.axes.T

    def prepare(self, rows: Floats, *, queries: bool = False) -> Floats:
        """The vectors that scores compare."""
        normal = self.normalise(rows)
        if self.scores == "original":
            return normal
        mean = self.query_mean if queries and self.query_mean is not None else self.mean
        return unit(self.project(self.centre(normal, mean)))

    def points(self, prepared: Floats) -> Floats:
        """Prepared documents, as a codec takes them."""
        return prepared if self.scores == "centred" else self.project(prepared - self.origin)

    def asked(self, prepared: Floats) -> Floats:
        """Prepared queries, as a codec takes them."""
        if self.scores == "centred":
            return prepared
        return self.project(prepared - self.origin if self.metric == "euclid" else prepared)

    def unpoint(self, points: Floats) -> Floats:
        """The inverse of `points`."""
        if self.scores == "centred":
            return points
        return (points if self.axes is None else points @ self.axes) + self.origin

    def scores_from(self, prepared: Floats, estimates: Floats) -> Floats:
        """Scores from a codec's asked . point, less |point|^2 / 2 under euclid."""
        if self.scores == "centred":
            return 2 * estimates - 2 if self.metric == "euclid" else estimates
        if self.metric == "euclid":
            scores: Floats = 2 * estimates - lengths(prepared - self.origin) ** 2
            return scores
        return estimates + (prepared @ self.origin)[:, None]

    def compare(self, queries: Floats, documents: Floats) -> Floats:
        """Scores of prepared or decoded vectors, which are not normalised again."""
        if self.metric == "euclid" and self.scores == "original":
            return similarity(queries, documents, "euclid")
        products = queries @ documents.T
        return 2 * products - 2 if self.metric == "euclid" else products
