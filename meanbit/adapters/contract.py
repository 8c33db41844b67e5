"""The store contract: all that migration, diagnosis and evaluation ask of a backend.

An adapter subclasses `Store` and `Collection`. Its methods are single steps that are safe to
repeat. Retries, batch sizes, locks, state, comparing and merging live in `meanbit.migrate`.
A process may be killed inside any method: the same call must then finish the job.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from meanbit.core.errors import InputError

if TYPE_CHECKING:
    from meanbit.core.checks import Floats, Metric, Scores
    from meanbit.core.space import Space

Id = int | str
"""A plain Python int or str. 1 and "1" are different ids."""


class NotFound(InputError):
    """No collection answers to the name. One that exists but cannot be read is another error."""


@dataclass(frozen=True)
class Batch:
    """Records as their owner wrote them, with nothing of ours. Each column has a row per id."""

    ids: list[Id]
    vectors: Floats
    """The ORIGINAL vectors, float32 (n, dim). Zeros where `present` is false."""
    present: NDArray[np.bool_] | None = None
    """Which records have the vector. None: all."""
    extras: list[dict[str, Any]] | None = None
    """JSON values by part ("payload", "document", "sparse", "shard key"), compared exactly."""
    others: list[dict[str, Floats]] | None = None
    """Other dense vectors and multi-vectors by name, compared to float32 rounding."""
    stale: NDArray[np.bool_] | None = None
    """Only from `check=True`: where our stored form is missing or is not what the Space gives.

    Allow for rounding: a bit on the edge may differ between batch sizes. None: nowhere.
    """

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def is_bare(self) -> bool:
        """Whether each record is an id and a vector, and nothing more."""
        return self.extras is None and self.others is None and self.present is None

    def take(self, rows: Sequence[int]) -> Batch:
        """The given rows, in that order."""
        picked = np.asarray(rows, dtype=np.intp)
        return Batch(
            [self.ids[row] for row in rows],
            self.vectors[picked],
            None if self.present is None else self.present[picked],
            None if self.extras is None else [self.extras[row] for row in rows],
            None if self.others is None else [self.others[row] for row in rows],
            None if self.stale is None else self.stale[picked],
        )

    def with_vectors(self) -> Batch:
        """The records that have the vector."""
        if self.present is None or self.present.all():
            return self
        return self.take(np.flatnonzero(self.present).tolist())


@dataclass(frozen=True)
class Layout:
    """How a target is stored. In a request, None leaves the choice to the backend."""

    scores: Scores
    codec: str | None = None
    """A codec's name, or "none" for centred floats."""
    code_bytes: int | None = None
    rescore: str | None = None
    """Either "float32", "float16", "int8" or "none"."""
    index: str | None = None


@dataclass(frozen=True)
class Option:
    """One way to run a collection, and its cost. `layout` is None if it needs no migration."""

    label: str
    layout: Layout | None
    ram: Mapping[str, int]
    """Bytes for the whole collection by part: "codes", "side data", "graph", "originals".

    Leave out the Space's shared matrix, which the plan adds.
    """
    disk: Mapping[str, int]
    scan: Literal["exact", "codes", "hamming"] = "exact"
    """How candidates are ranked: by floats, a float query against codes, or bits against bits."""
    native_codec: str | None = None
    """For a native setting: our codec that models it ("binary" for raw signs), if one does."""
    setting: str = ""
    """For a native setting: the change to make."""
    notices: Sequence[str] = ()
    """What unwrapped clients will notice, and what to deploy or pause first."""
    max_candidates: int = 2000
    """The most candidates that a search in this layout may sensibly rescore."""
    query_mean: bool = True
    """Whether the layout can give queries a mean of their own."""


@dataclass(frozen=True)
class Check:
    """One precondition, such as the server's version or our rights. None: cannot be known."""

    name: str
    ok: bool | None
    detail: str


@dataclass(frozen=True)
class Move:
    """A migration, as the switch needs to know it. The same after a kill."""

    name: str
    """What applications call the source: the name given to `Store.open`."""
    source: str
    """The source's `identity`."""
    to: str
    """The target's name at its creation, in its own store."""
    target: str
    """The target's `identity`."""
    in_place: bool
    elsewhere: bool
    """Whether the target is in another store, so that applications must change an address."""
    vector: str | None
    fingerprint: str
    """Of the target's Space."""
    memo: Any = None
    """What `Store.remember` returned before the first write."""
    alias: str | None = None
    """The alias that the user asked for, if any."""
    restored: str | None = None
    """On rollback, the `identity` of `Store.restore_point`, if writes were carried back to it."""


