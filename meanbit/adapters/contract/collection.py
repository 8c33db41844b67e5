"""One collection, and the parts that only some collections have."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from meanbit.adapters.contract.layout import Layout
from meanbit.adapters.contract.records import Batch, Id
from meanbit.core.checks import Floats, Metric
from meanbit.core.errors import InputError
from meanbit.core.space.space import Space


class Part:
    """An ability that a store or collection holds as an attribute, which is None if it lacks it."""


@dataclass(frozen=True)
class Description:
    """A collection at one moment, in terms from which any backend can make a copy."""

    name: str
    dim: int
    metric: Metric
    rows: int
    vector: str | None = None
    layout: Layout | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """JSON values that a copy must share, by a readable name such as "payload index price".

    Leave out what a migration or a cut-over changes on purpose.
    """
    faults: Sequence[str] = ()
    """What is wrong with our own settings and indexes here, a sentence each."""
    details: Any = None
    """What only its own backend can use. Any other takes its defaults instead."""


class ScoreScale(NamedTuple):
    """Between scores or distances as a backend reports them, and those of `Space.score`."""

    to_score: Callable[[float], float] = float
    from_score: Callable[[float], float] = float


class Rounding(NamedTuple):
    """How a vector that is read back may differ from the one that was written."""

    tolerance: float = 0.0
    """In each coordinate, as a share of its size."""
    noise: float | Floats = 0.0
    """And further, as a share of the vector's length: for all columns, or for each."""
    coarsen: Callable[[Floats], Floats] = np.asarray
    """What happens to vectors first, where less than float32 is kept."""

    @property
    def exact(self) -> bool:
        return not (self.tolerance or np.any(self.noise))


class Tunable(Part, ABC):
    """For a collection whose recall depends on how hard it searches."""

    @abstractmethod
    def candidates(self, k: int) -> int | None:
        """How many candidates a search for k hits rescores. None if it goes by no such number."""


class TunedByCandidates(Tunable):
    @abstractmethod
    def set_candidates(self, candidates: int, k: int) -> None:
        """Store, for every wrapper, that a search for k hits rescores this many."""


class TunesItself(Tunable):
    @abstractmethod
    def tune(self, queries: Floats | None, recall: float, k: int) -> None:
        """Measure and save the least effort. Without queries, use stand-ins."""


class InPlace(Part, ABC):
    """For a collection that can take our vector beside its own."""

    @abstractmethod
    def remember(self) -> Any:
        """A small JSON value that `Store.switch_back` will need, such as where vectors were."""

    @abstractmethod
    def carries(self, fingerprint: str) -> bool:
        """Whether records are written in this Space, even if it does not serve yet."""

    @abstractmethod
    def extend(self, space: Space, index: str | None = None) -> "Collection":
        """Add this Space's vector, in `Layout.index`, beside any older one, unless it is there.

        The result's `space`, `stale`, `search` and tuning are this Space's. Its `write` sets only
        our vector, removes it where `present` is false, and skips ids that are gone.
        """


class Spare(Part, ABC):
    """For an upgraded collection that still holds something which only the way back needs."""

    what: str
    given_up: str
    """As a sentence."""

    @abstractmethod
    def drop(self) -> None: ...


