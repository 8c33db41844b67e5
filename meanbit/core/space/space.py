"""The Space: everything that must be the same for writer and reader."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meanbit.core.arrays.exact import lengths, unit
from meanbit.core.arrays.parallel import in_parallel
from meanbit.core.checks import Codes, Floats, Metric, Scores, as_vectors, refuses_zero
from meanbit.core.codecs.base import Codec
from meanbit.core.codecs.signs import Signs
from meanbit.core.errors import InputError, SpaceError
from meanbit.core.space import format
from meanbit.core.space.blocks import Block, block_columns
from meanbit.core.space.projection import Projection
from meanbit.core.space.transform import Transform
from meanbit.core.storage import StrPath, digest, write_atomically


@dataclass(frozen=True, eq=False, repr=False)
class Space:
    """Made by `meanbit.fit` or `meanbit.load`, and never changed.

    Methods take original vectors, (n, dim) or one row, and leave them as they were. Every score is
    higher for closer vectors: a cosine, a dot product, or minus the squared distance. Rows of
    another width, or that are not finite, raise `InputError`.
    """

    transform: Transform
    coder: Codec | None
    code_bytes: int
    sample_size: int
    # The share of all rows that a search must rescore, if `fit` found that codes rank them badly.
    shortlist_share: float = 0.0

    @property
    def dim(self) -> int:
        return len(self.transform.mean)

    @property
    def metric(self) -> Metric:
        return self.transform.metric

    @property
    def scores(self) -> Scores:
        return self.transform.scores

    @property
    def codec(self) -> str | None:
        return self.coder.name if self.coder else None

    @property
    def mean(self) -> Floats:
        """float32 (dim,): what is subtracted from documents."""
        return self.transform.mean

    @property
    def query_mean(self) -> Floats | None:
        """float32 (dim,), or None if `fit` was given no queries."""
        return self.transform.query_mean

    @property
    def spread(self) -> float:
        """The sample's mean squared distance from `mean`, after `normalise`."""
        return self.transform.spread

    @property
    def blocks(self) -> tuple[Block, ...] | None:
        return self.transform.blocks

    @property
    def projection(self) -> Projection | None:
        return self.transform.projection

    @property
    def whiten(self) -> bool:
        return self.transform.whiten

    @property
    def width(self) -> int:
        """The columns of `documents` and `queries`."""
        return self.transform.geometry.dim + self.transform.geometry.euclid

    @property
    def invertible(self) -> bool:
        """Whether `restore` can give the originals back."""
        return self.scores == "centred" and not self.blocks and not self.projection

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that was fitted. Two Spaces are equal when these are."""
        return digest(*format.content(self))

    @cached_property
    def nbytes(self) -> int:
        """The size of the means and matrices that all vectors share."""
        return sum(array.nbytes for array in format.content(self)[1].values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Space) and other.fingerprint == self.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        return (
            f"Space(dim={self.dim}, metric={self.metric!r}, scores={self.scores!r}, "
            f"codec={self.codec!r}, code_bytes={self.code_bytes}, fingerprint={self.fingerprint!r})"
        )

    def least_candidates(self, rows: int) -> int:
        """How many of `rows` an untuned search must rescore at least; 0 for ordinary data."""
        return math.ceil(self.shortlist_share * rows)

    def check(self, vectors: ArrayLike, name: str = "vectors") -> Floats:
        """The vectors as float32 (n, dim), or an error that names the bad row."""
        return as_vectors(vectors, self.dim, nonzero=refuses_zero(self.scores), name=name)

    def normalise(self, vectors: ArrayLike) -> Floats:
        """The rows that `mean` is taken over: unit, unit by block, or as they came."""
        return self.transform.normalise(self.check(vectors))

    def prepare(self, vectors: ArrayLike) -> Floats:
        """The documents that `score` compares: unit, as they came, or centred and unit."""
        return self.transform.prepare(self.check(vectors))

    def prepare_queries(self, queries: ArrayLike) -> Floats:
        return self.transform.prepare(self.check(queries, "queries"), queries=True)

    def as_queries(self, documents: ArrayLike) -> Floats:
        """Queries that score as these documents would against others, so that a duplicate gets 1.

        Under centred scores with a query mean, a document that is given as a query does not.
        """
        rows = self.check(documents)
        if self.scores == "original" or self.query_mean is None:
            return rows
        offsets, queries = self.normalise(rows) - self.mean, np.empty_like(rows)
        for part in block_columns(self.blocks or [Block(self.dim)], self.dim):
            queries[:, part] = _onto_sphere(self.query_mean[part], unit(offsets[:, part]))
            queries[~rows[:, part].any(1), part] = 0
        return queries

    def score(self, queries: ArrayLike, vectors: ArrayLike) -> Floats:
        """Exact (queries, vectors) scores."""
        return self.transform.compare(self.prepare_queries(queries), self.prepare(vectors))

    def documents(self, vectors: ArrayLike) -> Floats:
        """(n, width) floats for a store to index.

        Dot products with `queries` rank as `score` does. For centred scores they are the centred
        cosine itself.
        """
        return (self.coder or self.transform.geometry).documents(
            self.transform.points(self.prepare(vectors))
        )

    def queries(self, queries: ArrayLike) -> Floats:
        """(n, width) floats with which a store of `documents` is asked."""
        return self.queries_of(self.prepare_queries(queries))

    def queries_of(self, prepared: Floats) -> Floats:
        """`queries` for rows that are already prepared, such as a stored document."""
        return np.array(
            (self.coder or self.transform.geometry).queries(self.transform.asked(prepared))
        )

    def lengths(self, vectors: ArrayLike) -> Floats:
        """(n, 2): the two lengths that centring discards, for `restore`."""
        self._need_inverse()
        rows = self.check(vectors)
        return np.hstack([lengths(rows), lengths(unit(rows) - self.mean)])

    def restore(self, prepared: ArrayLike, lengths: ArrayLike | None) -> Floats:
        """The originals, to float32 rounding. Without `lengths`, they come back at length 1."""
        self._need_inverse()
        rows = as_vectors(prepared, self.dim)
        if lengths is None:
            return _onto_sphere(self.mean, rows)
        both = as_vectors(lengths, 2, name="lengths")
        return (rows * both[:, 1:] + self.mean) * both[:, :1]

    def encode(self, vectors: ArrayLike, *, threads: int | None = None) -> Codes:
        """uint8 (n, code_bytes), with all side data. Without a codec it raises `InputError`."""
        coder, transform, rows = self.need_coder(), self.transform, self.check(vectors)

        def encode_part(part: slice) -> Codes:
            return coder.encode(transform.points(transform.prepare(rows[part])))

        # The sign codecs spend their time in BLAS, which has threads of its own.
        threads = 1 if isinstance(coder, Signs) else threads
        return np.concatenate(in_parallel(encode_part, len(rows), 256, threads))

    def decode(self, codes: ArrayLike) -> Floats:
        """(n, dim) estimates of the vectors that `score` compares."""
        return self.transform.unpoint(self.need_coder().decode(self.check_codes(codes)))

    def score_codes(self, queries: ArrayLike, codes: ArrayLike) -> Floats:
        """(queries, codes) scores of float queries against what the codes decode to."""
        prepared, rows = self.prepare_queries(queries), self.check_codes(codes)

        def score_part(part: slice) -> Floats:
            return self.transform.compare(prepared, self.decode(rows[part]))

        return np.hstack(in_parallel(score_part, len(rows), 4096, 1))

    def stale_codes(self, stored: Codes, vectors: Floats) -> NDArray[np.bool_]:
        """Which codes do not stand for their vectors. Rounding can give another that is as good."""
        fresh = self.encode(vectors)
        wrong: NDArray[np.bool_] = (stored != fresh).any(1)
        if wrong.any():
            prepared = self.prepare(vectors[wrong])
            held, best = (lengths(self.decode(c[wrong]) - prepared)[:, 0] for c in (stored, fresh))
            wrong[wrong] = ~(held <= 1.25 * best + 0.02 * self.spread**0.5)
        return wrong

    def query_bits(self, queries: ArrayLike) -> Codes:
        """Queries for an engine that compares codes by Hamming distance."""
        if not isinstance(self.coder, Signs):
            raise InputError(
                f"codec {self.codec!r} has no Hamming distance. Use 'rotated' or 'binary-centred'"
            )
        asked = self.transform.asked(self.prepare_queries(queries))
        return self.coder.query_bits(asked, self.transform.anchor)

    def check_codes(self, codes: ArrayLike) -> Codes:
        self.need_coder()
        rows = np.atleast_2d(np.asarray(codes))
        if (
            rows.dtype not in (np.uint8, np.int8)
            or rows.shape[1:] != (self.code_bytes,)
            or not len(rows)
        ):
            raise InputError(
                f"codes: expected uint8 (n, {self.code_bytes}), got {rows.dtype} {rows.shape}. "
                "Give what this Space's encode returned"
            )
        return np.ascontiguousarray(rows).view(np.uint8)

    def need_coder(self) -> Codec:
        if self.coder is None:
            raise InputError("this Space has no codec. Fit one with codec='allocated'")
        return self.coder

    def to_bytes(self) -> bytes:
        """What `save` writes."""
        return format.write(self)

    @classmethod
    def from_bytes(cls, content: bytes) -> "Space":
        """Undo `to_bytes`. Damaged bytes, or a later version's, raise `SpaceError`."""
        return cls(*format.read(bytes(content)))

    def save(self, path: StrPath) -> None:
        """Write one file, atomically. `meanbit.load` reads it."""
        write_atomically(path, self.to_bytes())

    def _need_inverse(self) -> None:
        if not self.invertible:
            raise InputError(
                "only centred scores without blocks, a projection or whitening can be undone from "
                "two lengths. Keep the original vectors"
            )


def _onto_sphere(start: Floats, directions: Floats) -> Floats:
    """The unit vectors that lie from `start` in these unit directions."""
    lean = (directions @ start)[:, None]
    step: Floats = np.sqrt(lean**2 + 1 - start @ start) - lean
    return directions * step + start


def load(path: StrPath) -> Space:
    """Read what `Space.save` wrote. A missing or damaged file raises `SpaceError`."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise SpaceError(f"there is no Space file at {file}. Check the path")
    if file.stat().st_size > format.MAX_BYTES:
        raise SpaceError(f"{file} is larger than any Space. Check the path")
    return Space.from_bytes(file.read_bytes())
