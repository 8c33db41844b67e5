"""The checks behind `verify` and `cutover`. None of them writes to a store."""

from dataclasses import dataclass, field
from typing import Any

from meanbit.adapters.contract import Collection, Description
from meanbit.migrate.records.baseline import SOURCE, TARGET, Baseline
from meanbit.migrate.records.compare import (
    Findings,
    Pairs,
    as_kept,
    differences,
    same_json,
    stale_ids,
)
from meanbit.migrate.records.moved import Moved
from meanbit.migrate.reports import Difference, Recall
from meanbit.migrate.runtime.batches import walk
from meanbit.migrate.runtime.pace import Pace
from meanbit.migrate.study.recall import RecallMeter

K = 10


@dataclass
class Outcome:
    rows: int = 0
    differences: list[Difference] = field(default_factory=list)
    recall: Recall | None = None
    notices: list[str] = field(default_factory=list)


def check_copy(
    source: Collection,
    target: Collection,
    pace: Pace,
    recall_meter: RecallMeter | None = None,
    baseline: Baseline | None = None,
) -> Outcome:
    """Compare every record and setting. The source's records also go to the other two, if given."""
    findings = Findings()
    pairs = Pairs(source, target, pace, "comparing")
    for ids, wanted, held in pairs:
        for key, kinds in differences(as_kept(target, wanted), held, source, target).items():
            for kind in kinds:
                findings.add(kind, [key])
        findings.add("our vector", stale_ids(held))
        if recall_meter:
            recall_meter.add(wanted)
        if baseline:
            baseline.record(SOURCE, ids, wanted)
            baseline.record(TARGET, ids, held)
    found = findings.all()
    both = source.describe(), target.describe()
    for side, now, listed, read in zip(
        (SOURCE, TARGET), both, pairs.listed, pairs.found, strict=True
    ):
        counted = now.rows
        if not listed == read == counted:
            detail = f"the {side} counts {counted:,} records, lists {listed:,} and gave {read:,}"
            found.append(Difference("count", 1, [], detail))
    # Settings stay behind in a move to another backend.
    settings = [] if isinstance(source, Moved) else _settings(*both)
    return Outcome(pairs.found[1], [*found, *settings, *_faults(both[1])])


def check_upgraded(collection: Collection, pace: Pace, recall_meter: RecallMeter | None) -> Outcome:
    """Recompute our encoding of every record of one collection."""
    findings, rows = Findings(), 0
    for batch in walk(collection, pace, "checking", check=True):
        findings.add("our vector", stale_ids(batch))
        rows += len(batch)
        if recall_meter:
            recall_meter.add(batch)
    return Outcome(rows, [*findings.all(), *_faults(collection.describe())])


def recall_meter_for(
    searched: Collection, originals: Collection, queries: Any, pace: Pace
) -> RecallMeter | None:
    """None if there is nothing to search."""
    if not originals.count():
        return None
    return RecallMeter(searched, originals, queries, K, pace)


def check_recall_met(
    outcome: Outcome,
    recall_meter: RecallMeter | None,
    target: float,
    queries: Any,
    tune_command: str,
) -> None:
    """Add the measured recall to `outcome`, and a difference if it falls short."""
    if recall_meter is None:
        return
    outcome.recall = measured = recall_meter.measure(target)
    outcome.notices += lossy_notices(recall_meter.originals)
    if measured.stand_ins:
        outcome.notices.append(
            "Stored documents stood in for queries, which can flatter recall. Give --queries."
        )
    if measured.value >= target:
        return
    searched, source = recall_meter.searched, recall_meter.originals
    way_out = f"Raise it with {tune_command}, or accept it with a lower --recall"
    if searched.space is not None and searched.space.codec is None:
        # With no codes, what is lost is lost by the backend's own graph, as in the source.
        way_out = "Raise the backend's own search effort, or accept it with a lower --recall"
        if source is not searched:
            before = (
                RecallMeter(source, source, queries, K, recall_meter.pace)
                .read_all()
                .measure(target)
            )
            if measured.high >= before.low:
                outcome.notices.append(
                    f"Recall is under {target:g}, but the source's own is {before.value:.3f}: "
                    "the backend's index sets it, not centring."
                )
                return
    detail = f"recall@{K} is {measured.value:.3f}, under the target {target:g}. {way_out}"
    outcome.differences.append(Difference("recall", 1, [], detail))


def lossy_notices(originals: Collection | None) -> list[str]:
    if originals is None or not originals.lossy:
        return []
    return [
        f"{originals.lossy} Recall is measured against those approximations. Against the "
        "embeddings that they were made from it is lower, and meanbit cannot tell by how much."
    ]


def _settings(source: Description, target: Description) -> list[Difference]:
    wanted, held = source.settings, target.settings
    found = []
    for name in sorted(wanted.keys() | held.keys()):
        if not same_json(wanted.get(name), held.get(name)):
            # Values are not shown, since an embedding function's settings can hold a key.
            if name in wanted and name in held:
                detail = f"{name} differs between source and target"
            else:
                detail = f"{name} is missing from the {TARGET if name in wanted else SOURCE}"
            found.append(Difference("setting", 1, [], detail))
    return found


def _faults(collection: Description) -> list[Difference]:
    return [Difference("setting", 1, [], fault) for fault in collection.faults]
