"""Records in terms that every backend shares, for a move from one to another."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from meanbit.adapters.contract.records import Id

NODE = "_node_content"
"""The metadata key under which LlamaIndex keeps a whole node, as JSON."""


class Portable(NamedTuple):
    id: Id
    document: str | None
    metadata: dict[str, Any]


class NotCarried(Exception):
    """Its text ends the sentence "the record cannot be moved, as ..."."""


@dataclass(frozen=True)
class Shape:
    """What a pass over all of a move's records found. It is saved with the migration."""

    documents: bool
    """Whether any record has a document or metadata."""
    whole_ids: bool


class Dialect(ABC):
    """How one backend spells a record's id and `Batch.extras`. No I/O."""

    name: str
    normalises: bool = False
    """Whether it stores cosine vectors at length 1."""
    advice: str = ""
    """How applications find what was moved here, as a sentence."""

    @abstractmethod
    def portable(self, key: Id, extras: dict[str, Any]) -> Portable: ...

    @abstractmethod
    def own(self, record: Portable, shape: Shape | None) -> tuple[Id, dict[str, Any]]:
        """`shape` is None while it is still being found."""

    def own_id(self, key: Id, shape: Shape | None) -> Id:
        return self.own(Portable(key, None, {}), shape)[0]

    def collection_name(self, name: str) -> str:
        """For records that come from a file with this stem."""
        return name


def is_whole(key: Id) -> bool:
    """Whether an index can keep this id as a number."""
    return isinstance(key, int) and key < 2**63 - 1


def refuse_other_parts(extras: dict[str, Any], *known: str) -> None:
    if others := [part for part, value in extras.items() if part not in known and value]:
        raise NotCarried(f"only its own backend can keep its {others[0]} part")
