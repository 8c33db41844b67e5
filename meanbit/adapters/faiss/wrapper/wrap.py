"""Upgrade a FAISS index in memory."""

import os
import warnings
from typing import Any

import faiss
import numpy as np

from meanbit.adapters.contract import Layout
from meanbit.adapters.faiss.engines.choice import engine_for
from meanbit.adapters.faiss.engines.pending import PendingEngine
from meanbit.adapters.faiss.engines.protocol import Engine
from meanbit.adapters.faiss.migration.costs import CAPABILITIES
from meanbit.adapters.faiss.plain.contents import Contents, contents_of
from meanbit.adapters.faiss.stored.saving import read_index
from meanbit.adapters.faiss.wrapper.index import UpgradedIndex, over_index
from meanbit.adapters.faiss.wrapper.numbering import Numbering
from meanbit.core.analysis.drift import DriftMonitor
from meanbit.core.arrays.exact import lengths
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Scores, check_choice, chunks
from meanbit.core.errors import InputError, SpaceError
from meanbit.core.index import Index
from meanbit.core.index.vector_file import Rescore
from meanbit.core.space.fit import FIT_ROWS
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.space import Space

_FEWEST_TO_CENTRE = 100


def wrap(
    index: Any,
    space: Space | PendingSpace | None = None,
    *,
    scores: Scores | None = None,
    kind: str | None = None,
    rescore: Rescore | None = "float32",
    monitor: DriftMonitor | None = None,
) -> Any:
    """An upgraded copy of a FAISS index, which itself stays as it is.

    Give a `space`, or `scores` to have one fitted. With neither, a plain index is returned
    untouched. `kind` asks for "binary-flat", "binary-ivf" or "binary-hnsw" in place of `Index`. A
    path is opened with `read_index`, and a `meanbit.Index` is wrapped without a copy.

    An index that cannot be read, or a Space of another dimension or metric, raises `InputError`.
    """
    if isinstance(index, str | os.PathLike):
        index = read_index(index)
    elif isinstance(index, Index):
        index = over_index(index)
    if isinstance(index, UpgradedIndex):
        other = isinstance(space, Space) and space != index.space
        if other or (scores or (space or index.space).scores) != index.space.scores:
            raise SpaceError("this index has another Space. To change it, use meanbit migrate")
        index.monitor = monitor or index.monitor
        return index
    if not isinstance(index, faiss.Index | faiss.IndexBinary):
        raise InputError(f"wrap takes a FAISS index or a path, not a {type(index).__name__}")
    if space is None and scores is None:
        if kind or monitor or rescore != "float32":
            raise InputError('give a Space, or scores="original" or "centred" to have one fitted')
        return index

    source = contents_of(index)
    if source.lossy:
        warnings.warn(source.lossy, stacklevel=2)
    space = _space_for(source, space, scores, kind, rescore)
    engine: Engine
    if isinstance(space, PendingSpace):
        engine = PendingEngine(space, kind, rescore)
    else:
        engine = engine_for(space, kind, rescore, source.metric_type, source)
    wrapped = UpgradedIndex(engine, source.metric_type, Numbering(source.renumbers))
    _copy(source, wrapped)
    if wrapped.ntotal and rescore is not None:
        wrapped.tune()
    wrapped.monitor = monitor
    return wrapped


def _space_for(
    source: Contents, space: Any, scores: Scores | None, kind: str | None, rescore: Rescore | None
) -> Space | PendingSpace:
    if space is None:
        check_choice("scores", scores, ("original", "centred"))
        assert scores is not None
        codec = Layout(scores, None, None, rescore or "none", kind).completed(CAPABILITIES).codec
        pending = PendingSpace(
            source.dim,
            scores=scores,
            metric=source.metric,
            codec=None if codec == "none" else codec,
        )
        # Waiting costs original scores nothing, but leaves centred ones uncentred.
        if len(source.ids) < (_FEWEST_TO_CENTRE if scores == "centred" else pending.min_rows):
            return pending
        return pending.fit(source.read(sample_rows(len(source.ids), FIT_ROWS)))
    if not isinstance(space, Space | PendingSpace):
        raise InputError(f"space must come from meanbit.fit, not be a {type(space).__name__}")
    if isinstance(space, PendingSpace):
        space = space.with_defaults(metric=source.metric, codec="rotated" if kind else "allocated")
    return _checked(source, space, scores, kind, rescore)


def _checked(
    source: Contents,
    space: Space | PendingSpace,
    scores: Scores | None,
    kind: str | None,
    rescore: Rescore | None,
) -> Space | PendingSpace:
    if scores not in (None, space.scores):
        raise InputError(f"the Space has scores={space.scores!r}. Leave out `scores`")
    if space.dim != source.dim:
        raise InputError(f"the Space has {space.dim} dimensions, and the index has {source.dim}")
    Layout(space.scores, space.codec or "none", None, rescore or "none", kind).completed(
        CAPABILITIES
    )
    allowed = (source.metric, "cosine")
    if space.scores == "centred" and source.metric != "euclid":
        allowed = ("dot", "cosine")
    if space.metric not in allowed:
        raise _other_metric(source, space)
    return space


def _other_metric(source: Contents, space: Space | PendingSpace) -> InputError:
    return InputError(
        f"this index ranks by {source.metric}, and the Space by {space.metric}, which would "
        f"change its results. Fit the Space with metric={source.metric!r}"
    )


def _copy(source: Contents, wrapped: UpgradedIndex) -> None:
    space = wrapped.space
    # On vectors of length 1, every metric ranks as the cosine does.
    needs_unit = space.scores == "original" and space.metric != source.metric
    for part in chunks(len(source.ids), source.dim):
        vectors = source.read(np.arange(part.start, part.stop))
        vectors = space.check(vectors, f"the index, from its row {part.start}")
        if needs_unit and np.abs(lengths(vectors) - 1).max() > 0.01:
            raise _other_metric(source, space)
        wrapped.upsert(vectors, source.ids[part])
