"""A uniform sample of a collection, and the check that names a bad record."""

from dataclasses import dataclass

import numpy as np

from meanbit.adapters.contract import Batch, Collection, Id
from meanbit.core.checks import Floats, as_vectors
from meanbit.core.errors import BadRow, InputError
from meanbit.migrate.runtime.batches import read, walk_ids
from meanbit.migrate.runtime.pace import Pace


@dataclass(frozen=True)
class Sample:
    """Original vectors in random order, so that any slice is uniform too."""

    ids: list[Id]
    vectors: Floats
    total: int
    """The estimated number of records that have the vector."""


def checked_vectors(collection: Collection, batch: Batch, *, nonzero: bool) -> Floats:
    """The batch's vectors, or an error that names the first bad record by its id."""
    batch = batch.with_vectors()
    if not len(batch):
        return batch.vectors
    try:
        return as_vectors(batch.vectors, collection.dim, nonzero=nonzero)
    except BadRow as error:
        key = batch.ids[error.row]
        raise InputError(f"{collection.name}: the row with id {key!r} {error.fault}") from None


def sample(collection: Collection, size: int, pace: Pace, *, seed: int = 0) -> Sample:
    """A uniform sample of at most `size` records. Only their vectors are read."""
    random = np.random.default_rng(seed)
    chosen: list[Id] = []
    tickets = np.empty(0)
    listed = 0
    for ids in walk_ids(collection, pace, "listing"):
        # Every id draws a ticket, and the lowest tickets are the sample.
        drawn = random.random(len(ids))
        low = np.flatnonzero(drawn < (tickets.max() if len(tickets) >= size else 1))
        chosen += [ids[row] for row in low]
        tickets = np.concatenate([tickets, drawn[low]])
        listed += len(ids)
        if len(chosen) >= 2 * size:
            keep = np.sort(np.argpartition(tickets, size)[:size])
            chosen, tickets = [chosen[row] for row in keep], tickets[keep]
    # Stores read fastest in their own order, so the shuffle is made by placing the rows.
    keep = np.sort(np.argsort(tickets)[:size])
    wanted = list(dict.fromkeys(chosen[row] for row in keep))
    place = dict(zip(wanted, random.permutation(len(wanted)).tolist(), strict=True))
    vectors = np.empty((len(wanted), collection.dim), np.float32)
    found: dict[int, Id] = {}
    meter = pace.meter("sampling", len(wanted))
    for batch in read(collection, wanted, pace):
        rows = {place[key]: key for key in batch.with_vectors().ids}
        vectors[list(rows)] = checked_vectors(collection, batch, nonzero=False)
        found.update(rows)
        meter.advance(len(batch))
    meter.close()
    if not found:
        raise InputError(f"{collection.name} holds no vectors. Add some, or check the name")
    order = sorted(found)
    return Sample(
        [found[row] for row in order],
        vectors if len(order) == len(wanted) else vectors[order],
        round(listed * len(found) / len(wanted)),
    )
