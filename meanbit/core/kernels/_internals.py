"""Everything that the kernels use of Numba and that it does not promise to keep."""

from numba.core.cgutils import get_or_insert_function
from numba.core.typing.templates import AbstractTemplate, infer_global

__all__ = ["NO_REFERENCE_COUNTS", "AbstractTemplate", "get_or_insert_function", "infer_global"]

NO_REFERENCE_COUNTS = {"_nrt": False}
