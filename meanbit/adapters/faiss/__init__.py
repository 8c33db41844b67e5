"""Centred scores and 1-bit search for FAISS indexes. See docs/faiss.md."""

from meanbit.adapters.faiss.stored.saving import read_index, write_index
from meanbit.adapters.faiss.wrapper.index import UpgradedIndex
from meanbit.adapters.faiss.wrapper.openmp import end_threads_before_forks
from meanbit.adapters.faiss.wrapper.wrap import wrap

__all__ = ["UpgradedIndex", "read_index", "wrap", "write_index"]

end_threads_before_forks()
