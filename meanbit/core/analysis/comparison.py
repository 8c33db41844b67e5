"""Every codec's recall, score error and true size on one set of vectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from meanbit.core.analysis.diagnosis import Diagnosis, diagnose
from meanbit.core.analysis.forecast import Forecast, forecast, forecast_rows, split_queries
from meanbit.core.analysis.ranking import ScoreComparison
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Metric, Scores, as_vectors, refuses_zero
from meanbit.core.codecs import SIGN_CODECS
from meanbit.core.errors import InputError
from meanbit.core.recall.effort import check_recall
from meanbit.core.space.fit import fit
from meanbit.core.space.projection import Projection
from meanbit.core.space.space import Space


@dataclass(frozen=True)
class Trial:
    """One way to store the vectors. Without a codec they stay floats."""

    label: str
    codec: str | None
    vector_bytes: int  # side data included
    shared_bytes: int  # the Space's matrices, once for the collection
    forecast: Forecast


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` measured: a `Trial` for each codec, and `advice`."""

    rows: int
    dim: int
    metric: Metric
    scores: Scores
    recall_target: float
    diagnosis: Diagnosis
    trials: tuple[Trial, ...]
    by_size: tuple[Trial, ...]  # the allocated codec at other sizes
    advice: str
    ranking: ScoreComparison | None = None
    source: str = ""
    notices: tuple[str, ...] = ()


def evaluate(
    vectors: ArrayLike,
    queries: ArrayLike | None = None,
    *,
    metric: Metric = "cosine",
    scores: Scores = "original",
    total: int | None = None,
    k: int = 10,
    recall: float = 0.95,
    code_bytes: int | None = None,
    projections: Sequence[Projection] = (),
    space: Space | None = None,
    on_trial: Callable[[int, int], object] | None = None,
) -> Evaluation:
    """Measure each codec, each of `projections` and `space` against exact search.

    `vectors` (n, dim) is a whole collection, or a uniform sample of one with `total` rows. A third
    of `queries` (m, dim) guides the fits and is not scored. `code_bytes` sizes the allocated codec.
    `on_trial(done, count)` reports progress. Bad rows raise `InputError`.
    """
    check_recall(recall)
    nonzero = refuses_zero(scores)
    rows = as_vectors(vectors, nonzero=nonzero)
    dim, total = rows.shape[1], max(total or 0, len(rows))
    if len(rows) > forecast_rows(dim):
        rows = rows[sample_rows(len(rows), forecast_rows(dim))]
    if queries is not None:
        queries = as_vectors(queries, dim, nonzero=nonzero, name="queries")
    if space is not None and space.dim != dim:
        raise InputError(f"the Space is for {space.dim} dimensions, but the vectors have {dim}")
    diagnosis = diagnose(rows, metric=metric)
    known, scored = split_queries(queries)
    fitted = partial(fit, rows, scores=scores, metric=metric, queries=known)
    measure = partial(forecast, sample=rows, total=total, queries=scored, k=k, recall=recall)

    # What can be refused goes first. Spaces are fitted one by one, since wide ones are large.
    settings: dict[str, dict[str, Any]] = {}
    for each in projections:
        label = f"{each.kind} {each.dim}"
        settings[f"{label}, floats"] = {"projection": each, "codec": None}
        settings[f"{label}, allocated"] = {"projection": each}
    settings["allocated"] = {"code_bytes": code_bytes}
    settings |= {codec: {"codec": codec} for codec in SIGN_CODECS}
    sizes = sorted({size for size in (dim // 16, dim // 4) if size >= 4})
    settings |= {f"allocated, {size} B": {"code_bytes": size} for size in sizes}

    reference = fitted(codec="binary") if projections else None
    trials: dict[str, Trial] = {}
    for label, options in settings.items():
        if on_trial:
            on_trial(len(trials), len(settings))
        candidate = fitted(**options)
        trials[label] = _trial(label, candidate, measure(candidate, reference=reference))
    if on_trial:
        on_trial(len(trials), len(settings))

    by_size = tuple(trials.pop(f"allocated, {size} B") for size in sizes)
    codecs = [trials.pop(codec) for codec in (*SIGN_CODECS, "allocated")]
    given = []
    if space is not None:
        found = measure(space, reference=_unprojected(space, rows, known))
        given.append(_trial("your Space", space, found))
    return Evaluation(
        total,
        dim,
        metric,
        scores,
        recall,
        diagnosis,
        (*codecs, *trials.values(), *given),
        by_size,
        _advice(codecs, dim),
    )


def _trial(label: str, space: Space, found: Forecast) -> Trial:
    size = space.code_bytes if space.codec else 4 * space.width
    return Trial(label, space.codec, size, space.nbytes, found)


def _unprojected(space: Space, rows: ArrayLike, known: ArrayLike | None) -> Space:
    if space.projection is None:
        return space
    return fit(
        rows,
        scores=space.scores,
        metric=space.metric,
        codec="binary",
        blocks=space.blocks or None,
        queries=None if space.query_mean is None else known,
    )


def _advice(codecs: Sequence[Trial], dim: int) -> str:
    enough = [trial for trial in codecs if trial.forecast.candidates is not None]
    if not enough:
        return (
            f"No codec meets the recall target with {codecs[0].forecast.most_candidates:,} "
            "candidates. Try more code bytes or a lower target, or keep the floats."
        )
    best = min(enough, key=lambda t: (t.forecast.candidates, -t.forecast.codes_alone.value))
    return (
        f"{best.label} meets the recall target with the least rescoring: "
        f"{best.forecast.candidates:,} candidates, at {best.vector_bytes:,} bytes a vector "
        f"in place of {4 * dim:,}."
    )
