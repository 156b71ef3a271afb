"""Has the late fields of one host's rows loaded, a few steps before they are needed.

No host may train on a batch with a row that failed to load. The status table of step `s` is read
at step `s + 2`, so it says whether each host has loaded its rows of that step. Loading therefore
begins three steps ahead. Only if some host was not ready do the hosts ask each other at the step.
"""

import concurrent.futures
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import numpy as np

from ..base import DataError
from ..schedule import StepPlan
from ..windows import LateRow, PlainKey, WindowKey
from ..workers import LoadLateFields
from .reader import Reader
from .transport import POLL_S, Transport, wait_on_all_hosts

LateFields = dict[str, np.ndarray]
"""The words of one row's late fields, by their names."""
_Row = tuple[PlainKey, int]
"""A window, and a row of it."""


def late_steps_ahead(hosts: int) -> int:
    if hosts == 1:
        return 1
    return 3


class LateLoader:
    def __init__(self, reader: Reader, transport: Transport) -> None:
        self._reader = reader
        self._transport = transport
        self._loading: dict[_Row, Future[LateFields]] = {}

    def start(self, plans: Sequence[StepPlan]) -> None:
        """Has this host's rows of these steps loaded, in order, and forgets any others."""
        loading = {}
        for plan in plans:
            for row in self._own_rows(plan):
                loading[row] = self._take_or_submit(row)
        for future in self._loading.values():
            future.cancel()
        self._loading = loading
        self._reader.executor.resources.workers.hurry(loading.values())

    def is_loaded(self, plan: StepPlan) -> bool:
        """Whether all this host's rows of a step that has been started are there."""
        futures = [self._loading[row] for row in self._own_rows(plan)]
        return all(each.done() and not _has_failed(each) for each in futures)

    def take(self, plan: StepPlan, is_loaded_everywhere: bool) -> list[LateFields]:
        """Returns the late fields of this host's rows. If any may be missing, hosts confer."""
        rows = list(self._own_rows(plan))
        for row in rows:  # One that failed ahead of its step is loaded once more.
            if row in self._loading and _has_failed(self._loading[row]):
                del self._loading[row]
        futures = list(map(self._take_or_submit, rows))
        if not is_loaded_everywhere:
            self._reader.executor.resources.workers.hurry(futures)
            wait_on_all_hosts(self._transport, _Waiting(futures, self._reader.timeout_s).is_done)
        return [future.result() for future in futures]

    def _own_rows(self, plan: StepPlan) -> Iterator[_Row]:
        for key, first, stop in plan.taken(plan.takes.hosts == self._transport.index):
            for row in range(first, stop):
                yield key, row

    def _take_or_submit(self, own_row: _Row) -> Future[LateFields]:
        if own_row in self._loading:
            return self._loading.pop(own_row)
        key, row = own_row
        job = LoadLateFields(LateRow.of(self._reader.window(key), row))
        executor = self._reader.executor
        return executor.resources.workers.submit(executor.maker_of(WindowKey(*key)), job)


def _has_failed(future: Future[LateFields]) -> bool:
    return future.done() and (future.cancelled() or future.exception() is not None)


class _Waiting:
    """Waits for some rows in turn, and raises the error of the first that fails or stalls."""

    def __init__(self, futures: list[Future[LateFields]], timeout_s: float) -> None:
        self._futures = futures[::-1]
        self._timeout_s = timeout_s
        self._stalls_at = time.monotonic() + timeout_s

    def is_done(self) -> bool:
        poll_ends_at = time.monotonic() + POLL_S
        while self._futures:
            seconds = min(poll_ends_at, self._stalls_at) - time.monotonic()
            if concurrent.futures.wait(self._futures[-1:], max(seconds, 0)).done:
                self._futures.pop().result()
                self._stalls_at = time.monotonic() + self._timeout_s
            elif time.monotonic() < self._stalls_at:
                return False
            else:
                raise DataError(
                    "The task's `load` has not returned after "
                    f"data_stall_timeout_s={self._timeout_s:g}."
                )
        return True
