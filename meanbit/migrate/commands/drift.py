"""`drift`: whether a collection has moved away from its stored mean. It writes nothing."""

from dataclasses import asdict, dataclass
from typing import Any

from meanbit.adapters.contract import Collection, Layout, Store
from meanbit.core.analysis.drift import MAX_SHIFT, measure_drift
from meanbit.core.command_line import command
from meanbit.core.errors import InputError
from meanbit.migrate.commands.plan import free_name
from meanbit.migrate.history.discover import place_of
from meanbit.migrate.reports import OnProgress
from meanbit.migrate.state.session import open_session
from meanbit.migrate.study.sample import sample

_DRIFT_ROWS = 5000


@dataclass(frozen=True)
class DriftReport:
    source: str
    ok: bool  # false if a refit is due
    sampled: int
    shift: float
    limit: float
    command: str | None


def drift(
    store: Any,
    collection: str | None = None,
    *,
    to: str | None = None,
    vector: str | None = None,
    max_shift: float = MAX_SHIFT,
    progress: OnProgress = None,
) -> DriftReport:
    """Whether an upgraded collection, or a source's target, has moved away from its stored mean."""
    with open_session(store, collection, vector, to, search=False, progress=progress) as session:
        if to is None and session.named().space is None:
            session.find()
        if to is not None or (session.saved and not session.saved.in_place):
            store, source = session.target_store, session.target()
        else:
            store, source = session.source_store, session.named()
        if source.space is None or source.layout is None:
            raise InputError(
                f"{source.name} has no stored mean to drift from. "
                "Migrate it first, or give its target with --to"
            )
        vectors = sample(source, _DRIFT_ROWS, session.pace).vectors
        found = measure_drift(source.space, vectors, max_shift=max_shift)
        refit = refit_command(store, source, source.layout) if found.refit else None
        return DriftReport(
            source.name, not found.refit, found.rows, found.shift, found.limit, refit
        )


def refit_command(store: Store, source: Collection, layout: Layout) -> str:
    """The migration that keeps the layout, and fits it to the vectors that are there now."""
    settings = {"vector": source.vector, **asdict(layout)}
    if layout.codec != "allocated":
        del settings["code_bytes"]
    if source.in_place:
        settings |= {"in_place": True, "refit": True}
    else:
        names = store.assess(source.describe(), None, in_place=False).targets
        settings["to"] = free_name(store, source.name, names)
    if store.names_collections:
        return command("migrate", store.address, source.name, **settings)
    return command("migrate", place_of(store, source.identity).address, **settings)
