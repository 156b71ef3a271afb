"""Guesses which windows the schedule will need soon. A wrong guess costs time, and never changes a batch."""

import contextlib
import heapq
import itertools
from typing import NamedTuple

import numpy as np

from ..base import ConfigError
from ..windows import PlainKey, joined_bundles
from .cursors import CHECKSUM, LAST, ROW, ROWS
from .joining import lanes_at
from .schedule import Position, Schedule
from .source import EPOCH, FOREVER

LEAST_STEPS = 16
_SPARE_WINDOWS = (
    32  # A source of tiny windows looks only `LEAST_STEPS` ahead once it has this many.
)


class Wanted(NamedTuple):
    entered: list[PlainKey]  # windows whose summaries the schedule has used
    coming: list[PlainKey]  # the others, in the order in which they will be needed


class _Found(NamedTuple):
    entered: list[PlainKey]
    moments: dict[PlainKey, float]  # in steps from now


class Lookahead:
    def __init__(self, schedule: Schedule, steps: int) -> None:
        self._schedule, self._steps, self._last_step = (
            schedule,
            steps,
            schedule.settings.max_steps or FOREVER,
        )
        self._window_rows = [source.window_rows for source in schedule.sources]
        self._weights: dict[int, np.ndarray] = {}

    def wanted(self, position: Position) -> Wanted:
        schedule = self._schedule
        weights = self._coming_weights(position.step) * schedule.scales
        if schedule.survivors_go_on:
            for index, (source, progress) in enumerate(
                zip(schedule.sources, position.sources, strict=True)
            ):
                if source.is_exhausted(progress, schedule.end_of(index, progress)):
                    weights[:, index] = 0
        found = _Found([], {})
        ending = self._play_all(position, weights, found)
        if ending and schedule.survivors_go_on and not schedule.by_repetitions:
            weights[:, ending] = 0  # The survivors will take over their rows.
            self._play_all(position, weights, found)
        return Wanted(found.entered, sorted(found.moments, key=found.moments.__getitem__))

    def _coming_weights(self, step: int) -> np.ndarray:
        steps = range(step, step + (1 if self._schedule.constant else self._steps))
        known, self._weights = self._weights, {}
        for coming in steps:
            with contextlib.suppress(ConfigError):  # The schedule raises it if training gets there.
                self._weights[coming] = (
                    known[coming]
                    if coming in known
                    else np.array(self._schedule.weights(coming), float)
                )
        return np.array([*self._weights.values(), np.zeros(len(self._window_rows))])

    def _play_all(self, position: Position, weights: np.ndarray, found: _Found) -> list[int]:
        """Plays each source at the largest share that it will have, and returns those that reach their end."""
        totals = np.cumsum(weights, axis=1)[
            :, -1:
        ]  # Unlike a sum, it adds in one order on every processor.
        shares = weights / np.maximum(totals, 1e-300)
        waits = (shares > 0).argmax(axis=0).tolist()
        peaks = shares.max(axis=0).tolist()
        return [
            i
            for i, share in enumerate(peaks)
            if share and self._play(position, i, share, waits[i], found)
        ]

    def _play(self, position: Position, index: int, share: float, wait: int, found: _Found) -> bool:
        schedule, progress = self._schedule, position.sources[index]
        source, known, join_factor = (
            schedule.sources[index].at(progress.epoch),
            schedule.summaries,
            progress.join_factor or 1,
        )
        rate = share * schedule.settings.batching.rows
        fan_in = lanes_at(join_factor, schedule.fan_in(index, progress, share, 1))
        end = FOREVER if schedule.cycles else schedule.end_of(index, progress)
        epoch, next_bundle, left = (
            progress.epoch,
            progress.next_bundle,
            self._last_step - position.step,
        )
        if left <= 0 or (progress.remainders and not progress.join_factor):
            return False
        if epoch * EPOCH >= end:
            return True
        far, near, most = (
            rate * min(self._steps, left),
            rate * LEAST_STEPS,
            3 * fan_in + _SPARE_WINDOWS,
        )

        # Most cursors are in the middle of a window that is known, and they take no step of Python each.
        table = progress.cursors.table
        is_noted = (table[:, ROWS] >= 0) & (np.arange(len(table)) < fan_in)
        noted, waiting = table[is_noted], table[~is_noted][::-1, :CHECKSUM].tolist()
        bundles, windows = noted[:, :ROW].T.tolist()
        found.entered.extend(
            zip(*map(itertools.repeat, (index, epoch, join_factor)), bundles, windows, strict=False)
        )
        # For each lane: the turn at which its window ends, its bundle, the window's number, and whether it is the last.
        lanes = list(
            zip(
                (noted[:, ROWS] - noted[:, ROW]).tolist(),
                bundles,
                windows,
                noted[:, LAST].tolist(),
                strict=True,
            )
        )
        heapq.heapify(lanes)
        guess = (int(noted[-1, ROWS]) if lanes else 0) or self._window_rows[index]
        turn, rows, count, moments = 0, 0, len(lanes), found.moments
        stride, last_window = (
            joined_bundles(join_factor, source.bundle_windows),
            (source.bundle_windows - 1) // join_factor,
        )

        while epoch * EPOCH < end:
            if len(lanes) < fan_in and waiting:
                bundle, window, row = waiting.pop()
            elif len(lanes) < fan_in and next_bundle < source.bundles:
                bundle, window, row, next_bundle = next_bundle, 0, 0, next_bundle + stride
            elif not lanes:
                epoch, next_bundle = epoch + 1, 0
                if source is not source.at(epoch):
                    source, join_factor, stride = source.at(epoch), 1, 1
                    last_window = source.bundle_windows - 1
                continue
            else:
                rows += (lanes[0][0] - turn) * len(lanes)
                if rows > far + 1 or (
                    count > most and (rows > near + 1 or count > most + 4 * near)
                ):
                    break
                turn, bundle, window, last = heapq.heappop(lanes)
                if last:
                    continue
                window, row = window + 1, 0
            key, count = (index, epoch, join_factor, bundle, window), count + 1
            moments.setdefault(key, wait + (rows + len(lanes)) / rate)
            if summary := known.get(key):
                size, last, guess = (
                    summary.rows,
                    summary.last or summary.failed,
                    summary.rows or guess,
                )
            else:
                size, last = max(row + 1, guess * 3 // 4), window >= last_window
            heapq.heappush(lanes, (turn + size - row, bundle, window, last))
        self._window_rows[index] = guess
        return epoch * EPOCH >= end
