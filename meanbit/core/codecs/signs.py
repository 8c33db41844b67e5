"""One sign bit for each coordinate, in little bit order, as FAISS's binary indexes keep them."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from meanbit.core.arrays.exact import lengths, unit
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Codes, Floats
from meanbit.core.codecs.base import Codec, Geometry, Training
from meanbit.core.codecs.side_bytes import SideRanges, with_headroom
from meanbit.core.storage import Arrays, take

if TYPE_CHECKING:
    from meanbit.core.codecs.scan_form import ScanForm

UNSET = SideRanges.spanning((1, 1), (0, 0))


def pack_signs(values: Floats) -> Codes:
    return np.packbits(values > 0, axis=1, bitorder="little")


@dataclass(frozen=True, eq=False)
class Signs(Codec):
    """Decodes to `scale` times the signs, and back onto the sphere if the sample lay on one."""

    geometry: Geometry
    scale: float
    ranges: SideRanges  # Of the length that the scan caches beside each code.

    @classmethod
    def fit(cls, training: Training) -> Self:
        return cls(training.geometry, 1.0, UNSET).calibrated(training.points)

    @classmethod
    def read(cls, geometry: Geometry, code_bytes: int, arrays: Arrays) -> Self:
        return cls(geometry, read_scale(arrays), SideRanges.read(arrays))

    def calibrated(self, points: Floats) -> Self:
        points = points[sample_rows(len(points), 4096)]
        signed = self.signed(points)
        scale = float(np.abs(signed).mean()) or self.geometry.radius / self.geometry.dim**0.5
        scaled = replace(self, scale=float(np.float32(scale)))
        gain, along = scaled._cached(pack_signs(signed))
        low, high = with_headroom(np.log(gain))
        ranges = SideRanges.spanning((np.exp(low), np.exp(high)), with_headroom(along))
        return replace(scaled, ranges=ranges)

    def arrays(self) -> Arrays:
        return {"scale": np.array([self.scale], np.float32), **self.ranges.arrays()}

    @property
    def length(self) -> float | None:
        """What decoded vectors are normalised to."""
        return 1.0 if self.geometry.on_sphere else self.geometry.length

    def signed(self, points: Floats) -> Floats:
        """The values whose signs are kept."""
        return points

    def basis(self) -> Floats | None:
        """What each bit's sign adds to a point; None for the coordinate axes."""
        return None

    def encode(self, points: Floats) -> Codes:
        return pack_signs(self.signed(points))

    def query_bits(self, asked: Floats, anchor: Floats) -> Codes:
        """Bits for a Hamming search, where what all queries share only gets in the way."""
        return pack_signs(asked - anchor)

    def decode(self, codes: Codes) -> Floats:
        points, origin = self._points(codes), self.geometry.origin
        return unit(points + origin) * self.length - origin if self.length else points

    def scan_rows(self, codes: Codes) -> Codes:
        gain, along = self._cached(codes)
        side = (
            np.zeros_like(gain, np.uint8),
            self.ranges.scale_byte(gain),
            self.ranges.along_byte(along),
        )
        return np.column_stack([codes, *side])

    def scan_form(self) -> "ScanForm":
        # Imported here, so that an engine which scans the bits itself never loads the compiler.
        from meanbit.core.arrays.matrix import ByteMatrix
        from meanbit.core.codecs.scan_form import ScanForm
        from meanbit.core.codecs.trellis import Trellis

        geometry, basis = self.geometry, self.basis()
        columns = np.arange(geometry.dim, dtype=np.int32)
        edges = np.minimum(4 * np.arange(2 * -(-geometry.dim // 8) + 1), geometry.dim)
        books = np.zeros((geometry.dim, 2, 16), np.float32)
        books[:, 0] = np.where(np.arange(16) >> columns[:, None] % 4 & 1, self.scale, -self.scale)
        zero = np.zeros(geometry.dim, np.float32)
        return ScanForm(
            cells=ByteMatrix.of(zero[None]),
            axes=None if basis is None else ByteMatrix.of(basis),
            trellis=Trellis(columns, edges.astype(np.int32), books),
            ranges=self.ranges,
            inner=geometry.origin if self.length else zero,
            anchor=zero,
            lift=float(geometry.euclid),
            curve=0.0,
        )

    def _points(self, codes: Codes) -> Floats:
        bits = np.unpackbits(codes, axis=1, count=self.geometry.dim, bitorder="little")
        signs: Floats = bits * np.float32(2 * self.scale) - np.float32(self.scale)
        basis = self.basis()
        return signs if basis is None else signs @ basis

    def _cached(self, codes: Codes) -> tuple[Floats, Floats]:
        """The scan's `scale`, which normalises, and `along`, which makes a distance a product."""
        gain, along = np.ones(len(codes), np.float32), np.zeros(len(codes), np.float32)
        if self.length:
            whole = self._points(codes) + self.geometry.origin
            gain /= np.maximum(lengths(whole)[:, 0] / self.length, 1e-6)
            if self.geometry.euclid:
                along += whole @ self.geometry.origin
        elif self.geometry.euclid:
            along -= lengths(self._points(codes))[:, 0] ** 2 / 2
        return gain, along


class Binary(Signs):
    """sign(x): the baseline. Its Space leaves the origin at zero."""

    name = "binary"

    def query_bits(self, asked: Floats, anchor: Floats) -> Codes:
        return pack_signs(asked)


class BinaryCentred(Signs):
    name = "binary-centred"


def read_scale(arrays: Arrays) -> float:
    return float(take(arrays, "scale", np.float32, 1)[0])
