"""Learn a Space from a sample."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from meanbit.core.analysis.forecast import forecast
from meanbit.core.arrays.exact import lengths, recall, top_k, unit
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import (
    Floats,
    Metric,
    Scores,
    as_matrix,
    as_vectors,
    check_choice,
    chunks,
    refuse_packed_bits,
    refuses_zero,
)
from meanbit.core.codecs import SIGN_CODECS, codec_class
from meanbit.core.codecs.base import Training
from meanbit.core.errors import InputError
from meanbit.core.space.blocks import Block, block_means
from meanbit.core.space.extent import common_length, is_lopsided, learn_gauges, usual_rows
from meanbit.core.space.projection import Projection, keeping, whitening
from meanbit.core.space.settings import check_settings
from meanbit.core.space.space import Space
from meanbit.core.space.transform import Transform, needs_direction, normalised

FIT_ROWS = 20_480
_ENOUGH_QUERIES = 16
_LEAST_MEASURED, _MEASURED_ROWS = 200, 4096
_USUAL_CANDIDATES = 200  # Of that many rows. Embeddings of text take about half.


def fit(
    sample: ArrayLike,
    *,
    scores: Scores,
    metric: Metric = "cosine",
    codec: str | None = "allocated",
    code_bytes: int | None = None,
    queries: ArrayLike | None = None,
    blocks: Sequence[Block] | None = None,
    projection: Projection | None = None,
    whiten: bool = False,
    rotation: Literal["itq", "random"] = "itq",
    seed: int = 0,
) -> Space:
    """Learn the mean and the codec from up to 20,480 uniformly drawn rows of `sample` (n, dim).

    scores: "original" keeps today's ranking and scores. "centred" replaces them with the cosine
        of centred vectors.
    metric: "cosine", "dot" or "euclid".
    codec: "allocated", "rotated", "binary-centred", "binary", or None for floats.
    code_bytes: dim / 8 by default. Only "allocated" takes another size, from 4 up to dim or 64.
    queries: (m, dim) real queries. Their mean improves the codes and, under centred scores, is
        the one that queries are centred on. Under 16 of them count only in part.
    blocks: the parts of a vector that joins several encoders. They need centred scores.
    projection: reduces the dimension after centring.
    whiten: lightly evens out the variances under centred scores, which often ranks better.
    rotation: "itq" or "random", for the "rotated" codec.

    Bad rows or settings raise `InputError`, which names the row or the setting.
    """
    whole = as_matrix(sample, name="sample")
    dim = whole.shape[1]
    size = check_settings(projection.dim if projection else dim, scores, metric, codec, code_bytes)
    check_choice("rotation", rotation, ("itq", "random"))
    if blocks and scores != "centred":
        raise InputError("blocks change the scores, so they need scores='centred'")
    if whiten and scores != "centred":
        raise InputError("whitening changes the scores, so it needs `scores=centred`")
    parts, nonzero = tuple(blocks) if blocks else None, refuses_zero(scores)
    for part in chunks(len(whole), dim):
        as_vectors(whole[part], dim, nonzero=nonzero, name="sample", first_row=part.start)
    rows = as_vectors(whole[sample_rows(len(whole), FIT_ROWS, seed)], dim)
    refuse_packed_bits(rows, "sample")

    rows, normal = _teaching(rows, normalised(rows, metric, scores, parts), metric, scores)
    mean = _mean(normal, parts)
    distances = lengths(normal - mean).astype(np.float64)
    spread, reach = float(np.mean(distances**2)), float(distances.max())
    if scores == "centred" and spread < 1e-10:
        raise InputError(
            "every vector in the sample points the same way, so centring would leave nothing. "
            "Give a sample of different vectors"
        )
    transform = Transform(
        metric, scores, mean, None, spread, reach, parts, None, None, codec != "binary"
    )
    if queries is not None:
        asked = as_vectors(queries, dim, nonzero=nonzero, name="queries")
        asked, directed = _teaching(asked, transform.normalise(asked), metric, scores)
        # The mean of a few queries is mostly their topics, so it stays near the corpus mean.
        trust = np.float32(min(1, (len(asked) - 1) / (_ENOUGH_QUERIES - 1)))
        query_mean = trust * _mean(directed, parts) + (1 - trust) * mean
        transform = replace(transform, query_mean=query_mean)
    if projection:
        axes = projection.learn(transform.centre(normal, mean), seed)
        if scores == "original" and metric != "euclid" and mean @ mean > 0.05 * spread:
            # Queries keep their long mean, so any part of it that is cut off becomes noise.
            axes = keeping(transform.anchor, axes)
        transform = replace(transform, projection=projection, axes=axes)
    if whiten:
        transform = _whitened(transform, normal)
    # Signs keep no length, so they serve only rows as long as those that they were fitted to.
    if codec in SIGN_CODECS and not needs_direction(metric, scores) and not projection:
        transform = replace(transform, shell=common_length(rows, spread**0.5))
    prepared, coder = normal if scores == "original" else transform.prepare(rows), None
    points = transform.points(prepared)
    if codec is not None:
        transform = replace(transform, gauges=learn_gauges(prepared, transform.offsets, seed))
        training = Training(transform.geometry, points, transform.anchor, size, rotation, seed)
        coder = codec_class(codec).fit(training)
    space = Space(transform, coder, size, len(rows))
    if is_lopsided(points, transform.anchor * (metric == "dot")):
        return replace(space, shortlist_share=_shortlist_share(space, rows, seed))
    return space


def _whitened(transform: Transform, normal: Floats) -> Transform:
    dim, centred = normal.shape[1], transform.centre(normal, transform.mean)
    axes = np.eye(dim, dtype=np.float32) if transform.axes is None else transform.axes
    if transform.query_mean is None and not transform.blocks:
        # Queries lie to one side of the documents, mostly along the mean.
        along = unit(transform.mean[None])
        axes = axes - (axes @ along.T) @ along
    projection = transform.projection or Projection("truncate", dim)
    axes = whitening(centred @ axes.T) @ axes
    return replace(transform, projection=projection, axes=axes, whiten=True)


def _teaching(
    rows: Floats, normal: Floats, metric: Metric, scores: Scores
) -> tuple[Floats, Floats]:
    """The rows to learn from, as given and normalised. Centred scores are defined by them all."""
    if scores == "centred":
        return rows, normal
    kept = np.ones(len(rows), np.bool_)
    if metric == "cosine" and normal.any():
        kept &= normal.any(1)
    kept[kept] = usual_rows(normal if kept.all() else normal[kept])
    return (rows, normal) if kept.all() else (rows[kept], normal[kept])


def _shortlist_share(space: Space, rows: Floats, seed: int) -> float:
    """The share of the sample that its searches must rescore; 0 if usual shortlists will do."""
    some = rows[sample_rows(len(rows), _MEASURED_ROWS, seed)]
    usual = _USUAL_CANDIDATES * (len(some) / _MEASURED_ROWS) ** 0.5
    if len(some) < _LEAST_MEASURED:
        return 0.0
    if space.codec is None:
        # The nearest thing to a code is then a store's float16 copy.
        documents = space.documents(some) / np.float32(space.transform.geometry.radius)
        asked = space.queries(some[:200])
        true, found = (top_k(asked @ each.T, 11) for each in (documents, documents.astype("f2")))
        return float(recall(true, found) < 0.99)
    needed = forecast(space, some, most_candidates=len(some), seed=seed).candidates or len(some)
    return needed / len(some) if needed > usual else 0.0


def _mean(normal: Floats, blocks: tuple[Block, ...] | None) -> Floats:
    if blocks:
        return block_means(normal, blocks)
    mean: Floats = normal.mean(0, np.float64).astype(np.float32)
    return mean
