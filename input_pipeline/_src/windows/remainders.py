"""What a source had left of its open bundles when its recipe changed.

The rest of those bundles is read as bundles of negative numbers, under the new recipe.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .plan import Cursor, Place, joined_bundles
from .undelivered import Undelivered


class WindowRange(NamedTuple):
    """Consecutive windows of one of the layout's bundles."""

    bundle: int
    start: int
    stop: int


class Reading(NamedTuple):
    """Says which of the layout's windows are packed together into each window of a bundle.

    Window 0 joins the ranges in `first`, and window 1 those in `second`. Each later window takes
    as many again.

    >>> Reading.of_bundles([7], join_factor=2).ranges(3)
    [WindowRange(bundle=7, start=6, stop=8)]
    """

    first: Sequence[WindowRange]
    second: Sequence[WindowRange]

    @classmethod
    def of_bundles(cls, bundles: Sequence[int], join_factor: int, start: int = 0) -> "Reading":
        first = [WindowRange(bundle, start, start + join_factor) for bundle in bundles]
        second = [
            WindowRange(bundle, start + join_factor, start + 2 * join_factor) for bundle in bundles
        ]
        return cls(first, second)

    @classmethod
    def side_by_side(cls, readings: Sequence["Reading"]) -> "Reading":
        first = [each for reading in readings for each in reading.first]
        second = [each for reading in readings for each in reading.second]
        return cls(first, second)

    @property
    def bundles(self) -> list[int]:
        return [each.bundle for each in self.second]

    def ranges(self, window: int) -> list[WindowRange]:
        if window == 0:
            return list(self.first)
        return self._joined_ranges(window, count=1)

    def starts(self, window: int) -> dict[int, int]:
        """For each of the layout's bundles, the first of its windows that `window` joins."""
        starts: dict[int, int] = {}
        for each in self.ranges(window):
            starts.setdefault(each.bundle, each.start)
        return starts

    def from_window(self, window: int) -> "Reading":
        return Reading(self.ranges(window), self.ranges(window + 1))

    def joined(self, count: int) -> "Reading":
        """Joins `count` windows into each. Window 0 keeps its own too: it may be nearly spent."""
        following = [each for window in range(1, count + 1) for each in self.ranges(window)]
        return Reading([*self.first, *following], self._joined_ranges(count + 1, count))

    def _joined_ranges(self, window: int, count: int) -> list[WindowRange]:
        ranges = []
        for bundle, start, stop in self.second:
            size = stop - start
            begin = start + (window - 1) * size
            ranges.append(WindowRange(bundle, begin, begin + count * size))
        return ranges


class Remainders(NamedTuple):
    """All that is left of the bundles that one source had open."""

    readings: Sequence[Reading]  # of what the open bundles had left
    join_factor: int  # of the windows of those readings
    bundle_windows: int  # of the layout
    undelivered: Mapping[Place, Undelivered]  # of the layout's windows that had been begun

    def bundles(self, join_factor: int) -> range:
        """Returns the negative numbers of the bundles that they make under this join factor."""
        count = -(-len(self.readings) // self._readings_per_bundle(join_factor))
        return range(-1, -1 - count, -1)

    def reading_of(self, bundle: int, join_factor: int) -> Reading:
        size = self._readings_per_bundle(join_factor)
        start = (-1 - bundle) * size
        windows = self._windows_per_window(join_factor)
        return Reading.side_by_side(
            [each.joined(windows) for each in self.readings[start : start + size]]
        )

    def still_needed(self, cursors: Iterable[Cursor], join_factor: int) -> "Remainders | None":
        """Forgets the windows that these cursors have passed. Returns None if that is all."""
        starts: dict[int, int] = {}
        for bundle, window, _, _ in cursors:
            if bundle < 0:
                starts |= self.reading_of(bundle, join_factor).starts(window)
        if not starts:
            return None
        return self._replace(undelivered=not_passed(self.undelivered, starts))

    def _windows_per_window(self, join_factor: int) -> int:
        return -(-join_factor // self.join_factor)

    def _readings_per_bundle(self, join_factor: int) -> int:
        """On average, an open bundle has half of its windows left."""
        bundle_windows = -(-self.bundle_windows // self.join_factor)
        return joined_bundles(2 * self._windows_per_window(join_factor), bundle_windows)


def not_passed(
    undelivered: Mapping[Place, Undelivered], starts: Mapping[int, int]
) -> dict[Place, Undelivered]:
    """The entries of the bundles in `starts`, from those windows on."""
    return {
        (bundle, window): left
        for (bundle, window), left in sorted(undelivered.items())
        if bundle in starts and window >= starts[bundle]
    }


def reading_of(
    bundle: int, join_factor: int, bundles: int, bundle_windows: int, remainders: Remainders | None
) -> Reading:
    """How any bundle is read. `bundles` and `bundle_windows` are those of the layout."""
    if bundle < 0:
        assert remainders is not None
        return remainders.reading_of(bundle, join_factor)
    stop = min(bundle + joined_bundles(join_factor, bundle_windows), bundles)
    return Reading.of_bundles(range(bundle, stop), join_factor)
