"""`drift`: whether a collection has moved away from its stored mean. It writes nothing."""

import os
import shlex
from dataclasses import asdict, dataclass
from itertools import count
from typing import Any

from meanbit.adapters.contract import Collection, Layout, Store
from meanbit.adapters.registry import has_scheme
from meanbit.core.drift import MAX_SHIFT, measure_drift
from meanbit.core.errors import InputError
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
            home, source = session.there, session.target()
        else:
            home, source = session.home, session.named()
        if source.space is None or source.layout is None:
            raise InputError(
                f"{source.name} has no stored mean to drift from. "
                "Migrate it first, or give its target with --to"
            )
        vectors = sample(source, _DRIFT_ROWS, session.pace).vectors
        found = measure_drift(source.space, vectors, max_shift=max_shift)
        command = refit_command(home, source, source.layout) if found.refit else None
        return DriftReport(
            source.name, not found.refit, found.rows, found.shift, found.limit, command
        )


def refit_command(store: Store, source: Collection, layout: Layout) -> str:
    """The migration that keeps the layout, and fits it to the vectors that are there now."""
    is_file = not has_scheme(store.address) and os.path.exists(source.name)
    words = [source.name] if is_file else [store.address, "-c", source.name]
    settings = {"vector": source.vector, **asdict(layout)}
    if layout.codec != "allocated":
        del settings["code_bytes"]
    for name, value in settings.items():
        words += [f"--{name.replace('_', '-')}", str(value)] if value else []
    try:
        store.offer(source, layout, in_place=True)
        words += ["--in-place", "--refit"]
    except InputError:
        stem, suffix = os.path.splitext(source.name) if is_file else (source.name, "")
        names = (f"{stem}-refit{number}{suffix}" for number in count(1))
        words += ["--to", next(name for name in names if not store.exists(name))]
    return shlex.join(["meanbit", "migrate", *words])