class Collection(ABC):
    """One vector of one collection, plain or upgraded. Reads never show anything of ours."""

    name: str
    identity: str
    """Survives renames and repointed aliases, and holds no secret. `Store.open` takes it."""
    vector: str | None = None
    """The vector's name, where a record can have several."""
    dim: int
    metric: Metric
    """The user's metric, whatever ours is stored under."""
    space: Space | None = None
    layout: Layout | None = None
    """Set, with `space`, if the collection is upgraded."""
    tuning: Tunable | None = None
    in_place: InPlace | None = None
    spare: Spare | None = None
    scale = ScoreScale()
    rounding = Rounding()
    lossy: str = ""
    """If reads give only approximations of the originals: a sentence that says so."""
    max_batch: int = 4096
    """The most records in one read or write."""
    is_exact: bool = False
    """Whether `search` compares the query with every vector."""
    fast_reads: bool = False
    """Whether reading is so cheap that every vector is checked before the first write."""

    @abstractmethod
    def count(self) -> int:
        """The exact number of records, asked afresh."""

    @abstractmethod
    def list_ids(self, cursor: Any, limit: int) -> tuple[list[Id], Any]:
        """Up to `limit` ids, and the next cursor. None is the first cursor and marks the end.

        A cursor is opaque, never stored, and may be used again with another limit. With no
        writer, a walk gives each id once. Under writers it may skip or repeat some.
        """

    @abstractmethod
    def read(self, ids: Sequence[Id], *, check: bool = False) -> Batch:
        """Those of these distinct ids that exist, in any order. `ids` is never empty."""

    def scan(self, cursor: Any, limit: int, *, check: bool = False) -> tuple[Batch, Any]:
        """`list_ids` and `read` together. Override it where one request does both."""
        ids, cursor = self.list_ids(cursor, limit)
        if not ids:
            return Batch([], np.empty((0, self.dim), dtype=np.float32)), cursor
        return self.read(ids, check=check), cursor

    @abstractmethod
    def search(self, queries: Floats, k: int, candidates: int | None = None) -> list[list[Id]]:
        """The ids that an application gets for each original query, best first.

        Use the wrapper's path if there is a Space, else the backend's own search.
        `candidates` overrides the stored number for this call.
        """

    def ask(self, query: Floats, k: int) -> None:
        """To be timed: one search, with all that an application gets by default."""
        self.search(query[None], k)

    def look_up(self, ids: Sequence[Id]) -> None:
        """To be timed: what a search that returns these hits does beside finding them."""
        return

    def describe(self) -> Description:
        """Read afresh."""
        return Description(self.name, self.dim, self.metric, self.count(), self.vector, self.layout)

    def adopt(self, source: Description) -> None:
        """Make the settings equal the source's, as far as they can change after creation."""
        return

    def encode(self, batch: Batch) -> Any:
        """Turn a batch into what `write` takes. No I/O: it may run in another thread."""
        return batch

    @abstractmethod
    def write(self, encoded: Any) -> None:
        """Insert the records or REPLACE them whole (no old key lingers), and wait for the store.

        Plain collections are written too, on rollback.
        """

    @abstractmethod
    def delete(self, ids: Sequence[Id]) -> None:
        """Remove these records. Unknown ids are ignored."""

    def fenced(self) -> AbstractContextManager[object]:
        """Held while a merge reads a batch for the last time and writes over it.

        A wrapped client's write is then either seen by that read, or takes effect after the merge.
        """
        return nullcontext()

    def flush(self, *, index: bool = False) -> None:
        """Make earlier writes durable, where `write` does not. Reads must see them regardless.

        `index` follows a full pass: also build or await indexes, and let searches use our vector.
        """
        return


class Relabelled(Collection):
    """Another collection's vectors under other ids. It can be read only, unless it says more."""

    def __init__(self, inner: Collection) -> None:
        self.inner = inner
        self.name, self.identity, self.vector = inner.name, inner.identity, inner.vector
        self.dim, self.metric, self.scale = inner.dim, inner.metric, inner.scale
        self.space, self.layout, self.tuning = inner.space, inner.layout, inner.tuning
        self.rounding, self.lossy = inner.rounding, inner.lossy
        self.max_batch, self.is_exact = inner.max_batch, inner.is_exact

    @abstractmethod
    def outer_id(self, key: Id) -> Id: ...

    def count(self) -> int:
        return self.inner.count()

    def search(self, queries: Floats, k: int, candidates: int | None = None) -> list[list[Id]]:
        return [
            list(map(self.outer_id, hits)) for hits in self.inner.search(queries, k, candidates)
        ]

    def ask(self, query: Floats, k: int) -> None:
        self.inner.ask(query, k)

    def write(self, encoded: Any) -> None:
        raise InputError(f"a move never changes its source, {self.name}")

    def delete(self, ids: Sequence[Id]) -> None:
        self.write(ids)
