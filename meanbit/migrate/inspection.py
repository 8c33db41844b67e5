"""Diagnosis, evaluation and drift on a store. Nothing here writes.

`store` is a client or a STORE address, as for `plan`.
"""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import count
from typing import Any

from meanbit.adapters.contract import Batch, Collection, Layout, Store
from meanbit.adapters.files import VectorTable, open_vectors, read_judgements, read_vectors
from meanbit.adapters.registry import has_scheme, open_store
from meanbit.core import diagnosis
from meanbit.core.blocks import Block
from meanbit.core.checks import Floats, Scores, as_vectors
from meanbit.core.drift import MAX_SHIFT, measure_drift
from meanbit.core.errors import InputError
from meanbit.core.evaluation import comparison
from meanbit.core.evaluation.forecast import forecast_rows
from meanbit.core.evaluation.ranking import ScoreComparison, compare_scores_in_batches
from meanbit.core.projection import Projection
from meanbit.core.space import Space, load
from meanbit.migrate.pacing import Pace
from meanbit.migrate.reports import OnProgress
from meanbit.migrate.sampling import checked_vectors, sample, walk
from meanbit.migrate.session import open_session

_DRIFT_ROWS = 5000


@dataclass(frozen=True)
class DiagnosisReport:
    source: str
    metric: str
    diagnosis: diagnosis.Diagnosis
    notices: tuple[str, ...]


@dataclass(frozen=True)
class DriftReport:
    source: str
    ok: bool  # false if a refit is due
    sampled: int
    shift: float
    limit: float
    command: str | None


def diagnose(
    store: Any,
    collection: str | None = None,
    *,
    vector: str | None = None,
    blocks: Sequence[Block | int] | None = None,
    progress: OnProgress = None,
) -> DiagnosisReport:
    """Diagnose a uniform sample of a collection's original vectors."""
    with _opened(store, collection, vector, progress) as (source, pace):
        drawn = sample(source, diagnosis.DIAGNOSIS_ROWS, pace)
        blocks = blocks or (source.space.blocks if source.space else None)
        found = diagnosis.diagnose(drawn.vectors, blocks=blocks, metric=source.metric)
        found = replace(found, rows=drawn.total)
        return DiagnosisReport(source.name, source.metric, found, _notices(source))


def evaluate(
    store: Any,
    collection: str | None = None,
    *,
    vector: str | None = None,
    queries: Any = None,
    qrels: Any = None,
    scores: Scores = "original",
    k: int = 10,
    recall: float = 0.95,
    code_bytes: int | None = None,
    projections: Sequence[Projection] = (),
    space: Space | str | os.PathLike[str] | None = None,
    progress: OnProgress = None,
) -> comparison.Evaluation:
    """`meanbit.evaluate` for a collection; with `qrels`, also nDCG for each kind of score.

    `queries` is an array or a file. `qrels` is a file or {query id: {document id: grade}}.
    """
    if space is not None and not isinstance(space, Space):
        space = load(space)
    with _opened(store, collection, vector, progress) as (source, pace):
        asked = load_queries(queries, source)
        drawn = sample(source, forecast_rows(source.dim), pace)
        if scores == "centred":
            checked_vectors(source, Batch(drawn.ids, drawn.vectors), nonzero=True)
        ranking = None
        if qrels is not None:
            ranking = judged_ranking(source, pace, drawn.vectors, queries, qrels, k=k)
        meter = pace.meter("measuring", None)

        def on_trial(done: int, trials: int) -> None:
            meter.total = trials
            meter.advance(done - meter.done)

        found = comparison.evaluate(
            drawn.vectors,
            asked,
            metric=source.metric,
            scores=scores,
            total=drawn.total,
            k=k,
            recall=recall,
            code_bytes=code_bytes,
            projections=projections,
            space=space,
            on_trial=on_trial,
        )
        return replace(found, ranking=ranking, source=source.name, notices=_notices(source))


