"""Decides how many workers a reader should have."""

import time

from ..base import HostMetrics, usable_cores, usable_memory
from ..windows import WindowMaker

WORKER_BYTES = 400 * 10**6  # the allowance for each: about what one takes with a large tokenizer
_FEW_CORES = 4
_TRAINER_CORES = 2
_PERIOD_S = 1.0  # Starting a worker costs about as much, so less work is not worth one.
_FIRST_PERIOD_ON_FEW_CORES_S = 3.0  # Workers that start would take them from the first batch.
_BUSY_SHARE = 0.5
_BUSY_TOTALS = ("cpu/read", "seconds/decode", "seconds/tokenize", "seconds/pack")
_LARGE_SOURCE_BYTES = 8 << 20  # In Python, so much takes longer than workers take to start.


def most_workers(processes: int | None, cores: int) -> int:
    """Returns `processes`, or for `auto` (None) as many as there are cores and memory for."""
    if processes is not None:
        return processes
    if cores == 1:
        return 0
    wanted = cores
    if cores > _FEW_CORES:
        wanted = max(_FEW_CORES, cores - _TRAINER_CORES)
    return min(wanted, usable_memory() // 2 // WORKER_BYTES)


def is_bound_by_the_gil(maker: WindowMaker) -> bool:
    """Whether a source is much work, of a kind that threads cannot share."""
    return maker.task.holds_the_gil and maker.layout.data_bytes > _LARGE_SOURCE_BYTES


class Growth:
    """Gives the number of workers that are wanted. It never falls, unless workers cannot start.

    `auto` begins with none. It doubles them whenever jobs are waiting at the end of a period in
    which the threads or workers were busy computing, and not waiting for storage.
    """

    def __init__(self, processes: int | None) -> None:
        self.limit = most_workers(processes, usable_cores())
        self.wanted = 0
        self._is_auto = processes is None
        self._period_s = _PERIOD_S
        if usable_cores() <= _FEW_CORES:
            self._period_s = _FIRST_PERIOD_ON_FEW_CORES_S
        self._period_start: float | None = None
        self._busy_s_before = 0.0

    def note_job(self, maker: WindowMaker) -> None:
        if not self._is_auto:
            self.wanted = self.limit
        elif is_bound_by_the_gil(maker):
            self.wanted = min(self.limit, max(self.wanted, 2))

    def note_backlog(self, unfinished_jobs: int, ready_workers: int, metrics: HostMetrics) -> None:
        if self.wanted >= self.limit:
            return
        now = time.monotonic()
        if self._period_start is not None and now - self._period_start < self._period_s:
            return
        totals = metrics.totals()
        busy_s = sum(totals.get(name, 0) for name in _BUSY_TOTALS)
        if self._period_start is not None:
            offered_s = max(ready_workers, 1) * (now - self._period_start)
            is_busy = busy_s - self._busy_s_before > _BUSY_SHARE * offered_s
            if is_busy and unfinished_jobs > ready_workers >= self.wanted:
                self.wanted = min(self.limit, max(2, 2 * self.wanted))
            self._period_s = _PERIOD_S
        self._period_start = now
        self._busy_s_before = busy_s

    def stop_at(self, workers: int) -> None:
        self.limit = workers
        self.wanted = workers
