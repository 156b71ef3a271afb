"""Joins many small arrays."""

from collections.abc import Sequence

import numpy as np


def join(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """`np.concatenate` gives up the GIL for each array and must queue for it again, which costs more than the copy."""
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        try:
            return np.frombuffer(b"".join(arrays), dtypes.pop())  # type: ignore[arg-type]
        except TypeError:  # An array has gaps.
            pass
    return np.concatenate(arrays)
