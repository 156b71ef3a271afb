"""Sends a slow read a second time, and takes the first answer.

Object stores answer most requests in under 100 ms, and a few in 10 s or never. A second request
nearly always takes the usual time. Reads name a version of their file, so both give the same bytes.
"""

import collections
import concurrent.futures
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, NamedTuple, TypeVar

from ..base import HostMetrics, threads

T = TypeVar("T")
_TIMES_THE_P95 = 3  # A read is slow once it has taken so many times the 95th percentile.
_LEAST_DELAY_S = 0.25
_FIRST_DELAY_S = 1.0  # until `_LEAST_TIMINGS` reads have been timed
_LEAST_TIMINGS = 8
_KEPT_TIMINGS = 200
_BYTES_PER_LATENCY = 4 << 20  # To transfer so many takes about as long as to get the first.
# Each read earns a share of a hedge, so that an outage does not double the load.
_HEDGES_PER_READ = 0.04
_MOST_SAVED_HEDGES = 20
# When this process is held up, all its reads look slow, and would use up every saved hedge.
# So some hedges are kept for reads that have waited for longer than `_OVERDUE_S`.
_RESERVED_HEDGES = 8
_OVERDUE_S = 2.0
SILENCE_S = 15
"""After so long a request counts as lost, and is sent again even if no hedge has been earned."""
_MOST_COPIES = 4
_MOST_THREADS = 1024


class _Answer(NamedTuple, Generic[T]):
    value: T
    seconds: float


class Hedger:
    """Learns how long one process's reads take. Any thread may use it."""

    def __init__(self, metrics: HostMetrics) -> None:
        self._metrics = metrics
        self._pool = threads.Pool("hedged", _MOST_THREADS)
        self._lock = threading.Lock()
        self._timings = collections.deque[float](maxlen=_KEPT_TIMINGS)  # as if of small reads
        self._saved_hedges = float(_MOST_SAVED_HEDGES)

    def first_answer(self, read: Callable[[], T], size: int) -> T:
        """Returns or raises what the first call of `read` to end does. It reads `size` bytes."""
        size_factor = 1 + size / _BYTES_PER_LATENCY
        copies: list[Future[_Answer[T]]] = [self._pool.submit(_timed, read)]
        sent_at = time.monotonic()
        while True:
            delay = size_factor * self._delay() * len(copies)
            done, _ = concurrent.futures.wait(copies, delay, concurrent.futures.FIRST_COMPLETED)
            if done:
                answer = done.pop().result()
                self._note_read(answer.seconds / size_factor)
                return answer.value
            waited_s = (time.monotonic() - sent_at) / size_factor
            is_lost = waited_s > SILENCE_S
            if len(copies) < _MOST_COPIES and (is_lost or self._spend_a_hedge(waited_s)):
                self._metrics.add(requests=1, hedged_reads=1)
                copies.append(self._pool.submit(_timed, read))
                sent_at = time.monotonic()

    def close(self) -> None:
        self._pool.close()

    def _delay(self) -> float:
        """Returns the seconds after which a small read is sent again."""
        with self._lock:
            timings = sorted(self._timings)
        if len(timings) < _LEAST_TIMINGS:
            return _FIRST_DELAY_S
        percentile_95 = timings[len(timings) * 95 // 100]
        return max(_LEAST_DELAY_S, _TIMES_THE_P95 * percentile_95)

    def _note_read(self, seconds: float) -> None:
        with self._lock:
            self._timings.append(seconds)
            self._saved_hedges = min(self._saved_hedges + _HEDGES_PER_READ, _MOST_SAVED_HEDGES)

    def _spend_a_hedge(self, waited_s: float) -> bool:
        reserved = 0 if waited_s > _OVERDUE_S else _RESERVED_HEDGES
        with self._lock:
            if self._saved_hedges < reserved + 1:
                return False
            self._saved_hedges -= 1
            return True


def _timed(read: Callable[[], T]) -> _Answer[T]:
    start = time.monotonic()
    value = read()
    return _Answer(value, seconds=time.monotonic() - start)
