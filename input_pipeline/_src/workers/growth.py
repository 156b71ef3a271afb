"""Decides how many workers a reader should have."""

import math
import time
from typing import NamedTuple

from ..base import HostMetrics, usable_cores, usable_memory
from ..windows import WindowMaker

WORKER_BYTES = 400 * 10**6  # the allowance for each: about what one takes with a large tokenizer
_FEW_CORES = 4
_TRAINER_CORES = 2
_PERIOD_S = 1.0  # Starting a worker costs about as much, so less work is not worth one.
# A worker for remote files must also load their client. With few cores, that holds up the start.
_LONG_FIRST_PERIOD_S = 8.0
_FIRST_BATCH_S = 2.5  # after the tokenizer has loaded. Workers that start sooner would delay it.
_FULL_SHARE = 0.8  # of the cores; if the trainer's process uses more, none is left for a worker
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


class _Clocks(NamedTuple):
    """Each counts seconds."""

    wall: float
    process_cpu: float
    busy: float  # of threads and workers with jobs, but for waiting on storage

    @classmethod
    def now(cls, metrics: HostMetrics) -> "_Clocks":
        totals = metrics.totals()
        busy = sum(totals.get(name, 0) for name in _BUSY_TOTALS)
        return cls(time.monotonic(), time.process_time(), busy)


class Growth:
    """Gives the number of workers that are wanted. It never falls, unless workers cannot start.

    `auto` begins with none. It doubles them after a period in which jobs were waiting all the time,
    the threads or workers were busy computing, and a core was left for another worker. No core need
    be left if the tokenizer is faster in a worker.
    """

    def __init__(self, processes: int | None) -> None:
        self.limit = most_workers(processes, usable_cores())
        self.wanted = 0
        self._is_auto = processes is None
        self._cores = usable_cores()
        self._needs_free_core_until = math.inf
        self._first_period_s = _PERIOD_S
        self._period_ends_at = 0.0
        self._period_start: _Clocks | None = None
        self._has_caught_up = False  # at any time in this period

    def note_job(self, maker: WindowMaker) -> None:
        if maker.task.inputs.tokenizer.is_faster_in_workers:
            soon = time.monotonic() + _FIRST_BATCH_S
            self._needs_free_core_until = min(self._needs_free_core_until, soon)
        if not self._is_auto:
            self.wanted = self.limit
        elif is_bound_by_the_gil(maker):
            self.wanted = min(self.limit, max(self.wanted, 2))
        elif self._cores < _FEW_CORES and maker.files.is_slow and not maker.spec.tokenize:
            self._first_period_s = _LONG_FIRST_PERIOD_S

    def note_backlog(self, unfinished_jobs: int, ready_workers: int, metrics: HostMetrics) -> None:
        if unfinished_jobs <= ready_workers:
            self._has_caught_up = True
        start = self._period_start
        if self.wanted >= self.limit or time.monotonic() < self._period_ends_at:
            return
        now = _Clocks.now(metrics)
        is_behind = not self._has_caught_up
        self._period_start = now
        self._has_caught_up = False
        if start is None:
            self._period_ends_at = now.wall + self._first_period_s
            return
        self._period_ends_at = now.wall + _PERIOD_S
        elapsed = now.wall - start.wall
        is_busy = now.busy - start.busy > _BUSY_SHARE * max(ready_workers, 1) * elapsed
        has_free_core = now.process_cpu - start.process_cpu < _FULL_SHARE * self._cores * elapsed
        are_all_ready = ready_workers >= self.wanted
        would_help = has_free_core or now.wall > self._needs_free_core_until
        if is_busy and would_help and are_all_ready and is_behind:
            self.wanted = min(self.limit, max(2, 2 * self.wanted))

    def stop_at(self, workers: int) -> None:
        self.limit = workers
        self.wanted = workers
