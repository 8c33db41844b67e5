"""`diagnose`: raw and centred scores of a collection. It writes nothing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from meanbit.adapters.contract import Collection
from meanbit.adapters.registry import open_store
from meanbit.core.analysis import diagnosis
from meanbit.core.space.blocks import Block
from meanbit.migrate.reports import OnProgress
from meanbit.migrate.runtime.pace import Pace
from meanbit.migrate.runtime.retrying import retrying
from meanbit.migrate.study.sample import sample


@dataclass(frozen=True)
class DiagnosisReport:
    source: str
    metric: str
    diagnosis: diagnosis.Diagnosis
    notices: tuple[str, ...]


def diagnose(
    store: Any,
    collection: str | None = None,
    *,
    vector: str | None = None,
    blocks: Sequence[Block | int] | None = None,
    progress: OnProgress = None,
) -> DiagnosisReport:
    """Diagnose a uniform sample of a collection's original vectors."""
    with opened_to_read(store, collection, vector, progress) as (source, pace):
        drawn = sample(source, diagnosis.DIAGNOSIS_ROWS, pace)
        blocks = blocks or (source.space.blocks if source.space else None)
        found = diagnosis.diagnose(drawn.vectors, blocks=blocks, metric=source.metric)
        found = replace(found, rows=drawn.total)
        return DiagnosisReport(source.name, source.metric, found, notices_about(source))


@contextmanager
def opened_to_read(
    store: Any, collection: str | None, vector: str | None, progress: OnProgress
) -> Iterator[tuple[Collection, Pace]]:
    with open_store(store) as opened:
        pace = Pace(progress=progress)
        yield retrying(opened, pace).open(collection, vector), pace


def notices_about(source: Collection) -> tuple[str, ...]:
    upgraded = "This collection is upgraded. The figures are for its original vectors."
    return tuple(filter(None, (source.lossy, upgraded if source.space else "")))
