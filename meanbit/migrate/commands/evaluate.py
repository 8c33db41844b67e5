"""`eval`: every codec's recall, score error and size on a collection. It writes nothing."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from meanbit.adapters.contract import Batch
from meanbit.core.analysis import comparison
from meanbit.core.analysis.forecast import forecast_rows
from meanbit.core.checks import Scores
from meanbit.core.space.projection import Projection
from meanbit.core.space.space import Space, load
from meanbit.migrate.commands.diagnose import (
    notices_about,
    opened_to_read,
)
from meanbit.migrate.reports import OnProgress
from meanbit.migrate.study.queries import judged_ranking, load_queries
from meanbit.migrate.study.questions import Embed, as_queries
from meanbit.migrate.study.sample import checked_vectors, sample


def evaluate(
    store: Any,
    collection: str | None = None,
    *,
    vector: str | None = None,
    queries: Any = None,
    model: str | None = None,
    embed: str | Embed | None = None,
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
    queries = as_queries(queries, model, embed)
    with opened_to_read(store, collection, vector, progress) as (source, pace):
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
        return replace(found, ranking=ranking, source=source.name, notices=notices_about(source))
