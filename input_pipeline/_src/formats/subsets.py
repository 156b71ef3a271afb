"""The part of a file that a slice or a held-out share leaves to a source.

What a file holds out depends on nothing but that file, so it stays the same when others are added.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

WHOLE = 10**9
"""Shares of a file count in billionths."""

Ranges = list[tuple[int, int]]
"""The start and the stop of each range. A format chooses the unit: records, bytes or tokens."""


class Subset(NamedTuple):
    """A slice of a file, of which a source reads either the held-out share or the rest."""

    start: int  # of the slice, as a share of the file
    stop: int
    holdout: int  # the share of the slice that is held out
    is_held_out: bool  # whether the source reads that share, or else the rest
    # Each file is rounded in another way, so that many small ones hold out the right share in all.
    rounding_offset: int

    def size(self, units: int) -> int:
        """Counts the units that it has, of a file of so many."""
        return total_size(self.ranges(units))

    def ranges(self, units: int, strata: int = 1, entries: Sequence[int] | None = None) -> Ranges:
        """Returns the ranges that it has, of a file of so many units.

        The slice is cut into `strata` parts, and each holds out one range. If the file can be
        entered only at some `entries`, the held-out ranges start at those.

        >>> Subset(0, WHOLE, WHOLE // 10, True, 0).ranges(100, 2)
        [(0, 5), (50, 55)]
        >>> Subset(0, WHOLE, WHOLE // 10, False, 0).ranges(100, 2)
        [(5, 50), (55, 100)]
        """
        first = self._rounded(units, self.start)
        end = self._rounded(units, self.stop)
        held_out = self._held_out(first, end, strata, entries)
        if self.is_held_out:
            return held_out
        starts = [first, *(stop for _, stop in held_out)]
        stops = [*(start for start, _ in held_out), end]
        return [(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]

    def _held_out(self, first: int, end: int, strata: int, entries: Sequence[int] | None) -> Ranges:
        """Returns the held-out ranges of the slice from `first` to `end`."""
        starts = [first + (end - first) * stratum // strata for stratum in range(strata)]
        if entries:
            entries_before = [entries[bisect.bisect_right(entries, start) - 1] for start in starts]
            starts = [max(first, entry) for entry in entries_before]
        ranges = []
        for low, high in itertools.pairwise([*starts, end]):
            held_before = self._rounded(low - first, self.holdout)
            size = self._rounded(high - first, self.holdout) - held_before
            start = low
            if not entries:
                start += (high - low - size) * self.rounding_offset // WHOLE
            if size:
                ranges.append((start, start + size))
        return ranges

    def _rounded(self, units: int, share: int) -> int:
        return (units * share + self.rounding_offset) // WHOLE


def total_size(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def between(ranges: Ranges, first: int, end: int) -> Ranges:
    """Finds the units from `first` to `end`, if those of all the ranges are counted in a row.

    >>> between([(0, 5), (50, 55)], 3, 7)
    [(3, 5), (50, 52)]
    """
    found = []
    passed = 0
    for start, stop in ranges:
        low = start + max(first - passed, 0)
        high = min(stop, start + end - passed)
        if low < high:
            found.append((low, high))
        passed += stop - start
    return found
