"""Scores as frameworks want them: in order, and with the ends where thresholds expect them."""

from meanbit.core.space.space import Space

_ROUNDING = 1e-6
_LOW_MARGIN, _HIGH_MARGIN = 1e-3, 1e-7


def snapped(value: float) -> float:
    """An exact duplicate scores 1, however float32 rounded it."""
    return 1.0 if abs(value - 1) < _ROUNDING else value


def bounded(value: float) -> float:
    """`value` itself from 0.001 to 1, but for rounding.

    Beyond, it bends toward 0 and 1. Clipping would make different scores tie.
    """
    value = snapped(value)
    if value < _LOW_MARGIN:
        return _LOW_MARGIN / (2 - value / _LOW_MARGIN)
    return value if value < 1 else 1 - _HIGH_MARGIN / value


def is_centred(space: object) -> bool:
    return isinstance(space, Space) and space.scores == "centred"


def score_scale(space: object, otherwise: float = 1.0) -> float:
    """The squared length that dot products and squared distances are measured against.

    `otherwise` serves where there is no Space. Lengths near 1 count as 1.
    """
    if not isinstance(space, Space):
        squared = otherwise
    elif space.scores == "centred" or space.metric == "cosine":
        squared = 1.0
    else:
        squared = float(space.mean @ space.mean) + space.spread
    return 1.0 if 0.5 < squared < 2 or squared <= 0 else squared
