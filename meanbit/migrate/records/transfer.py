"""Making a target hold what its source holds: the first copy, catch-ups, and filling in place."""

import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

from meanbit.adapters.contract import Batch, Collection, Id
from meanbit.core.checks import refuses_zero
from meanbit.migrate.records.compare import Pair, Pairs, as_kept, differences, pick, stale_ids
from meanbit.migrate.reports import Changes
from meanbit.migrate.runtime.batches import Run, fetch, runs, walk
from meanbit.migrate.runtime.pace import Pace
from meanbit.migrate.runtime.retrying import bare
from meanbit.migrate.study.sample import checked_vectors

REPAIR_ROUNDS = 8
FLUSH_SECONDS = 60.0


class Writer:
    """Writes to one collection in batches that it accepts."""

    def __init__(self, collection: Collection, pace: Pace, origin: Collection) -> None:
        self.collection, self.pace, self.origin = collection, pace, origin
        self._flushed = time.monotonic()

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

    def carry(self, ids: Sequence[Id], wanted: Batch, held: Batch) -> Changes:
        """Make these ids, of which the collection has `held`, what they are in `wanted`."""
        if not ids:
            return Changes()
        records, before = pick(wanted, ids), set(held.ids)
        gone = list(before.intersection(ids).difference(records.ids))
        self.write(records)
        delete = bare(self.collection).delete
        for _ in self.pace.in_parts(self.collection, len(gone), lambda part: delete(gone[part])):
            pass
        updated = len(before.intersection(records.ids))
        return Changes(len(records) - updated, updated, len(gone))

    def flush(self) -> None:
        self.collection.flush()
        self._flushed = time.monotonic()


def copy(source: Collection, target: Collection, pace: Pace) -> Changes:
    """Fill an empty target. A lone worker reads one batch and encodes one as it writes a third."""
    writer = Writer(target, pace, source)

    def copy_run(run: Run) -> int:
        writer.write(batch := run.records())
        return len(batch)

    if pace.workers > 1:
        return Changes(sum(pace.shared(copy_run, runs(source, pace, "copying"))))
    batches, rows = walk(source, pace, "copying"), 0
    if all(store.threads for store in pace.stores):
        batches = _read_ahead(batches)
    waiting: tuple[Batch, Future[Any]] | None = None
    with closing(batches), ThreadPoolExecutor(1) as encoder:
        for batch in batches:
            ready, waiting = waiting, (batch, encoder.submit(writer.encode, batch))
            if ready:
                writer.write(ready[0], ready[1].result())
            rows += len(batch)
        if waiting:
            writer.write(waiting[0], waiting[1].result())
    return Changes(rows)


def catch_up(source: Collection, target: Collection, pace: Pace) -> Changes:
    """Write what differs and delete what is gone. It needs no cursor, so it also resumes."""
    target.adopt(source.describe())
    writer = Writer(target, pace, source)

    def mend(pair: Pair) -> Changes:
        _, wanted, held = pair
        wrong = [*differences(as_kept(target, wanted), held, source, target), *stale_ids(held)]
        return writer.carry(wrong, wanted, held)

    return sum(Pairs(source, target, pace, "catching up").map(mend), Changes())


def fill(view: Collection, pace: Pace, stage: str = "encoding") -> Changes:
    """Give every record our vector, in place."""
    writer = Writer(view, pace, view)

    def fill_run(run: Run) -> int:
        wrong = first = stale_ids(batch := run.records())
        # A live write can land between our read and our write, which then pairs the new vector
        # with the old encoding. Only reading again shows that.
        for _ in range(REPAIR_ROUNDS):
            if not wrong:
                break
            writer.write(pick(batch, wrong))
            batch = fetch(view, wrong, pace, check=True)
            wrong = stale_ids(batch)
        return len(first)

    return Changes(updated=sum(pace.shared(fill_run, runs(view, pace, stage, check=True))))


def _read_ahead(batches: Iterator[Batch]) -> Generator[Batch, None, None]:
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = reader.submit(next, batches, None)
            yield batch