class Collection(ABC):
    """One vector of one collection, plain or upgraded. Reads never show anything of ours."""

    name: str
    identity: str
    """Survives renames and repointed aliases, and holds no secret. See `Store.reopen`."""
    vector: str | None = None
    """The vector's name, where a record can have several."""
    dim: int
    metric: Metric
    """The user's metric, whatever ours is stored under."""
    space: Space | None = None
    layout: Layout | None = None
    """Set, with `space`, if the collection is upgraded."""
    lossy: str = ""
    """If reads give only approximations of the originals: a sentence that says so."""
    tolerance: float = 0.0
    """How far a coordinate that is read back may lie from `as_stored`, as a share of its size."""
    noise: float | Floats = 0.0
    """And how much further, as a share of the vector's length: for all columns, or for each."""
    max_batch: int = 4096
    """The most records in one read or write."""
    fast_reads: bool = False
    """Whether reading is so cheap that every vector is checked before the first write."""

    def carries(self, fingerprint: str) -> bool:
        """Whether records are written in this Space, even if it does not serve yet."""
        return self.space is not None and self.space.fingerprint == fingerprint

    def to_score(self, reported: float) -> float:
        """Turn a score or distance as this backend reports it into `Space.score`'s convention."""
        return -reported if self.metric == "euclid" else reported

    def from_score(self, score: float) -> float:
        """The inverse of `to_score`. By default, euclid is reported as the squared distance."""
        return -score if self.metric == "euclid" else score

    def as_stored(self, vectors: Floats) -> Floats:
        """What reading these vectors back would give, where less than float32 is kept."""
        return vectors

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

    def settings(self) -> dict[str, Any]:
        """JSON values that a copy must share with its source, read afresh, by a readable name.

        For example "payload index price", "metadata", "shard keys", "embedding function".
        Leave out what a migration or a cut-over changes on purpose.
        """
        return {}

    def faults(self) -> list[str]:
        """What is wrong with our own settings and indexes here, a sentence each."""
        return []

    def copy_settings(self, source: Collection) -> None:
        """Make `settings()` equal the source's, as far as they can change after creation."""
        return

    def encode(self, batch: Batch) -> Any:
        """Turn a batch into what `write` takes. No I/O: it may run in another thread."""
        return batch

    @abstractmethod
    def write(self, encoded: Any) -> None:
        """Insert the records or REPLACE them whole (no old key lingers), and wait for the store.

        Plain collections are written too, on rollback. A view from `Store.extend` instead sets
        only our vector, removes it where `present` is false, and skips ids that are gone.
        """

    @abstractmethod
    def delete(self, ids: Sequence[Id]) -> None:
        """Remove these records. Unknown ids are ignored."""

    def fenced(self) -> AbstractContextManager[None]:
        """Held while a merge reads a batch for the last time and writes over it.

        A wrapped client's write is then either seen by that read, or takes effect after the merge.
        """
        return nullcontext()

    def flush(self) -> None:
        """Make earlier writes durable, where `write` does not. Reads must see them regardless."""
        return

    def finish(self) -> None:
        """After a full pass: flush, build or await indexes, and let searches use our vector."""
        self.flush()

    @abstractmethod
    def search(self, queries: Floats, k: int, candidates: int | None = None) -> list[list[Id]]:
        """The ids that an application gets for each original query, best first.

        Use the wrapper's path if there is a Space, else the backend's own search.
        `candidates` overrides the stored number for this call.
        """

    def candidates(self, k: int) -> int | None:
        """How many candidates a search for k hits rescores. None if there is nothing to tune."""
        return None

    def set_candidates(self, candidates: int, k: int) -> None:
        """Store, for every wrapper, that a search for k hits rescores this many."""
        raise InputError(f"{self.name} has no number of candidates to tune")

    def tune_index(self, queries: Floats | None, recall: float, k: int) -> bool:
        """Tune and save an index that has more to choose than candidates. False if not one.

        Without queries, use both kinds of `core.stand_ins`.
        """
        return False


