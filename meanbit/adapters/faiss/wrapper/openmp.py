"""GNU OpenMP's threads do not survive a fork, and a child that waits for them hangs.

Opening or wrapping an index starts them where plain FAISS would not, so they are ended before each
fork. Parent and child start new ones when they next need them.
"""

import ctypes
import importlib
import os

import faiss

_PAUSE_SOFT = 1


def end_threads_before_forks() -> None:
    extension = importlib.import_module(faiss.Index.__module__.replace(".swig", "._swig"))
    if pause := getattr(ctypes.CDLL(extension.__file__), "omp_pause_resource_all", None):
        os.register_at_fork(before=lambda: pause(_PAUSE_SOFT))
