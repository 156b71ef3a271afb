"""Guesses which windows the schedule will need soon.

It plays each source forward by itself, at a steady number of rows a step, and guesses the sizes of
the windows that have no summary yet. A wrong guess costs time, and never changes a batch.
"""

import contextlib
import heapq
from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple

import numpy as np

from ..base import ConfigError
from ..windows import PlainKey, Summaries, joined_bundles
from .cursors import BUNDLE, HAS_SUMMARY, IS_LAST, NEXT_ROW, ROWS, WINDOW
from .joining import open_after_joining
from .position import Position
from .schedule import Schedule
from .shares import rows_until_next
from .source import EPOCH, FOREVER, ScheduledSource, SourceProgress

LEAST_STEPS = 16
_SPARE_WINDOWS = 32  # A source of tiny windows looks only `LEAST_STEPS` ahead once it has so many.


class Wanted(NamedTuple):
    """The windows to keep and to make."""

    entered: list[PlainKey]  # windows whose summaries the schedule has used
    coming: list[PlainKey]  # the others, in the order in which they will be needed
    steps_until: dict[PlainKey, float]  # each of those is needed


@dataclass
class _Findings:
    """The windows that the forecasts have come to so far."""

    entered: list[PlainKey] = field(default_factory=list)
    steps_until: dict[PlainKey, float] = field(default_factory=dict)


class _Pace(NamedTuple):
    """How a source is taken to be read in the coming steps."""

    rows_per_step: float
    steps_until_start: int  # for which its weight is still 0
    steps_ahead: int  # how far to look
    open_bundles: int
    end: int  # in units of `EPOCH`


class Lookahead:
    """Lists the windows of the next `steps` steps."""

    def __init__(self, schedule: Schedule, steps: int) -> None:
        self._schedule = schedule
        self._steps = steps
        self._last_step = schedule.settings.max_steps or FOREVER
        self._window_rows = [source.window_rows for source in schedule.sources]  # as last seen
        self._weights: dict[int, np.ndarray] = {}  # by step

    def wanted(self, position: Position) -> Wanted:
        """Returns the windows that are in use at `position`, and those expected after them."""
        schedule = self._schedule
        weights = self._coming_weights(position.step) * schedule.rows_per_weight
        if schedule.survivors_go_on:
            for index, progress in enumerate(position.sources):
                if schedule.sources[index].is_exhausted(progress, schedule.end_of(index, progress)):
                    weights[:, index] = 0

        findings = _Findings()
        ending = self._play_sources(position, weights, findings)
        if ending and schedule.survivors_go_on and not schedule.by_repetitions:
            weights[:, ending] = 0  # The survivors will take over their rows.
            self._play_sources(position, weights, findings)
        coming = sorted(findings.steps_until, key=findings.steps_until.__getitem__)
        return Wanted(entered=findings.entered, coming=coming, steps_until=findings.steps_until)

    def _coming_weights(self, first_step: int) -> np.ndarray:
        """Returns `[steps, sources]`, with a last line of zeros so that it is never empty."""
        count = 1 if self._schedule.has_constant_weights else self._steps
        known = self._weights
        self._weights = {}
        for step in range(first_step, first_step + count):
            if step in known:
                self._weights[step] = known[step]
                continue
            with contextlib.suppress(ConfigError):  # The schedule raises it if training gets there.
                self._weights[step] = np.array(self._schedule.weights(step), float)
        zeros = np.zeros(len(self._schedule.sources))
        return np.array([*self._weights.values(), zeros])

    def _play_sources(
        self, position: Position, weights: np.ndarray, findings: _Findings
    ) -> list[int]:
        """Plays each source at the largest share that it will have, and returns those that end."""
        # Unlike `sum`, `cumsum` adds in the same order on every processor.
        totals = np.cumsum(weights, axis=1)[:, -1:]
        shares = weights / np.maximum(totals, 1e-300)
        first_steps = (shares > 0).argmax(axis=0).tolist()
        ending = []
        for index, share in enumerate(shares.max(axis=0).tolist()):
            if not share:
                continue
            pace = self._pace(position, index, share, first_steps[index])
            if self._play_source(index, position.sources[index], pace, findings):
                ending.append(index)
        return ending

    def _pace(self, position: Position, index: int, share: float, first_step: int) -> _Pace:
        """Works out how a source is read if it gives `share` of each batch."""
        schedule = self._schedule
        progress = position.sources[index]
        open_bundles = schedule.bundles_to_open(index, progress, share, 1)
        return _Pace(
            rows_per_step=share * schedule.settings.batching.rows,
            steps_until_start=first_step,
            steps_ahead=min(self._steps, self._last_step - position.step),
            open_bundles=open_after_joining(open_bundles, progress.join_factor),
            end=FOREVER if schedule.cycles else schedule.end_of(index, progress),
        )

    def _play_source(
        self, index: int, progress: SourceProgress, pace: _Pace, findings: _Findings
    ) -> bool:
        """Adds a source's windows to `findings`, and returns whether it reaches its end."""
        has_unopened_remainders = progress.remainders and not progress.join_factor
        if pace.steps_ahead <= 0 or has_unopened_remainders:
            return False
        if progress.epoch * EPOCH >= pace.end:
            return True
        forecast = _Forecast(
            index=index,
            source=self._schedule.sources[index],
            progress=progress,
            pace=pace,
            summaries=self._schedule.summaries,
            window_rows=self._window_rows[index],
            findings=findings,
        )
        reaches_end = forecast.play()
        self._window_rows[index] = forecast.window_rows
        return reaches_end


