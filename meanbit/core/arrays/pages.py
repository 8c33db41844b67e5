"""Keep a pass over a mapped file from leaving a footprint."""

import mmap

import numpy as np


def release_pages(array: object) -> None:
    """Hand a mapped array's pages back to the system's cache. Any other array is left alone."""
    while isinstance(array, np.ndarray):
        array = array.base
    if isinstance(array, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        array.madvise(mmap.MADV_DONTNEED)
