"""Reading a collection in bounded memory, in batches that its store accepts."""

from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from meanbit.adapters.contract import Batch, Collection, Id
from meanbit.migrate.runtime.pace import Pace
from meanbit.migrate.runtime.retrying import bare


class Run(NamedTuple):
    """Ids that a listing gave one after another, and the way to their records."""

    ids: list[Id]
    records: Callable[[], Batch]


def runs(collection: Collection, pace: Pace, stage: str, *, check: bool = False) -> Iterator[Run]:
    """Every record. For several workers only the ids are read here, and each reads its own run."""
    if pace.workers == 1:
        for batch in _scan(collection, pace, stage, check):
            yield Run(batch.ids, partial(Batch.joined, [batch], collection.dim))
        return
    size = pace.most_records(collection)
    for listed in walk_ids(collection, pace, stage):
        for ids in (listed[start : start + size] for start in range(0, len(listed), size)):
            pace.throttle(len(ids))
            yield Run(ids, partial(fetch, collection, ids, pace, check=check))


def walk(
    collection: Collection, pace: Pace, stage: str, *, check: bool = False
) -> Generator[Batch, None, None]:
    """Every record, batch by batch."""
    return pace.shared(lambda run: run.records(), runs(collection, pace, stage, check=check))


def _scan(collection: Collection, pace: Pace, stage: str, check: bool) -> Iterator[Batch]:
    meter = pace.meter(stage, collection.count())
    cursor = None
    while True:
        batch, cursor = pace.sized(collection, partial(bare(collection).scan, cursor, check=check))
        pace.throttle(len(batch))
        if len(batch):
            yield batch
        meter.advance(len(batch))
        if cursor is None:
            return meter.close()


def walk_ids(collection: Collection, pace: Pace, stage: str) -> Iterator[list[Id]]:
    """Every id, batch by batch."""
    meter = pace.meter(stage, collection.count())
    cursor = None
    while True:
        ids, cursor = pace.sized(collection, partial(bare(collection).list_ids, cursor), light=True)
        if ids:
            yield ids
        meter.advance(len(ids))
        if cursor is None:
            return meter.close()


def read(
    collection: Collection, ids: Sequence[Id], pace: Pace, *, check: bool = False
) -> Iterator[Batch]:
    """The records with these ids, in batches that the store accepts."""
    return pace.in_parts(
        collection, len(ids), lambda part: bare(collection).read(ids[part], check=check)
    )


def fetch(collection: Collection, ids: Sequence[Id], pace: Pace, *, check: bool = False) -> Batch:
    return Batch.joined(list(read(collection, ids, pace, check=check)), collection.dim)
