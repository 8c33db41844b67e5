"""After a switch either side may change, so writes are merged three ways against a baseline."""

from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal

from meanbit.adapters.contract import Batch, Collection, Id
from meanbit.core.errors import CheckFailed
from meanbit.migrate.history import rules
from meanbit.migrate.records.baseline import SOURCE, TARGET, Baseline
from meanbit.migrate.records.compare import Findings, as_kept, differences, pick
from meanbit.migrate.records.id_set import IdSet
from meanbit.migrate.records.transfer import Writer
from meanbit.migrate.reports import Changes, Difference
from meanbit.migrate.runtime.batches import fetch, walk
from meanbit.migrate.state.saved import Phase
from meanbit.migrate.state.session import Session, if_present

Policy = Literal["carry", "discard"] | None
"""What to do with the other side's changes. None carries them unless most records changed."""

# An emptied or rebuilt collection looks like a great many writes, and carrying them would wipe
# out the only good copy.
SUSPICIOUS_SHARE = 0.5
SUSPICIOUS_FROM = 10


class Suspicious(CheckFailed):
    """A merge that stopped before its first write, since most of the records had changed."""


@dataclass(frozen=True)
class Merged:
    changes: Changes = field(default_factory=Changes)
    differences: list[Difference] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def conflicts(self) -> Difference | None:
        return next((found for found in self.differences if found.kind == "conflict"), None)


def merge(session: Session, *, back: bool, policy: Policy = None, write: bool = True) -> Merged:
    """Carry the source's writes into the target, or the other way if `back`.

    A record that changed on the receiving side too is a conflict, and is never overwritten.
    Without `write`, what would be carried is reported as late writes.
    """
    giver = if_present(session.target_as_it_is if back else session.source)
    if giver is None:
        gone = TARGET if back else SOURCE
        return Merged(notices=[f"The {gone} has been deleted, so no late writes were looked for."])
    with closing(Baseline(session.notes)) as baseline:
        merging = _Merge(session, baseline.load(), back, policy, write)
        merging.take(giver)
        renames = session.target_store.renames
        for interim in renames.set_aside(session.state.move) if renames else ():
            merging.take_interim(interim)
        changes = merging.finish()
    notices = [giver.lossy] if giver.lossy and changes.total else []
    if merging.discarded:
        notices.append(f"{merging.discarded:,} changed records were left behind, as asked.")
    return Merged(changes, merging.findings.all(), notices)


