"""One source's rows in order: its open runs, their cursors and its epochs."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from input_pipeline.config.weights import Weight
from input_pipeline.errors import DataError, StateError
from input_pipeline.summary import Key, Summary

EPOCH = 10**9
"""Positions in a source count billionths of an epoch, so that repetitions can be fractions."""
FOREVER = 10**30

Cursor = tuple[int, int, int, int]
"""A run, a window of it, the next row of that window, and the window's checksum or 0 before its first row."""


class Missing(Exception):
    """The schedule needs these summaries to go on."""

    def __init__(self, keys: list[Key]) -> None:
        self.keys = keys


class Failed(Exception):
    """The schedule has reached a window that failed, or that has one bad record too many."""

    def __init__(self, key: Key) -> None:
        self.key = key


@dataclass(frozen=True)
class Stream:
    """What every host knows about a source from the config and its listing."""

    name: str
    runs: int
    span: int
    weight: Weight | None = None
    repetitions: Fraction | None = None
    exact_rows: int = 0  # of an epoch, where the listing tells
    window_rows: int = 200  # a guess
    run_windows: int = 1  # a guess


@dataclass
class Place:
    """Where a source stands. A committed place is never changed: a step works on a copy."""

    salt: int
    start: int = 0  # where the present pass began, in units of `EPOCH`
    epoch: int = 0
    next_run: int = 0
    cursors: list[Cursor] = field(default_factory=list)  # those beyond the source's share are parked
    drained: int = 0  # 1 once a run of this epoch has ended with no successor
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


