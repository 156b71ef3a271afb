"""Guesses which windows the schedule will need soon. A wrong guess costs time, and never changes a batch."""

import contextlib
import heapq

import numpy as np

from ..base import ConfigError
from ..windows import PlainKey
from .schedule import Position, Schedule
from .source import EPOCH, FOREVER

LEAST_STEPS = 16
_SPARE_WINDOWS = 32  # A source of tiny windows looks only `LEAST_STEPS` ahead once it has this many.


class Lookahead:
    def __init__(self, schedule: Schedule, steps: int) -> None:
        self._schedule, self._steps, self._last_step = schedule, steps, schedule.settings.max_steps or FOREVER
        self._window_rows = [source.window_rows for source in schedule.sources]
        self._weights: dict[int, np.ndarray] = {}

    def wanted(self, position: Position) -> list[PlainKey]:
        """Windows in the order in which they will be needed."""
        schedule = self._schedule
        weights = self._coming_weights(position.step) * schedule.scales
        if schedule.survivors_go_on:
            for index, (source, progress) in enumerate(zip(schedule.sources, position.sources, strict=True)):
                if source.is_exhausted(progress, schedule.end_of(index, progress)):
                    weights[:, index] = 0
        moments: dict[PlainKey, float] = {}
        ending = self._play_all(position, weights, moments)
        if ending and schedule.survivors_go_on and not schedule.by_repetitions:
            weights[:, ending] = 0  # The survivors will take over their rows.
            self._play_all(position, weights, moments)
        return sorted(moments, key=moments.__getitem__)

    def _coming_weights(self, step: int) -> np.ndarray:
        steps = range(step, step + (1 if self._schedule.constant else self._steps))
        known, self._weights = self._weights, {}
        for coming in steps:
            with contextlib.suppress(ConfigError):  # The schedule raises it if training gets there.
                self._weights[coming] = (
                    known[coming] if coming in known else np.array(self._schedule.weights(coming), float)
                )
        return np.array([*self._weights.values(), np.zeros(len(self._window_rows))])

    def _play_all(self, position: Position, weights: np.ndarray, moments: dict[PlainKey, float]) -> list[int]:
        """Plays each source at the largest share that it will have, and returns those that reach their end."""
        totals = np.cumsum(weights, axis=1)[:, -1:]  # Unlike a sum, it adds in one order on every processor.
        shares = weights / np.maximum(totals, 1e-300)
        waits = (shares > 0).argmax(axis=0).tolist()
        peaks = shares.max(axis=0).tolist()
        return [i for i, share in enumerate(peaks) if share and self._play(position, i, share, waits[i], moments)]

    def _play(self, position: Position, index: int, share: float, wait: int, moments: dict[PlainKey, float]) -> bool:
        schedule, progress = self._schedule, position.sources[index]
        source, known = schedule.sources[index], schedule.summaries
        rate, fan_in = share * schedule.settings.batching.rows, schedule.fan_in(index, progress, share, 1)
        end = FOREVER if schedule.cycles else schedule.end_of(index, progress)
        epoch, next_bundle, waiting = progress.epoch, progress.next_bundle, progress.cursors[::-1]
        left = self._last_step - position.step
        if left <= 0:
            return False
        far, near, most = rate * min(self._steps, left), rate * LEAST_STEPS, 3 * fan_in + _SPARE_WINDOWS
        lanes: list[tuple[int, int, int, bool]] = []  # the turn at which a window ends, its bundle, its number, if last
        turn = rows = count = 0

        def want(bundle: int, window: int, row: int) -> None:
            nonlocal count
            key = index, epoch, bundle, window
            moments.setdefault(key, wait + (rows + len(lanes)) / rate)
            count += 1
            if summary := known.get(key):
                size, last = summary.rows, bool(summary.last or summary.failed)
                self._window_rows[index] = size or self._window_rows[index]
            else:
                size, last = max(row + 1, self._window_rows[index] * 3 // 4), window + 1 >= source.bundle_windows
            heapq.heappush(lanes, (turn + size - row, bundle, window, last))

        while epoch * EPOCH < end:
            while len(lanes) < fan_in and (waiting or next_bundle < source.bundles):
                if waiting:
                    want(*waiting.pop()[:3])
                else:
                    want(next_bundle, 0, 0)
                    next_bundle += 1
            if not lanes:
                epoch, next_bundle = epoch + 1, 0
                continue
            rows += (lanes[0][0] - turn) * len(lanes)
            if rows > far + 1 or (count > most and (rows > near + 1 or count > most + 4 * near)):
                return False
            turn, bundle, window, last = heapq.heappop(lanes)
            if not last:
                want(bundle, window + 1, 0)
        return True
