"""Centre embeddings, and search them as 1-bit codes in Qdrant, FAISS and Chroma."""

import importlib
from typing import TYPE_CHECKING, Any

from meanbit.core.arrays.merging import merge_hits
from meanbit.core.arrays.moments import RunningMean
from meanbit.core.errors import CheckFailed, InputError, MeanbitError, SpaceError
from meanbit.core.space.blocks import Block
from meanbit.core.space.fit import fit
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.projection import Projection
from meanbit.core.space.space import Space, load

if TYPE_CHECKING:
    from meanbit.core.analysis.comparison import evaluate
    from meanbit.core.analysis.diagnosis import diagnose
    from meanbit.core.analysis.drift import DriftMonitor, measure_drift
    from meanbit.core.analysis.forecast import forecast
    from meanbit.core.analysis.ranking import compare_scores
    from meanbit.core.analysis.thresholds import translate_threshold, unrelated_threshold
    from meanbit.core.index import Filter, Index

__version__ = "0.2.0"

__all__ = [
    "Block",
    "CheckFailed",
    "DriftMonitor",
    "Filter",
    "Index",
    "InputError",
    "MeanbitError",
    "PendingSpace",
    "Projection",
    "RunningMean",
    "Space",
    "SpaceError",
    "compare_scores",
    "diagnose",
    "evaluate",
    "fit",
    "forecast",
    "load",
    "measure_drift",
    "merge_hits",
    "translate_threshold",
    "unrelated_threshold",
]

# Loaded on first use: the compiler behind Index takes longer to import than all the rest.
_ON_DEMAND = {
    "DriftMonitor": "analysis.drift",
    "Filter": "index",
    "Index": "index",
    "compare_scores": "analysis.ranking",
    "diagnose": "analysis.diagnosis",
    "evaluate": "analysis.comparison",
    "forecast": "analysis.forecast",
    "measure_drift": "analysis.drift",
    "translate_threshold": "analysis.thresholds",
    "unrelated_threshold": "analysis.thresholds",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module 'meanbit' has no attribute {name!r}")
        return getattr(importlib.import_module(f"meanbit.core.{_ON_DEMAND[name]}"), name)
