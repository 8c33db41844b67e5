"""An index of codes in RAM, with exact rescoring from a mapped file."""

from meanbit.core.index.filters import Filter
from meanbit.core.index.index import Index
from meanbit.core.index.rows import Tuning

__all__ = ["Filter", "Index", "Tuning"]