class Draw:
    """Takes rows from one source for one step."""

    def __init__(self, index: int, stream: Stream, place: Place, end: int, summaries: Mapping[Key, Summary]) -> None:
        self.index, self.stream, self.end, self._summaries = index, stream, end, summaries
        self.place = Place(**vars(place))
        self.place.cursors = list(place.cursors)
        self.rows = 0
        self.takes: list[tuple[Key, int, int]] = []  # a window, its first row taken, and how many
        self.finished: list[Key] = []
        self.last_bad: Key | None = None

    def take(self, count: int, width: int, cycle: bool = False) -> int:
        """Takes up to `count` rows from `width` runs in turn. Unless it is to `cycle`, it stops at the source's end."""
        place, wanted = self.place, count
        while count and (cycle or not self.exhausted()):
            lanes = self._open(width)
            if not cycle and place.epoch == self.end // EPOCH:  # the last, fractional epoch
                self.enter(width)
                lanes, size = min(lanes, len(place.cursors)), min(count, self.rows_left())
            else:
                size = count
            if size > 0 and lanes:
                count -= self._round(size, lanes)
        self.rows += wanted - count
        return wanted - count

    def enter(self, width: int, cycle: bool = False) -> list[Summary]:
        """Enters the window of each active cursor, passing over empty ones, and returns their summaries."""
        while cycle or not self.exhausted():
            summaries = self._look_up(self._open(width))
            if all(summary.rows for summary in summaries) and all(c[3] for c in self.place.cursors[: len(summaries)]):
                return summaries
            self._round(0, len(summaries))
        return []

    def exhausted(self) -> bool:
        return is_exhausted(self.stream, self.place, self.end)

    def rows_left(self) -> int:
        return rows_left(self.stream, self.place, self.end)

    def _open(self, width: int) -> int:
        place = self.place
        while len(place.cursors) < width and place.next_run < self.stream.runs:
            place.cursors.append((place.next_run, 0, 0, 0))
            place.next_run += 1
        return min(width, len(place.cursors))

    def _look_up(self, count: int) -> list[Summary]:
        index, epoch, known = self.index, self.place.epoch, self._summaries
        keys = [(index, epoch, cursor[0], cursor[1]) for cursor in self.place.cursors[:count]]
        try:
            return [known[key] for key in keys]
        except KeyError:
            raise Missing([key for key in keys if key not in known]) from None

    def _round(self, count: int, lanes: int) -> int:
        """Deals `count` rows to the first `lanes` cursors. A window that ends gives less than it was dealt."""
        place, takes, index, epoch = self.place, self.takes, self.index, self.place.epoch
        each, extra = divmod(count, lanes)
        ending = place.next_run == self.stream.runs and lanes == len(place.cursors)
        summaries = self._look_up(lanes if ending else min(count, lanes) or lanes)
        if ending and all(summary.last and summary.rows for summary in summaries):
            sizes = self._to_end_together(count, summaries)
        else:
            sizes = [each + 1] * extra + [each] * (lanes - extra)
        moved: list[Cursor | None] = []
        total = 0
        for lane, (summary, (run, window, row, checksum)) in enumerate(zip(summaries, place.cursors, strict=False)):
            key = (index, epoch, run, window)
            if checksum != summary.checksum or summary.failed:
                self._first_sight(key, summary, checksum)
            size = min(sizes[lane], summary.rows - row)
            if size:
                takes.append((key, row, size))
                total += size
            if row + size < summary.rows:
                moved.append((run, window, row + size, summary.checksum))
            else:
                self.finished.append(key)
                moved.append(None if summary.last else (run, window + 1, 0, 0))
        moved += place.cursors[len(moved) : lanes]
        if None in moved:
            successors = len(place.cursors) - lanes + self.stream.runs - place.next_run
            place.drained |= moved.count(None) > successors
        place.cursors[:lanes] = filter(None, moved[extra:] + moved[:extra])
        place.taken += total
        if not place.cursors and place.next_run == self.stream.runs:
            self._next_epoch()
        return total

    def _to_end_together(self, count: int, summaries: list[Summary]) -> list[int]:
        """Deals by the rows that each window has left, so that an epoch's last batches mix as well as the others."""
        left = (max(summary.rows - cursor[2], 0) for summary, cursor in zip(summaries, self.place.cursors, strict=True))
        edges = [0, *itertools.accumulate(left)]
        total = max(edges[-1], 1)
        shift = (self.place.taken * 2654435761 % 2**32) * total >> 32  # varies who gets the rows that round off
        return [(count * b + shift) // total - (count * a + shift) // total for a, b in itertools.pairwise(edges)]

    def _first_sight(self, key: Key, summary: Summary, checksum: int) -> None:
        if summary.failed:
            raise Failed(key)
        if checksum:
            raise StateError(
                f"The rows of the source {self.stream.name!r} are not those that the state was saved with: one of its "
                "files was rewritten, or a transform has changed. Restore it, or start the data anew."
            )
        place = self.place
        place.seen_rows += summary.rows
        place.seen_span += summary.span
        place.empty += summary.empty
        place.filtered += summary.filtered
        place.without_loss += summary.without_loss
        if summary.bad:
            place.bad += summary.bad
            place.bad_now += summary.bad
            place.bad_most = max(place.bad_most, place.bad_now)
            self.last_bad = key

    def _next_epoch(self) -> None:
        place = self.place
        if not place.taken:
            if self.last_bad:
                raise Failed(self.last_bad)
            raise DataError(
                f"The source {self.stream.name!r} gave no rows in a whole epoch: its records are all empty, bad, "
                "filtered out, or with no reply within max_target_length. "
                "Remove the source, or mend its data or transforms."
            )
        place.epoch += 1
        place.last_rows = place.taken
        place.next_run = place.taken = place.seen_rows = place.seen_span = place.bad_now = place.drained = 0


def epoch_rows(stream: Stream, place: Place) -> int:
    """The rows of an epoch, as well as they are known; 0 if nothing is known."""
    if place.seen_span >= stream.span:
        return place.seen_rows
    return stream.exact_rows or place.last_rows or place.seen_rows * stream.span // max(place.seen_span, 1)


def rows_left(stream: Stream, place: Place, end: int) -> int:
    return (end - place.epoch * EPOCH) * epoch_rows(stream, place) // EPOCH - place.taken


def is_exhausted(stream: Stream, place: Place, end: int) -> bool:
    ahead = end - place.epoch * EPOCH
    return ahead <= 0 or (ahead < EPOCH and epoch_rows(stream, place) > 0 and rows_left(stream, place, end) <= 0)
