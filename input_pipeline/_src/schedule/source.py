"""One source's rows in order: its open bundles, their cursors and its epochs."""

import itertools
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from ..base import DataError, StateError
from ..config import Weight
from ..windows import PlainKey, Summaries, WindowKey, WindowSummary

EPOCH = 10**9
"""Positions in a source count billionths of an epoch, so that repetitions can be fractions."""
FOREVER = 10**30


# A pod's step makes tens of thousands of the next two. As named tuples they would slow the schedule down by half.
Cursor = tuple[int, int, int, int]
"""A bundle, a window of it, the next row of that window, and the window's checksum or 0 before it is entered."""
PlainTake = tuple[PlainKey, int, int]
"""The fields of a `Take`."""


class MissingSummaries(Exception):
    """The schedule needs these summaries to go on."""

    def __init__(self, keys: list[WindowKey]) -> None:
        self.keys = keys


class FailedWindow(Exception):
    """The schedule has reached a window that failed, or that has one bad record too many."""

    def __init__(self, key: WindowKey) -> None:
        self.key = key


@dataclass
class SourceProgress:
    """Where a source stands. A committed progress is never changed: a step works on a copy."""

    salt: int
    start: int = 0  # where the present pass began, in units of `EPOCH`
    epoch: int = 0
    next_bundle: int = 0
    cursors: list[Cursor] = field(default_factory=list)  # Those beyond its share wait.
    drained: int = 0  # 1 once a bundle of this epoch has ended with no successor
    credit: int = 0  # the rounding that its share carries over
    taken: int = 0  # rows of this epoch
    seen_rows: int = 0  # in the windows of this epoch that have been entered
    seen_span: int = 0
    last_rows: int = 0  # in the epoch before
    bad_now: int = 0  # bad records in this epoch
    bad_most: int = 0  # and in its worst epoch, so that meeting one again does not count against the limit
    bad: int = 0
    empty: int = 0
    filtered: int = 0
    without_loss: int = 0


@dataclass(frozen=True)
class ScheduledSource:
    """What every host knows about a source from the config and its listing."""

    name: str
    bundles: int
    span: int
    weight: Weight | None = None
    repetitions: Fraction | None = None
    exact_rows: int = 0  # of an epoch, where the listing tells
    window_rows: int = 200  # This and the next are guesses, for the look-ahead.
    bundle_windows: int = 1

    def epoch_rows(self, progress: SourceProgress) -> int:
        """The rows of an epoch, as well as they are known; 0 if nothing is known."""
        if progress.seen_span >= self.span:
            return progress.seen_rows
        return self.exact_rows or progress.last_rows or progress.seen_rows * self.span // max(progress.seen_span, 1)

    def rows_left(self, progress: SourceProgress, end: int) -> int:
        return (end - progress.epoch * EPOCH) * self.epoch_rows(progress) // EPOCH - progress.taken

    def is_exhausted(self, progress: SourceProgress, end: int) -> bool:
        ahead = end - progress.epoch * EPOCH
        return ahead <= 0 or (ahead < EPOCH and self.epoch_rows(progress) > 0 and self.rows_left(progress, end) <= 0)


class Take(NamedTuple):
    """Consecutive rows of one window."""

    key: WindowKey
    first: int
    rows: int


