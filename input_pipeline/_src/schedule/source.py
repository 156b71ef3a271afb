"""One source's rows in order: its open bundles, their cursors and its epochs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ..base import DataError, offsets_of
from ..config import Weight
from ..windows import (
    Place,
    Remainders,
    Summaries,
    WindowKey,
    WindowSummary,
    changed_rows,
    joined_bundles,
)
from .cursors import CHECKSUM, DENSITY, LAST, ROW, ROWS, Cursors
from .joining import choose_join_factor, lanes_at

EPOCH = 10**9
"""Positions in a source count billionths of an epoch, so that repetitions can be fractions."""
FOREVER = 10**30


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

    source_seed: int
    start: int = 0  # where the present pass began, in units of `EPOCH`
    epoch: int = 0
    next_bundle: int = 0
    join_factor: int = 0  # of its windows; 0 until it is first read
    cursors: Cursors = field(default_factory=Cursors.of)  # Those beyond its share wait.
    drained: int = 0  # 1 once a bundle of this epoch has ended with no successor
    carry: int = 0  # the rounding that its share carries over
    taken: int = 0  # rows of this epoch
    seen_rows: int = 0  # in the windows of this epoch that have been entered
    seen_span: int = 0
    seen_extra_rows: int = 0
    last_rows: int = 0  # in the epoch before
    bad_now: int = 0  # bad records in this epoch
    bad_most: int = (
        0  # and in its worst epoch, so that meeting one again does not count against the limit
    )
    bad: int = 0
    empty: int = 0
    filtered: int = 0
    without_loss: int = 0
    dropped: int = 0  # documents, for their length
    dropped_tokens: int = 0
    repeated: int = 0  # rows of windows that were started again after a correction
    done: int = 0  # of this epoch, in units of `EPOCH`, under earlier recipes. The rows above count from the last.
    remainders: Remainders | None = (
        None  # of the last change. They are opened when the scale is chosen.
    )
    older_windows: frozenset[Place] = (
        frozenset()
    )  # entered by an older revision of the stream, and not seen since

    @property
    def has_begun_epoch(self) -> bool:
        return self.next_bundle > 0


@dataclass(frozen=True)
class ScheduledSource:
    """What every host knows about a source from the config and its listing."""

    name: str
    bundles: int
    span: int
    weight: Weight | None = None
    repetitions: Fraction | None = None
    exact_rows: int = 0  # of an epoch, if each record gives one row and the listing counts them
    window_rows: int = 200  # This and the next are guesses from the files' sizes.
    bundle_windows: int = 1
    row_length: int = 1
    least_rows: int = 0  # Badly filled windows with fewer are joined.
    joins_eagerly: bool = False
    may_be_empty: bool = False  # whether an epoch with no row is no fault
    successor: "tuple[int, ScheduledSource] | None" = (
        None  # with its first epoch, if it is then laid out anew
    )

    def at(self, epoch: int) -> "ScheduledSource":
        return self.successor[1] if self.successor and epoch >= self.successor[0] else self

    def epoch_share(self, progress: SourceProgress) -> int:
        """How much of its epoch the source has given, in units of `EPOCH`."""
        return min(
            EPOCH, progress.done - -progress.taken * EPOCH // max(self.epoch_rows(progress), 1)
        )

    def is_epoch_share_estimated(self, progress: SourceProgress) -> bool:
        """Whether the source is in an epoch whose rows are known only from those seen so far."""
        if progress.done:
            return True
        now = self.at(progress.epoch)
        is_counted = now.exact_rows > 0 and not progress.seen_extra_rows
        is_known = progress.seen_span >= now.span or is_counted or progress.last_rows > 0
        return progress.taken > 0 and not is_known

    def is_weighted_after(self, step: int) -> bool:
        weight = self.weight
        return weight is not None and any(
            turn > step and weight.at(turn) for turn in weight.turns or ()
        )

    def choose_join_factor(
        self, look_up: Callable[[list[tuple[int, int]]], list[WindowSummary]]
    ) -> int:
        """`look_up` gives the summaries of some unjoined windows, each named by its bundle and number."""

        def probe(count: int) -> list[WindowSummary]:
            return look_up([(i % self.bundles, i // self.bundles) for i in range(count)])

        windows = self.bundles * self.bundle_windows
        return choose_join_factor(
            probe, windows, self.span, self.row_length, self.least_rows, self.joins_eagerly
        )

    def epoch_rows(self, progress: SourceProgress) -> int:
        """The rows of an epoch, as well as they are known; 0 if nothing is known."""
        now = self.at(progress.epoch)
        if progress.seen_span >= now.span and not progress.done:
            return progress.seen_rows
        if now.exact_rows and not progress.seen_extra_rows:
            return now.exact_rows
        if now.exact_rows and not progress.last_rows:
            return (
                now.exact_rows
                * progress.seen_rows
                // max(progress.seen_rows - progress.seen_extra_rows, 1)
            )
        return progress.last_rows or progress.seen_rows * now.span // max(progress.seen_span, 1)

    def rows_left(self, progress: SourceProgress, end: int) -> int:
        rows = self.epoch_rows(progress)
        return (
            (end - progress.epoch * EPOCH) * rows // EPOCH
            - progress.done * rows // EPOCH
            - progress.taken
        )

    def is_exhausted(self, progress: SourceProgress, end: int) -> bool:
        ahead = end - progress.epoch * EPOCH
        return ahead <= 0 or (
            ahead < EPOCH and self.epoch_rows(progress) > 0 and self.rows_left(progress, end) <= 0
        )


class Round(NamedTuple):
    """The rows that one round takes from each of a source's first cursors."""

    source: int
    epoch: int
    join_factor: int
    cursors: np.ndarray  # their table before the round
    sizes: np.ndarray


