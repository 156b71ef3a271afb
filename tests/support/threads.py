"""Runs several hosts as threads of this process, through `Transport` and `BatchExchange`."""

import concurrent.futures
import json
import threading

import numpy as np

from input_pipeline._src.base import HostMetrics
from input_pipeline._src.config import resolve
from input_pipeline._src.sources import row_format_of
from input_pipeline._src.storage import Storage
from input_pipeline._src.stream import (
    DESTINATION,
    HostStream,
    Sent,
    Slab,
    SlabLayout,
    choose_readers,
    make_tasks,
)
from input_pipeline._src.workers import Resources
from tests.support.loading import config_for


class ThreadHost:
    """Fails the test if the hosts do not all join a collective, with one kind and shape."""

    def __init__(self, index, barrier, posted):
        self.index, self.count, self._barrier, self._posted = (
            index,
            barrier.parties,
            barrier,
            posted,
        )
        self.processes = self.readers = list(range(self.count))

    def _collective(self, kind, value):
        self._posted[self.index] = kind, value
        self._barrier.wait()
        kinds, values = zip(*self._posted, strict=True)
        self._barrier.wait()
        assert len(set(kinds)) == 1, kinds
        return list(values)

    def total(self, values):
        return sum(self._collective(("total", values.shape), values))

    def gather(self, value):
        return list(map(json.loads, self._collective("gather", json.dumps(value))))

    def iterator(self, files="", **keys):
        config, metrics = config_for(files, **keys), HostMetrics()
        self.readers = choose_readers([0] * self.count, config.expansion_factor_real_data)
        settings = resolve(config, True, self.count)
        tasks, (settings,) = make_tasks([settings], self, Storage(settings.storage, metrics))
        stream = _Iterator(settings, self, tasks, Resources(settings))
        stream.open(
            _Exchange(
                self,
                SlabLayout(
                    row_format_of(settings.task, settings.sources), config.add_source_column
                ),
            )
        )
        return stream


class _Exchange:
    def __init__(self, host, layout):
        self._host, self.layout = host, layout

    def new_slab(self, size, destinations):
        return Slab(
            np.zeros((len(destinations), self.layout.words), np.int32), np.arange(len(destinations))
        )

    def send(self, slab, size, status):
        slabs, tables = zip(
            *self._host._collective(("batch", size.batch), (slab.rows, status)), strict=True
        )
        rows, batch = np.concatenate(slabs), np.zeros((size.batch, self.layout.words), np.int32)
        destinations = self.layout.read(rows, DESTINATION)
        np.add.at(batch, destinations[destinations >= 0], rows[destinations >= 0])
        return Sent(self.layout.columns(batch), lambda: sum(tables))


class _Iterator(HostStream):
    def __iter__(self):
        return self

    def __next__(self):
        return next(iter(self.next, None))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


def numpy_iterator(files="", **keys):
    """As `loading.iterator`, on one host with no devices, which is quicker over many steps."""
    return ThreadHost(0, threading.Barrier(1), [None]).iterator(files, **keys)


def run_threads(function, hosts, **arguments):
    """Calls `function(host, **arguments)` on each host, and returns the results."""
    barrier, posted = threading.Barrier(hosts, timeout=60), [None] * hosts

    def run(index):
        try:
            return function(ThreadHost(index, barrier, posted), **arguments)
        except BaseException:
            barrier.abort()
            raise

    with concurrent.futures.ThreadPoolExecutor(hosts) as pool:
        futures = [pool.submit(run, index) for index in range(hosts)]
    futures.sort(
        key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError)
    )  # the cause first
    return [future.result() for future in futures]
