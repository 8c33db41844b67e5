"""Which engine holds each layout."""

from typing import Any

from meanbit.adapters.contract import Layout
from meanbit.adapters.faiss.engines.centred import CentredFloats, empty_like, fits_one_file
from meanbit.adapters.faiss.engines.first_pass import FLOAT_FLAT
from meanbit.adapters.faiss.engines.protocol import Engine
from meanbit.adapters.faiss.engines.rescored import Rescored
from meanbit.adapters.faiss.migration.costs import BINARY_INDEXES
from meanbit.adapters.faiss.plain.contents import Contents
from meanbit.core.index import Index
from meanbit.core.space.space import Space


def folder_engine(space: Space, kind: str | None, rescore: Any, copies: int = 1) -> Engine:
    if space.codec is None:
        return Rescored(space, FLOAT_FLAT)
    return Index(space, rescore, copies=copies) if kind is None else Rescored(space, kind, rescore)


def engine_for(
    space: Space,
    kind: str | None,
    rescore: Any,
    metric_type: int,
    source: Contents | None,
    copies: int = 1,
) -> Engine:
    if fits_one_file(space):
        return CentredFloats(space, empty_like(source, space, metric_type))
    return folder_engine(space, kind, rescore, copies)


def layout_of(engine: Engine) -> Layout:
    kind = engine.kind if engine.kind in BINARY_INDEXES else None
    copies = engine.copies if isinstance(engine, Index) else 1
    return Layout.of(engine.space, engine.rescore or "none", kind, copies)