class _Merge:
    def __init__(
        self, session: Session, baseline: Baseline, back: bool, policy: Policy, write: bool
    ) -> None:
        self.session, self.pace, self.baseline = session, session.pace, baseline
        self.back, self.policy, self.write = back, policy, write
        self.side, self.giving_side = (SOURCE, TARGET) if back else (TARGET, SOURCE)
        self.into = session.source() if back else session.target_as_it_is()
        self.findings, self.discarded, self.changes = Findings(), 0, Changes()
        self._writer: Writer | None = None

    def take(self, giver: Collection) -> None:
        baseline, pace = self.baseline, self.pace
        with closing(IdSet()) as suspects:
            self._find_changes(giver, suspects)
            for ids in baseline.intended_ids(self.side):
                suspects.add(ids)
            for ids in suspects.pages():
                pace.throttle(len(ids))
                theirs, ours = fetch(giver, ids, pace), fetch(self.into, ids, pace)
                clashes = set(baseline.changed(self.side, ids, ours, self.into))
                # An id that the listing only skipped has not changed, and so cannot clash.
                quiet = clashes.difference(baseline.changed(self.giving_side, ids, theirs, giver))
                ids = [key for key in ids if key not in quiet]
                agreed, ours = self._settle(giver, self.giving_side, ids, theirs, ours, clashes)
                baseline.record(self.side, agreed, ours)
                if self.policy == "discard":
                    # What was kept must win a later merge in the other direction too.
                    baseline.unsettle(self.side, set(ids).difference(agreed))
                baseline.record(
                    self.giving_side, ids if self.policy == "discard" else agreed, theirs
                )

    def take_interim(self, interim: Collection) -> None:
        """Merge a collection that an application made in the gap. Only new ids are taken."""
        side = f"stray {interim.identity}"
        for batch in walk(interim, self.pace, "merging"):
            ids = self.baseline.changed(side, batch.ids, batch, interim)
            agreed: list[Id] = []
            if interim.dim == self.into.dim:
                ours = fetch(self.into, ids, self.pace)
                agreed, _ = self._settle(interim, side, ids, batch, ours, set(ours.ids))
            elif self.policy != "discard":
                self.findings.add("conflict", ids)
            self.baseline.record(side, ids if self.policy == "discard" else agreed, batch)

    def finish(self) -> Changes:
        # The baseline may claim only writes that are durable.
        if self._writer:
            self._writer.collection.flush(index=True)
        if self.write:
            self.baseline.save()
        return self.changes

    def _find_changes(self, giver: Collection, suspects: IdSet) -> None:
        baseline, side, replaced = self.baseline, self.giving_side, 0
        with closing(IdSet()) as seen:
            for batch in walk(giver, self.pace, "looking for writes"):
                seen.add(batch.ids)
                suspects.add(changed := baseline.changed(side, batch.ids, batch, giver))
                replaced += baseline.count(side, changed)
            for ids in baseline.ids(side):
                suspects.add(gone := seen.lacks(ids))
                replaced += len(gone)
        had = baseline.count(side)
        if (
            self.write
            and not self.policy
            and replaced > max(SUSPICIOUS_FROM, SUSPICIOUS_SHARE * had)
        ):
            verb = "rollback" if self.back else "cutover"
            raise Suspicious(
                f"{replaced:,} of the {had:,} records that the {side} had at the cut-over are "
                f"changed or gone, as if it was emptied or rebuilt, so the {self.side} was left "
                "as it is. To leave them behind, give --changes discard. If they are real writes: "
                f"{self.session.commands(verb, changes='carry')}"
            )

    def _settle(
        self,
        giver: Collection,
        side: str,
        ids: list[Id],
        theirs: Batch,
        ours: Batch,
        clashes: set[Id],
    ) -> tuple[list[Id], Batch]:
        """Carry what does not clash. Returns the ids that now agree, and our records."""
        expected, both = as_kept(self.into, theirs), (giver, self.into)
        # One write that was made on both sides may have been kept more coarsely on either.
        unlike = differences(expected, ours, *both).keys() & differences(
            theirs, as_kept(giver, ours), *both
        )
        if self.policy == "discard":
            self.discarded += sum(key in unlike for key in ids)
            return [key for key in ids if key not in unlike], ours
        self.findings.add("conflict", [key for key in ids if key in unlike and key in clashes])
        carried = [key for key in ids if key in unlike and key not in clashes]
        if not self.write:
            self.findings.add("late write", carried)
        elif carried:
            writer = self._writer = self._writer or Writer(self._writable(), self.pace, giver)
            self.baseline.intend(self.side, carried, expected)
            with writer.collection.fenced():
                # Noting the intent took time, and what an application wrote meanwhile must stay.
                before, ours = ours, fetch(writer.collection, ids, self.pace)
                moved = differences(pick(before, carried), pick(ours, carried), self.into)
                self.changes += writer.carry(
                    [key for key in carried if key not in moved], theirs, ours
                )
                ours = fetch(writer.collection, ids, self.pace)
            unlike.intersection_update(differences(expected, ours, *both))
            self.findings.add("conflict", [key for key in carried if key in unlike])
            writer.flush()
            done = [key for key in carried if key not in unlike]
            self.baseline.confirm(done, {self.side: ours, side: theirs})
        return [key for key in ids if key not in unlike], ours

    def _writable(self) -> Collection:
        session = self.session
        if self.back:
            if session.state.phase == Phase.ROLLED_BACK:
                rules.before_late_write_back(session.lineage(), session.link)
            folders = session.source_store.folders
            self.into = (folders and folders.restore_point(session.state.move)) or self.into
            session.update(restored=self.into.identity)
        return self.into
