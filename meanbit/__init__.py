"""Centre embeddings, and search them as 1-bit codes in Qdrant, FAISS and Chroma."""

import importlib
from typing import TYPE_CHECKING, Any

from meanbit.core.blocks import Block
from meanbit.core.errors import CheckFailed, InputError, MeanbitError, SpaceError
from meanbit.core.fitting import fit
from meanbit.core.moments import RunningMean
from meanbit.core.pending import PendingSpace
from meanbit.core.projection import Projection
from meanbit.core.space import Space, load

if TYPE_CHECKING:
    from meanbit.core.diagnosis import diagnose
    from meanbit.core.drift import DriftMonitor, measure_drift
    from meanbit.core.evaluation.comparison import evaluate
    from meanbit.core.evaluation.forecast import forecast
    from meanbit.core.evaluation.ranking import compare_scores
    from meanbit.core.index import Index
    from meanbit.core.thresholds import translate_threshold, unrelated_threshold

__version__ = "0.2.0"

__all__ = [
    "Block",
    "CheckFailed",
    "DriftMonitor",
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
    "translate_threshold",
    "unrelated_threshold",
]

# Loaded on first use: the compiler behind Index takes longer to import than all the rest.
_ON_DEMAND = {
    "DriftMonitor": "drift",
    "Index": "index",
    "compare_scores": "evaluation.ranking",
    "diagnose": "diagnosis",
    "evaluate": "evaluation.comparison",
    "forecast": "evaluation.forecast",
    "measure_drift": "drift",
    "translate_threshold": "thresholds",
    "unrelated_threshold": "thresholds",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module 'meanbit' has no attribute {name!r}")
        return getattr(importlib.import_module(f"meanbit.core.{_ON_DEMAND[name]}"), name)
