"""Judge from a rescored shortlist whether it was long enough."""

import math
from typing import Any

import numpy as np

from meanbit.core.kernels.compiler import kernel, step

_ROUNDING = 4e-7
_WIDEST = 5.0  # Past this ratio of error to spread, the order of the estimates says nothing.


@step
def _tail(deviations: float) -> float:
    return math.erfc(deviations / math.sqrt(2)) / 2


@kernel
def expected_misses(estimates: Any, exact: Any, bar: float) -> float:
    """How many rows that just missed this shortlist would score above `bar`.

    A line through the pairs of scores gives the estimates' error, taken as Gaussian. Rows are taken
    to go on crowding exponentially below the last estimate, as they do above it. A shortlist that
    ends in -inf was not filled, so it missed nothing.
    """
    count, last = len(exact), np.inf
    if count < 4 or exact[-1] == -np.inf:
        return 0.0
    mean_estimate = mean_exact = 0.0
    for place in range(count):
        mean_estimate += estimates[place] / np.float64(count)
        mean_exact += exact[place] / np.float64(count)
        last = min(last, estimates[place])
    estimate_squares = exact_squares = products = 0.0
    for place in range(count):
        x, y = estimates[place] - mean_estimate, exact[place] - mean_exact
        estimate_squares += x * x
        exact_squares += y * y
        products += x * y
    slope = products / estimate_squares if products > 0 else 0.0
    error = math.sqrt(max(exact_squares - slope * products, 0.0) / (count - 2))
    if not error > _ROUNDING * abs(bar):
        return 0.0
    spread = slope * (mean_estimate - last)
    gap = (bar - mean_exact + spread) / error
    ratio = error / max(spread, error / _WIDEST)
    passing = math.exp(min(ratio * (ratio / 2 - gap), 50.0)) * _tail(gap - ratio) - _tail(gap)
    return count * passing
