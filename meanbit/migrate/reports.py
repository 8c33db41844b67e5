"""What each step of a migration returns. Every field turns into JSON with `dataclasses.asdict`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from meanbit.adapters.contract import Check, Id, Layout
from meanbit.core.analysis.diagnosis import Diagnosis
from meanbit.core.analysis.ranking import ScoreComparison
from meanbit.core.analysis.thresholds import Cutoffs
from meanbit.core.errors import CheckFailed


@dataclass(frozen=True)
class Progress:
    """What `progress` is called with. `done` and `total` count the rows of this stage."""

    stage: str
    done: int
    total: int | None
    seconds_left: float | None


OnProgress = Callable[[Progress], None] | None


@dataclass(frozen=True)
class Recall:
    """Recall at k against exact search, with a 95% interval."""

    value: float
    low: float
    high: float
    k: int
    candidates: int | None
    """How many are rescored. None: nothing is."""
    queries: int
    stand_ins: bool
    """Whether stored documents stood in for real queries, which flatters the figure."""


@dataclass(frozen=True)
class Changes:
    inserted: int = 0
    updated: int = 0
    deleted: int = 0

    @property
    def total(self) -> int:
        return self.inserted + self.updated + self.deleted

    def __add__(self, other: Changes) -> Changes:
        return Changes(
            self.inserted + other.inserted,
            self.updated + other.updated,
            self.deleted + other.deleted,
        )


@dataclass(frozen=True)
class Difference:
    kind: str
    """Such as "missing", "extra", "vector", "payload", "our vector", "setting" or "conflict"."""
    count: int
    ids: list[Id]
    """The first few."""
    detail: str

    def __str__(self) -> str:
        more = ", ..." if self.count > len(self.ids) else ""
        ids = f" ({', '.join(map(repr, self.ids))}{more})" if self.ids else ""
        return f"{self.kind}: {self.detail}{ids}"


@dataclass(frozen=True)
class Choice:
    """One row of a plan's comparison. Sizes are bytes for the whole collection, by part."""

    label: str
    layout: Layout | None
    recall: Recall | None
    """At the fewest candidates that meet the target, or the most allowed. None: not modelled."""
    meets_target: bool | None
    ram: dict[str, int]
    disk: dict[str, int]
    notes: list[str]
    curve: list[tuple[int, float]] = field(default_factory=list)
    """Recall against candidates."""
    milliseconds: float | None = None
    """For a search of part of the sample, where the backend's own engine was tried."""


@dataclass(frozen=True)
class Figures:
    """A collection as its users run it. None: not known."""

    ram: int | None
    """Bytes, of the whole process. For a server, the collection's share of it."""
    milliseconds: float | None
    """For one search."""
    disk: int | None
    recall: float | None


@dataclass(frozen=True)
class Plan:
    """From `plan`. `should_migrate` is the verdict, and `command` the way to act on it."""

    source: str
    rows: int
    dim: int
    metric: str
    sample_rows: int
    stand_ins: bool
    recall_target: float
    diagnosis: Diagnosis
    choices: list[Choice]
    recommended: str
    """The label of a choice."""
    should_migrate: bool
    advice: str
    before: Figures
    after: Figures | None
    """With the native setting if that is recommended, and else once a migration is finished."""
    layout: Layout | None
    """Of the migration that `command` makes."""
    target: str | None
    """Its target. None: in place."""
    instead: list[str]
    """The steps of a recommended native setting."""
    checks: list[Check]
    peak_ram: int
    """In the store, while source and target both exist."""
    peak_disk: int
    own_peak_ram: int
    """Of the process that migrates."""
    seconds: float
    notices: list[str]
    thresholds: Cutoffs | None
    """Thresholds for centred scores."""
    ranking: ScoreComparison | None
    """nDCG for each kind of score. None without judgements."""
    steps: list[str]
    command: str | None


@dataclass(frozen=True)
class MigrationReport:
    source: str
    target: str
    action: str
    """One of "copied", "resumed", "caught up" and "repaired"."""
    rows: int
    changes: Changes
    layout: Layout
    fingerprint: str
    forecast: Recall | None
    ram: dict[str, int]
    disk: dict[str, int]
    thresholds: Cutoffs | None
    """None for original scores, whose thresholds stay as they are."""
    seconds: float
    retries: int
    notices: list[str]
    next_step: str


@dataclass(frozen=True)
class Verification:
    """From `verify`. It is `ok` if there are no `differences`; short recall counts as one."""

    source: str
    target: str
    ok: bool
    rows: int
    differences: list[Difference]
    recall: Recall | None
    recall_target: float
    notices: list[str]
    next_step: str


@dataclass(frozen=True)
class SwitchReport:
    """From `cutover` and `rollback`. Not `ok` if there are conflicts; the switch still stands."""

    source: str
    target: str
    ok: bool
    phase: str
    caught_up: Changes
    """Carried over before the switch."""
    recovered: Changes
    """Writes that reached the collection which no longer serves, carried over after it."""
    conflicts: Difference | None
    """Ids changed on both sides, and left as they are on each."""
    recall: Recall | None
    notices: list[str]
    next_step: str


@dataclass(frozen=True)
class Status:
    source: str
    target: str | None
    phase: str
    """One of "not started", "copying", "copied", "cutting over", "cut over", "rolling back" and
    "rolled back"."""
    running: bool
    source_rows: int | None
    target_rows: int | None
    layout: Layout | None
    fingerprint: str | None
    updated: str | None
    """When the state last changed, in ISO 8601."""
    next_step: str


@dataclass(frozen=True)
class TuningReport:
    collection: str
    ok: bool
    recall_target: float
    before: Recall
    after: Recall
    notices: list[str]


@dataclass(frozen=True)
class Upgrade:
    """From `upgrade`, for one collection."""

    source: str
    ok: bool
    outcome: str
    """One of "upgraded", "ready to switch", "upgraded already", "left alone" and "refused"."""
    advice: str
    """Why it was left alone or refused."""
    target: str | None = None
    before: Figures | None = None
    after: Figures | None = None
    """Measured, unless it was left alone."""
    line: str = ""
    """What to change in the application."""
    steps: list[str] = field(default_factory=list)
    thresholds: Cutoffs | None = None
    notices: list[str] = field(default_factory=list)
    seconds: float = 0.0


@dataclass(frozen=True)
class Upgrades:
    ok: bool
    collections: list[Upgrade]


@dataclass(frozen=True)
class Finish:
    source: str
    done: bool
    """Whether it has acted, or only listed."""
    removes: list[str]
    gives_up: list[str]
    next_step: str


class Refused(CheckFailed):
    """A cut-over that did not switch, because source and target differ."""

    def __init__(self, message: str, differences: list[Difference]) -> None:
        super().__init__(message)
        self.differences = differences
