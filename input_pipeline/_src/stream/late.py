"""Loads the late fields of one host's rows straight into their slab, a step ahead where it can."""

import concurrent.futures
import time
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from ..base import ConfigError, DataError, describe
from ..rows import LATE, late_values
from ..schedule import StepPlan
from ..windows import Window, WindowKey, WindowMaker
from .reader import Reader
from .slab import Slab, SlabLayout, SlabSize
from .transport import BatchExchange, Transport, on_all_hosts

_TIMED_ROWS = 4
_LARGEST_HEAP_BLOCK = 31 << 20


class _Loading(NamedTuple):
    rows: object  # what tells its step from any other
    slab: Slab
    futures: list[Future[None]]


class LateLoader:
    def __init__(self, reader: Reader, transport: Transport, exchange: BatchExchange) -> None:
        self._reader, self._transport, self._exchange = reader, transport, exchange
        self._loading: _Loading | None = None
        # Once it has freed a block this large, glibc keeps twice as much for each thread. Otherwise it gives back
        # the pages of an image's temporary arrays, and faults them in again for the next.
        np.empty(_LARGEST_HEAP_BLOCK, np.uint8)

    def start(self, plan: StepPlan, size: SlabSize, destinations: np.ndarray) -> _Loading:
        taken = list(plan.taken(plan.takes.hosts == self._transport.index))
        rows = taken, size, destinations.tolist()
        if self._loading and self._loading.rows == rows:
            return self._loading
        for future in self._loading.futures if self._loading else ():
            future.cancel()
        slab, futures = self._exchange.new_slab(size, destinations), list[Future[None]]()
        for key, first, stop in taken:
            maker, window = (
                self._reader.executor.maker_of(WindowKey(*key)),
                self._reader.window(key),
            )
            for row in range(first, stop):
                job = maker, window, row, self._exchange.layout, slab.rows[slab.slots[len(futures)]]
                futures.append(maker.files.options.storage.pools.compute.submit(_load, *job))
        self._loading = _Loading(rows, slab, futures)
        return self._loading

    def finish(self, plan: StepPlan, size: SlabSize, destinations: np.ndarray) -> Slab:
        """A collective, so that no host trains on a row that failed to load."""
        loading, self._loading = self.start(plan, size, destinations), None
        on_all_hosts(self._transport, lambda: self._wait(loading.futures))
        return loading.slab

    def _wait(self, futures: list[Future[None]]) -> None:
        for future in futures:
            if concurrent.futures.wait([future], timeout_s := self._reader.timeout_s).not_done:
                raise DataError(
                    f"The task's `load` has not returned after data_stall_timeout_s={timeout_s:g}."
                )
            future.result()


def seconds_to_load(maker: WindowMaker, window: Window) -> float:
    """The CPU time for one row, from a few."""
    if LATE not in window.rows.fields:
        return 0
    rows, start = min(window.summary.rows, _TIMED_ROWS), time.thread_time()
    for row in range(rows):
        if stored := late_values(window.rows.fields[LATE][row]):
            maker.task.load(stored)
    return (time.thread_time() - start) / max(rows, 1)


def _load(
    maker: WindowMaker, window: Window, row: int, layout: SlabLayout, target: np.ndarray
) -> None:
    if not (stored := late_values(window.rows.fields[LATE][row])):
        return
    try:
        with maker.metrics.stage("decode"):
            layout.fill_late(target, maker.task.load(stored))
    except ConfigError:
        raise
    except Exception as error:
        origin = window.origins[window.rows.pieces[window.rows.first_pieces[row], 0], :2].tolist()
        raise DataError(
            f"{maker.files.where(*origin)}: the task's `load` failed ({describe(error)}). It is too late to skip the "
            "record there, so refuse it in `read`."
        ) from error