class Draw:
    """Takes rows from one source for one step."""

    def __init__(
        self,
        index: int,
        source: ScheduledSource,
        progress: SourceProgress,
        end: int,
        summaries: Summaries,
    ) -> None:
        self.index, self.source, self.end, self._summaries = (
            index,
            source.at(progress.epoch),
            end,
            summaries,
        )
        self.progress = SourceProgress(**vars(progress))
        self.rows = 0
        self.repeated = 0  # rows that it has gone back by
        self.rounds: list[Round] = []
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

    def enter(self, fan_in: int, cycle: bool = False) -> list[int]:
        """Enters the window of each active cursor, passing over empty ones. Returns their documents for 2**20 rows."""
        while cycle or not self.exhausted():
            lanes = self._open(fan_in)
            entered = self.progress.cursors.table[:lanes, CHECKSUM].all()
            table = self._noted(lanes)
            if entered and table[:, ROWS].all():
                return table[:, DENSITY].tolist()
            self._round(0, lanes)
        return []

    def exhausted(self) -> bool:
        return self.source.is_exhausted(self.progress, self.end)

    def rows_left(self) -> int:
        return self.source.rows_left(self.progress, self.end)

    def _open(self, fan_in: int) -> int:
        progress, source = self.progress, self.source
        if not progress.join_factor:
            progress.join_factor = source.choose_join_factor(self._probe)
            if progress.remainders:
                progress.cursors = progress.cursors.opened(
                    progress.remainders.bundles(progress.join_factor)
                )
        fan_in = lanes_at(progress.join_factor, fan_in)
        if len(progress.cursors) < fan_in and progress.next_bundle < source.bundles:
            unopened = range(
                progress.next_bundle,
                source.bundles,
                joined_bundles(progress.join_factor, source.bundle_windows),
            )
            bundles = unopened[: fan_in - len(progress.cursors)]
            progress.cursors, progress.next_bundle = (
                progress.cursors.opened(bundles),
                min(bundles.stop, source.bundles),
            )
        return min(fan_in, len(progress.cursors))

    def _probe(self, places: list[tuple[int, int]]) -> list[WindowSummary]:
        return self._look_up(
            [WindowKey(self.index, self.progress.epoch, 1, *place) for place in places]
        )

    def _keys(self, lanes: np.ndarray) -> list[WindowKey]:
        progress = self.progress
        places = progress.cursors.table[lanes, :ROW].tolist()
        return [
            WindowKey(self.index, progress.epoch, progress.join_factor, bundle, window)
            for bundle, window in places
        ]

    def _look_up(self, keys: list[WindowKey]) -> list[WindowSummary]:
        try:
            return [self._summaries[key] for key in keys]
        except KeyError:
            raise MissingSummaries([key for key in keys if key not in self._summaries]) from None

    def _noted(self, count: int) -> np.ndarray:
        """The table of the first cursors, with the notes on their windows."""
        table = self.progress.cursors.table[:count]
        if not len(lanes := (table[:, ROWS] < 0).nonzero()[0]):
            return table
        summaries = self._look_up(keys := self._keys(lanes))
        checksums = table[lanes, CHECKSUM].tolist()
        for lane, key, summary, checksum in zip(
            lanes.tolist(), keys, summaries, checksums, strict=True
        ):
            if summary.failed:
                raise FailedWindow(key)
            if not checksum:
                self._count_window(key, summary)
            elif checksum != summary.checksum:
                self._start_again(lane, key, summary)
        if self.progress.older_windows:
            self.progress.older_windows -= {(key.bundle, key.window) for key in keys}
        self.progress.cursors = self.progress.cursors.noted(lanes, summaries)
        return self.progress.cursors.table[:count]

    def _round(self, count: int, lanes: int) -> int:
        """Deals `count` rows to the first `lanes` cursors. A window that ends gives less than it was dealt."""
        progress, (each, extra) = self.progress, divmod(count, lanes)
        ending = progress.next_bundle == self.source.bundles and lanes == len(progress.cursors)
        table = self._noted(lanes if ending else min(count, lanes) or lanes)
        left = table[:, ROWS] - table[:, ROW]
        if ending and table[:, LAST].all() and table[:, ROWS].all():
            sizes = np.minimum(left, self._sizes_to_end_together(count, left))
        else:
            sizes = np.minimum(left, each + 1)
            np.minimum(sizes[extra:], each, out=sizes[extra:])
        self.rounds.append(Round(self.index, progress.epoch, progress.join_factor, table, sizes))
        if len(ended := (sizes == left).nonzero()[0]):
            self.finished += self._keys(ended)
        before = len(progress.cursors)
        progress.cursors = progress.cursors.moved(sizes, ended, lanes, extra)
        if closed := before - len(progress.cursors):
            step = joined_bundles(progress.join_factor, self.source.bundle_windows)
            progress.drained |= closed > before - lanes + len(
                range(progress.next_bundle, self.source.bundles, step)
            )
        progress.taken += (total := int(sizes.sum()))
        if not progress.cursors and progress.next_bundle == self.source.bundles:
            self._next_epoch()
        return total

    def _sizes_to_end_together(self, count: int, left: np.ndarray) -> np.ndarray:
        """Deals by the rows that each window has left, so that an epoch's last batches mix as well as the others."""
        edges = offsets_of(left)
        total = max(int(edges[-1]), 1)
        shift = (
            self.progress.taken * 2654435761 % 2**32
        ) * total >> 32  # It varies who gets the rounded rows.
        return np.diff((count * edges + shift) // total)

    def _start_again(self, lane: int, key: WindowKey, summary: WindowSummary) -> None:
        """Goes back to the start of a window whose rows a correction has changed, so that none is skipped."""
        progress = self.progress
        if (key.bundle, key.window) not in progress.older_windows:
            raise changed_rows(self.source.name)
        delivered = int(progress.cursors.table[lane, ROW])
        progress.cursors = progress.cursors.rewound(lane)
        progress.taken -= delivered
        progress.repeated += delivered
        self.repeated += delivered
        self._count_bad_records(key, summary)

    def _count_window(self, key: WindowKey, summary: WindowSummary) -> None:
        progress = self.progress
        progress.seen_rows += summary.rows
        progress.seen_span += summary.span
        progress.seen_extra_rows += summary.extra_rows
        progress.empty += summary.empty
        progress.filtered += summary.filtered
        progress.without_loss += summary.without_loss
        progress.dropped += summary.dropped
        progress.dropped_tokens += summary.dropped_tokens
        self._count_bad_records(key, summary)

    def _count_bad_records(self, key: WindowKey, summary: WindowSummary) -> None:
        progress = self.progress
        if summary.bad:
            progress.bad += summary.bad
            progress.bad_now += summary.bad
            progress.bad_most = max(progress.bad_most, progress.bad_now)
            self.last_bad = key

    def _next_epoch(self) -> None:
        progress = self.progress
        if not progress.taken and not progress.done and not self.source.may_be_empty:
            if self.last_bad:
                raise FailedWindow(self.last_bad)
            raise DataError(
                f"The source {self.source.name!r} gave no rows in a whole epoch: its records are all empty, bad, "
                "filtered out, or dropped by long_records. "
                "Remove the source, mend its data, filters or transforms, or widen its holdout or slice."
            )
        progress.epoch += 1
        progress.remainders = None
        progress.last_rows = 0 if progress.done else progress.taken
        if self.source is not (successor := self.source.at(progress.epoch)):
            self.source, progress.join_factor, progress.last_rows = successor, 0, 0
        progress.next_bundle = progress.taken = progress.drained = progress.done = 0
        progress.seen_rows = progress.seen_span = progress.seen_extra_rows = progress.bad_now = 0
