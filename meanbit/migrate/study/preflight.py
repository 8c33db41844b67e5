"""What `migrate` decides and refuses before its first write."""

import shutil
from dataclasses import dataclass, fields, replace
from typing import Any

from rich.filesize import decimal

from meanbit.adapters.contract import Collection, Description, Layout, Option, Store
from meanbit.core.analysis.thresholds import Cutoffs
from meanbit.core.checks import refuses_zero
from meanbit.core.errors import CheckFailed, InputError, SpaceError
from meanbit.core.space.space import Space
from meanbit.migrate.records.checks import K
from meanbit.migrate.reports import Recall
from meanbit.migrate.runtime.batches import walk
from meanbit.migrate.state.session import Session
from meanbit.migrate.study.forecast import SampleStudy
from meanbit.migrate.study.sample import checked_vectors

DISK_MARGIN = 1.1
_LOPSIDED = (
    "a few columns, or the vectors' lengths, decide the scores, so these codes cannot rank them. "
    "Nothing was written. Scale the columns alike, or leave the collection as it is"
)


@dataclass(frozen=True)
class Request:
    layout: Layout
    space: Space | None
    in_place: bool
    queries: Any
    recall: float
    threshold: float | None


@dataclass(frozen=True)
class Prepared:
    """All that is decided before the first write."""

    option: Option
    space: Space
    forecast: Recall | None
    thresholds: Cutoffs | None
    notices: list[str]


def layout_of(space: Space, wanted: Layout) -> Layout:
    own = replace(
        wanted,
        scores=space.scores,
        codec=space.codec or "none",
        code_bytes=space.code_bytes or None,
        whiten=space.whiten or None,
    )
    if clash := layout_clash(wanted, own):
        raise SpaceError(f"the given Space has {clash}. Make the flags agree with it")
    return own


def layout_clash(wanted: Layout, settled: Layout) -> str | None:
    for field in fields(Layout):
        asked, has = getattr(wanted, field.name), getattr(settled, field.name)
        if asked is not None and asked != (has or {"copies": 1}.get(field.name)):
            return f"--{field.name.replace('_', '-')} {has or 'unset'}, not {asked}"
    return None


def prepare(session: Session, source: Collection, request: Request) -> Prepared:
    pace, wanted, space = session.pace, request.layout, request.space
    # A refit keeps what the operator chose before, unless a flag says otherwise.
    like = source.space if source.space and source.space.scores == wanted.scores else None
    if like and source.layout and wanted == Layout(wanted.scores):
        wanted = source.layout
    described = source.describe()
    option = session.target_store.offer(described, wanted, in_place=request.in_place)
    assert option.layout is not None
    _refuse_unready_store(session, described, option, request.in_place)
    study = SampleStudy(source, request.queries, pace)
    if source.fast_reads or session.is_move:  # What cannot be moved is refused as it is read.
        nonzero = refuses_zero(wanted.scores)
        for batch in walk(source, pace, "checking"):
            checked_vectors(source, batch, nonzero=nonzero)
    if wanted.scores == "centred" and space is None and study.diagnosis.verdict == "centred":
        raise InputError(
            f"the vectors of {source.name} are already centred, so centring them again would "
            "only add noise. Leave them as they are, or use --scores original to compress them"
        )
    meter = pace.meter("fitting", 2)
    if space is None:
        space = study.fit(option.layout, query_mean=option.query_mean, like=like)
    elif (space.dim, space.metric) != (source.dim, source.metric):
        raise SpaceError(
            f"the given Space is for {space.dim} dimensions under {space.metric}, and "
            f"{source.name} has {source.dim} under {source.metric}. Fit one on this collection"
        )
    meter.advance(1)
    outlook = study.outlook(space, option, request.recall, K)
    meter.advance(1)
    if outlook and not outlook.meets_target:
        short = _short_of_target(outlook.recall, request.recall)
        raise CheckFailed(_LOPSIDED if space.shortlist_share else short)
    thresholds = study.cutoffs(space, request.threshold)
    notices = study.notices(option.layout)
    if request.threshold is not None and space.scores == "original" and not session.is_move:
        notices.append(f"Scores keep their scale, so the threshold stays {request.threshold:g}.")
    return Prepared(option, space, outlook.recall if outlook else None, thresholds, notices)


def _refuse_unready_store(
    session: Session, source: Description, option: Option, in_place: bool
) -> None:
    for check in session.target_store.assess(source, session.to, in_place=in_place).checks:
        if check.ok is False:
            raise InputError(f"{check.name}: {check.detail}")
    needed, free = sum(option.disk.values()), free_bytes(session.target_store, session.to)
    if in_place:
        needed -= source.rows * source.dim * 4
    if free is not None and free < needed * DISK_MARGIN:
        raise CheckFailed(
            f"the target needs about {decimal(round(needed * DISK_MARGIN))} of disk, and "
            f"{decimal(free)} is free. Nothing was written. Free some space, or choose a target "
            "on another disk"
        )


def free_bytes(store: Store, name: str) -> int | None:
    """On the disk where this collection is or will be, if that is on this machine."""
    if not (store.folders and (path := store.folders.path_of(name))):
        return None
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free


def _short_of_target(expected: Recall, target: float) -> str:
    effort = f"even with {expected.candidates} candidates" if expected.candidates else "unrescored"
    ways = ["lower --recall", "choose a better --codec or more --code-bytes"]
    margin = ""
    if expected.stand_ins and expected.candidates:
        margin = " and the margin that it needs when documents stand in for queries"
        ways.insert(0, "give real --queries")
    return (
        f"recall@{expected.k} is forecast at {expected.value:.3f} {effort}, short of the target "
        f"{target:g}{margin}. Nothing was written. You can {', or '.join(ways)}"
    )
