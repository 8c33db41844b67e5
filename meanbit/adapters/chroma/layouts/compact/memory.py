"""glibc keeps freed pages, which after loading come to several times the size of the codes."""

import ctypes
import sys


def return_freed_memory() -> None:
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
