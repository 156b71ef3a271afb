"""Margins of error for what is estimated from a sample. Each holds 19 times in 20."""

from collections.abc import Sequence

import numpy as np

_NORMAL = 1.96
_STUDENT = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57}  # by the size of the sample
_UNKNOWN = 1.0  # One value shows no spread, so it may be off by its own size.


def margin_of_ratio(amounts: Sequence[float], units: Sequence[float]) -> float:
    """Returns the share by which `sum(amounts) / sum(units)` may differ from the true ratio.

    >>> margin_of_ratio([10, 20, 30], [1, 2, 3])
    0.0
    """
    count = len(amounts)
    if count < 2 or not sum(amounts) or not sum(units):
        return _UNKNOWN
    residuals = np.array(amounts) - np.array(units) * sum(amounts) / sum(units)
    standard_error = residuals.std(ddof=1) * count**0.5 / sum(amounts)
    factor = _STUDENT.get(count, _NORMAL + 2.8 / (count - 1))
    return float(factor * standard_error)


def margin_of_share(hits: int, count: int) -> float:
    """Returns by how much `hits / count` may be off. It is above 0 even if there is no hit.

    It adds two hits and two misses, as Agresti and Coull do.
    """
    share = (hits + 2) / (count + 4)
    return _NORMAL * (share * (1 - share) / (count + 4)) ** 0.5
