"""Reading a collection in bounded memory, in batches that its store accepts."""

from collections.abc import Generator, Iterator, Sequence
from functools import partial

from meanbit.adapters.contract import Batch, Collection, Id
from meanbit.migrate.runtime.pace import Pace
from meanbit.migrate.runtime.retrying import bare


def walk(
    collection: Collection, pace: Pace, stage: str, *, check: bool = False
) -> Generator[Batch, None, None]:
    """Every record, batch by batch."""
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