class Store(ABC):
    """A server, folder or file that holds collections."""

    address: str
    """A STORE address to print in commands, WITHOUT secrets; "STORE" if it cannot be known."""
    scheme: str = ""
    """The one scheme, such as "chroma", by which a target may name another store of this kind."""
    threads: bool = False
    """Whether one thread may read a collection while another writes to a different one."""
    max_note: int = 500_000
    """The most characters in one note."""
    rows_per_second: float = 3000
    """A typical rate of writing at 384 dimensions, for the plan's estimate of the duration."""
    pause: str = ""
    """What to pause for a cut-over or rollback between two collections, as a sentence."""

    def close(self) -> None:
        """Release what this store opened. Never close a client that the user gave."""
        return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def is_transient(self, error: BaseException) -> bool:
        """Whether waiting or a smaller batch may help: time-outs, overload, a request too big."""
        return isinstance(error, TimeoutError | ConnectionError)

    # Reading

    @abstractmethod
    def open(self, name: str | None, vector: str | None = None) -> Collection:
        """Open by name or alias, bound to the collection that it means now.

        None means the only one. If it is unknown or ambiguous, raise NotFound with the choices.
        """

    def reopen(self, identity: str, vector: str | None = None) -> Collection:
        """Open by `Collection.identity`, whatever it is called now. NotFound if it is gone."""
        return self.open(identity, vector)

    @abstractmethod
    def exists(self, name: str) -> bool:
        """Whether a collection, alias or file has this name. Notes alone do not count."""

    def destination(self, to: str, *, write: bool) -> tuple[Store, str]:
        """The store that holds TARGET, and its name there. The caller closes another store.

        Create nothing yet: a refused migration leaves no trace. A target in another store may be
        given the name "", which means the same name as the source.
        """
        return self, to

    def target_for(self, source: Collection) -> Iterator[str]:
        """Endless values for `destination`, best first. The plan proposes the first free one."""
        return (f"{source.name}-v{number}" for number in count(2))

    # Planning: none of these writes

    @abstractmethod
    def options(self, source: Collection) -> list[Option]:
        """What to compare: first "leave it alone", then native settings, centred, each codec."""

    @abstractmethod
    def offer(self, source: Collection, wanted: Layout, *, in_place: bool) -> Option:
        """Complete a request with this backend's defaults, or raise InputError naming the flag.

        In the result, `layout.codec` and `layout.rescore` are never None.
        """

    def checks(self, source: Collection, *, in_place: bool) -> list[Check]:
        """The server's version, our rights, other users of an embedded folder."""
        return []

    def free_bytes(self) -> int | None:
        """Free space on the disk that this store writes to, if it is local."""
        return None

    # Notes: small ASCII texts kept with a target, outside its records, even before it exists.
    # `to` is the target's name at creation; renames do not move notes. Keys match [a-z0-9-]{1,64}.

    @abstractmethod
    def read_notes(self, to: str, keys: Sequence[str]) -> dict[str, str]:
        """Those of the notes that exist. Creates nothing."""

    @abstractmethod
    def write_notes(self, to: str, notes: Mapping[str, str], *, replace: bool = True) -> None:
        """Write up to 64 notes durably, each one atomically. Create their container if need be.

        With `replace=False` an existing note stays, silently, and of two racing writers exactly
        one wins. The migration's lock is built on that.
        """

    @abstractmethod
    def delete_notes(self, to: str, keys: Sequence[str]) -> None:
        """Remove these notes. Unknown keys are ignored."""

    def noted(self) -> list[str]:
        """Every `to` that has notes here, so that commands can do without `--to`."""
        return []

    # Finding the migrations that link collections across folders and stores

    def locate(self, name: str) -> str:
        """An address for the collection of this name or identity, the same wherever it is asked.

        It holds no secret. "" if the collection cannot be told from others, as one in memory.
        """
        return self.address

    def signpost(self, source: str, there: Store, to: str) -> bool:
        """Let `leads(source)` give this target, unless `noted` does. False if that cannot be done.

        Called on the source's store, even if it was opened to read. Never change the source.
        """
        return there is self

    def leads(self, identity: str) -> list[str]:
        """Targets whose notes may concern this collection, though `noted` may not list them.

        Each is a name in this store, or an address for `destination`. None is on a server.
        """
        return []

    def relocate(self, identity: str, was: str, now: str) -> str:
        """What an identity saved with the target `was` means, now that the target is at `now`."""
        return identity

    # Migrating

    def remember(self, source: Collection) -> Any:
        """A small JSON value that `switch_back` will need, such as where vectors were kept."""
        return None

    @abstractmethod
    def create(self, name: str, source: Collection, layout: Layout, space: Space) -> Collection:
        """Create an empty target in this store, with all of the source's settings and indexes.

        The source may be in another store, or upgraded. The caller has checked that the name is
        ours: if it exists, complete what a killed call with the same arguments began.
        """

    def extend(self, source: Collection, layout: Layout, space: Space) -> Collection:
        """Add this Space's vector to the source itself, beside any older one, unless it is there.

        The result is a view whose `space`, `write`, `stale`, `search` and tuning are this Space's.
        If the vector is there already, nothing is written: `verify` calls this too.
        """
        raise InputError("this backend cannot migrate in place. Give a target with --to")

    def check_switch(self, move: Move) -> None:
        """Raise InputError if `switch` would be refused, as for an alias that is taken."""
        if move.alias is not None:
            raise InputError("this backend has no aliases. Leave --alias out")

    @abstractmethod
    def switch(self, move: Move) -> list[str]:
        """Send applications to the target, and return what to tell the operator, a sentence each.

        Called on the target's store. Never delete a source. In place: make this Space the one
        that serves, move the original vector to disk, and drop any older vector of ours.
        """

    @abstractmethod
    def switch_back(self, move: Move) -> list[str]:
        """Undo a whole, partial or never begun `switch`, keeping the target.

        In place: remove this Space and its vector. If no older one is left, restore `move.memo`.
        """

    def strays(self, move: Move) -> list[Collection]:
        """Collections that took the name in the gap of a switch, and that it set aside.

        Their records are merged. Leave out empty ones.
        """
        return []

    def restore_point(self, move: Move) -> Collection:
        """Where a rollback carries writes back to. Called on the source's store, if there are any.

        A backend that never changes a source returns a plain, writable copy, the same each time.
        """
        return self.reopen(move.source, move.vector)
