"""A Space for a collection that starts empty, and so has no sample yet."""

import json
from dataclasses import KW_ONLY, asdict, dataclass, replace
from typing import Any

from numpy.typing import ArrayLike

from meanbit.core import storage
from meanbit.core.checks import (
    Floats,
    Metric,
    Scores,
    as_vectors,
    check_count,
    check_dim,
    refuses_zero,
)
from meanbit.core.space.fit import fit
from meanbit.core.space.settings import check_settings
from meanbit.core.space.space import Space


class _Default(str):
    """A setting that the user left out."""


_COSINE: Any = _Default("cosine")
_ALLOCATED = _Default("allocated")


@dataclass(frozen=True)
class PendingSpace:
    """The settings of a Space that is fitted once the stream's mean has settled.

    That is after `min_rows` vectors at the earliest, and `max_rows` at the latest. A `metric` or
    `codec` that is left out is the store's, or else cosine and "allocated".
    """

    dim: int
    _: KW_ONLY
    scores: Scores
    metric: Metric = _COSINE
    codec: str | None = _ALLOCATED
    code_bytes: int | None = None
    min_rows: int = 1000
    max_rows: int = 20_000

    def __post_init__(self) -> None:
        check_settings(check_dim(self.dim), self.scores, self.metric, self.codec, self.code_bytes)
        check_count("min_rows", self.min_rows, 2, 1_000_000)
        check_count("max_rows", self.max_rows, self.min_rows, 1_000_000)

    def with_defaults(self, **settings: Any) -> "PendingSpace":
        """With these settings in place of those that the user left out."""
        unset = (name for name in settings if isinstance(getattr(self, name), _Default))
        return replace(self, **{name: settings[name] for name in unset})

    def check(self, vectors: ArrayLike, name: str = "vectors") -> Floats:
        return as_vectors(vectors, self.dim, nonzero=refuses_zero(self.scores), name=name)

    def fit(self, vectors: ArrayLike) -> Space:
        plain = self.with_defaults(metric="cosine", codec="allocated")
        return fit(
            self.check(vectors),
            scores=self.scores,
            metric=plain.metric,
            codec=plain.codec,
            code_bytes=self.code_bytes,
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"), default=int)

    @classmethod
    def from_json(cls, text: str) -> "PendingSpace":
        with storage.parsing("PendingSpace"):
            return cls(**json.loads(text))
