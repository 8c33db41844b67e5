"""How every kernel is compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from meanbit.core.kernels._internals import NO_REFERENCE_COUNTS

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Called from Python: releases the GIL, compiles on first use, and is cached on disk."""
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # Neither the install folder nor the user's cache folder is writable.
        return cast(Function, numba.njit(**_OPTIONS)(function))


def step(function: Function) -> Function:
    """Called from kernels only.

    It counts no references, so it must neither allocate an array nor return one to a kernel.
    """
    options = {"no_cpython_wrapper": True, "forceinline": True, **NO_REFERENCE_COUNTS}
    return cast(Function, numba.njit(**options, **_OPTIONS)(function))
