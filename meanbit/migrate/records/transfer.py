"""Making a target hold what its source holds: the first copy, catch-ups, and filling in place."""

import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

from meanbit.adapters.contract import Batch, Collection, Id
from meanbit.core.checks import refuses_zero
from meanbit.migrate.records.compare import Pairs, as_kept, differences, fetch, pick, stale_ids
from meanbit.migrate.reports import Changes
from meanbit.migrate.runtime.batches import walk
from meanbit.migrate.runtime.pace import Pace
from meanbit.migrate.runtime.retrying import bare
from meanbit.migrate.study.sample import checked_vectors

REPAIR_ROUNDS = 8
FLUSH_SECONDS = 60.0


class Writer:
    """Writes to one collection in batches that it accepts, and counts the changes."""

    def __init__(self, collection: Collection, pace: Pace, origin: Collection) -> None:
        self.collection, self.pace, self.origin = collection, pace, origin
        self.inserted = self.updated = self.deleted = 0
        self._flushed = time.monotonic()

    @property
    def changes(self) -> Changes:
        return Changes(self.inserted, self.updated, self.deleted)

    def encode(self, batch: Batch) -> Any:
        if self.collection.space is not None:
            # The encoder would name a row of this batch, and the operator needs the id.
            nonzero = refuses_zero(self.collection.space.scores)
            checked_vectors(self.origin, batch, nonzero=nonzero)
        return bare(self.collection).encode(batch)

    def write(self, batch: Batch, encoded: Any = None) -> None:
        write = bare(self.collection).write

        def write_part(part: slice) -> None:
            if part.stop - part.start < len(batch):
                write(self.encode(batch.take(range(part.start, part.stop))))
            else:
                write(self.encode(batch) if encoded is None else encoded)

        for _ in self.pace.in_parts(self.collection, len(batch), write_part):
            pass
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self.flush()

    def carry(self, ids: Sequence[Id], wanted: Batch, held: Batch) -> None:
        """Make these ids, of which the collection has `held`, what they are in `wanted`."""
        if not ids:
            return
        records, before = pick(wanted, ids), set(held.ids)
        gone = list(before.intersection(ids).difference(records.ids))
        self.write(records)
        delete = bare(self.collection).delete
        for _ in self.pace.in_parts(self.collection, len(gone), lambda part: delete(gone[part])):
            pass
        updated = len(before.intersection(records.ids))
        self.inserted += len(records) - updated
        self.updated += updated
        self.deleted += len(gone)

    def flush(self) -> None:
        self.collection.flush()
        self._flushed = time.monotonic()


def copy(source: Collection, target: Collection, pace: Pace) -> Changes:
    """Fill an empty target. One batch is read and one encoded while another is written."""
    writer = Writer(target, pace, source)
    batches = walk(source, pace, "copying")
    if all(store.threads for store in pace.stores):
        batches = _read_ahead(batches)
    waiting: tuple[Batch, Future[Any]] | None = None
    with closing(batches), ThreadPoolExecutor(1) as encoder:
        for batch in batches:
            ready, waiting = waiting, (batch, encoder.submit(writer.encode, batch))
            if ready:
                writer.write(ready[0], ready[1].result())
            writer.inserted += len(batch)
        if waiting:
            writer.write(waiting[0], waiting[1].result())
    return writer.changes


def catch_up(source: Collection, target: Collection, pace: Pace) -> Changes:
    """Write what differs and delete what is gone. It needs no cursor, so it also resumes."""
    target.adopt(source.describe())
    writer = Writer(target, pace, source)
    for _, wanted, held in Pairs(source, target, pace, "catching up"):
        wrong = [*differences(as_kept(target, wanted), held, source, target), *stale_ids(held)]
        writer.carry(wrong, wanted, held)
    return writer.changes


def fill(view: Collection, pace: Pace, stage: str = "encoding") -> Changes:
    """Give every record our vector, in place."""
    writer = Writer(view, pace, view)
    for batch in walk(view, pace, stage, check=True):
        wrong = stale_ids(batch)
        writer.updated += len(wrong)
        # A live write can land between our read and our write, which then pairs the new vector
        # with the old encoding. Only reading again shows that.
        for _ in range(REPAIR_ROUNDS):
            if not wrong:
                break
            writer.write(pick(batch, wrong))
            batch = fetch(view, wrong, pace, check=True)
            wrong = stale_ids(batch)
    return writer.changes


def _read_ahead(batches: Iterator[Batch]) -> Generator[Batch, None, None]:
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = reader.submit(next, batches, None)
            yield batch
