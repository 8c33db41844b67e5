"""Searching a collection as a wrapper would, and storing how hard wrappers are to search."""

from dataclasses import dataclass, replace

from qdrant_client import models

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.contract import Id, TunedByCandidates
from meanbit.adapters.qdrant.stored import schema
from meanbit.adapters.qdrant.stored.companion import Companion
from meanbit.adapters.qdrant.stored.record import MAX_CANDIDATES, Entry, Record
from meanbit.adapters.qdrant.stored.state import AddedVector, Context, Setup, record_of
from meanbit.adapters.qdrant.wrapper import guard
from meanbit.adapters.qdrant.wrapper.query_inputs import nearest
from meanbit.adapters.qdrant.wrapper.rewrite import rewritten
from meanbit.adapters.qdrant.wrapper.strays import Strays
from meanbit.core.checks import Floats, check_count
from meanbit.core.errors import SpaceError

_QUERIES_PER_REQUEST = 32


@dataclass
class Searches(TunedByCandidates):
    context: Context
    setup: Setup
    user_vector: str
    ours: AddedVector | None

    def run(self, queries: Floats, k: int, candidates: int | None) -> list[list[Id]]:
        client, name = self.context.api.client, self.setup.name
        ours = self.ours and replace(self.ours, entry=self.entry())
        if ours and candidates is not None:
            ours = replace(ours, entry=_tuned(ours.entry, candidates, k))
        most = schema.limits_of(client.get_collection(name).config).search_max_batchsize
        step = min(_QUERIES_PER_REQUEST, most or _QUERIES_PER_REQUEST)
        blank = models.QueryRequest(using=self.user_vector, limit=k, with_payload=False)
        found: list[list[Id]] = []
        for start in range(0, len(queries), step):
            asked = map(nearest, queries[start : start + step].tolist())
            requests = [blank.model_copy(update={"query": each}) for each in asked]
            if ours is not None:
                strays = Strays(self.context, self.setup, ours, searches=len(requests))
                requests = [run_blocking(rewritten(strays, each))[0] for each in requests]
            replies = client.query_batch_points(name, requests)
            found += [[hit.id for hit in reply.points] for reply in replies]
        return found

    def candidates(self, k: int) -> int | None:
        return self.entry().candidates_for(k)

    def set_candidates(self, candidates: int, k: int) -> None:
        assert self.ours is not None
        tuned = replace(self.ours, entry=_tuned(self.entry(), candidates, k))
        entry = run_blocking(guard.calibrated(self.context, self.setup, tuned))
        record = self.record()
        slot = "active" if record.active and record.active.name == entry.name else "next"
        self.save(record.changed(**{slot: entry}))

    def record(self) -> Record:
        """Read afresh, as is `entry`."""
        name = self.setup.name
        record = record_of(name, self.context.api.client.get_collection(name))
        if record is None:
            raise SpaceError(f"{name!r} is no longer upgraded. Run the command again")
        return record

    def entry(self) -> Entry:
        for entry in self.record().entries:
            if self.ours and entry.name == self.ours.name:
                return entry
        raise SpaceError(f"the Space of {self.setup.name!r} has changed. Run the command again")

    def save(self, record: Record) -> None:
        run_blocking(Companion(self.context.api, self.setup.name).save_record(record))


def _tuned(entry: Entry, candidates: int, k: int) -> Entry:
    counts = {"candidates": candidates, "k": k}
    return entry.model_copy(
        update={name: check_count(name, n, 1, MAX_CANDIDATES) for name, n in counts.items()}
    )