class _Forecast:
    """Plays one source forward, from the end of one window to the end of the next.

    Time goes in *turns*, in each of which every active cursor gives one row. If three cursors have
    5, 9 and 20 rows left, the first needs its next window at turn 5, which is 15 rows from now.
    """

    def __init__(
        self,
        index: int,
        source: ScheduledSource,
        progress: SourceProgress,
        pace: _Pace,
        summaries: Summaries,
        window_rows: int,
        findings: _Findings,
    ) -> None:
        self._index = index
        self._pace = pace
        self._summaries = summaries
        self._findings = findings
        self.window_rows = window_rows  # of the latest window whose size is known

        self._source = source.at(progress.epoch)
        self._epoch = progress.epoch
        self._join_factor = progress.join_factor or 1
        self._next_bundle = progress.next_bundle
        self._turn = 0
        self._rows = 0  # given up to that turn
        self._rows_lacking = rows_until_next(progress.carry)  # A light source waits for long.

        # There may be thousands of these, so they are plain tuples.
        # A heap of `(turn at which the window ends, bundle, window, whether it is the last)`.
        self._active: list[tuple[int, int, int, int]] = []
        # A stack of `[bundle, window, next row]`.
        self._waiting: list[list[int]] = []
        self._load_cursors(progress.cursors.table)
        self._windows = len(self._active)  # found so far

    def _load_cursors(self, table: np.ndarray) -> None:
        """Makes the cursors active that are in a known window, all at once. The others wait."""
        is_active = table[:, HAS_SUMMARY] == 1
        is_active[self._pace.open_bundles :] = False
        waiting = table[~is_active]
        self._waiting = waiting[::-1, BUNDLE : NEXT_ROW + 1].tolist()

        active = table[is_active]
        bundles = active[:, BUNDLE].tolist()
        windows = active[:, WINDOW].tolist()
        rows_left = (active[:, ROWS] - active[:, NEXT_ROW]).tolist()
        are_last = active[:, IS_LAST].tolist()
        self._active = list(zip(rows_left, bundles, windows, are_last, strict=True))
        heapq.heapify(self._active)

        shared = [repeat(self._index), repeat(self._epoch), repeat(self._join_factor)]
        self._findings.entered.extend(zip(*shared, bundles, windows, strict=False))
        if len(active):
            self.window_rows = active.item(-1, ROWS) or self.window_rows

    def play(self) -> bool:
        """Goes on until it has looked far enough, and returns whether the source ended first."""
        active = self._active
        open_bundles = self._pace.open_bundles
        while self._epoch * EPOCH < self._pace.end:
            has_room = len(active) < open_bundles
            if has_room and self._waiting:
                bundle, window, row = self._waiting.pop()
                self._enter(bundle, window, row)
            elif has_room and self._next_bundle < self._source.bundles:
                self._enter(self._next_bundle, 0, 0)
                self._next_bundle += joined_bundles(self._join_factor, self._source.bundle_windows)
            elif not active:
                self._start_next_epoch()
            else:
                cursors = len(active)
                turn, bundle, window, is_last = heapq.heappop(active)
                self._rows += (turn - self._turn) * cursors
                self._turn = turn
                if self._is_far_enough():
                    return False
                if not is_last:
                    self._enter(bundle, window + 1, 0)
        return True

    def _enter(self, bundle: int, window: int, row: int) -> None:
        """Notes when a window is needed, and makes a cursor active at this row of it."""
        pace = self._pace
        key = (self._index, self._epoch, self._join_factor, bundle, window)
        rows_before = self._rows_lacking + self._rows + len(self._active)
        steps = pace.steps_until_start + rows_before / pace.rows_per_step
        self._findings.steps_until.setdefault(key, steps)
        self._windows += 1

        summary = self._summaries.get(key)
        if summary:
            size = summary.rows
            is_last = summary.last or summary.failed
            self.window_rows = summary.rows or self.window_rows
        else:
            # A guess that is too small only asks for the next window early.
            size = max(row + 1, self.window_rows * 3 // 4)
            is_last = (window + 1) * self._join_factor >= self._source.bundle_windows
        heapq.heappush(self._active, (self._turn + size - row, bundle, window, is_last))

    def _start_next_epoch(self) -> None:
        self._epoch += 1
        self._next_bundle = 0
        successor = self._source.at(self._epoch)
        if successor is not self._source:
            self._source = successor
            self._join_factor = 1  # The schedule has yet to choose it.

    def _is_far_enough(self) -> bool:
        """Says whether to stop: after all the steps, or sooner if the windows are very many."""
        pace = self._pace
        if self._rows > pace.rows_per_step * pace.steps_ahead + 1:
            return True
        usual_windows = 3 * pace.open_bundles + _SPARE_WINDOWS
        if self._windows <= usual_windows:
            return False
        least_rows = pace.rows_per_step * LEAST_STEPS
        # Empty windows give no rows, so their number needs a limit of its own.
        return self._rows > least_rows + 1 or self._windows > usual_windows + 4 * least_rows
