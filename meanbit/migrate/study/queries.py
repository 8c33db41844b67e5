"""The user's queries and judgements."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meanbit.adapters.contract import Collection
from meanbit.adapters.files import VectorTable, open_vectors, read_judgements, read_vectors
from meanbit.adapters.files.text import suffix_of
from meanbit.core.analysis.ranking import ScoreComparison, compare_scores_in_batches
from meanbit.core.checks import Floats, as_vectors
from meanbit.core.errors import InputError
from meanbit.migrate.runtime.batches import walk
from meanbit.migrate.runtime.pace import Pace
from meanbit.migrate.study.questions import Questions
from meanbit.migrate.study.sample import checked_vectors


def load_queries(queries: Any, collection: Collection) -> Floats | None:
    """Checked query vectors, from an array or a file."""
    if queries is None:
        return None
    if isinstance(queries, Questions):
        return queries.vectors(collection)
    if isinstance(queries, str | os.PathLike):
        try:
            queries = read_vectors(queries, role="queries")
        except InputError as error:
            if suffix_of(Path(queries)) not in ("", ".txt", ".jsonl"):
                raise
            raise InputError(f"{error}. If it holds questions, add --model or --embed") from error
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
    if isinstance(queries, Questions) and queries.ids:
        table = VectorTable(asked, np.array(queries.ids))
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
