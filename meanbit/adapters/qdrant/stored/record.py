"""What meanbit keeps under one key of a collection's metadata."""

import base64
import re
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_serializer

from meanbit.core.errors import SpaceError
from meanbit.core.recall.effort import candidates_for
from meanbit.core.space.space import Space

KEY = "meanbit"
VERSION = 2
UNTUNED_CANDIDATES = 400
_UNTUNED_FOR_FLOATS = 128
MAX_CANDIDATES = 100_000
Quantization: TypeAlias = Literal["binary", "turbo", "turbo1.5", "turbo2", "turbo4", "none"]
BITS: dict[Quantization, float] = {
    "binary": 1,
    "turbo": 1,
    "turbo1.5": 1.5,
    "turbo2": 2,
    "turbo4": 4,
}
"""In a code, for each dimension."""
# Longer codes rank well enough that only the best of those found in the graph need be rescored.
_FOUND_PER_CANDIDATE = {"turbo1.5": 2, "turbo2": 4, "turbo4": 8}
_USUAL_WIDTH = 100

_OUR_NAME = re.compile(r"meanbit-([0-9a-f]{32})")


def fingerprint_in(vector_name: str) -> str | None:
    """The fingerprint that a vector's name carries, if the vector is one of ours."""
    found = _OUR_NAME.fullmatch(vector_name)
    return found[1] if found else None


def graph_width(quantization: str, candidates: int) -> int | None:
    """The `hnsw_ef` to search with. With None, Qdrant widens its usual one to the candidates."""
    width = _FOUND_PER_CANDIDATE.get(quantization, 0) * candidates
    return width if width > _USUAL_WIDTH else None


def broken(collection: str, cause: str) -> SpaceError:
    return SpaceError(
        f"collection {collection!r} cannot be searched or written: {cause}. Its original vectors "
        f"are intact. Run meanbit.adapters.qdrant.rebuild(client, {collection!r})"
    )


class Entry(BaseModel):
    """One vector of ours."""

    model_config = ConfigDict(frozen=True)

    fingerprint: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    mean: Annotated[str, Field(max_length=65_536)]
    scores: Literal["original", "centred"]
    quantization: Quantization
    candidates: Annotated[int, Field(ge=1, le=MAX_CANDIDATES)] = UNTUNED_CANDIDATES
    """How many candidates a search for `k` hits rescores, or walks the graph with."""
    k: Annotated[int, Field(ge=1, le=MAX_CANDIDATES)] = 10
    rows: Annotated[int, Field(ge=1)] | None = None
    """How many points `candidates` was tuned for."""
    foreseen_misses: Annotated[float, Field(ge=0, le=1)] | None = None
    """What the guard's probes missed when `candidates` was chosen."""
    raised: Literal[True] | None = None
    """Whether new rows have since needed more."""

    @classmethod
    def of(cls, space: Space, quantization: Quantization = "binary") -> Self:
        untuned = UNTUNED_CANDIDATES // _FOUND_PER_CANDIDATE.get(quantization, 1)
        return cls(
            fingerprint=space.fingerprint,
            mean=base64.b64encode(space.mean.astype("<f4").tobytes()).decode(),
            scores=space.scores,
            quantization="none" if space.codec is None else quantization,
            candidates=_UNTUNED_FOR_FLOATS if space.codec is None else untuned,
        )

    @property
    def name(self) -> str:
        return f"meanbit-{self.fingerprint}"

    def candidates_for(self, k: int) -> int:
        return max(k, min(candidates_for(self, k), MAX_CANDIDATES))


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: Literal[1, 2] = 1
    vector: Annotated[str, Field(max_length=200)]
    """The name of the user's vector."""
    active: Entry | None = None
    """Written and searched."""
    next: Entry | None = None
    """Written, but not yet searched."""
    pending: Annotated[str, Field(max_length=65_536)] | None = None
    """A PendingSpace, until it is frozen."""
    stream: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")] | None = None
    """Tells this stream's claim to freeze from that of an earlier collection of the same name."""

    @field_serializer("version")
    def _least_version(self, _: int) -> int:
        """Only codes of more than one bit need version 2."""
        return 2 if any(BITS.get(each.quantization, 1) > 1 for each in self.entries) else 1

    @classmethod
    def parse(cls, collection: str, stored: Any) -> Self:
        version = stored.get("version") if isinstance(stored, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise SpaceError(
                f"collection {collection!r} has format version {version}, and this meanbit "
                f"reads {VERSION}. Upgrade meanbit"
            )
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            raise broken(collection, f"its {KEY!r} metadata is damaged") from error

    @property
    def entries(self) -> list[Entry]:
        return [entry for entry in (self.active, self.next) if entry is not None]

    def changed(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)

    def stored(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)