class Draw:
    """Takes rows from one source for one step."""

    def __init__(
        self, index: int, source: ScheduledSource, progress: SourceProgress, end: int, summaries: Summaries
    ) -> None:
        self.index, self.source, self.end, self._summaries = index, source, end, summaries
        self.progress = SourceProgress(**vars(progress))
        self.progress.cursors = list(progress.cursors)
        self.rows = 0
        self.takes: list[PlainTake] = []
        self.finished: list[WindowKey] = []
        self.last_bad: WindowKey | None = None

    def take(self, count: int, fan_in: int, cycle: bool = False) -> int:
        """Takes up to `count` rows from `fan_in` bundles in turn. With `cycle`, it goes on past the source's end."""
        progress, wanted = self.progress, count
        while count and (cycle or not self.exhausted()):
            lanes = self._open(fan_in)
            if not cycle and progress.epoch == self.end // EPOCH:  # the last, fractional epoch
                self.enter(fan_in)
                lanes, size = min(lanes, len(progress.cursors)), min(count, self.rows_left())
            else:
                size = count
            if size > 0 and lanes:
                count -= self._round(size, lanes)
        self.rows += wanted - count
        return wanted - count

    def enter(self, fan_in: int, cycle: bool = False) -> list[WindowSummary]:
        """Enters the window of each active cursor, passing over empty ones, and returns their summaries."""
        while cycle or not self.exhausted():
            summaries = self._look_up(self._open(fan_in))
            entered = all(checksum for *_, checksum in self.progress.cursors[: len(summaries)])
            if entered and all(summary.rows for summary in summaries):
                return summaries
            self._round(0, len(summaries))
        return []

    def exhausted(self) -> bool:
        return self.source.is_exhausted(self.progress, self.end)

    def rows_left(self) -> int:
        return self.source.rows_left(self.progress, self.end)

    def _open(self, fan_in: int) -> int:
        progress = self.progress
        while len(progress.cursors) < fan_in and progress.next_bundle < self.source.bundles:
            progress.cursors.append((progress.next_bundle, 0, 0, 0))
            progress.next_bundle += 1
        return min(fan_in, len(progress.cursors))

    def _look_up(self, count: int) -> list[WindowSummary]:
        index, epoch, known = self.index, self.progress.epoch, self._summaries
        keys = [(index, epoch, bundle, window) for bundle, window, _, _ in self.progress.cursors[:count]]
        try:
            return [known[key] for key in keys]
        except KeyError:
            raise MissingSummaries([WindowKey(*key) for key in keys if key not in known]) from None

    def _round(self, count: int, lanes: int) -> int:
        """Deals `count` rows to the first `lanes` cursors. A window that ends gives less than it was dealt."""
        progress, takes, index, epoch = self.progress, self.takes, self.index, self.progress.epoch
        each, extra = divmod(count, lanes)
        ending = progress.next_bundle == self.source.bundles and lanes == len(progress.cursors)
        summaries = self._look_up(lanes if ending else min(count, lanes) or lanes)
        if ending and all(summary.last and summary.rows for summary in summaries):
            sizes = self._sizes_to_end_together(count, summaries)
        else:
            sizes = [each + 1] * extra + [each] * (lanes - extra)
        moved: list[Cursor | None] = []
        total = 0
        for lane, summary in enumerate(summaries):
            bundle, window, row, checksum = progress.cursors[lane]
            key = index, epoch, bundle, window
            if checksum != summary.checksum or summary.failed:
                self._first_sight(WindowKey(*key), summary, checksum)
            size = min(sizes[lane], summary.rows - row)
            if size:
                takes.append((key, row, size))
                total += size
            if row + size < summary.rows:
                moved.append((bundle, window, row + size, summary.checksum))
            else:
                self.finished.append(WindowKey(*key))
                moved.append(None if summary.last else (bundle, window + 1, 0, 0))
        moved += progress.cursors[len(moved) : lanes]
        if None in moved:
            successors = len(progress.cursors) - lanes + self.source.bundles - progress.next_bundle
            progress.drained |= moved.count(None) > successors
        progress.cursors[:lanes] = filter(None, moved[extra:] + moved[:extra])
        progress.taken += total
        if not progress.cursors and progress.next_bundle == self.source.bundles:
            self._next_epoch()
        return total

    def _sizes_to_end_together(self, count: int, summaries: list[WindowSummary]) -> list[int]:
        """Deals by the rows that each window has left, so that an epoch's last batches mix as well as the others."""
        rows = (row for _, _, row, _ in self.progress.cursors)
        left = (max(summary.rows - row, 0) for summary, row in zip(summaries, rows, strict=True))
        edges = [0, *itertools.accumulate(left)]
        total = max(edges[-1], 1)
        shift = (self.progress.taken * 2654435761 % 2**32) * total >> 32  # It varies who gets the rounded rows.
        return [(count * b + shift) // total - (count * a + shift) // total for a, b in itertools.pairwise(edges)]

    def _first_sight(self, key: WindowKey, summary: WindowSummary, checksum: int) -> None:
        if summary.failed:
            raise FailedWindow(key)
        if checksum:
            raise StateError(
                f"The rows of the source {self.source.name!r} are not those that the state was saved with: one of its "
                "files was rewritten, or a transform has changed. Restore it, or start the data anew."
            )
        progress = self.progress
        progress.seen_rows += summary.rows
        progress.seen_span += summary.span
        progress.empty += summary.empty
        progress.filtered += summary.filtered
        progress.without_loss += summary.without_loss
        if summary.bad:
            progress.bad += summary.bad
            progress.bad_now += summary.bad
            progress.bad_most = max(progress.bad_most, progress.bad_now)
            self.last_bad = key

    def _next_epoch(self) -> None:
        progress = self.progress
        if not progress.taken:
            if self.last_bad:
                raise FailedWindow(self.last_bad)
            raise DataError(
                f"The source {self.source.name!r} gave no rows in a whole epoch: its records are all empty, bad, "
                "filtered out, or with no reply within max_target_length. "
                "Remove the source, or mend its data or transforms."
            )
        progress.epoch += 1
        progress.last_rows = progress.taken
        progress.next_bundle = progress.taken = progress.drained = 0
        progress.seen_rows = progress.seen_span = progress.bad_now = 0