def drift(
    store: Any,
    collection: str | None = None,
    *,
    to: str | None = None,
    vector: str | None = None,
    max_shift: float = MAX_SHIFT,
    progress: OnProgress = None,
) -> DriftReport:
    """Whether an upgraded collection, or a source's target, has moved away from its stored mean."""
    with open_session(store, collection, vector, to, search=False, progress=progress) as session:
        if to is None and session.named().space is None:
            session.find()
        if to is not None or (session.saved and not session.saved.in_place):
            home, source = session.there, session.target()
        else:
            home, source = session.home, session.named()
        if source.space is None or source.layout is None:
            raise InputError(
                f"{source.name} has no stored mean to drift from. "
                "Migrate it first, or give its target with --to"
            )
        vectors = sample(source, _DRIFT_ROWS, session.pace).vectors
        found = measure_drift(source.space, vectors, max_shift=max_shift)
        command = refit_command(home, source, source.layout) if found.refit else None
        return DriftReport(
            source.name, not found.refit, found.rows, found.shift, found.limit, command
        )


def load_queries(queries: Any, collection: Collection) -> Floats | None:
    """Checked query vectors, from an array or a file."""
    if queries is None:
        return None
    if isinstance(queries, str | os.PathLike):
        queries = read_vectors(queries, role="queries")
    return as_vectors(queries, collection.dim, name="queries")


def judged_ranking(
    collection: Collection, pace: Pace, vectors: Floats, queries: Any, qrels: Any, *, k: int = 10
) -> ScoreComparison:
    """nDCG for each kind of score over the whole collection, of which `vectors` is a sample.

    Ids are compared as text. Queries without ids go by their row numbers.
    """
    asked = load_queries(queries, collection)
    if asked is None:
        raise InputError("judgements need the queries that they judge. Give --queries too")
    is_file = isinstance(queries, str | os.PathLike)
    table = open_vectors(queries, role="queries") if is_file else VectorTable(asked)
    names = table.labels()
    given = qrels if isinstance(qrels, Mapping) else read_judgements(qrels)
    grades = {
        str(query): {str(document): grade for document, grade in judged.items()}
        for query, judged in given.items()
    }
    unknown = grades.keys() - set(names)
    # Numeric ids match some row numbers by chance, which leaves others unmatched on both sides.
    by_chance = table.ids is None and unknown and len(grades) - len(unknown) < len(names)
    if len(unknown) == len(grades) or by_chance:
        raise InputError(
            f"the judgements are for queries such as {min(unknown, default=None)!r}, but the "
            f"queries have ids from {names[0]!r} to {names[-1]!r}. Give the queries in a file "
            "with an id column"
        )
    present = (batch.with_vectors() for batch in walk(collection, pace, "ranking"))
    batches = (
        ([str(key) for key in batch.ids], checked_vectors(collection, batch, nonzero=False))
        for batch in present
        if len(batch)
    )
    judgements: list[Any] = [grades.get(name, {}) for name in names]
    return compare_scores_in_batches(
        vectors, batches, asked, judgements, metric=collection.metric, k=k
    )


@contextmanager
def _opened(
    store: Any, collection: str | None, vector: str | None, progress: OnProgress
) -> Iterator[tuple[Collection, Pace]]:
    with open_store(store) as opened:
        yield opened.open(collection, vector), Pace(opened, progress=progress)


def _notices(source: Collection) -> tuple[str, ...]:
    upgraded = "This collection is upgraded. The figures are for its original vectors."
    return tuple(filter(None, (source.lossy, upgraded if source.space else "")))


def refit_command(store: Store, source: Collection, layout: Layout) -> str:
    """The migration that keeps the layout, and fits it to the vectors that are there now."""
    is_file = not has_scheme(store.address) and os.path.exists(source.name)
    words = [source.name] if is_file else [store.address, "-c", source.name]
    settings = {"vector": source.vector, **asdict(layout)}
    if layout.codec != "allocated":
        del settings["code_bytes"]
    for name, value in settings.items():
        words += [f"--{name.replace('_', '-')}", str(value)] if value else []
    try:
        store.offer(source, layout, in_place=True)
        words += ["--in-place", "--refit"]
    except InputError:
        stem, suffix = os.path.splitext(source.name) if is_file else (source.name, "")
        names = (f"{stem}-refit{number}{suffix}" for number in count(1))
        words += ["--to", next(name for name in names if not store.exists(name))]
    return shlex.join(["meanbit", "migrate", *words])
