"""Everything that the kernels use of Numba and that it does not promise to keep."""

from numba.core import codegen, config
from numba.core.cgutils import get_or_insert_function
from numba.core.typing.templates import AbstractTemplate, infer_global

__all__ = ["NO_REFERENCE_COUNTS", "AbstractTemplate", "get_or_insert_function", "infer_global"]

NO_REFERENCE_COUNTS = {"_nrt": False}


def cpu_features() -> list[str]:
    """Those that kernels are compiled for, such as "+avx2"."""
    given = config.CPU_FEATURES
    return str(codegen.get_host_cpu_features() if given is None else given).split(",")
