"""Signs after a change of basis that leaves dot products as they were.

Queries lean on one axis, their mean, along which documents barely vary, so signs would drown it.
Stretching that axis in documents and shrinking it in queries evens the two out. A rotation (ITQ,
Gong and Lazebnik 2011) then brings the points close to the corners of the cube.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from meanbit.core.arrays.exact import unit
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Codes, Floats
from meanbit.core.codecs.base import Geometry, Training
from meanbit.core.codecs.side_bytes import SideRanges
from meanbit.core.codecs.signs import UNSET, Signs, pack_signs, read_scale
from meanbit.core.storage import Arrays, take

_ITQ_ROWS = 8192
_ITQ_ROUNDS = 12
_MOST_STRETCH = 1024


@dataclass(frozen=True, eq=False)
class Rotated(Signs):
    name = "rotated"

    axis: Floats
    stretch: float
    rotation: Floats

    @classmethod
    def fit(cls, training: Training) -> Self:
        geometry, random = training.geometry, np.random.default_rng(training.seed)
        points = training.points[sample_rows(len(training.points), _ITQ_ROWS, training.seed)]
        documents = geometry.documents(points)
        axis = unit(geometry.queries(training.anchor[None]))[0]
        asking = float(np.mean((geometry.queries(geometry.as_asked(points)) @ axis) ** 2))
        varying = float(np.var(documents @ axis))
        stretch = float(
            np.float32(np.clip((asking / (varying or np.inf)) ** 0.25, 1, _MOST_STRETCH))
        )
        stretched = _stretched(documents, axis, stretch) / np.float32(geometry.radius)
        rotation = np.zeros((len(axis), len(axis)), np.float32)
        for group in training.column_groups(len(axis), 2049):
            width = group.stop - group.start
            start = np.linalg.qr(random.standard_normal((width, width)))[0].astype(np.float32)
            itq = training.rotation == "itq"
            rotation[group, group] = _itq(stretched[:, group], start) if itq else start
        return cls(geometry, 1.0, UNSET, axis, stretch, rotation).calibrated(points)

    @classmethod
    def read(cls, geometry: Geometry, code_bytes: int, arrays: Arrays) -> Self:
        width = geometry.dim + geometry.euclid
        stretch = float(take(arrays, "stretch", np.float32, 1)[0])
        if not 1 <= stretch <= _MOST_STRETCH:
            raise ValueError("the stretch is out of range")
        axis = take(arrays, "axis", np.float32, width)
        rotation = take(arrays, "rotation", np.float32, width, width)
        return cls(geometry, read_scale(arrays), SideRanges.read(arrays), axis, stretch, rotation)

    def arrays(self) -> Arrays:
        stretch = np.array([self.stretch], np.float32)
        return {
            **super().arrays(),
            "axis": self.axis,
            "stretch": stretch,
            "rotation": self.rotation,
        }

    def documents(self, points: Floats) -> Floats:
        return _stretched(self.geometry.documents(points), self.axis, self.stretch) @ self.rotation

    def queries(self, asked: Floats) -> Floats:
        return self.geometry.queries(asked) @ self._for_queries

    @property
    def length(self) -> None:
        return None  # The stretched axis already tells what the length would.

    def signed(self, points: Floats) -> Floats:
        # Under euclid there is one column more than there are bits; it holds a like share of each.
        return self.documents(points)[:, : self.geometry.dim]

    def basis(self) -> Floats:
        return self._for_queries.T[: self.geometry.dim, : self.geometry.dim]

    def query_bits(self, asked: Floats, anchor: Floats) -> Codes:
        return pack_signs(self.queries(asked)[:, : self.geometry.dim])

    @cached_property
    def _for_queries(self) -> Floats:
        return np.ascontiguousarray(_stretched(self.rotation.T, self.axis, 1 / self.stretch).T)


def _stretched(rows: Floats, axis: Floats, factor: float) -> Floats:
    return rows + np.outer(rows @ axis * np.float32(factor - 1), axis)


def _itq(points: Floats, rotation: Floats) -> Floats:
    """Take turns: the nearest corners, then the rotation that comes nearest to them."""
    if len(points) < 2 * len(rotation):  # Too few rows: it would only learn them by heart.
        return rotation
    for _ in range(_ITQ_ROUNDS):
        corners = np.copysign(np.float32(1), points @ rotation)
        left, _, right = np.linalg.svd(points.T @ corners)
        rotation = left @ right
    return rotation
