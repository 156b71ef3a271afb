"""Guesses which windows the schedule will need soon. A wrong guess costs time, and never changes a batch."""

import contextlib
import heapq

import numpy as np

from input_pipeline.errors import ConfigError
from input_pipeline.schedule.schedule import Position, Schedule
from input_pipeline.schedule.stream import EPOCH, FOREVER, is_exhausted
from input_pipeline.summary import Key

LEAST_STEPS = 16
_SPARE_WINDOWS = 32  # a source of tiny windows looks only `LEAST_STEPS` ahead once it has this many


class Lookahead:
    def __init__(self, schedule: Schedule, steps: int, last_step: int = 0) -> None:
        """Nothing is wanted for the steps from `last_step` on, if that is above 0."""
        self._schedule, self._steps, self._last_step = schedule, max(steps, LEAST_STEPS), last_step or FOREVER
        self._window_rows = [stream.window_rows for stream in schedule.streams]
        self._weights: dict[int, np.ndarray] = {}

    def wanted(self, position: Position) -> list[Key]:
        """Windows in the order in which they will be needed."""
        schedule = self._schedule
        weights = self._coming_weights(position.step) * schedule.scales
        if schedule.survivors_go_on:
            for index, (stream, place) in enumerate(zip(schedule.streams, position.places, strict=True)):
                if is_exhausted(stream, place, schedule.end_of(index, place)):
                    weights[:, index] = 0
        moments: dict[Key, float] = {}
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

    def _play_all(self, position: Position, weights: np.ndarray, moments: dict[Key, float]) -> list[int]:
        """Plays each source at the largest share that it will have, and returns those that reach their end."""
        totals = np.cumsum(weights, axis=1)[:, -1:]  # unlike a sum, in the same order on every processor
        shares = weights / np.maximum(totals, 1e-300)
        waits = (shares > 0).argmax(axis=0).tolist()
        peaks = shares.max(axis=0).tolist()
        return [i for i, share in enumerate(peaks) if share and self._play(position, i, share, waits[i], moments)]

    def _play(self, position: Position, index: int, share: float, wait: int, moments: dict[Key, float]) -> bool:
        schedule, place = self._schedule, position.places[index]
        stream, known = schedule.streams[index], schedule.summaries
        rate, width = share * schedule.rules.batching.rows, schedule.width(index, place, share, 1)
        end = FOREVER if schedule.cycles else schedule.end_of(index, place)
        epoch, next_run, parked = place.epoch, place.next_run, place.cursors[::-1]
        left = self._last_step - position.step
        if left <= 0:
            return False
        far, near, most = rate * min(self._steps, left), rate * LEAST_STEPS, 3 * width + _SPARE_WINDOWS
        lanes: list[tuple[int, int, int, bool]] = []  # the turn at which a window ends, its run, its number, if last
        turn = rows = count = 0

        def want(run: int, window: int, row: int) -> None:
            nonlocal count
            key = (index, epoch, run, window)
            moments.setdefault(key, wait + (rows + len(lanes)) / rate)
            count += 1
            if summary := known.get(key):
                size, last = summary.rows, bool(summary.last or summary.failed)
                self._window_rows[index] = size or self._window_rows[index]
            else:
                size, last = max(row + 1, self._window_rows[index] * 3 // 4), window + 1 >= stream.run_windows
            heapq.heappush(lanes, (turn + size - row, run, window, last))

        while epoch * EPOCH < end:
            while len(lanes) < width and (parked or next_run < stream.runs):
                if parked:
                    want(*parked.pop()[:3])
                else:
                    want(next_run, 0, 0)
                    next_run += 1
            if not lanes:
                epoch, next_run = epoch + 1, 0
                continue
            rows += (lanes[0][0] - turn) * len(lanes)
            if rows > far + 1 or (count > most and (rows > near + 1 or count > most + 4 * near)):
                return False
            turn, run, window, last = heapq.heappop(lanes)
            if not last:
                want(run, window + 1, 0)
        return True
