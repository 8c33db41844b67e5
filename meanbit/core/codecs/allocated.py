"""point = cell + scale * (along * anchor + trellis code on principal axes).

The cell is the nearest of up to 1,024 local means. `scale` restores the length of what is left.
`along` keeps the one direction that queries share nearly exact, and also takes up the error that
the cell's likely queries would see. Under euclid it carries that error and the lengths alone.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from meanbit.core.arrays.exact import lengths, unit
from meanbit.core.arrays.matrix import ByteMatrix
from meanbit.core.arrays.parallel import in_parallel
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Codes, Floats, Ids
from meanbit.core.codecs.allocation import across, distinct, local_means, shared_axis, weighted_axes
from meanbit.core.codecs.base import Codec, Geometry, Training
from meanbit.core.codecs.scan_form import ScanForm
from meanbit.core.codecs.side_bytes import (
    MAX_CELLS,
    SIDE_BYTES,
    SideRanges,
    cells_of,
    with_headroom,
)
from meanbit.core.codecs.trellis import Trellis
from meanbit.core.storage import Arrays, take

# A query that has a cell's points among its neighbours leans this far toward that cell.
_LEAN = 0.35


class _Parts(NamedTuple):
    """A point, coded but for its side bytes."""

    cell: Ids
    nibbles: Codes
    scale: Floats
    height: Floats  # Of the residual, along the anchor.
    squares: Floats  # The residual's squared length.
    seen: Floats  # The residual, as the likely query sees it.
    seen_coded: Floats  # The same for the code, before scaling.


@dataclass(frozen=True, eq=False)
class Allocated(Codec):
    name = "allocated"

    geometry: Geometry
    cells: ByteMatrix
    anchor: Floats  # A unit vector, or zero under euclid.
    mean_query: Floats
    forward: ByteMatrix  # Residual to coordinates.
    backward: ByteMatrix  # What each coordinate adds to a residual.
    trellis: Trellis
    ranges: SideRanges

    @classmethod
    def fit(cls, training: Training) -> Self:
        training = replace(training, points=distinct(training.points))
        geometry, points = training.geometry, training.points
        cells = local_means(points, training.seed)
        residuals = points - cells.rows()[cells.assign(points)]
        anchor = shared_axis(training)
        variances, forward, backward = weighted_axes(training, across(residuals, anchor))
        trellis = Trellis.design(variances, 2 * (training.code_bytes - SIDE_BYTES))
        forward, backward = across(forward[: trellis.width], anchor), backward[: trellis.width]
        # Decoded residuals come out near length 1, so that `scale` is near their true length.
        energies = trellis.variances * lengths(backward)[:, 0] ** 2
        backward = backward / np.sqrt(energies.sum())
        some = points[sample_rows(len(points), 4096, training.seed)]
        draft = cls(
            geometry,
            cells,
            anchor,
            training.anchor,
            ByteMatrix.of(forward),
            ByteMatrix.of(backward),
            trellis,
            SideRanges.spanning((1, 1), (0, 0)),
        )
        return replace(draft, ranges=draft._ranges_for(some))

    @classmethod
    def read(cls, geometry: Geometry, code_bytes: int, arrays: Arrays) -> Self:
        cells, forward, backward = (
            ByteMatrix.read(arrays, name, geometry.dim) for name in ("cells", "forward", "backward")
        )
        trellis = Trellis.read(arrays, forward.count, 2 * (code_bytes - SIDE_BYTES))
        if (
            not 1 <= cells.count <= MAX_CELLS
            or not trellis.width == forward.count == backward.count
        ):
            raise ValueError("the matrices do not fit together")
        return cls(
            geometry,
            cells,
            take(arrays, "anchor", np.float32, geometry.dim),
            take(arrays, "mean_query", np.float32, geometry.dim),
            forward,
            backward,
            trellis,
            SideRanges.read(arrays),
        )

    def arrays(self) -> Arrays:
        return {
            **self.cells.arrays("cells"),
            **self.forward.arrays("forward"),
            **self.backward.arrays("backward"),
            **self.trellis.arrays(),
            **self.ranges.arrays(),
            "anchor": self.anchor,
            "mean_query": self.mean_query,
        }

    def encode(self, points: Floats) -> Codes:
        parts = self._parts(points)
        scale_byte = self.ranges.scale_byte(parts.scale, parts.cell >> 8 & 1)
        along = self._along(parts, self.ranges.scale(scale_byte))
        along_byte = self.ranges.along_byte(along, parts.cell >> 9)
        packed = parts.nibbles[:, ::2] | parts.nibbles[:, 1::2] << 4
        return np.column_stack([packed, parts.cell.astype(np.uint8), scale_byte, along_byte])

    def decode(self, codes: Codes) -> Floats:
        packed = codes[:, :-SIDE_BYTES]
        nibbles = np.stack([packed & 15, packed >> 4], 2).reshape(len(codes), -1)
        residuals = self.trellis.decode(nibbles) @ self._position_rows
        residuals += np.outer(self.ranges.along(codes[:, -1]), self.anchor)
        residuals *= self.ranges.scale(codes[:, -2])[:, None]
        result: Floats = residuals + self._centres.take(cells_of(codes), 0, mode="clip")
        return result

    def scan_form(self) -> ScanForm:
        return ScanForm(
            self.cells,
            self.backward,
            self.trellis,
            self.ranges,
            inner=np.zeros_like(self.anchor),
            anchor=self.anchor,
            lift=float(self.geometry.euclid),
            curve=self.geometry.euclid / 2,
            exact=True,
        )

    # No BLAS from here on: its rounding depends on the batch, and a code must not.

    def _parts(self, points: Floats) -> _Parts:
        cell = self.cells.closest(self.cells.times(points))
        residuals = points - self._centres[cell]
        coordinates = self.forward.times(residuals)[:, : self.trellis.width]
        nibbles, coded = self.trellis.encode(unit(coordinates))
        height = np.einsum("ij,j->i", residuals, self.anchor)
        squares = np.einsum("ij,ij->i", residuals, residuals)
        coded_squares = np.einsum("ij,ij->i", coded, coded * self._axis_squares)
        scale = np.sqrt(np.maximum(squares - height**2, 0) / np.maximum(coded_squares, 1e-6))
        likely, likely_coordinates = self._likely_queries
        seen = np.einsum("ij,ij->i", residuals, likely[cell])
        seen_coded = np.einsum("ij,ij->i", coded, likely_coordinates[cell])
        return _Parts(cell, nibbles, scale, height, squares, seen, seen_coded)

    def _along(self, parts: _Parts, scale: Floats) -> Floats:
        missed = parts.seen - scale * parts.seen_coded
        if self.geometry.euclid:
            along: Floats = (missed + (scale**2 - parts.squares) / 2) / scale
            return along
        # Least squares: where queries hardly share the anchor, it cannot carry a correction.
        shared = float(np.einsum("i,i->", self.mean_query, self.anchor))
        noise = 4 * (shared**2 + self.geometry.radius**2) / self.geometry.dim
        return ((parts.height + missed * (shared / (shared**2 + noise))) / scale).astype(np.float32)

    def _ranges_for(self, points: Floats) -> SideRanges:
        pieces = in_parallel(lambda part: self._parts(points[part]), len(points), 512)
        parts = _Parts(*map(np.concatenate, zip(*pieces, strict=True)))
        radius = self.geometry.radius
        # Later vectors may lie far outside the sample; on the sphere no residual passes 2.
        high = 2.0 if self.geometry.on_sphere else 6 * max(float(parts.scale.max()), radius)
        low = min(max(float(np.quantile(parts.scale, 0.01)) / 2, radius / 256), high / 2)
        bottom, top = with_headroom(self._along(parts, parts.scale.clip(low, high)))
        middle, least = (bottom + top) / 2, 1 / self.geometry.dim**0.5
        if self.geometry.euclid:
            least *= radius
        reach = max((top - bottom) / 2, least)
        return SideRanges.spanning((low, high), (middle - reach, middle + reach))

    @cached_property
    def _centres(self) -> Floats:
        return self.cells.rows()

    @cached_property
    def _position_rows(self) -> Floats:
        return self.backward.rows()[self.trellis.columns]

    @cached_property
    def _axis_squares(self) -> Floats:
        return 2 * self.backward.half_squares[: self.trellis.width]

    @cached_property
    def _likely_queries(self) -> tuple[Floats, Floats]:
        """For each cell, the query to score a residual with, and its coordinates."""
        likely = self.mean_query + np.float32(_LEAN) * self._centres
        coordinates = self.backward.times(likely)[:, : self.trellis.width].copy()
        # |cell + residual|^2 has a cross term, which the scan leaves to `along`.
        seen = likely - self._centres if self.geometry.euclid else across(likely, self.anchor)
        return seen, coordinates
