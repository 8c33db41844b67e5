"""What every codec does.

A Space hands a codec `points` (documents less the origin) and `asked` (queries, less the origin
under euclid). The codec's job is to rank by asked . point, or by distance under euclid.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from meanbit.core.arrays.exact import lengths
from meanbit.core.checks import Codes, Floats
from meanbit.core.storage import Arrays

if TYPE_CHECKING:
    from meanbit.core.codecs.scan_form import ScanForm


@dataclass(frozen=True, eq=False)
class Geometry:
    origin: Floats
    radius: float  # The usual length of a point; never zero.
    euclid: bool
    on_sphere: bool  # origin + point has length 1.
    length: float | None = None  # What it nearly has, if the metric leaves that to the user.

    @property
    def dim(self) -> int:
        return len(self.origin)

    def as_asked(self, points: Floats) -> Floats:
        """Documents standing in for queries."""
        return points if self.euclid else points + self.origin

    def documents(self, points: Floats) -> Floats:
        """-|q - x|^2 / 2 = q . x - |x|^2 / 2 + constant, so one more column makes it a product."""
        if not self.euclid:
            return points
        return np.hstack([points, (self.radius - lengths(points) ** 2 / self.radius) / 2])

    def queries(self, asked: Floats) -> Floats:
        if not self.euclid:
            return asked
        return np.hstack([asked, np.full((len(asked), 1), self.radius, np.float32)])


@dataclass(frozen=True, eq=False)
class Training:
    geometry: Geometry
    points: Floats
    anchor: Floats  # The mean query.
    code_bytes: int
    rotation: str
    seed: int

    def column_groups(self, width: int, widest: int) -> list[slice]:
        """Columns to decompose together. The cost is cubic, and few rows show little structure."""
        groups = -(-width // min(widest, max(1024, 4 * len(self.points))))
        cuts = np.linspace(0, width, groups + 1).astype(int).tolist()
        return [slice(cuts[group], cuts[group + 1]) for group in range(groups)]


class Codec(ABC):
    name: ClassVar[str]
    geometry: Geometry

    @classmethod
    @abstractmethod
    def fit(cls, training: Training) -> Self: ...

    @classmethod
    @abstractmethod
    def read(cls, geometry: Geometry, code_bytes: int, arrays: Arrays) -> Self:
        """Rebuild from untrusted `arrays()`. A fault raises KeyError or ValueError."""

    @abstractmethod
    def arrays(self) -> Arrays: ...

    @abstractmethod
    def encode(self, points: Floats) -> Codes:
        """(n, code_bytes), side data included."""

    @abstractmethod
    def decode(self, codes: Codes) -> Floats: ...

    @abstractmethod
    def scan_form(self) -> "ScanForm":
        """The scores of `scan_rows`, in the one form that the scan kernel computes."""

    def scan_rows(self, codes: Codes) -> Codes:
        """Codes as the scan keeps them: nibbles, then three side bytes."""
        return codes

    def documents(self, points: Floats) -> Floats:
        return self.geometry.documents(points)

    def queries(self, asked: Floats) -> Floats:
        return self.geometry.queries(asked)
