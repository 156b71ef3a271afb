"""Tells from some of its ids that a token file with no header is read in the wrong width."""

from collections.abc import Callable

import numpy as np

from ..base import ConfigError
from .data_file import FileInfo

SAMPLE_BYTES = 4096
_WIDEST = 8
_FEWEST_IDS = 8  # Fewer show nothing.
_LARGEST_VOCABULARY = 1 << 20
_MOST_MEDIAN_RATIO = 8


def refuse_wrong_width(
    file: FileInfo, dtype: np.dtype, head: bytes, read: Callable[[int, int], bytes], fix: str
) -> None:
    """Refuses a file whose start, middle and end all look like ids of another width.

    `head` is the file's start, and more is read only if that looks wrong.
    """
    width = likely_width(head[:SAMPLE_BYTES], dtype.itemsize)
    if width == dtype.itemsize:
        return
    last = max(file.size - SAMPLE_BYTES, 0)
    for offset in (last // 2, last):
        start = offset - offset % _WIDEST
        sample = read(start, start + SAMPLE_BYTES)
        may_be_padding = not any(sample)
        if not may_be_padding and likely_width(sample, dtype.itemsize) == dtype.itemsize:
            return
    right = f"uint{8 * width}"
    first_ids = np.frombuffer(head, dtype, min(6, len(head) // dtype.itemsize)).tolist()
    raise ConfigError(
        f"{file.path} holds {right}, and not {dtype}, as which it starts {first_ids}. {fix}"
    )


def likely_width(sample: bytes, given: int) -> int:
    """Returns the bytes of each id in a sample: as `given`, unless the values speak against it.

    >>> likely_width(np.arange(100, 200, dtype="<u4").tobytes(), 2)
    4
    """
    for width in (8, 4, 2):
        if width > given and _are_parts_of_ids(sample, given, width):
            return width
    width = given
    while width > 2 and _are_pairs_of_ids(sample, width):
        width //= 2
    return width


def _as_rows(sample: bytes, part: int, whole: int) -> np.ndarray:
    """Makes a row of each `whole` bytes, with their parts from the lowest to the highest."""
    count = len(sample) // whole * (whole // part)
    return np.frombuffer(sample, f"<u{part}", count).reshape(-1, whole // part)


def _are_parts_of_ids(sample: bytes, given: int, width: int) -> bool:
    """Tells whether the ids of the `given` width are parts of wider ones.

    That gives a pattern, since the upper parts of each are zero or nearly so.
    """
    rows = _as_rows(sample, given, width)
    if len(rows) < _FEWEST_IDS:
        return False
    lowest = rows[:, 0]
    upper = rows[:, 1:]
    if not upper.any():
        return bool(np.median(lowest) > 0)
    ids = _as_rows(sample, width, width)
    if width < 4 or ids.max() >= _LARGEST_VOCABULARY:
        return False
    # The ids of a tiny vocabulary are small in every place, and not only in the upper ones.
    return bool(upper.min() == 0 and np.median(lowest) > _LARGEST_VOCABULARY >> 16)


def _are_pairs_of_ids(sample: bytes, width: int) -> bool:
    """Tells whether each id of this width is really two.

    Its halves are then of like size. The upper half of a real id is far smaller than the lower.
    """
    distinct = np.unique(_as_rows(sample, width // 2, width), axis=0)  # Padding then counts once.
    if len(distinct) < _FEWEST_IDS:
        return False
    lower, upper = np.median(distinct, axis=0)
    is_varied = len(np.unique(distinct[:, 1])) > 2
    return bool(is_varied and 0 < lower <= _MOST_MEDIAN_RATIO * upper)
