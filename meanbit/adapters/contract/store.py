"""A place that holds collections, and the parts that only some such places have."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from meanbit.adapters.contract.collection import Collection, Description, Part
from meanbit.adapters.contract.layout import Assessment, Layout, Option
from meanbit.adapters.contract.portable import Dialect
from meanbit.adapters.keyvalue import KeyValue
from meanbit.core.errors import InputError
from meanbit.core.space.space import Space


class NotFound(InputError):
    """No collection answers to the name. One that exists but cannot be read is another error."""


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
    """What `InPlace.remember` returned before the first write."""
    alias: str | None = None
    """The alias that the user asked for, if any."""
    restored: str | None = None
    """On rollback, the `identity` of `Folders.restore_point`, if writes were carried back to it."""


class Application(NamedTuple):
    """What it takes to measure a collection as its users run it."""

    program: str
    """Python that defines `search(query)`, for a NumPy vector."""
    paths: list[Path]
    """What the collection takes on disk."""


class Notes(Part, ABC):
    """Small texts kept with a target, outside its records, even before it exists."""

    @abstractmethod
    def of(self, to: str) -> KeyValue:
        """`to` is the target's name at creation: renames do not move notes. No I/O."""

    def targets(self, near: str = "") -> list[str]:
        """Every `to` that has notes here, so that commands need not be told their target.

        A store with no bounds, as files are, lists those beside the collection `near`.
        """
        return []

    def tidy(self, to: str) -> None:
        """Remove what held these notes, which are all gone."""
        return

    def are_needed(self, move: Move) -> bool:
        """Whether applications go by this migration's state, so that it must outlast `finish`."""
        return False


class Removal(Part, ABC):
    """For a store in which `finish` can delete a collection that no longer serves."""

    @abstractmethod
    def describe(self, identity: str, *, is_target: bool) -> str | None:
        """Such as "the collection docs-v1". None if it is gone, or is to stay."""

    @abstractmethod
    def remove(self, identity: str) -> None:
        """With all that we keep for it, except a migration's notes. Safe to repeat."""


class Folders(Part, ABC):
    """For a store on this machine's disks, whose targets may lie in other folders."""

    shared: bool = False
    """Whether one path holds several collections."""

    @abstractmethod
    def path_of(self, name: str) -> Path | None:
        """The resolved file or folder for a name or identity. It need not exist yet."""

    @abstractmethod
    def address_of(self, path: Path) -> str:
        """What `open_store` and `Store.destination` take for it."""

    @abstractmethod
    def is_target(self, path: Path) -> bool:
        """Whether a migration's notes may be found for this path."""

    def relocate(self, identity: str, was: str, now: str) -> str:
        """What an identity saved with the target `was` means, now that the target is at `now`."""
        return identity

    def restore_point(self, move: Move) -> Collection | None:
        """For a source that must not change: a writable copy of it, the same each time."""
        return None

    def discarded(self, move: Move) -> None:
        """Hear that the operator has chosen to leave the source's late writes behind."""
        return


class Aliases(Part, ABC):
    """For a store that switches by aliases."""

    @abstractmethod
    def check(self, move: Move) -> None:
        """Raise InputError if `Store.switch` would be refused, as for a name that is taken."""


class Renames(Part, ABC):
    """For a store that switches by two renames, with a gap between them."""

    @abstractmethod
    def set_aside(self, move: Move, *, empty: bool = False) -> list[Collection]:
        """Those that took the name in the gap, and hold records to merge or may be `empty`."""


class Store(ABC):
    """A server, folder or file that holds collections."""

    address: str
    """To print in commands, WITHOUT secrets. Empty for a store in memory."""
    notes: Notes
    folders: Folders | None = None
    aliases: Aliases | None = None
    renames: Renames | None = None
    removal: Removal | None = None
    dialect: Dialect | None = None
    """With one, collections can be moved to and from other backends."""
    has_other_users: bool = True
    """Whether an application may be writing here while we are."""
    chooses_target: bool = False
    """Whether applications look for a target under the first name that `assess` offers."""
    scheme: str = ""
    """The scheme, such as "chroma", of the other stores that its own `destination` opens."""
    names_collections: bool = True
    """False where an address alone means one collection."""
    threads: bool = False
    """Whether one thread may read a collection while another writes to a different one."""
    takes_workers: bool = False
    """Whether several threads may read and write one collection at once, and gain by it."""
    rows_per_second: float = 3000
    """A typical rate of writing at 384 dimensions, for the plan's estimate of the duration."""
    deploy: str = ""
    """What to change in applications before a first migration, as a sentence."""
    pause: str = ""
    """What to pause for a cut-over or rollback between two collections, as a sentence."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Release what this store opened. Never close a client that the user gave."""
        return

    def is_transient(self, error: BaseException) -> bool:
        """Whether waiting or a smaller batch may help: time-outs, overload, a request too big."""
        return isinstance(error, TimeoutError | ConnectionError)

    @abstractmethod
    def open(self, name: str | None, vector: str | None = None) -> Collection:
        """Open by identity, name or alias, bound to the collection that it means now.

        None means the only one. If it is unknown or ambiguous, raise NotFound with the choices.
        """

    @abstractmethod
    def exists(self, name: str) -> bool:
        """Whether `open` would find this, without opening it. Notes alone do not count."""

    def names(self) -> list[str]:
        """Of the collections, without those that a migration is filling or has retired."""
        return []

    def with_documents(
        self, collection: Collection, *, create: bool, allow_pickle: bool
    ) -> Collection:
        """For a move: with the documents that are kept beside it, or that are to be created."""
        return collection

    def name_in_a_move(self, collection: Collection) -> str:
        return collection.name

    def application(self, collection: Collection) -> Application | None:
        """None if no other process can open it by itself, or it would not hold the data."""
        return None

    def line_to_change(self, move: Move) -> str:
        """The Python by which an application opens the target."""
        return ""

    def destination(self, to: str, *, write: bool) -> tuple["Store", str]:
        """The store that holds TARGET, and its name there. The caller closes another store.

        Create nothing yet: a refused migration leaves no trace. A target in another store may be
        given the name "", which means the same name as the source.
        """
        return self, to

    @abstractmethod
    def assess(self, source: Description, to: str | None, *, in_place: bool) -> Assessment:
        """The options and preconditions, for the target `to` if it is known. Writes nothing."""

    @abstractmethod
    def offer(self, source: Description, wanted: Layout, *, in_place: bool) -> Option:
        """The cost of `wanted.completed(...)`. No I/O."""

    @abstractmethod
    def create(self, name: str, source: Description, layout: Layout, space: Space) -> Collection:
        """Create an empty target, with all of the source's settings that this backend knows.

        The caller has checked that the name is ours: if it exists, complete what a killed call
        with the same arguments began.
        """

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
