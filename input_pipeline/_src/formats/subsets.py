"""The part of a file that a slice or a held-out share leaves to a source.

What a file holds out depends on nothing but that file, so it stays the same when others are added.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

WHOLE = 10**9
"""Shares count in billionths."""

Stretches = list[tuple[int, int]]
"""Each has its first and its end unit. A format chooses the unit: records, bytes or tokens."""


class Subset(NamedTuple):
    start: int
    stop: int
    holdout: int  # of what lies between the two
    is_held_out: bool  # whether it is that share, or else the rest
    rounding_offset: int  # It rounds each file in another way, so that many small ones hold out the right share together.

    def size(self, units: int) -> int:
        return sum(stop - start for start, stop in self.stretches(units))

    def stretches(
        self, units: int, spread: int = 1, entries: Sequence[int] | None = None
    ) -> Stretches:
        """The held-out units are in up to `spread` places. Each begins at one of the `entries`, if those are given.

        >>> Subset(0, WHOLE, WHOLE // 10, True, 0).stretches(100, 2)
        [(0, 5), (50, 55)]
        """
        first, end = self._rounded(units, self.start), self._rounded(units, self.stop)
        starts = [first + (end - first) * i // spread for i in range(spread)]
        if entries:
            starts = [
                max(first, entries[bisect.bisect_right(entries, start) - 1]) for start in starts
            ]
        edges = [first]
        for low, high in itertools.pairwise([*starts, end]):
            held = self._rounded(high - first, self.holdout) - self._rounded(
                low - first, self.holdout
            )
            at = low if entries else low + (high - low - held) * self.rounding_offset // WHOLE
            edges += [at, at + held] if held else []
        chosen = edges[1:] if self.is_held_out else [*edges, end]
        return [
            (start, stop)
            for start, stop in zip(chosen[::2], chosen[1::2], strict=True)
            if start < stop
        ]

    def _rounded(self, units: int, share: int) -> int:
        return (units * share + self.rounding_offset) // WHOLE


def between(stretches: Stretches, first: int, end: int) -> Stretches:
    """Where the units from `first` to `end` are, if the stretches are counted as one.

    >>> between([(0, 5), (50, 55)], 3, 7)
    [(3, 5), (50, 52)]
    """
    found = []
    for start, stop in stretches:
        if (low := start + max(first, 0)) < (high := min(stop, start + end)):
            found.append((low, high))
        first, end = first - (stop - start), end - (stop - start)
    return found
