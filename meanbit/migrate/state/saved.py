"""Where a migration stands. It is saved with the target."""

import base64
from dataclasses import asdict, dataclass, fields, replace
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

import msgspec
import numpy as np

from meanbit.adapters.contract import Layout, Move
from meanbit.adapters.contract.portable import Shape
from meanbit.adapters.keyvalue import space_from, space_text
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats
from meanbit.core.errors import InputError
from meanbit.core.space.space import Space
from meanbit.migrate.state.notebook import Notebook

VERSION = 1
KEPT_QUERIES = 600


class Phase(StrEnum):
    COPYING = "copying"
    COPIED = "copied"
    CUTTING_OVER = "cutting over"
    CUT_OVER = "cut over"
    ROLLING_BACK = "rolling back"
    ROLLED_BACK = "rolled back"


BEFORE_SWITCH = (Phase.COPYING, Phase.COPIED)
SWITCHED = (Phase.CUTTING_OVER, Phase.CUT_OVER, Phase.ROLLING_BACK)
UNDOING = (Phase.ROLLING_BACK, Phase.ROLLED_BACK)
AT_REST = (Phase.CUT_OVER, Phase.ROLLED_BACK)


@dataclass(frozen=True)
class State:
    """`Move` explains the fields that the two share."""

    phase: Phase
    name: str
    source: str
    to: str
    target: str
    """Empty until the target is fully created."""
    in_place: bool
    elsewhere: bool
    vector: str | None
    fingerprint: str
    layout: Layout
    recall: float
    candidates: int | None
    """What the forecast says that the recall target needs."""
    memo: Any = None
    previous: Layout | None = None
    previous_fingerprint: str | None = None
    """In place: the layout and Space that served before, which a rollback brings back."""
    alias: str | None = None
    restored: str | None = None
    shape: Shape | None = None
    """Set for a move to another backend."""
    finished: bool = False
    updated: str = ""

    @property
    def is_idle_copy(self) -> bool:
        """Whether it has a target of its own that no application has been sent to."""
        return not self.in_place and self.phase in BEFORE_SWITCH

    @property
    def move(self) -> Move:
        return Move(**{field.name: getattr(self, field.name) for field in fields(Move)})


def _key(in_place: bool) -> str:
    # The target of a copy may later be migrated in place, and both stay open to a rollback.
    return "state-in-place" if in_place else "state"


def _now() -> str:
    return datetime.now(UTC).isoformat()


def save_state(notes: Notebook, state: State) -> State:
    state = replace(state, updated=_now())
    notes.put(_key(state.in_place), {"version": VERSION, **asdict(state)})
    return state


def load_state(notes: Notebook, *, in_place: bool, backups: bool = True) -> State | None:
    """A backup is a target that was copied without its source, while the first one remains."""
    saved = notes.get(_key(in_place), dict[str, Any])
    if saved is None:
        return None
    if (version := saved.pop("version", None)) != VERSION:
        raise InputError(
            f"the migration to {notes.to} has state of format version {version!r:.20}, and this "
            f"meanbit reads {VERSION}. Use the version of meanbit that began it"
        )
    try:
        state = msgspec.convert(saved, State)
    except msgspec.ValidationError as error:
        raise notes.damaged(_key(in_place)) from error
    folders = notes.store.folders
    if state.to == notes.to or folders is None:
        return state
    places = {key: getattr(state, key) for key in ("name", "source", "to", "target", "restored")}
    moved: dict[str, Any] = {
        key: place and folders.relocate(place, state.to, notes.to) for key, place in places.items()
    }
    if not backups and moved["source"] == state.source:
        first = Notebook(notes.store, state.to, notes.pace)
        if first.has(_key(in_place)):
            return None
    return replace(state, **moved)


def drop_state(notes: Notebook, state: State) -> None:
    notes.drop([*["created"] * (not state.in_place), _key(state.in_place)])
    if not notes.has(_key(not state.in_place)):
        notes.store.notes.tidy(notes.to)


def note_creation(notes: Notebook) -> None:
    notes.put("created", {"at": _now()})


def created_at(notes: Notebook) -> str:
    """When the target was begun, to compare with `State.updated`. "" if that was not noted."""
    return (notes.get("created", dict[str, str]) or {}).get("at", "")


def keep_queries(notes: Notebook, queries: Floats | None) -> None:
    """Later steps measure with these, unless they are given others."""
    if queries is None:
        return notes.drop_lines("queries")
    if len(queries) > KEPT_QUERIES:
        # In threes, so that those which guided the fit are still the ones that are not scored.
        firsts = 3 * sample_rows(len(queries) // 3, KEPT_QUERIES // 3)
        queries = queries[(firsts[:, None] + np.arange(3)).ravel()]
    lines = (base64.b64encode(row.tobytes()).decode() for row in queries.astype("<f4"))
    return notes.put_lines("queries", lines)


def kept_queries(notes: Notebook) -> Floats | None:
    if not notes.has("queries"):
        return None
    lines = list(notes.lines("queries"))
    return np.array([np.frombuffer(base64.b64decode(line), "<f4") for line in lines])


def save_space(notes: Notebook, space: Space) -> None:
    notes.put_lines(f"space-{space.fingerprint}", [space_text(space)])


def load_space(notes: Notebook, fingerprint: str) -> Space:
    key = f"space-{fingerprint}"
    if (space := space_from("".join(notes.lines(key)), fingerprint)) is None:
        raise notes.damaged(key)
    return space


def drop_space(notes: Notebook, fingerprint: str) -> None:
    notes.drop_lines(f"space-{fingerprint}")
