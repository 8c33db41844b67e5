"""The rules for a Space's settings, whether a user gives them or a file holds them."""

from meanbit.core.checks import check_choice, check_count
from meanbit.core.codecs import CODECS
from meanbit.core.errors import InputError


def check_settings(
    dim: int, scores: object, metric: object, codec: object, code_bytes: object
) -> int:
    """Return the code's size, for `dim` dimensions after any projection."""
    check_choice("scores", scores, ("original", "centred"))
    check_choice("metric", metric, ("cosine", "dot", "euclid"))
    check_choice("codec", codec, (None, *CODECS))
    one_bit = -(-dim // 8)
    if codec == "allocated":
        # Three side bytes and one of code are the least; past a byte a dimension, keep floats.
        size = max(4, one_bit) if code_bytes is None else code_bytes
        return check_count("code_bytes", size, 4, max(64, dim))
    size = 0 if codec is None else one_bit
    if code_bytes not in (None, size):
        raise InputError(
            f"codec {codec!r} takes {size} bytes for {dim} dimensions, not {code_bytes!r}. "
            "Leave code_bytes out, or use codec='allocated'"
        )
    return size
